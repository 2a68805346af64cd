"use strict";
// Text from the model reaches a page only as text nodes, so it is never read as markup.

const byId = (id) => document.getElementById(id);
const DRAFTER_COLOURS = 6;

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function cleared(id) {
  byId(id).replaceChildren();
  return byId(id);
}

// Proposer 0 is the model itself.
const colourAt = (index) => `by-${index === 0 ? 0 : 1 + ((index - 1) % DRAFTER_COLOURS)}`;

// `counts` has each proposer's name and tokens, in the order of their colours.
function showLegend(counts) {
  cleared("legend").append("Tokens from");
  counts.forEach(([name, count], index) => {
    add(byId("legend"), "span", { class: colourAt(index) }, `${name}: ${count}`);
  });
}
