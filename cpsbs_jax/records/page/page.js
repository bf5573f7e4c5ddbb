"use strict";
// Everything from the records goes into the page through text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const ROWS_AT_A_TIME = 200;
const ANSWERS_AT_FIRST = 8;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function shown(value) {
  if (value === null || value === undefined) return "";
  if (Array.isArray(value)) return value.map(shown).join(", ");
  if (typeof value !== "number" || Number.isInteger(value)) return String(value);
  const size = Math.abs(value);
  return size < 0.001 ? value.toExponential(1) : value.toFixed(size < 1 ? 3 : 2);
}

const span = (pair) => (pair && pair[0] !== null ? `${shown(pair[0])} to ${shown(pair[1])}` : "none");
const percent = (share) => `${100 * Math.min(Math.max(share, 0), 1)}%`;
const more = (list) => (list.more ? [make("div", "muted", `${list.more} more are in the records`)] : []);

function figure({ name, value, biased, here, elsewhere }) {
  return make(
    "div",
    "figure",
    make("div", "text", name + (biased ? " (biased)" : "")),
    make("strong", "text", shown(value)),
    make("div", "muted", `95% on these inputs: ${span(here)}`),
    make("div", "muted", `95% on others like them: ${span(elsewhere)}`),
  );
}

function answerBar([answer, probability, low, high, isRight]) {
  const bar = make("div", isRight ? "bar right" : "bar");
  bar.style.width = percent(probability);
  const track = make("div", "track", bar);
  if (low !== null) {
    const interval = make("div", "interval");
    interval.style.left = percent(low);
    interval.style.width = percent(high - low);
    track.append(interval);
  }
  const figures = ` ${isRight ? "✓ " : ""}${shown(probability)} (${span([low, high])})`;
  const label = make("span", "text", answer || "(empty)");
  return make("div", "answer", label, make("span", "muted", figures), track);
}

function answerBars(list) {
  const bars = list.entries.map(answerBar);
  const others = [...bars.slice(ANSWERS_AT_FIRST), ...more(list)];
  const folded = make("details", "", make("summary", "muted", "the others"), ...others);
  return [...bars.slice(0, ANSWERS_AT_FIRST), ...(others.length ? [folded] : [])];
}

// A tree over words. A node's weight is that of all the samples that begin with its prefix.
function prefixTree(samples) {
  const root = { weight: 0, children: new Map() };
  for (const [text, weight] of samples) {
    let node = root;
    for (const word of [...(text.match(/\s*\S+|\s+/g) || []), ""]) {
      if (!node.children.has(word)) node.children.set(word, { weight: 0, children: new Map() });
      node = node.children.get(word);
      node.weight += weight;
    }
  }
  return branches(root, 0);
}

function branches(parent, depth) {
  const heaviestFirst = [...parent.children].sort((a, b) => b[1].weight - a[1].weight);
  return heaviestFirst.map(([text, node], rank) => {
    while (node.children.size === 1) {
      const [[word, only]] = node.children;
      [text, node] = [text + word, only];
    }
    const label = [make("span", "muted", `${shown(node.weight)} `), make("span", "text", text || "(ends)")];
    if (!node.children.size) return make("div", "", ...label);
    const below = make("div", "branch", ...branches(node, depth + 1));
    const fork = make("details", "", make("summary", "", ...label), below);
    fork.open = rank === 0 && depth < 2;
    return fork;
  });
}

function details({ gold, answers, samples, top }) {
  const section = (title, ...parts) => make("section", "", make("h2", "", title), ...parts);
  const sections = [];
  if (answers) {
    const golds = gold.entries.length ? `Gold: ${gold.entries.join("; ")}${gold.more ? "; …" : ""}` : "";
    sections.push(section("Answers, with 95% intervals", make("p", "text muted", golds), ...answerBars(answers)));
  }
  if (samples) sections.push(section("Samples by prefix, with weights", ...prefixTree(samples.entries), ...more(samples)));
  if (top) {
    const line = ([text, score]) => make("div", "", make("span", "muted", `${shown(score)} `), make("span", "text", text));
    sections.push(section("The best candidates", ...top.entries.map(line), ...more(top)));
  }
  return make("div", "details", ...sections);
}

function inputRow(input) {
  const kind = (cell) => (typeof cell === "number" ? "number" : shown(cell).length > 12 ? "text long" : "text number");
  const row = make("tr", "", ...input.cells.map((cell) => make("td", kind(cell), shown(cell))));
  if (!(input.samples || input.top)) return row;
  row.tabIndex = 0;
  row.ariaExpanded = "false";
  const toggle = () => {
    const wasOpen = row.ariaExpanded === "true";
    row.ariaExpanded = String(!wasOpen);
    if (wasOpen) return row.nextSibling.remove();
    const cell = make("td", "", details(input));
    cell.colSpan = data.columns.length;
    row.after(make("tr", "", cell));
  };
  row.addEventListener("click", toggle);
  row.addEventListener("keydown", (event) => event.key === "Enter" && toggle());
  return row;
}

function inputTable() {
  const body = make("tbody");
  const search = make("input");
  const next = make("button");
  let [order, limit] = [data.inputs, ROWS_AT_A_TIME];

  function draw() {
    const wanted = search.value.toLowerCase();
    const found = order.filter(({ cells }) => cells.some((cell) => shown(cell).toLowerCase().includes(wanted)));
    body.replaceChildren(...found.slice(0, limit).map(inputRow));
    next.hidden = found.length <= limit;
    next.textContent = `Show more (${limit} of ${found.length} are shown)`;
  }

  function sortBy(column, header) {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of headers) other.removeAttribute("aria-sort");
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    order = [...data.inputs].sort((one, other) => {
      const [a, b] = [one.cells[column], other.cells[column]];
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * (typeof a === "number" && typeof b === "number" ? a - b : shown(a).localeCompare(shown(b)));
    });
    draw();
  }

  const headers = data.columns.map((name, column) => {
    const header = make("th", "", make("button", "", name.replaceAll("_", " ")));
    header.addEventListener("click", () => sortBy(column, header));
    return header;
  });
  search.type = "search";
  search.placeholder = search.ariaLabel = `Search ${data.inputs.length} rows`;
  search.addEventListener("input", draw);
  next.addEventListener("click", () => {
    limit += ROWS_AT_A_TIME;
    draw();
  });
  draw();
  const opens = data.inputs.some((input) => input.samples || input.top);
  const hint = make("div", "muted", `Select a heading to sort${opens ? ", and a row to open it" : ""}.`);
  const table = make("table", "", make("thead", "", make("tr", "", ...headers)), body);
  return [search, hint, make("div", "scroller", table), make("p", "", next)];
}

const settings = Object.entries(data.settings).map(([name, value]) => `${name}: ${shown(value)}`);
document.querySelector("main").append(
  make("div", "muted", settings.join(" · ")),
  make("div", "figures", ...data.figures.map(figure)),
  ...data.warnings.map((warning) => make("p", "warning text", warning)),
  ...(data.inputs.length ? inputTable() : data.figures.length ? [] : ["There are no records."]),
);
