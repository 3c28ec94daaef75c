// Accumulated error, isolated error and impact along the network.

/** Returns the element, and `mark`, which shows the chosen layer. `first` is the most suspect. */
function layerChart(layers, total, first, choose) {
  const x = linear(-0.5, total - 0.5, (place) => (Number.isInteger(place) ? count(place) : ""));
  const having = (field) => layers.filter((layer) => layer[field] != null);
  const values = (field) => having(field).map((layer) => layer[field]);
  const points = (frame, some, field) =>
    some.filter((layer) => layer[field] != null).map((layer) => [frame.x(layer.at), frame.y(layer[field])]);
  const pitch = (frame) => (frame.right - frame.left) / total;
  const culprits = layers.filter((layer) => layer.culprit);
  const faulty = layers.filter((layer) => layer.culprit || layer.wrong);

  const rows = [
    {
      field: "accumulated", title: "Accumulated error", caption: "with that of earlier layers, as a share of the signal",
      y: logarithmic(values("accumulated"), percent),
      draw: (frame) => line(points(frame, layers, "accumulated")),
    },
    {
      field: "isolated", title: "Isolated error",
      caption: ["the layer's own", values("limit").length > 0 && key("area", "what its precision explains")],
      y: logarithmic([...values("isolated"), ...values("limit").map((limit) => Math.min(limit, 1))], percent, 5),
      draw: (frame) => [
        columns(frame, "area", having("limit").map(({ at, limit }) => [frame.x(at - 0.5), frame.x(at + 0.5), frame.y(limit)])),
        dots(points(frame, layers, "isolated"), Math.min(5, Math.max(2, pitch(frame)))),
      ],
    },
    {
      field: "impact", title: "Impact", caption: "its share of the change in the results, emulated",
      y: linear(0, largest([0, ...values("impact")]), percent),
      draw: (frame) => [[layers], [culprits, "fail"]].map(([some, tone]) =>
        stems(frame, points(frame, some, "impact"), Math.min(8, Math.max(1.5, pitch(frame) - 1)), tone)),
    },
  ].filter((row) => values(row.field).length);

  let chosen;
  const cursors = new Map();
  const mark = (layer) => {
    chosen = layer;
    for (const { frame, cursor } of cursors.values()) {
      fill(cursor, layer && upright(frame, frame.x(layer.at), "cursor"));
    }
  };
  const figures = rows.map((row, index) => {
    const last = index === rows.length - 1;
    if (!last && !values(row.field).some(Boolean)) return figure(row.title, "is zero throughout");
    const size = { title: `${row.title} by layer`, height: last ? 120 : 106, x, y: row.y, xLabels: last };
    return figure(row.title, row.caption, plot(size, (frame) => {
      const cursor = svg("g", {}, chosen && upright(frame, frame.x(chosen.at), "cursor"));
      cursors.set(row, { frame, cursor });
      return [
        row.draw(frame), cursor,
        culprits.map((layer) => upright(frame, frame.x(layer.at), "fail")),
        dots(points(frame, faulty, row.field), 8, "fail"),
        last && first.culprit && tagAt(frame, frame.x(first.at), frame.top + 14, first.name, "fail"),
      ];
    }));
  });

  const readout = html("p", { class: "note readout" }, "Layers in running order");
  const under = (event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    const at = ((event.clientX - left - MARGIN.left) / (width - MARGIN.left - MARGIN.right)) * total - 0.5;
    return layers.reduce((near, layer) => (Math.abs(layer.at - at) < Math.abs(near.at - at) ? layer : near));
  };
  const step = (event) => {
    const next = layers[layers.indexOf(chosen) + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
    if (next) choose(next, true);
  };
  const element = html("div", {
    class: "along", tabindex: 0, role: "group", "aria-label": "Errors by layer. The arrow keys choose a layer.",
    onclick: (event) => choose(under(event)),
    onkeydown: step,
    onpointermove: (event) => fill(readout, under(event).name),
    onpointerleave: () => fill(readout, "Layers in running order"),
  }, figures, readout);
  return { element, mark };
}
