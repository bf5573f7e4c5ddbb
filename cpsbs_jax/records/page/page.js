"use strict";
// Everything from the records goes into the page through text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const ROWS_AT_A_TIME = 100;
const ANSWERS_AT_FIRST = 8;
// A long text shows its start and its end, as a question often follows a passage.
const [START, END] = [60, 140];

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// Users' text runs in its own direction.
function text(tag, value) {
  const element = make(tag, "text", value);
  element.dir = "auto";
  return element;
}

const muted = (value) => make("span", "muted", value);
const section = (title, ...parts) => make("section", "", make("h2", "", title), ...parts);
const percent = (share) => `${100 * Math.min(Math.max(share, 0), 1)}%`;
const weight = (value) => (value >= 0.001 ? value.toFixed(3) : value.toExponential(1));
const more = (list) => (list.more ? [make("div", "muted", `${list.more} more are in the records`)] : []);

function shortened(value) {
  if (value.length <= START + END) return value;
  const characters = [...value];
  return `${characters.slice(0, START).join("")} … ${characters.slice(-END).join("")}`;
}

function placed(className, from, to) {
  const element = make("div", className);
  element.style.left = percent(from);
  element.style.width = percent(to - from);
  return element;
}

// The picture at the top

function histogram({ counts, edges }) {
  const bars = counts.map((count, i) => {
    const bar = make("div", "bar");
    bar.style.height = `${(6 * count) / Math.max(...counts)}rem`;
    const column = make("div", "column", count ? count.toLocaleString("en") : "", bar);
    column.title = `${edges[i]} to ${edges[i + 1]}`;
    return column;
  });
  const labels = [edges[0], edges[counts.length / 2], edges.at(-1)].map(muted);
  return [make("div", "histogram", ...bars), make("div", "axis", ...labels)];
}

function gap({ value, intervals, sides }) {
  const reach = 1.15 * Math.max(Math.abs(value), ...intervals.flatMap((each) => each.slice(1).map(Math.abs))) || 1;
  const place = (at) => 0.5 + at / reach / 2;
  const lines = intervals.map(([label, low, high]) => {
    const marks = [placed("zero", 0.5, 0.5), placed("interval", place(low), place(high)), placed("dot", place(value), place(value))];
    return make("div", "answer", muted(label), make("div", "track", ...marks));
  });
  return [...lines, make("div", "axis", ...sides.map(muted))];
}

function picture(own) {
  return make("figure", "", make("figcaption", "", own.caption), ...(own.counts ? histogram(own) : gap(own)));
}

// On a phone a row becomes a card, in which each cell shows its column's name.
function cell(column, className, ...children) {
  const element = make("td", className, ...children);
  element.dataset.column = column;
  return element;
}

function plainTable([header, ...rows]) {
  const line = (row) => make("tr", "", ...row.map((value, i) => cell(i ? header[i] : "", i ? "" : "first", text("span", value))));
  const head = make("tr", "", ...header.map((name) => make("th", "", name)));
  return make("table", "plain", make("thead", "", head), make("tbody", "", ...rows.map(line)));
}

const definitions = (pairs) => make("dl", "", ...pairs.flatMap(([name, value]) => [make("dt", "", name), text("dd", value)]));

// What a row opens to show

function answerBar([answer, [figure, span, probability], interval, isRight]) {
  const track = make("div", "track", placed(isRight ? "bar right" : "bar", 0, probability));
  if (interval.length) track.append(placed("interval", ...interval));
  const figures = ` ${isRight ? "✓ right, " : ""}${figure}${span ? ` (${span})` : ""}`;
  return make("div", "answer", text("span", answer || "(empty)"), muted(figures), track);
}

function answerBars(list) {
  const isShown = (entry, rank) => rank < ANSWERS_AT_FIRST || entry[3];
  const others = [...list.entries.filter((...own) => !isShown(...own)).map(answerBar), ...more(list)];
  const folded = make("details", "", make("summary", "muted", "the others"), ...others);
  return [...list.entries.filter(isShown).map(answerBar), ...(others.length ? [folded] : [])];
}

// A tree over words. A node's weight is that of all the samples that begin with its prefix.
function prefixTree(samples) {
  const root = { weight: 0, children: new Map() };
  for (const [output, share] of samples) {
    let node = root;
    for (const word of [...(output.match(/\s*\S+|\s+/g) || []), ""]) {
      if (!node.children.has(word)) node.children.set(word, { weight: 0, children: new Map() });
      node = node.children.get(word);
      node.weight += share;
    }
  }
  return branches(root, 0);
}

function branches(parent, depth) {
  const heaviestFirst = [...parent.children].sort((a, b) => b[1].weight - a[1].weight);
  return heaviestFirst.map(([words, node], rank) => {
    while (node.children.size === 1) {
      const [[word, only]] = node.children;
      [words, node] = [words + word, only];
    }
    const label = [muted(`${weight(node.weight)} `), text("span", words || "(ends)")];
    if (!node.children.size) return make("div", "", ...label);
    const below = make("div", "branch", ...branches(node, depth + 1));
    const fork = make("details", "", make("summary", "", ...label), below);
    fork.open = rank === 0 && depth < 2;
    return fork;
  });
}

