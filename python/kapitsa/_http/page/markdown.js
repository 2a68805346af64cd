
// The Markdown that models write, as DOM nodes. HTML in it stays text, and a picture becomes a link.
// Spans and nesting are bounded, so that no text takes more than linear time.

const DEEPEST = 12;
const SPAN = new RegExp(
  [
    /\\(?<escaped>[`*_~|])/, // no others, which paths such as \\host\.ssh would lose
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{0,300})\]\((?<url>https?:\/\/(?:[^\s()]|\([^\s()]{0,99}\)){1,500})\)/,
    /(?<![\w)\]])\*\*(?<strong>[^\s].{0,500}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w)\]*])(?<mark>[*_])(?<em>[^\s*_].{0,500}?)(?<![\s*_])\k<mark>(?![\w*])/,
    /~~(?<del>[^\s~].{0,500}?)~~/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);
const FENCE = /^( *)(`{3,}(?!`|.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;

const isBlank = (line) => line.trim() === "";
const indentOf = (line) => line.search(/[^ ]|$/);
const unindented = (line, most) => line.slice(Math.min(most, indentOf(line)));
const cellsOf = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);

function addSpans(parent, text, depth) {
  let end = 0;
  for (const match of depth < DEEPEST ? text.matchAll(SPAN) : []) {
    const { escaped, code, label, url, ...others } = match.groups;
    parent.append(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (escaped) {
      parent.append(escaped);
    } else if (code) {
      add(parent, "code", {}, code);
    } else if (url) {
      const link = { href: url, title: url, target: "_blank", rel: "noopener noreferrer" };
      addSpans(add(parent, "a", link), label || url, depth + 1);
    } else {
      const tag = ["strong", "em", "del"].find((name) => others[name]);
      addSpans(add(parent, tag), others[tag], depth + 1);
    }
  }
  parent.append(text.slice(end));
}

// The first line from `at` on that does not belong.
function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at += 1;
  return at;
}

function startsTable(lines, at) {
  const below = lines[at + 1] ?? "";
  const isRuler = (cell) => /^:?-+:?$/.test(cell.trim());
  return lines[at].includes("|") && below.includes("|") && cellsOf(below).every(isRuler);
}

// Each of these adds the block that starts at line `at`, and returns the line after it.

function addCode(parent, lines, at) {
  const [, indent, fence] = lines[at].match(FENCE);
  const closes = (line) => line.startsWith(fence) && !line.replaceAll(fence[0], "");
  const end = endOf(lines, at + 1, (line) => !closes(line.trim()));
  const code = lines.slice(at + 1, end).map((line) => unindented(line, indent.length));
  add(add(parent, "pre"), "code", {}, code.join("\n"));
  return end + 1;
}

function addList(parent, lines, at, depth) {
  const first = lines[at].match(ITEM)[2];
  const list = add(parent, first ? "ol" : "ul");
  for (let item; (item = lines[at]?.match(ITEM)) && !item[2] === !first; ) {
    const end = endOf(lines, at + 1, (line) => isBlank(line) || indentOf(line) > item[1].length + 1);
    const rest = lines.slice(at + 1, end).map((line) => unindented(line, item[0].length));
    const entry = add(list, "li", first ? { value: item[2] } : {});
    addBlocks(entry, [lines[at].slice(item[0].length), ...rest], depth + 1);
    at = end;
  }
  return at;
}

function addTable(parent, lines, at, depth) {
  const [table, end] = [add(parent, "table"), endOf(lines, at + 2, (line) => line.includes("|"))];
  [lines[at], ...lines.slice(at + 2, end)].forEach((line, index) => {
    const row = add(table, "tr");
    for (const cell of cellsOf(line)) addSpans(add(row, index ? "td" : "th"), cell.trim(), depth);
  });
  return end;
}

function addBlock(parent, lines, at, depth) {
  const [line, nests] = [lines[at], depth < DEEPEST];
  if (FENCE.test(line)) return addCode(parent, lines, at);
  if (RULE.test(line)) {
    add(parent, "hr");
    return at + 1;
  }
  if (HEADING.test(line)) {
    const [, marks, title] = line.match(HEADING);
    addSpans(add(parent, `h${Math.min(marks.length + 1, 6)}`), title, depth);
    return at + 1;
  }
  if (nests && QUOTE.test(line)) {
    const end = endOf(lines, at, (next) => QUOTE.test(next));
    const quoted = lines.slice(at, end).map((next) => next.replace(QUOTE, ""));
    addBlocks(add(parent, "blockquote"), quoted, depth + 1);
    return end;
  }
  if (nests && ITEM.test(line)) return addList(parent, lines, at, depth);
  if (startsTable(lines, at)) return addTable(parent, lines, at, depth);
  const opens = (next) => [FENCE, RULE, HEADING, QUOTE, ITEM].some((form) => form.test(next));
  const end = endOf(lines, at + 1, (next, n) => !isBlank(next) && !opens(next) && !startsTable(lines, n));
  addSpans(add(parent, "p"), lines.slice(at, end).join("\n"), depth);
  return end;
}

function addBlocks(parent, lines, depth) {
  for (let at = 0; (at = endOf(lines, at, isBlank)) < lines.length; ) {
    at = addBlock(parent, lines, at, depth);
  }
}

// Blocks that have not changed are left in place, so that a selection in them outlasts a stream.
function showMarkdown(element, text) {
  const fresh = document.createElement("div");
  addBlocks(fresh, text.split(/\r\n|[\n\r\u2028\u2029]/), 0);
  const [before, now] = [[...element.children], [...fresh.children]];
  const same = endOf(now, 0, (block, at) => block.isEqualNode(before[at] ?? null));
  for (const block of before.slice(same)) block.remove();
  for (const block of now.slice(same)) element.append(block);
}
