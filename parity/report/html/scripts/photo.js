// One photo, with the reference's results on the left of a slider and the target's on its right.

const MOST_LABELS = 12;
const className = (label) => data.classNames[label] ?? `class ${label}`;

function photoView(photo, name) {
  const [height, width] = photo.size;
  const compared = photo.detections || photo.maps;
  const labels = ["reference", "actual"].flatMap((side) => boxLabels(photo, side));
  const frame = html("div", { class: compared ? "frame split" : "frame", style: `aspect-ratio: ${width} / ${height}` },
    html("img", { class: compared && "muted", src: picture(data.pictures[photo.picture]), alt: name }),
    compared && ["reference", "actual"].map((side) => html("div", { class: `side ${side}` },
      photo.maps && html("img", { src: picture(photo.maps[side]), alt: "" }),
      photo.maps && side === "actual" && html("img", { src: picture(photo.maps.changed), alt: "" }),
      photo.detections && boxes(photo, side))),
    labels.map((label) => label.element));
  const view = html("div", { class: "photo", style: `--width: ${Math.max(16, (28 * width) / height)}rem` }, frame);
  if (!compared) return view;

  const slider = html("input", { type: "range", min: 0, max: 100, value: 50, "aria-label": "Share of the photo that shows the reference" });
  const split = () => {
    frame.style.setProperty("--split", `${slider.value}%`);
    // Labels are shown whole or not at all: two halves would read as a result that neither side has.
    for (const { side, x, element } of labels) element.hidden = (side === "reference") !== x < Number(slider.value);
  };
  const drag = (event) => {
    if (!event.buttons) return;
    const { left, width: shown } = frame.getBoundingClientRect();
    slider.value = (100 * (event.clientX - left)) / shown;
    split();
  };
  slider.addEventListener("input", split);
  for (const kind of ["pointerdown", "pointermove"]) frame.addEventListener(kind, drag);
  split();
  view.append(html("div", { class: "slider" }, "Reference", slider, "Target"));
  return view;
}

/** The target's side shows, dashed, where a lost, moved or reshaped object should have been. */
const ghosted = (found, side) => side === "actual" && ["lost", "moved", "reshaped"].includes(found.change);

function boxes({ detections, size: [height, width] }, side) {
  const shape = ({ corners: [x1, y1, x2, y2], outline }, kind) => svg("g", { class: kind },
    outline && svg("path", { d: outline.map((points) => `M${points.join(" ")}Z`).join("") }),
    svg("rect", { x: Math.min(x1, x2), y: Math.min(y1, y2), width: Math.abs(x2 - x1), height: Math.abs(y2 - y1) }));
  const marks = [...detections].reverse().map((found) => [
    ghosted(found, side) && shape(found.reference, `${found.change} ghost`),
    found[side] && shape(found[side], found.change),
  ]);
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "aria-hidden": true }, marks);
}

/** For the changed boxes if there are any, and few enough not to hide each other; the table has them all. */
function boxLabels({ detections = [], size: [height, width] }, side) {
  const changed = detections.filter((found) => found.change !== "kept");
  const labels = [];
  for (const found of changed.length ? changed : detections) {
    const box = found[side] ?? (ghosted(found, side) && found.reference);
    if (!box || labels.length === MOST_LABELS) continue;
    const [x, y, end] = [width, height, width].map((size, i) => Math.min(95, Math.max(0, (100 * box.corners[i]) / size)));
    if (labels.some((other) => Math.abs(other.x - x) < 17 && Math.abs(other.y - y) < 5)) continue;
    const change = side === "actual" && ["lost", "new", "moved"].includes(found.change) ? `${found.change} ` : "";
    const text = `${change}${className(box.label)}${found[side] ? ` ${box.score.toFixed(2)}` : ""}`;
    const style = `${x > 70 ? `right: ${100 - end}%` : `left: ${x}%`}; top: max(0px, ${y}% - 14px)`;
    labels.push({ side, x, y, element: html("span", { class: `label ${found.change}`, style, "aria-hidden": true }, text) });
  }
  return labels;
}

/** The same results as a table, which is also the key to the colours. */
function photoTable({ detections, classes, maps }) {
  const figures = [["Reference", "figure"], ["Target", "figure"]];
  if (classes) {
    const swatch = (label) => maps && html("i", { class: "swatch", style: `--mark: ${maps.colours[label] ?? "transparent"}` });
    const share = (value) => `${(100 * value).toFixed(1)}%`;
    return table([[maps ? "Share of pixels" : "Class"], ...figures], classes.map(({ label, reference, actual }) =>
      [[swatch(label), className(label)], share(reference), share(actual)]));
  }
  if (!detections) return null;
  const masked = detections.some((found) => found.mask_iou != null);
  return table([["Change"], ["Class"], ...figures, ...(masked ? [["Mask IoU", "figure"]] : [])], detections.map((found) => [
    html("span", { class: "change" }, html("i", { class: `swatch ${found.change}` }), found.change),
    [...new Set([found.reference, found.actual].filter(Boolean).map((box) => className(box.label)))].join(" → "),
    ...[found.reference, found.actual].map((box) => box?.score.toFixed(2) ?? "–"),
    ...(masked ? [found.mask_iou?.toFixed(2) ?? "–"] : []),
  ]));
}