function details(row) {
  const part = (title, ...parts) => make("section", "", make("h3", "", title), ...parts);
  const whole = data.table.texts.map((name, i) => [name, row.texts[i]]).filter(([, value]) => value);
  const figures = Object.entries(row.more || {}).map(([name, [figure, span]]) => [name, span ? `${figure} (${span})` : figure]);
  const notes = (row.notes || []).map((note) => make("p", "warning", note));
  const parts = [part("In full", definitions([...whole, ...figures]), ...notes)];
  if (row.answers) parts.push(part("Each answer's probability, with its 95% interval", ...answerBars(row.answers)));
  if (row.samples) parts.push(part("The outputs by how they begin, with their weights", ...prefixTree(row.samples.entries), ...more(row.samples)));
  if (row.top) {
    const line = ([output, score]) => make("div", "", muted(`${score} `), text("span", output));
    parts.push(part("The best candidates", ...row.top.entries.map(line), ...more(row.top)));
  }
  const wide = make("td", "", make("div", "details", ...parts));
  wide.colSpan = 1 + row.texts.length + row.figures.length;
  return make("tr", "opened", wide);
}

// The table of inputs

const opened = new Map(); // A row stays open, as it was left, through sorting and searching.

function inputRow(row) {
  const { texts, figures } = data.table;
  const mark = row.right === null ? [] : [make("div", row.right ? "good" : "muted", row.right ? "✓ right" : "✗ wrong")];
  const line = make(
    "tr",
    "input",
    cell("", "first", text("span", shortened(row.label)), ...mark),
    ...row.texts.map((value, i) => cell(texts[i], "words", text("div", shortened(value)))),
    ...row.figures.map(([figure, note], i) => cell(figures[i], "figure", make("div", "", figure), muted(note))),
  );
  line.tabIndex = 0;
  line.ariaExpanded = String(opened.has(row));
  const toggle = () => {
    if (opened.has(row)) {
      opened.get(row).remove();
      opened.delete(row);
    } else {
      opened.set(row, details(row));
      line.after(opened.get(row));
    }
    line.ariaExpanded = String(opened.has(row));
  };
  line.addEventListener("click", toggle);
  line.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    toggle();
  });
  return opened.has(row) ? [line, opened.get(row)] : [line];
}

function searchable(row) {
  const listed = [row.answers, row.samples, row.top].flatMap((list) => (list ? list.entries.map(([own]) => own) : []));
  return [row.label, ...row.texts, ...listed].join("\n").toLowerCase();
}

function inputTable({ texts, figures, rows }) {
  const [body, search, only, count, next] = [make("tbody"), make("input"), make("select"), make("span", "muted"), make("button")];
  const haystack = new Map(rows.map((row) => [row, searchable(row)]));
  let [order, limit] = [rows, ROWS_AT_A_TIME];

  function draw() {
    const wanted = search.value.toLowerCase().split(/\s+/);
    const isKept = (row) => !only.value || String(row.right) === only.value;
    const found = order.filter((row) => isKept(row) && wanted.every((word) => haystack.get(row).includes(word)));
    body.replaceChildren(...found.slice(0, limit).flatMap(inputRow));
    count.textContent = `${found.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows match`;
    next.hidden = found.length <= limit;
  }

  const collator = new Intl.Collator(undefined, { numeric: true });
  const keys = [(row) => row.label, ...texts.map((_, i) => (row) => row.texts[i]), ...figures.map((_, i) => (row) => row.figures[i][2])];
  function sortBy(key, header) {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of headers) other.removeAttribute("aria-sort");
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    order = [...rows].sort((one, other) => {
      const [a, b] = [key(one), key(other)];
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
    });
    draw();
  }

  const headers = ["row", ...texts, ...figures].map((name, column) => {
    const header = make("th", "", make("button", "", name));
    header.addEventListener("click", () => sortBy(keys[column], header));
    return header;
  });
  only.append(new Option("All rows", ""), new Option("Likeliest answer is right", "true"), new Option("Likeliest answer is wrong", "false"));
  only.ariaLabel = "Which rows to show";
  only.hidden = rows.every((row) => row.right === null);
  search.type = "search";
  search.placeholder = search.ariaLabel = "Search the texts";
  count.role = "status";
  next.textContent = "Show more";
  for (const control of [search, only]) control.addEventListener("input", draw);
  next.addEventListener("click", () => {
    limit += ROWS_AT_A_TIME;
    draw();
  });
  draw();
  const hasIntervals = rows.some((row) => row.figures.some(([, note]) => note.includes(" to ")));
  const hint = `Select a row to open it, and a heading to sort.${hasIntervals ? " Under a figure stands its 95% interval." : ""}`;
  const table = make("table", "inputs", make("thead", "", make("tr", "", ...headers)), body);
  return [make("div", "muted", hint), make("div", "controls", search, only, count), table, make("p", "", next)];
}

const settings = data.settings[0]?.length > 2 ? plainTable(data.settings) : definitions(data.settings);
document.querySelector("main").append(
  make("p", "headline", data.headline),
  ...(data.picture ? [picture(data.picture)] : []),
  ...data.warnings.map((warning) => make("p", "warning text", warning)),
  ...(data.figures.length ? [section("Over all inputs", plainTable(data.figures))] : []),
  make(
    "div",
    data.settings[0]?.length > 2 ? "" : "beside",
    section("What was run", make("p", "", data.purpose || "These records came without their settings."), settings),
    ...(Object.keys(data.terms).length ? [section("What the words mean", definitions(Object.entries(data.terms)))] : []),
  ),
  ...(data.table?.rows.length ? [section(data.tableTitle, ...inputTable(data.table))] : []),
);
