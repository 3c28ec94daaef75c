// Plots in plain SVG, drawn at the width that they really have so that their text keeps its size.

const MARGIN = { left: 52, right: 8, top: 8 };

/** An axis: `place` takes a value to 0..1, and `ticks` gives about so many round values. */
function linear(low, high, label = number) {
  const span = high - low || 1;
  const ticks = (wanted) => {
    const power = 10 ** Math.floor(Math.log10(span / wanted));
    const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => span / size <= wanted + 0.5) ?? span;
    const first = Math.ceil(low / step);
    return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, i) => (first + i) * step);
  };
  return { place: (value) => (value - low) / span, ticks, label };
}

/** Whole decades around the positive values, at most `most`. Anything lower lies on the floor. */
function logarithmic(values, label, most = 8) {
  const positive = values.filter((value) => value > 0);
  const high = positive.length ? Math.ceil(Math.log10(largest(positive))) : 0;
  const low = Math.min(high - 1, Math.max(high - most, Math.floor(Math.log10(smallest([1, ...positive])))));
  const ticks = (wanted) => {
    const step = Math.ceil((high - low) / wanted);
    return Array.from({ length: Math.floor((high - low) / step) + 1 }, (_, i) => 10 ** (high - i * step));
  };
  return { place: (value) => (value > 0 ? Math.min(1, Math.max(0, (Math.log10(value) - low) / (high - low))) : 0), ticks, label };
}

/** `draw` gets the frame, whose `x` and `y` take values to pixels, and returns the marks. */
function plot({ title, height, x, y, xLabels = true }, draw) {
  const host = html("div", { class: "plot", role: "img", "aria-label": title, style: `height: ${height}px` });
  let drawnAt = 0;
  new ResizeObserver(([{ contentRect: { width } }]) => {
    if (!width || width === drawnAt) return;
    drawnAt = width;
    const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - (xLabels ? 20 : 6)];
    const frame = {
      left, right, top, bottom,
      x: (value) => +(left + x.place(value) * (right - left)).toFixed(1),
      y: (value) => +(bottom - y.place(value) * (bottom - top)).toFixed(1),
    };
    const grid = y.ticks(Math.max(2, Math.floor((bottom - top) / 30))).map((value) => [
      across(frame, frame.y(value), "axis"),
      svg("text", { x: left - 8, y: frame.y(value) + 4, "text-anchor": "end" }, y.label(value)),
    ]);
    const labels = xLabels && x.ticks(Math.max(2, Math.floor(width / 110))).map((value) =>
      svg("text", { x: frame.x(value), y: height - 4, "text-anchor": "middle" }, x.label(value)));
    fill(host, svg("svg", { width, height }, grid, across(frame, bottom, "axis"), labels, draw(frame)));
  }).observe(host);
  return host;
}

const across = (frame, y, kind) => svg("line", { class: kind, x1: frame.left, x2: frame.right, y1: y, y2: y });
const upright = (frame, x, kind) => svg("line", { class: kind, x1: x, x2: x, y1: frame.top, y2: frame.bottom });

// Each kind of mark is one path however many points it has, which keeps thousands of layers quick.
const path = (kind, steps, width) => svg("path", { class: kind, d: steps.join("") || null, "stroke-width": width });
const line = (points) => path("line", points.map(([x, y], i) => `${i ? "L" : "M"}${x} ${y}`));
const dots = (points, size, tone = "") => path(`dots ${tone}`, points.map(([x, y]) => `M${x} ${y}h0`), size);
const stems = (frame, points, width, tone = "") =>
  path(`stems ${tone}`, points.map(([x, y]) => `M${x} ${frame.bottom}V${y}`), width);

/** Touching columns, each a left edge, a right edge and a top. */
const columns = (frame, kind, spans) => path(kind, spans.map(([left, right, top], i) =>
  `${i ? "L" : `M${left} ${frame.bottom}L`}${left} ${top}H${right}${i + 1 < spans.length ? "" : `V${frame.bottom}`}`));

/** Text beside a point, on the side that has room. */
function tagAt(frame, x, y, text, tone) {
  const before = x > (frame.left + frame.right) / 2;
  const room = Math.floor((before ? x - frame.left : frame.right - x) / 7);
  const shown = text.length > room ? `…${text.slice(-room)}` : text;
  return svg("text", { class: tone, x: x + (before ? -8 : 8), y, "text-anchor": before ? "end" : "start" }, shown);
}

const key = (kind, text) => html("span", { class: "keyed" }, html("i", { class: `key ${kind}` }), text);
const figure = (title, caption, content) =>
  html("figure", {}, html("figcaption", {}, html("b", {}, title), " ", caption), content);
