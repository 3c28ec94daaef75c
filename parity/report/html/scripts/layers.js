// The layers section: the chart, the chosen layer and the table, kept in step.

/** Returns `layer` and `finding`, which show one by its number and give the element that shows it, and `reset`. */
function drawLayers(host, { layers: ranked, layerCount, findings }, id) {
  const layers = [...ranked].sort((a, b) => a.at - b.at);
  const address = (layer) => `#${id}-layer-${layer.at}`;
  const link = (layer, onclick) => html("a", { href: address(layer), onclick }, html("code", {}, layer.name));
  const panel = html("div", { class: "layer", tabindex: -1, hidden: "" });
  const chart = layerChart(layers, layerCount, ranked[0], choose);
  // Following a row's link would take the focus out of the table.
  const list = layerTable(ranked, (layer) => link(layer, (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    choose(layer);
    if (event.detail) panel.scrollIntoView({ block: "nearest" });
  }));

  function show(layer) {
    if (layer) fill(panel, layerDetail(layer, layers, (other) => link(other)));
    panel.hidden = !layer;
    chart.mark(layer);
    list.mark(layer);
    return panel;
  }

  /** The address follows. Steps with the arrow keys make one entry in the history. */
  function choose(layer, stepping) {
    show(layer);
    history[stepping || location.hash === address(layer) ? "replaceState" : "pushState"](null, "", address(layer));
  }

  function reset() {
    list.only(null);
    show(ranked[0].culprit || ranked[0].wrong ? ranked[0] : null);
  }

  const cut = layers.length < layerCount && html("p", { class: "note" },
    `This page holds the ${count(layers.length)} most suspect of ${count(layerCount)} layers. All are in results.json.`);
  fill(host, cut, chart.element, panel, list.element);
  reset();
  return {
    reset,
    layer: (at) => show(layers.find((layer) => layer.at === at) ?? ranked[0]),
    finding: (index) => list.only(findings[index], `finding ${index + 1}`),
  };
}
