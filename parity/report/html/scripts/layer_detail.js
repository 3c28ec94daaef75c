// One layer, close up.

const layerTag = (layer) =>
  (layer.culprit || layer.wrong) && html("span", { class: "tag" }, layer.culprit ? "culprit" : "wrong") || null;

/** `link` makes a link to a layer. */
function layerDetail(layer, layers, link) {
  const detail = layer.detail;
  const figures = [
    layer.accumulated != null && `accumulated error ${percent(layer.accumulated)}`,
    layer.isolated != null && `isolated ${percent(layer.isolated)}${layer.limit ? ` (limit ${percent(layer.limit)})` : ""}`,
    layer.impact != null && `impact ${percent(layer.impact)}`,
    layer.nonfinite && `${count(layer.nonfinite)} values NaN or infinite`,
  ];
  const about = [layer.op, layer.module, layer.precision && `ran in ${layer.precision}`, ...figures];
  const links = (some) => some.length > 0 && some.slice(0, 12).map(link).concat(some.length > 12 ? `and ${some.length - 12} more` : []);
  const facts = [
    ["Fed by", links(layers.filter((other) => layer.inputs.includes(other.at)))],
    ["Feeds", links(layers.filter((other) => other.inputs.includes(layer.at)))],
    ["Fused into", layer.fused],
    ["Shown on", detail && `${detail.image}, shape ${detail.shape.join(" × ") || "scalar"}`],
    ["Dump", layer.dump && html("code", {}, layer.dump)],
  ];
  return [
    html("h3", {}, html("code", {}, layer.name), layerTag(layer)),
    html("p", { class: "note" }, about.filter(Boolean).join(" · ")),
    layer.drowned && html("p", { class: "fail" }, drownedText(detail, layer.drowned)),
    detail && html("div", { class: "panels" }, layer.drowned ? channelSizes(detail, layer.drowned) : histograms(detail), detail.worst.length
      ? [channelErrors(detail, layer.drowned), heatMap(detail), worstElements(detail)]
      : figure("Error", `none: both sides are identical on this ${data.noun}`)),
    html("dl", {}, facts.filter(([, value]) => value).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
    !layer.dump && html("p", { class: "note" }, "Its values were not saved. --dump-layers dumps every layer."),
  ];
}

function histograms({ span: [low, high], reference_counts: wanted, actual_counts: got, clip, step }) {
  // A range far wider than the values would squeeze them into a sliver; then only the caption gives it.
  const near = (clip ?? []).filter((end) => end > low - 3 * (high - low) && end < high + 3 * (high - low));
  const x = linear(Math.min(low, ...near), Math.max(high, ...near));
  const y = logarithmic([0.5, ...wanted, ...got], (value) => (value < 1 ? "" : value < 1e6 ? count(value) : `${value / 1e6}M`));
  const edge = (bin) => low + ((high - low) * bin) / wanted.length;
  const spans = (frame, counts) => counts.map((n, bin) => [frame.x(edge(bin)), frame.x(edge(bin + 1)), frame.y(n)]);
  const range = clip && key("limit", `range ${number(clip[0])} to ${number(clip[1])}${step ? `, step ${number(step)}` : ""}`);
  return figure("Values", [key("area", "reference"), key("line", "target"), range],
    plot({ title: "Histograms of both sides", height: 150, x, y }, (frame) => [
      columns(frame, "area", spans(frame, wanted)),
      columns(frame, "line", spans(frame, got)),
      near.map((end) => upright(frame, frame.x(end), "limit")),
    ]));
}

function drownedText({ channels, shape, step }, drowned) {
  const whole = channels.length === shape[1];
  return `${drowned.length} of ${whole ? "its" : "the"} ${channels.length} channels${whole ? "" : " drawn"} are smaller than one step of ` +
    `the scale (${number(step)}), and lose most of their signal. The larger channels hide this in the figures above.`;
}

const channelAxis = (shape) => linear(-1, shape[1], (index) => (Number.isInteger(index) ? String(index) : ""));

function channelSizes({ channels, shape, step }, drowned) {
  const y = logarithmic([step / 10, ...channels.map(([, , signal]) => signal)], number);
  const caption = ["RMS of the reference", key("limit", `one step, ${number(step)}`)];
  return figure("Size by channel", caption, plot({ title: "Size by channel", height: 150, x: channelAxis(shape), y }, (frame) => [
    across(frame, frame.y(step), "limit"),
    [false, true].map((lost) => dots(channels.filter(([index]) => drowned.includes(index) === lost)
      .map(([index, , signal]) => [frame.x(index), frame.y(signal)]), 5, lost ? "fail" : "")),
  ]));
}

function channelErrors({ channels, shape }, drowned) {
  if (channels.length < 2) return null;
  const shares = channels.map(([, error, signal]) => (error > 0 ? Math.min(1, error / signal) : 0));
  const [channel, error] = channels.reduce((worst, other) => (other[1] > worst[1] ? other : worst));
  const size = { title: "Error by channel", height: 150, x: channelAxis(shape), y: linear(0, largest(shares), percent) };
  const caption = `as a share of its signal${error && !drowned ? `; the largest error is in channel ${channel}` : ""}`;
  return figure("Error by channel", caption, plot(size, (frame) => stems(
    frame, channels.map(([index], i) => [frame.x(index), frame.y(shares[i])]),
    Math.min(16, Math.max(1, (0.7 * (frame.right - frame.left)) / channels.length)))));
}

function heatMap({ heat, shape }) {
  if (!heat) return null;
  const [rows, cells] = shape.slice(-2);
  const caption = [`${rows} × ${cells}; from 0 `, html("i", { class: "ramp" }), ` to ${number(heat.peak)}`];
  const style = `aspect-ratio: ${Math.min(3, Math.max(0.5, cells / rows))}`;
  return figure("Error by place", caption, html("img", { class: "heat", src: picture(heat.picture), alt: "Heat map of the error", style }));
}

function worstElements({ worst }) {
  const rows = worst.map(({ index, reference, actual }) => [`[${index.join(", ")}]`, number(reference, 7), number(actual, 7)]);
  return figure("Worst elements", "", table([["Index"], ["Reference", "figure"], ["Target", "figure"]], rows));
}
