"use strict";
// The report's gallery and histogram, built from the JSON that report.py puts into the page.
// Names reach the page only through textContent, so markup in them stays text.
const PAGE_SIZE = 60;
const BINS = 30;
const byId = id => document.getElementById(id);
const layout = JSON.parse(byId("layout").textContent);
// One card for each image. `name` is its class, and `row` its row of results.csv.
const cards = JSON.parse(byId("cards").textContent).map(([verdict, name, caption, preview, figures, ...cells]) => ({
  verdict, name, caption, preview, figures,
  row: Object.fromEntries(layout.columns.map((column, index) => [column, cells[index]])),
}));
const meanings = new Map(layout.scores);
const CONTROLS = ["sort", "verdict", "class", "score", "least", "most", "search"];
const scores = [...meanings.keys()].filter(score => cards.some(card => card.row[score] !== null));
let chosen = []; // the cards that pass the filters, in the order that is shown
let page = 0;
let opened = 0; // the index in `chosen` of the card in the dialog

function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

const toUrl = path => path.split("/").map(encodeURIComponent).join("/");
const withCommas = number => number.toLocaleString("en");
const threeDigits = number => String(Number(number.toPrecision(3)));
const cellText = value => typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(4))) : String(value);
const collator = new Intl.Collator("en", { numeric: true });

// Counts the cards that have each value of this field.
function tally(key) {
  const counts = new Map();
  for (const card of cards) counts.set(card[key], (counts.get(card[key]) ?? 0) + 1);
  return counts;
}

// Returns a comparison by the chosen score. Cards without that score come last.
function byScore(sign) {
  return (a, b) => {
    const [x, y] = [a, b].map(card => card.row[byId("score").value]);
    return (x === null) - (y === null) || sign * (x - y);
  };
}

const orders = {
  "Failures first": (a, b) => layout.verdicts.indexOf(a.verdict) - layout.verdicts.indexOf(b.verdict),
  "As in the input": () => 0,
  "By class": (a, b) => !a.name - !b.name || collator.compare(a.name, b.name),
  ...(scores.length ? { "Lowest score first": byScore(1), "Highest score first": byScore(-1) } : {}),
};

// Previews are stacked in strips, so the strip is shifted to show this card's.
function previewOf(card) {
  const [path, position, length] = card.preview;
  const picture = make("div", "", "preview");
  Object.assign(picture.style, {
    aspectRatio: 2 * layout.aspect,
    backgroundImage: `url("${toUrl(path)}")`,
    backgroundSize: `100% ${100 * length}%`,
    backgroundPositionY: `${100 * position / Math.max(1, length - 1)}%`,
  });
  return picture;
}

// A figure is a row of panels. Each is shown through its own window, so that they can wrap.
function panelsOf(path) {
  const panels = make("div", "", "panels");
  const figure = new Image();
  figure.onload = () => {
    for (let left = 0; left + layout.pitch <= figure.naturalWidth; left += layout.pitch) {
      const panel = Object.assign(make("img"), { src: figure.src, alt: path, width: layout.pitch, height: figure.naturalHeight });
      panel.style.objectPosition = `${-left}px 0`;
      panels.append(panel);
    }
  };
  figure.src = toUrl(path);
  return panels;
}

function picturesOf(card) {
  if (!card.figures.length) {
    const why = layout.drawsFigures
      ? `This is only a preview: large pictures were drawn for the first ${withCommas(layout.figures)} image(s). Raise the setting "figures" for more.`
      : "This command draws only previews.";
    return card.preview ? [previewOf(card), make("p", why, "faint")] : [];
  }
  const pictures = [];
  const links = make("p", "", "links");
  for (const path of card.figures) {
    const name = path.split("/").at(-1);
    if (name === "figure.png") pictures.push(panelsOf(path));
    if (["loss.png", "sweep.png"].includes(name)) {
      pictures.push(make("div", "", "wide"));
      pictures.at(-1).append(Object.assign(make("img"), { src: toUrl(path), alt: path }));
    }
    links.append(Object.assign(make("a", name), { href: toUrl(path) }), " ");
  }
  return [...pictures, links];
}

function openDetail(index) {
  const card = chosen[index];
  const numbers = make("dl", "", "numbers");
  if (!card) return;
  opened = index;
  for (const [column, value] of Object.entries(card.row)) {
    if (value === null || value === "" || ["file", "name", "id", "status", "note"].includes(column)) continue;
    const pair = Object.assign(make("div"), { title: meanings.get(column) ?? "" });
    pair.append(make("dt", column.replaceAll("_", " ")), make("dd", cellText(value)));
    numbers.append(pair);
  }
  const outcome = make("p", [card.verdict, card.caption, card.row.note].filter(Boolean).join(" · "));
  byId("opened").replaceChildren(make("h2", card.row.file), outcome, numbers, ...picturesOf(card));
  byId("place").value = `${withCommas(index + 1)} of ${withCommas(chosen.length)}`;
  byId("earlier").disabled = index === 0;
  byId("later").disabled = index === chosen.length - 1;
  if (page !== Math.floor(index / PAGE_SIZE)) {
    page = Math.floor(index / PAGE_SIZE);
    showPage();
  }
  if (!byId("detail").open) byId("detail").showModal();
}

