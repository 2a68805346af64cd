const data = JSON.parse(byId("data").textContent);
const proposers = data.proposers.map(([name]) => name);
const PLOT = { left: 44, right: 326, top: 10, bottom: 184 };

const colourOf = (proposer) => colourAt(proposers.indexOf(proposer));
const percent = (value) => `${Math.round(100 * value)}%`;
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function shortened(label) {
  const characters = [...label.replaceAll(" ", "·")];
  return characters.length > 14 ? `${characters.slice(0, 13).join("")}…` : characters.join("");
}

// The tree's rows and the target's last choice, each with a lane. The accepted path has the first.
function placeNodes(step) {
  const nodes = step.rows.map((row, index) => ({
    ...row,
    kind: step.path.includes(index) ? "accepted" : "rejected",
    note: index === 0 ? "anchor" : percent(row.predicted),
    detail:
      `Row ${index}: "${row.label}"` +
      (index === 0 ? "" : ` from ${row.proposer}, which gave it ${percent(row.drafted)}`),
  }));
  nodes.push({
    label: step.choice,
    parent: step.path.at(-1),
    depth: step.path.length,
    proposer: proposers[0],
    kind: "choice",
    note: "next",
    detail: `The model's own choice: "${step.choice}"`,
  });

  let lanes = 0;
  const place = (node) => {
    node.lane = lanes;
    const children = nodes.filter((child) => nodes[child.parent] === node);
    children.sort((a, b) => (a.kind === "rejected") - (b.kind === "rejected"));
    children.forEach(place);
    if (children.length === 0) lanes += 1;
  };
  place(nodes[0]);
  return { nodes, lanes };
}

function drawTree(step) {
  const [gap, laneHeight, height] = [22, 30, 24];
  const { nodes, lanes } = placeNodes(step);
  const widths = [];
  for (const node of nodes) {
    const width = 7.3 * [...shortened(node.label)].length + 6.6 * node.note.length + 24;
    widths[node.depth] = Math.max(widths[node.depth] ?? 0, width);
  }
  const left = (depth) => widths.slice(0, depth).reduce((sum, width) => sum + width + gap, 2);
  const middle = (node) => (node.lane + 0.5) * laneHeight;

  const svg = cleared("tree");
  svg.setAttribute("width", left(widths.length) - gap + 2);
  svg.setAttribute("height", lanes * laneHeight);
  for (const node of [...nodes].sort((a, b) => b.lane - a.lane)) {
    const [x, y, width] = [left(node.depth), middle(node), widths[node.depth]];
    if (node.parent >= 0) {
      const d = `M${x - gap} ${middle(nodes[node.parent])}h${gap / 2}V${y}H${x}`;
      add(svg, "path", { class: `edge ${node.kind}`, d });
    }
    const group = add(svg, "g", { class: `node ${node.kind} ${colourOf(node.proposer)}` });
    add(group, "title", {}, node.detail);
    add(group, "rect", { x, y: y - height / 2, width, height, rx: 5 });
    add(group, "text", { class: "token", x: x + 7, y: y + 4 }, shortened(node.label));
    add(group, "text", { class: "end", x: x + width - 7, y: y + 4 }, node.note);
  }
}

function drawMask(step) {
  const svg = cleared("mask");
  const size = Math.min(26, 208 / step.rows.length);
  const [left, top, side] = [124, 6, size * step.rows.length];
  add(svg, "rect", { class: "grid", x: left - 1, y: top - 1, width: side + 1, height: side + 1 });
  step.rows.forEach((row, index) => {
    const y = top + index * size;
    if (size >= 10) {
      const place = { class: "end", x: left - 6, y: y + size / 2 + 3 };
      add(svg, "text", place, `${shortened(row.label)} ${index}`);
    }
    const kind = step.path.includes(index) ? "accepted" : "rejected";
    for (const column of row.sees) {
      const box = { x: left + column * size, y, width: size - 1, height: size - 1 };
      const cell = add(svg, "rect", { class: `cell ${kind} ${colourOf(row.proposer)}`, ...box });
      add(cell, "title", {}, `Row ${index} sees row ${column}`);
    }
  });
}

// Round numbers from 0 to at least `most`.
function ticksTo(most) {
  const unit = 10 ** Math.floor(Math.log10(most / 5));
  const step = [1, 2, 5, 10].map((n) => n * unit).find((size) => most / size <= 5);
  const count = Math.ceil(most / step) + 1;
  return Array.from({ length: count }, (_, n) => Number((n * step).toPrecision(3)));
}

// Returns the function that places a value on them.
function drawAxes(svg, [xTitle, xMost], [yTitle, yMost], format = String) {
  const [xs, ys] = [ticksTo(xMost), ticksTo(yMost)];
  const at = (x, y) => [
    PLOT.left + (x / xs.at(-1)) * (PLOT.right - PLOT.left),
    PLOT.bottom - (y / ys.at(-1)) * (PLOT.bottom - PLOT.top),
  ];
  for (const x of xs) {
    add(svg, "text", { class: "middle", x: at(x, 0)[0], y: PLOT.bottom + 15 }, format(x));
  }
  for (const y of ys) {
    add(svg, "path", { class: "grid", d: `M${at(0, y)}H${PLOT.right}` });
    add(svg, "text", { class: "end", x: PLOT.left - 5, y: at(0, y)[1] + 4 }, format(y));
  }
  add(svg, "text", { class: "middle", x: (PLOT.left + PLOT.right) / 2, y: 216 }, xTitle);
  const turned = `translate(10 ${(PLOT.top + PLOT.bottom) / 2}) rotate(-90)`;
  add(svg, "text", { class: "middle", transform: turned }, yTitle);
  return at;
}

