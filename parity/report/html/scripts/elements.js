// Making elements and writing figures. The scripts are joined into one module, in the order that page.py gives.
// Data enters the page only as text nodes and attribute values, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);

/** Children may be nested lists; those that are null, undefined, false or "" are left out. */
function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  return fill(element, children);
}

const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Each column is a heading and a class; each row has a cell for every column. */
function table(columns, rows) {
  const row = (tag, cells) => html("tr", {}, cells.map((cell, i) => html(tag, { class: columns[i][1] }, cell)));
  return html("table", {}, row("th", columns.map(([heading]) => heading)), rows.map((cells) => row("td", cells)));
}

const picture = (base64) => `data:image/${base64.startsWith("/9j/") ? "jpeg" : "png"};base64,${base64}`;
const count = (value) => value.toLocaleString("en");
const largest = (values) => values.reduce((most, value) => (value > most ? value : most), -Infinity);
const smallest = (values) => -largest(values.map((value) => -value));

function number(value, digits = 3) {
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e6)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
  return String(Number(value.toPrecision(digits)));
}

function percent(share) {
  if (share == null) return "";
  const value = 100 * share;
  if (value >= 100 && value < 1e6) return `${count(Math.round(value))}%`;
  return `${value && value < 0.01 ? value.toExponential(1).replace(".0e", "e") : number(value)}%`;
}
