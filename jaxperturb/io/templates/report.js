"use strict";
// Names reach the page only through textContent, so markup in them stays text.
const PAGE = 60, BINS = 30;
const byId = id => document.getElementById(id);
const layout = JSON.parse(byId("layout").textContent);
const cards = JSON.parse(byId("cards").textContent).map(([verdict, name, preview, figures, ...cells]) => ({
  verdict, name, preview, figures,
  row: Object.fromEntries(layout.columns.map((column, index) => [column, cells[index]])),
}));
const scores = layout.scores.filter(score => cards.some(card => card.row[score] !== null));
let chosen = [], page = 0;

function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

const address = path => path.split("/").map(encodeURIComponent).join("/");
const count = number => number.toLocaleString("en");
const brief = number => String(Number(number.toPrecision(3)));
const collator = new Intl.Collator("en", { numeric: true });

function tally(key) {
  const counts = new Map();
  for (const card of cards) counts.set(card[key], (counts.get(card[key]) ?? 0) + 1);
  return counts;
}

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

function previewOf(card) {
  const [path, place, length] = card.preview, picture = make("div", "", "preview");
  Object.assign(picture.style, {
    aspectRatio: 2 * layout.aspect,
    backgroundImage: `url("${address(path)}")`,
    backgroundSize: `100% ${100 * length}%`,
    backgroundPositionY: `${100 * place / Math.max(1, length - 1)}%`,
  });
  return picture;
}

function openDetail(card) {
  const close = make("button", "Close"), table = make("table");
  close.onclick = () => byId("detail").close();
  for (const [column, value] of Object.entries(card.row)) {
    if (value !== null) table.insertRow().append(make("th", column), make("td", String(value)));
  }
  const figures = card.figures.map(path => Object.assign(make("img"), { src: address(path), alt: path, title: path }));
  const pictures = figures.length || !card.preview ? figures : [previewOf(card)];
  byId("detail").replaceChildren(close, make("h2", card.row.file), ...pictures, table);
  byId("detail").showModal();
}

function tile(card) {
  const button = make("button", "", "card"), score = byId("score").value;
  if (card.preview) button.append(previewOf(card));
  button.append(make("span", card.verdict, "verdict"));
  button.append(card.row.error ? make("span", card.row.error, "error") : make("span", card.name, "class"));
  if ((card.row[score] ?? null) !== null) button.append(make("span", `${score} ${card.row[score]}`, "score"));
  button.append(make("span", card.row.file.split(/[\\/]/).slice(-2).join("/"), "file"));
  button.title = card.row.file;
  button.onclick = () => openDetail(card);
  return button;
}

function showPage() {
  const first = page * PAGE, shown = chosen.slice(first, first + PAGE);
  byId("gallery").replaceChildren(...shown.map(tile));
  byId("shown").value = shown.length ? `${count(first + 1)}–${count(first + shown.length)} of ${count(chosen.length)}` : "No images";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE >= chosen.length;
}

function showHistogram() {
  const values = chosen.map(card => card.row[byId("score").value] ?? null).filter(value => value !== null);
  values.sort((a, b) => a - b);
  const [low, high] = [values[0], values.at(-1)], bins = Array(BINS).fill(0);
  for (const value of values) bins[Math.min(BINS - 1, Math.floor(BINS * (value - low) / (high - low || 1)))]++;
  byId("histogram").replaceChildren(...bins.map((size, index) => {
    const bar = make("i");
    bar.style.height = size ? `max(2px, ${100 * size / Math.max(...bins)}%)` : 0;
    if (size) bar.title = `${count(size)} from ${brief(low + index * (high - low) / BINS)}`;
    return bar;
  }));
  const median = (values[(values.length - 1) >> 1] + values[values.length >> 1]) / 2;
  const labels = values.length ? [brief(low), `median ${brief(median)} of ${count(values.length)}`, brief(high)] : [];
  [...byId("axis").children].forEach((label, index) => { label.textContent = labels[index] ?? ""; });
}

function refresh() {
  const [verdict, name, score, search] = ["verdict", "class", "score", "search"].map(id => byId(id).value);
  const [least, most] = ["least", "most"].map(id => byId(id).valueAsNumber);
  const inRange = value => (isNaN(least) && isNaN(most)) || (value !== null && !(value < least) && !(value > most));
  chosen = cards.filter(card => (!verdict || card.verdict === verdict) && (!name || card.name === name)
    && inRange(card.row[score]) && card.row.file.toLowerCase().includes(search.toLowerCase()));
  chosen.sort(orders[byId("sort").value]);
  byId("range").firstElementChild.textContent = score;
  page = 0;
  showPage();
  showHistogram();
}

function offer(id, counts, values) {
  byId(id).append(new Option("All", ""));
  for (const value of values) byId(id).append(new Option(`${value} (${count(counts.get(value))})`, value));
}

const verdicts = tally("verdict"), classes = tally("name");
const present = layout.verdicts.filter(verdict => verdicts.has(verdict));
offer("verdict", verdicts, present);
offer("class", classes, [...classes.keys()].filter(Boolean).sort(collator.compare));
byId("sort").append(...Object.keys(orders).map(name => new Option(name)));
byId("score").append(...scores.map(name => new Option(name)));
byId("spread").hidden = byId("range").hidden = !scores.length;
for (const verdict of present) {
  const bar = make("i");
  bar.style.width = `max(2px, ${100 * verdicts.get(verdict) / cards.length}%)`;
  byId("verdicts").append(make("span", verdict), bar, make("span", count(verdicts.get(verdict))));
}
for (const id of ["sort", "verdict", "class", "score"]) byId(id).onchange = refresh;
for (const id of ["least", "most", "search"]) byId(id).oninput = refresh;
byId("controls").onsubmit = event => event.preventDefault();
for (const [id, step] of [["previous", -1], ["next", 1]]) {
  byId(id).onclick = () => {
    page += step;
    showPage();
    if (byId("gallery").getBoundingClientRect().top < 0) byId("controls").previousElementSibling.scrollIntoView();
  };
}
refresh();