const drawNote = (svg, text) => add(svg, "text", { class: "middle", x: 170, y: 100 }, text);

function drawBudget(step) {
  const svg = cleared("budget");
  const dearest = Math.max(0, ...step.sizes.map((size) => size.cost_ms));
  if (dearest === 0) {
    drawNote(svg, "The budget weighed no sizes in this round.");
    return;
  }
  const most = Math.max(...step.sizes.map((size) => size.expected));
  const at = drawAxes(svg, ["cost(n), ms", 1.05 * dearest], ["E(n), tokens", 1.15 * most]);
  const place = (size) => at(size.cost_ms, size.expected);
  add(svg, "polyline", { class: "curve", points: step.sizes.map(place).join(" ") });
  const chosen = step.sizes.find((size) => size.rows >= step.rows.length);
  if (chosen) add(svg, "path", { class: "guide", d: `M${at(0, 0)}L${place(chosen)}` });
  for (const size of step.sizes) {
    const [cx, cy] = place(size);
    const look = size === chosen ? { class: "chosen", r: 5 } : { class: "point", r: 2.5 };
    const detail = `${size.expected.toFixed(2)} tokens in ${size.cost_ms.toFixed(1)} ms`;
    add(add(svg, "circle", { cx, cy, ...look }), "title", {}, `n = ${size.rows}: ${detail}`);
    if (size === chosen) {
      const side = cx < PLOT.right - 90 ? "chosen" : "chosen end";
      add(svg, "text", { class: side, x: cx + 8, y: cy + 17 }, `chose n = ${size.rows}`);
    }
  }
}

function drawCalibration() {
  const svg = cleared("calibration");
  if (data.bands.length === 0) {
    drawNote(svg, "No guess was put to the test.");
    return;
  }
  const scaled = (value) => String(Math.round(100 * value));
  const at = drawAxes(svg, ["predicted acceptance, %", 1], ["real acceptance, %", 1], scaled);
  add(svg, "path", { class: "guide", d: `M${at(0, 0)}L${at(1, 1)}` });
  for (const band of data.bands) {
    const [cx, cy] = at(band.predicted, band.real);
    const detail = `Predicted ${percent(band.predicted)}, accepted ${percent(band.real)}`;
    add(add(svg, "circle", { class: "band", cx, cy, r: 4.5 }), "title", {}, detail);
    add(svg, "text", { class: "middle", x: cx, y: cy + (band.real > 0.9 ? 17 : -8) }, band.count);
  }
}

function markReply(round) {
  const reply = byId("reply");
  data.pieces.forEach((piece, index) => {
    reply.children[index].classList.toggle("current", piece.round === round);
  });
  reply.scrollTop = reply.querySelector(".current").offsetTop - reply.clientHeight / 2;
}

let current = 1;

function showRound(wanted) {
  current = Math.max(1, Math.min(data.steps.length, Math.floor(wanted) || 1));
  const step = data.steps[current - 1];
  byId("slider").value = current;
  byId("previous").disabled = current === 1;
  byId("next").disabled = current === data.steps.length;
  byId("status").textContent =
    `Round ${current} of ${data.steps.length}: ${plural(step.rows.length, "row")} gave ` +
    `${plural(step.path.length, "token")} in ${step.ms.toFixed(1)} ms`;
  markReply(current);
  drawTree(step);
  drawMask(step);
  drawBudget(step);
}

function showReply() {
  byId("model").textContent = data.model;
  byId("prompt").textContent = data.prompt;
  for (const line of data.findings) add(byId("findings"), "li", {}, line);
  for (const piece of data.pieces) {
    const title = `${piece.round ? `Round ${piece.round}` : "The prompt's pass"}: ${piece.proposer}`;
    add(byId("reply"), "span", { class: colourOf(piece.proposer), title }, piece.text);
  }
  showLegend(data.proposers);
}

function listen() {
  byId("previous").onclick = () => showRound(current - 1);
  byId("next").onclick = () => showRound(current + 1);
  byId("slider").oninput = (event) => showRound(Number(event.target.value));
  data.pieces.forEach((piece, index) => {
    byId("reply").children[index].onclick = () => showRound(piece.round);
  });
  window.onhashchange = () => showRound(Number(location.hash.slice(1)));
  document.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move || event.altKey || event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    showRound(current + move);
  };
}

showReply();
if (data.steps.length === 0) {
  document.querySelector("nav").hidden = document.querySelector("main").hidden = true;
} else {
  byId("slider").max = data.steps.length;
  drawCalibration();
  listen();
  showRound(Number(location.hash.slice(1)) || data.opening_round);
}
