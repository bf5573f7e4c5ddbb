"use strict";
// Everything from the records goes into the page through text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const ROWS_AT_A_TIME = 100;
const ANSWERS_AT_FIRST = 8;
// A long text shows its start and its end, as a question often follows a passage.
const [START, END, GAP] = [60, 140, " … "];
const UNITS_READ = 2000; // of each end of a text, to find those characters
const LONG_WORD = /\S{13}/; // which a narrow column may break
const AROUND_A_MATCH = 40;
const OUTPUTS_AT_FIRST = 10;
const ROOM_BESIDE_GAPS = 1.15;

function make(kind, className, ...children) {
  const element = document.createElement(kind);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// Users' text runs in its own direction.
function text(kind, value) {
  const element = make(kind, "text", value);
  element.dir = "auto";
  return element;
}

const breakable = (value) => (LONG_WORD.test(value) ? "long" : "");
const muted = (value) => make("span", "muted", value);
const tag = (value) => make("span", "tag", value);
const section = (title, ...parts) => make("section", "", make("h2", "", title), ...parts);
const percent = (share) => `${100 * Math.min(Math.max(share, 0), 1)}%`;
const weight = (value) => (value >= 0.001 ? value.toFixed(3) : value.toExponential(1));
const more = (list) => (list.more ? [make("div", "muted", `${list.more} more are in the records`)] : []);

// Characters are counted as a reader sees them, so that no emoji is split.
const segmenter = new Intl.Segmenter();
const characters = (value) => Array.from(segmenter.segment(value), (each) => each.segment);

function shortened(value) {
  const longestWhole = START + END + GAP.length;
  if (value.length <= longestWhole) return value;
  const ends = value.length > 2 * UNITS_READ ? value.slice(0, UNITS_READ) + GAP + value.slice(-UNITS_READ) : value;
  const seen = characters(ends);
  return seen.length <= longestWhole ? ends : seen.slice(0, START).join("") + GAP + seen.slice(-END).join("");
}

// What the reader searches for, as a pattern for each word.
let wanted = [];
const patternOf = (word) => new RegExp(word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "iu");

// Users' text, with what the search matches in it marked.
function marked(kind, value) {
  const element = text(kind, value);
  if (!wanted.length) return element;
  const parts = value.split(new RegExp(`(${wanted.map((word) => word.source).join("|")})`, "iu"));
  element.replaceChildren(...parts.map((part, i) => (i % 2 ? make("mark", "", part) : part)));
  return element;
}

function placed(className, from, to) {
  const element = make("div", className);
  element.style.left = percent(from);
  element.style.width = percent(to - from);
  return element;
}

// An end that is not known runs to the edge, and has no stroke there.
function intervalMark(low, high, place = (at) => at) {
  const element = placed("interval", low === null ? 0 : place(low), high === null ? 1 : place(high));
  element.classList.toggle("open-low", low === null);
  element.classList.toggle("open-high", high === null);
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

function gaps({ lines, margin, sides }) {
  const drawn = [margin?.at, ...lines.flatMap(({ value, ends }) => [value, ...(ends || [])])];
  const reach = ROOM_BESIDE_GAPS * Math.max(...drawn.map((at) => Math.abs(at || 0))) || 1;
  const place = (at) => 0.5 + at / reach / 2;
  const beyond = () => (margin.side > 0 ? placed("beyond", place(margin.at), 1) : placed("beyond below", 0, place(margin.at)));
  const tracks = lines.map(({ label, figures, value, ends, verdict }) => {
    const marks = [placed("zero", 0.5, 0.5), ...(ends ? [intervalMark(...ends, place)] : []), placed("dot", place(value), place(value))];
    const heading = [text("span", label), muted(` ${figures} `), ...(verdict ? [make("span", `verdict ${verdict}`, verdict)] : [])];
    return make("div", "answer", ...heading, make("div", "track", ...(margin ? [beyond()] : []), ...marks));
  });
  const axis = make("div", "axis", ...sides.map(muted));
  if (!margin) return [...tracks, axis];
  const label = make("div", margin.side > 0 ? "margin muted" : "margin muted below", margin.label);
  label.style.width = percent(place(Math.abs(margin.at)));
  return [...tracks, label, axis];
}

function picture(drawn) {
  return make("figure", "", make("figcaption", "", drawn.caption), ...(drawn.counts ? histogram(drawn) : gaps(drawn)));
}

// On a phone a row becomes a card, in which each cell shows its column's name.
function cell(column, className, ...children) {
  const element = make("td", className, ...children);
  element.dataset.column = column;
  return element;
}

function plainTable([header, ...rows]) {
  const line = (row) => make("tr", "", ...row.map((value, i) => cell(i ? header[i] : "", `${i ? "" : "first"} ${breakable(value)}`, text("span", value))));
  const head = make("tr", "", ...header.map((name) => make("th", breakable(name), name)));
  return make("table", "plain", make("thead", "", head), make("tbody", "", ...rows.map(line)));
}

const definitions = (pairs) => make("dl", "", ...pairs.flatMap(([name, value]) => [make("dt", "", name), text("dd", value)]));

// What a row opens to show

function answerBar([answer, [figure, span, probability], interval, isRight]) {
  const track = make("div", "track", placed(isRight ? "bar right" : "bar", 0, probability));
  if (interval.length) track.append(intervalMark(...interval));
  const figures = ` ${isRight ? "✓ right, " : ""}${figure}${span ? ` (${span})` : ""}`;
  return make("div", "answer", text("span", answer || "(empty)"), muted(figures), track);
}

function answerBars(list) {
  const isShown = (entry, rank) => rank < ANSWERS_AT_FIRST || entry[3];
  const others = [...list.entries.filter((entry, rank) => !isShown(entry, rank)).map(answerBar), ...more(list)];
  const folded = make("details", "", make("summary", "muted", "the others"), ...others);
  return [...list.entries.filter(isShown).map(answerBar), ...(others.length ? [folded] : [])];
}

function outputList(list) {
  const line = ([output, share, isCut]) =>
    make("li", "", muted(weight(share)), make("div", "", text("span", output || "(empty)"), ...(isCut ? [" ", tag("cut")] : [])));
  const listed = (entries) => make("ul", "outputs", ...entries.map(line));
  const others = list.entries.slice(OUTPUTS_AT_FIRST);
  const folded = make("details", "", make("summary", "muted", "the others"), listed(others));
  return [listed(list.entries.slice(0, OUTPUTS_AT_FIRST)), ...(others.length ? [folded] : []), ...more(list)];
}

// An output's probability under each of two systems. The bars of one input share a scale.
function shiftList(list, names, largest) {
  const shift = ([output, a, b, grade, isCut]) => {
    const bar = (probability, i) => [
      text("span", names[i]),
      make("div", "track", placed(i ? "bar" : "bar before", 0, probability / largest)),
      make("span", "", probability ? weight(probability) : "0"),
    ];
    const heading = [text("span", output || "(empty)"), " ", muted(`grade ${grade} `), ...(isCut ? [tag("cut")] : [])];
    return make("div", "answer", ...heading, make("div", "shift muted", ...[a, b].flatMap(bar)));
  };
  return [...list.entries.map(shift), ...more(list)];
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
  const notes = (row.notes || []).map((note) => make("p", "warning text", `${note[0].toUpperCase()}${note.slice(1)}.`));
  const parts = [part("In full", definitions([...whole, ...figures]), ...notes)];
  if (row.answers?.entries.length) {
    const estimates = "The bars are estimates. The outputs that were drawn also stand for the unseen ones, so the bars can sum to 1 however much is unseen.";
    parts.push(part("Each answer's probability, with its 95% interval", ...answerBars(row.answers), make("p", "muted", estimates)));
  }
  if (row.samples?.entries.length) {
    const tree = make("details", "tree", make("summary", "muted", "by how they begin"), ...prefixTree(row.samples.entries));
    parts.push(part("The outputs, with their weights", ...outputList(row.samples), tree));
  }
  const shifts = Object.entries({ lost: row.lost, gained: row.gained }).filter(([, list]) => list?.entries.length);
  const largest = Math.max(...shifts.flatMap(([, list]) => list.entries.flatMap(([, a, b]) => [a, b])), Number.MIN_VALUE);
  for (const [change, list] of shifts) {
    parts.push(part(`The outputs that ${change} the most probability`, ...shiftList(list, row.names, largest)));
  }
  if (row.top?.entries.length) {
    const line = ([output, score]) => make("div", "", muted(`${score} `), text("span", output));
    parts.push(part("The best candidates", ...row.top.entries.map(line), ...more(row.top)));
  }
  const wide = make("td", "", make("div", "details", ...parts));
  wide.colSpan = 1 + row.texts.length + row.figures.length;
  return make("tr", "opened", wide);
}

// The table of inputs

const opened = new Map(); // A row stays open, as it was left, through sorting and searching.

// Each text that a search looks in, with the name of its place.
function searched(row) {
  const lists = [["an answer", row.answers], ["an output", row.samples], ["an output", row.lost], ["an output", row.gained], ["a candidate", row.top]];
  return [
    [`the ${data.table.labelName}`, row.label],
    ...row.texts.map((value, i) => [`the ${data.table.texts[i]}`, value]),
    ...lists.flatMap(([place, list]) => (list?.entries || []).map(([value]) => [place, value])),
  ];
}

// Where the search matched, for each word that the closed row does not show.
function hiddenMatches(row) {
  const shown = [row.label, ...row.texts].map(shortened).join("\n");
  return wanted.filter((word) => !word.test(shown)).map((word) => {
    const [place, value] = searched(row).find(([, each]) => word.test(each));
    const match = word.exec(value);
    const [from, to] = [Math.max(match.index - AROUND_A_MATCH, 0), match.index + match[0].length + AROUND_A_MATCH];
    const excerpt = `${from ? "…" : ""}${value.slice(from, to).toWellFormed()}${to < value.length ? "…" : ""}`;
    return make("div", "match", muted(`In ${place}: `), marked("span", excerpt));
  });
}

function nameCell(row) {
  const verdict = row.right === null ? [] : [make("div", row.right ? "good" : "muted", row.right ? "✓ right" : "✗ wrong")];
  const moved = row.moved ? [make("div", "moved", row.moved)] : [];
  const tags = (row.tags || []).map((name) => make("div", "", tag(name)));
  return cell("", "first", make("div", "name", marked("span", shortened(row.label))), ...verdict, ...moved, ...tags);
}

function skippedRow(row) {
  const reason = cell("", "muted", "Skipped: it is blank, or has no outputs.");
  reason.colSpan = row.texts.length + row.figures.length || 1;
  reason.append(...row.texts.filter((value) => value.trim()).flatMap((value) => [" · ", marked("span", shortened(value))]));
  return make("tr", "skipped", nameCell(row), reason);
}

function inputRow(row) {
  if (row.skipped) return [skippedRow(row)];
  const { texts, figures } = data.table;
  const line = make(
    "tr",
    "input",
    nameCell(row),
    ...row.texts.map((value, i) => cell(texts[i], LONG_WORD.test(value) ? "words" : "words whole", marked("div", shortened(value)))),
    ...row.figures.map(([figure, note], i) => cell(figures[i], "figure", make("div", "", figure), muted(note))),
  );
  (line.querySelector(".words") || line.firstChild).append(...hiddenMatches(row));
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

const FILTERS = {
  "All rows": () => true,
  "Likeliest answer is right": (row) => row.right === true,
  "Likeliest answer is wrong": (row) => row.right === false,
  "With a clear gap": (row) => Boolean(row.moved),
  "With a warning or cut outputs": (row) => Boolean(row.tags),
};

// Rows that have no value come last, whichever way a column is sorted.
function sorted(rows, column, sign) {
  const collator = new Intl.Collator(undefined, { numeric: true });
  const keyOf = (row) => [row.label, ...row.texts, ...row.figures.map(([, , value]) => value)][column] ?? null;
  const keyed = rows.map((row) => [keyOf(row), row]);
  keyed.sort(([a], [b]) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
  });
  return keyed.map(([, row]) => row);
}

function inputTable({ labelName, texts, figures, rows }) {
  const [body, search, only, count, next] = [make("tbody"), make("input"), make("select"), make("span", "muted"), make("button")];
  const haystack = new Map(rows.map((row) => [row, searched(row).map(([, value]) => value).join("\n")]));
  // The view is kept in the browser's history, so that Back restores the controls and the table alike.
  const view = { search: "", filter: "All rows", column: null, sign: 1, limit: ROWS_AT_A_TIME, ...history.state };
  let order = view.column === null ? rows : sorted(rows, view.column, view.sign);

  // Returns the first line of each row that is shown.
  function draw() {
    wanted = view.search.split(/\s+/).filter(Boolean).map(patternOf);
    const matching = order.filter((row) => FILTERS[view.filter](row) && wanted.every((word) => word.test(haystack.get(row))));
    const lines = matching.slice(0, view.limit).map(inputRow);
    body.replaceChildren(...lines.flat());
    count.textContent = `${matching.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows match`;
    next.hidden = matching.length <= view.limit;
    headers.forEach((header, column) => (header.ariaSort = column !== view.column ? null : view.sign > 0 ? "ascending" : "descending"));
    history.replaceState(view, "");
    return lines.map(([first]) => first);
  }

  function sortBy(column) {
    Object.assign(view, { column, sign: view.column === column ? -view.sign : 1 });
    order = sorted(rows, column, view.sign);
    draw();
    if (table.getBoundingClientRect().top < 0) table.scrollIntoView();
  }

  function showMore() {
    const [shown, position] = [view.limit, scrollY];
    view.limit += ROWS_AT_A_TIME;
    const firstNew = draw()[shown];
    scrollTo(0, position);
    firstNew.tabIndex = 0;
    firstNew.focus();
  }

  const headers = [labelName, ...texts, ...figures].map((name, column) => {
    const header = make("th", breakable(name), make("button", "", name));
    header.addEventListener("click", () => sortBy(column));
    return header;
  });
  const table = make("table", "inputs", make("thead", "", make("tr", "", ...headers)), body);
  const isOffered = ([name, keeps]) => (name.startsWith("Likeliest") ? rows.some((row) => row.right !== null) : rows.some(keeps));
  only.append(...Object.entries(FILTERS).filter(isOffered).map(([name]) => new Option(name)));
  only.ariaLabel = "Which rows to show";
  only.hidden = only.length === 1;
  search.type = "search";
  search.placeholder = search.ariaLabel = "Search the texts";
  for (const [name, control] of Object.entries({ search, filter: only })) {
    control.autocomplete = "off"; // or the browser would put values back without telling the table
    control.value = view[name];
    control.addEventListener("input", () => {
      view[name] = control.value;
      draw();
    });
  }
  view.filter = only.value ||= "All rows"; // a reloaded page may be of other records
  count.role = "status";
  next.textContent = "Show more";
  next.addEventListener("click", showMore);
  draw();
  const hasIntervals = rows.some((row) => row.figures.some(([, note]) => /\d/.test(note)));
  const hint = `Select a row to open it, and a heading to sort.${hasIntervals ? " Under a figure stands its 95% interval." : ""}`;
  return [make("div", "muted", hint), make("div", "controls", search, only, count), table, make("p", "", next)];
}

const fact = ([name, value]) => make("span", "", muted(`${name} `), text("span", value));
const term = ([name, meaning]) => make("p", "term", make("strong", "", `${name}: `), meaning);
const unsettled = (data.unsettled || []).map((sentence) => make("p", "warning", sentence));
const tableNotes = data.tableNotes?.length ? [make("p", "", data.tableNotes.join(" "))] : [];
const settings = data.settings[0]?.length > 2 ? plainTable(data.settings) : definitions(data.settings);
document.querySelector("main").append(
  make("p", `headline ${data.verdict || ""}`, data.headline),
  ...(data.facts?.length ? [make("p", "facts", ...data.facts.map(fact))] : []),
  ...(data.picture ? [picture(data.picture)] : []),
  ...(data.remarks || []).map((remark) => make("p", "", remark)),
  ...data.warnings.map((warning) => make("p", "warning text", warning)),
  ...(data.ranking ? [section("The runs, by their scores", plainTable(data.ranking.rows), make("p", "muted", data.ranking.note))] : []),
  ...(data.figures.length ? [section("Over all inputs", plainTable(data.figures), ...unsettled)] : []),
  ...(data.groups?.length ? [section("By group", plainTable(data.groups))] : []),
  make(
    "div",
    data.settings[0]?.length > 2 ? "" : "beside",
    section("What was run", make("p", "", data.purpose || "These records came without their settings."), settings),
    ...(Object.keys(data.terms).length ? [section("What the words mean", ...Object.entries(data.terms).map(term))] : []),
  ),
  ...(data.table?.rows.length ? [section(data.tableTitle, ...tableNotes, ...inputTable(data.table))] : []),
);
