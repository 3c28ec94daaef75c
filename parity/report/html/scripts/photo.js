// One photo, with the target's results on the left of a divider and the reference's on its right.
// So the slider's end that says "Target" shows the target's alone.

const MOST_LABELS = 12;
const SIDES = { actual: "Target", reference: "Reference" };
const className = (label) => data.classNames[label] ?? `class ${label}`;

/** Returns the element, and `highlight`, which picks out one detection, or none. */
function photoView(photo, name) {
  const [height, width] = photo.size;
  const compared = photo.detections || photo.maps;
  const titles = Object.entries(SIDES).map(([side, title]) => html("span", { class: `title ${side}` }, title));
  const labels = Object.keys(SIDES).flatMap((side) => boxLabels(photo, side));
  const picked = html("div", { class: "side picked" });
  const frame = html("div", { class: compared ? "frame split" : "frame", style: `aspect-ratio: ${width} / ${height}` },
    html("img", { class: compared && "muted", src: picture(data.pictures[photo.picture]), alt: name }),
    compared && [Object.keys(SIDES).map((side) => html("div", { class: `side ${side}` },
      photo.maps && html("img", { src: picture(photo.maps[side]), alt: "" }),
      photo.maps && side === "actual" && html("img", { src: picture(photo.maps.changed), alt: "" }),
      photo.detections && boxes(photo, photo.detections, side))), picked, titles],
    labels.map((label) => label.element));
  const element = html("div", { class: "photo", style: `--width: ${Math.max(16, (28 * width) / height)}rem` }, frame);
  const highlight = (found) => {
    frame.classList.toggle("picking", Boolean(found));
    fill(picked, found && boxes(photo, [found], "actual"));
  };
  if (!compared) return { element, highlight };

  const slider = html("input", { type: "range", min: 0, max: 100, value: 50, "aria-label": "Share of the photo that shows the target" });
  const split = () => {
    const share = Number(slider.value);
    frame.style.setProperty("--split", `${share}%`);
    [titles[0].hidden, titles[1].hidden] = [share < 15, share > 85];
    // Labels are shown whole or not at all: two halves would read as a result that neither side has.
    for (const label of labels) label.element.hidden = (label.side === "actual") !== label.x < share;
    hideCovering([...titles, ...labels.map((label) => label.element)]);
  };
  const drag = (event) => {
    if (!event.buttons) return;
    const { left, width: shown } = frame.getBoundingClientRect();
    slider.value = (100 * (event.clientX - left)) / shown;
    split();
  };
  slider.addEventListener("input", split);
  for (const kind of ["pointerdown", "pointermove"]) frame.addEventListener(kind, drag);
  new ResizeObserver(split).observe(frame);
  element.append(html("div", { class: "slider" }, "Reference", slider, "Target"));
  return { element, highlight };
}

/** Hide each element that would cover an earlier one. */
function hideCovering(elements) {
  const taken = [];
  for (const [element, a] of elements.filter((one) => !one.hidden).map((one) => [one, one.getBoundingClientRect()])) {
    element.hidden = taken.some((b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom);
    if (!element.hidden) taken.push(a);
  }
}

/** The target's side shows, dashed, where a lost, moved or reshaped object should have been. */
const ghosted = (found, side) => side === "actual" && ["lost", "moved", "reshaped"].includes(found.change);

function boxes({ size: [height, width], skeleton = [] }, detections, side) {
  const shape = ({ corners: [x1, y1, x2, y2], outline, angle, keypoints }, kind) => svg("g", { class: kind },
    outline && svg("path", { d: outline.map((points) => `M${points.join(" ")}Z`).join("") }),
    svg("rect", {
      x: Math.min(x1, x2), y: Math.min(y1, y2), width: Math.abs(x2 - x1), height: Math.abs(y2 - y1),
      transform: angle ? `rotate(${(180 * angle) / Math.PI} ${(x1 + x2) / 2} ${(y1 + y2) / 2})` : null,
    }),
    keypoints && pose(keypoints, skeleton));
  const marks = [...detections].reverse().map((found) => [
    ghosted(found, side) && shape(found.reference, `${found.change} ghost`),
    found[side] && shape(found[side], found.change),
  ]);
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "aria-hidden": true }, marks);
}

/** The visible key points, and the limbs between them. */
function pose(keypoints, skeleton) {
  const seen = keypoints.map(([x, y, visibility]) => visibility >= 0.5 && x != null && y != null && `${x} ${y}`);
  const limbs = skeleton.filter(([a, b]) => seen[a] && seen[b]).map(([a, b]) => `M${seen[a]}L${seen[b]}`);
  return [path("limbs", limbs), path("joints", seen.filter(Boolean).map((point) => `M${point}h0`))];
}

/** For the changed boxes if there are any; the table has them all. */
function boxLabels({ detections = [], size: [height, width] }, side) {
  const changed = detections.filter((found) => found.change !== "kept");
  const labels = [];
  for (const found of changed.length ? changed : detections) {
    const box = found[side] ?? (ghosted(found, side) && found.reference);
    if (!box || labels.length === MOST_LABELS) continue;
    const [x, y, end] = [width, height, width].map((size, i) => Math.min(95, Math.max(0, (100 * box.corners[i]) / size)));
    const change = side === "actual" && ["lost", "new", "moved"].includes(found.change) ? `${found.change} ` : "";
    const text = `${change}${className(box.label)}${found[side] ? ` ${box.score.toFixed(2)}` : ""}`;
    const style = `${x > 70 ? `right: ${100 - end}%` : `left: ${x}%`}; top: max(0px, ${y}% - 14px)`;
    labels.push({ side, x, element: html("span", { class: `label ${found.change}`, style, "aria-hidden": true }, text) });
  }
  return labels;
}

/** The same results as a table, which is also the key to the colours. A row picks out its box on the photo. */
function photoTable({ detections, classes, maps }, highlight) {
  const figures = [["Reference", "figure"], ["Target", "figure"]];
  if (classes) {
    const swatch = (label) => maps && html("i", { class: "swatch", style: `--mark: ${maps.colours[label] ?? "transparent"}` });
    const share = (value) => `${(100 * value).toFixed(1)}%`;
    return table([[maps ? "Share of pixels" : "Class"], ...figures], classes.map(({ label, reference, actual }) =>
      [[swatch(label), className(label)], share(reference), share(actual)]));
  }
  if (!detections) return null;
  const likeness = [["mask_iou", "Mask IoU"], ["oks", "OKS"]].filter(([field]) => detections.some((found) => found[field] != null));
  const rows = table([["Change"], ["Class"], ...figures, ...likeness.map(([, title]) => [title, "figure"])], detections.map((found) => [
    html("span", { class: "change" }, html("i", { class: `swatch ${found.change}` }), found.change),
    [...new Set([found.reference, found.actual].filter(Boolean).map((box) => className(box.label)))].join(" → "),
    ...[found.reference, found.actual].map((box) => box?.score.toFixed(2) ?? "–"),
    ...likeness.map(([field]) => found[field]?.toFixed(2) ?? "–"),
  ]));
  detections.forEach((found, i) => {
    const row = rows.rows[i + 1];
    row.tabIndex = 0;
    for (const kind of ["pointerenter", "focus"]) row.addEventListener(kind, () => highlight(found));
    for (const kind of ["pointerleave", "blur"]) row.addEventListener(kind, () => highlight(null));
  });
  return rows;
}
