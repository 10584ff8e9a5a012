"use strict";
const KEYS = "1234567890abcdefghijklmnopqrstuvwxyz";
const byId = (id) => document.getElementById(id);
// `rows` is the whole table. Each of `images` has its `row` in it, an `id`, a `key` and a `guess`.
const { name, header, rows, column, kind, separator, classes: known, images } = JSON.parse(byId("table").textContent);
const figures = [...document.querySelectorAll("figure")];

// The work is kept by image, so it also outlives a page that is written again with more rows.
const storeName = "ssltk:" + location.pathname;
const stored = load();
const labels = new Map(stored.labels);
const classes = [...new Set([...stored.classes, ...known])];
const history = stored.history.filter(([id]) => images.some((image) => image.id === id));
let current = Math.max(images.findIndex((image) => !labels.has(image.id)), 0);
let isKept = true;

function load() {
  const empty = { labels: [], classes: [], history: [] };
  try {
    const found = JSON.parse(localStorage.getItem(storeName)) ?? empty;
    const used = new Set([...known, ...found.labels.flatMap(([, label]) => [label, ...label.split("|")])]);
    return { ...found, classes: found.classes.filter((label) => used.has(label)) };
  } catch {
    return empty;
  }
}

function keep() {
  try {
    localStorage.setItem(storeName, JSON.stringify({ labels: [...labels], classes, history }));
  } catch {
    isKept = false;
  }
}

function assign(id, label) {
  if (label) labels.set(id, label);
  else labels.delete(id);
}

function give(label, advances = true) {
  if (!images.length) return;
  const { id } = images[current];
  history.push([id, labels.get(id) ?? ""]);
  assign(id, label);
  if (label && advances) {
    const next = images.findIndex((image, index) => index > current && !labels.has(image.id));
    current = next >= 0 ? next : Math.min(current + 1, images.length - 1);
  }
  keep();
  show();
}

// Where an image has several classes, a key turns one on or off.
function choose(label) {
  if (!images.length) return;
  if (kind !== "value" && !classes.includes(label)) classes.push(label);
  if (kind !== "labels") return give(label);
  const had = labels.get(images[current].id)?.split("|") ?? [];
  give((had.includes(label) ? had.filter((other) => other !== label) : [...had, label]).join("|"), false);
}

function accept() {
  const label = images.length && (labels.get(images[current].id) ?? images[current].guess);
  if (label) give(label);
}

function undo() {
  if (!history.length) return;
  const [id, label] = history.pop();
  assign(id, label);
  current = images.findIndex((image) => image.id === id);
  keep();
  show();
}

function move(index) {
  current = Math.max(Math.min(index, images.length - 1), 0);
  show();
}

function show() {
  images.forEach((image, index) => {
    const figure = figures[index];
    figure.classList.toggle("done", labels.has(image.id));
    figure.classList.toggle("current", index === current);
    figure.querySelector("b").textContent = labels.get(image.id) ?? (image.guess ? image.guess + "?" : "?");
    figure.querySelector("small").textContent = figure.title = image.key;
  });
  figures[current]?.scrollIntoView({ block: "nearest" });
  byId("classes").replaceChildren(...classes.map(classButton));
  const done = images.filter((image) => labels.has(image.id)).length;
  const warning = isKept ? "" : ". This browser keeps nothing, so save before you leave";
  byId("status").textContent = `${done} of ${images.length} labelled${warning}`;
}

function classButton(label, index) {
  const button = document.createElement("button");
  const key = document.createElement("kbd");
  key.textContent = KEYS[index] ?? "";
  button.append(key, label);
  button.onclick = () => choose(label);
  return button;
}

// The rule of commands/spreadsheets.py: a spreadsheet must not take a name for a formula.
function asText(cell) {
  return /^([\t\r\n]|\s*[=+\-@])/.test(cell) && !/^-\d+(\.\d+)?$/.test(cell) ? "'" + cell : cell;
}

function save() {
  const filled = rows.map((cells) => [...cells]);
  for (const { id, row } of images) filled[row][column] = asText(labels.get(id) ?? "");
  const quoted = (cell) => (/["\r\n]/.test(cell) || cell.includes(separator) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = [header, ...filled].map((cells) => cells.map(quoted).join(separator) + "\r\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(lines, { type: "text/csv;charset=utf-8" }));
  link.download = name;
  link.click();
}

const actions = {
  Enter: accept,
  Backspace: undo,
  Delete: () => give(""),
  ArrowLeft: () => move(current - 1),
  ArrowRight: () => move(current + 1),
  "+": () => byId("name").focus(),
};

document.onkeydown = (event) => {
  if (event.target === byId("name")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  if (event.key === "Enter" && event.target !== document.body) return;
  const label = event.key.length === 1 && classes[KEYS.indexOf(event.key.toLowerCase())];
  const withControl = event.ctrlKey || event.metaKey || event.altKey;
  const action = withControl ? { z: undo, s: save }[event.key] : label ? () => choose(label) : actions[event.key];
  if (action) {
    event.preventDefault();
    action();
  }
};
byId("add").onsubmit = (event) => {
  event.preventDefault();
  const label = byId("name").value.normalize("NFC").trim();
  byId("name").value = "";
  document.activeElement.blur();
  if (label) choose(label);
};
// A button that was clicked would keep the focus, and take the next Enter.
document.onclick = (event) => event.detail && event.target.closest("button")?.blur();
byId("undo").onclick = undo;
byId("save").onclick = save;
figures.forEach((figure, index) => (figure.onclick = () => move(index)));
keep();
show();