function tile(card, index) {
  const button = make("button", "", "card");
  const score = byId("score").value;
  if (card.preview) button.append(previewOf(card));
  button.append(make("span", card.verdict, "verdict"));
  button.append(card.row.error ? make("span", card.row.error, "error") : make("span", card.caption || card.name, "caption"));
  if ((card.row[score] ?? null) !== null) button.append(make("span", `${score} ${cellText(card.row[score])}`, "score"));
  button.append(make("span", card.row.file.split(/[\\/]/).slice(-2).join("/"), "file"));
  button.title = card.row.file;
  button.onclick = () => openDetail(page * PAGE_SIZE + index);
  return button;
}

function showPage() {
  const first = page * PAGE_SIZE;
  const visible = chosen.slice(first, first + PAGE_SIZE);
  byId("gallery").replaceChildren(...visible.map(tile));
  byId("shown").value = visible.length ? `${withCommas(first + 1)}–${withCommas(first + visible.length)} of ${withCommas(chosen.length)}` : "No images";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE_SIZE >= chosen.length;
  // The address holds the controls, so that Back and a reload show the same gallery.
  const state = new URLSearchParams([...CONTROLS.map(id => [id, byId(id).value]), ["page", page]]);
  history.replaceState(null, "", `#${state}`);
}

function showHistogram() {
  const values = chosen.map(card => card.row[byId("score").value] ?? null).filter(value => value !== null);
  values.sort((a, b) => a - b);
  const [low, high] = [values[0], values.at(-1)];
  const bins = Array(BINS).fill(0);
  for (const value of values) bins[Math.min(BINS - 1, Math.floor(BINS * (value - low) / (high - low || 1)))]++;
  byId("histogram").replaceChildren(...bins.map((size, index) => {
    const bar = make("i");
    bar.style.height = size ? `max(2px, ${100 * size / Math.max(...bins)}%)` : 0;
    if (size) bar.title = `${withCommas(size)} from ${threeDigits(low + index * (high - low) / BINS)}`;
    return bar;
  }));
  const middle = (values.length - 1) / 2;
  const median = (values[Math.floor(middle)] + values[Math.ceil(middle)]) / 2;
  const labels = values.length ? [threeDigits(low), `median ${threeDigits(median)} of ${withCommas(values.length)}`, threeDigits(high)] : [];
  [...byId("axis").children].forEach((label, index) => { label.textContent = labels[index] ?? ""; });
}

// Applies the filters and the order, and redraws.
function refresh(firstPage = 0) {
  const [verdict, name, score, search] = ["verdict", "class", "score", "search"].map(id => byId(id).value);
  const [least, most] = ["least", "most"].map(id => byId(id).valueAsNumber);
  // An empty bound is NaN, and every comparison with it is false.
  const inRange = value => (isNaN(least) && isNaN(most)) || (value !== null && !(value < least) && !(value > most));
  chosen = cards.filter(card => (!verdict || card.verdict === verdict) && (!name || card.name === name)
    && inRange(card.row[score]) && card.row.file.toLowerCase().includes(search.toLowerCase()));
  chosen.sort(orders[byId("sort").value]);
  byId("range").firstElementChild.textContent = score;
  byId("meaning").textContent = meanings.get(score) ?? "";
  page = Math.max(0, Math.min(firstPage, Math.ceil(chosen.length / PAGE_SIZE) - 1));
  showPage();
  showHistogram();
}

// Fills a filter's menu with these values and their counts.
function offer(id, counts, values) {
  byId(id).append(new Option("All", ""));
  for (const value of values) byId(id).append(new Option(`${value} (${withCommas(counts.get(value))})`, value));
}

const verdicts = tally("verdict");
const classes = tally("name");
const present = layout.verdicts.filter(verdict => verdicts.has(verdict));
offer("verdict", verdicts, present);
offer("class", classes, [...classes.keys()].filter(Boolean).sort(collator.compare));
byId("sort").append(...Object.keys(orders).map(name => new Option(name)));
byId("score").append(...scores.map(name => new Option(name)));
byId("spread").hidden = byId("range").hidden = !scores.length;
for (const verdict of present) {
  const bar = make("i");
  bar.style.width = `max(2px, ${100 * verdicts.get(verdict) / cards.length}%)`;
  byId("verdicts").append(make("span", verdict), bar, make("span", withCommas(verdicts.get(verdict))));
}
for (const id of ["sort", "verdict", "class", "score"]) byId(id).onchange = () => refresh();
for (const id of ["least", "most", "search"]) byId(id).oninput = () => refresh();
byId("controls").onsubmit = event => event.preventDefault();
for (const [id, step] of [["previous", -1], ["next", 1]]) {
  byId(id).onclick = () => {
    page += step;
    showPage();
    if (byId("gallery").getBoundingClientRect().top < 0) byId("controls").previousElementSibling.scrollIntoView();
  };
}
byId("earlier").onclick = () => openDetail(opened - 1);
byId("later").onclick = () => openDetail(opened + 1);
byId("close").onclick = () => byId("detail").close();
document.onkeydown = event => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && byId("detail").open && !event.altKey) openDetail(opened + step);
};

// Sets the controls from the page's address.
function restore() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const control of CONTROLS.map(byId)) {
    if (state.has(control.id)) control.value = state.get(control.id);
    if (control.selectedIndex < 0) control.selectedIndex = 0;
  }
  refresh(Number(state.get("page")) || 0);
}

window.onpageshow = window.onhashchange = restore;
restore();
