// The layers section: the chart, the chosen layer and the table, kept in step.

/** Returns a function that chooses the layer at a place, and gives the element that shows it. */
function drawLayers(host, { layers: ranked, layerCount }, id) {
  const layers = [...ranked].sort((a, b) => a.at - b.at);
  const link = (layer) => html("a", { href: `#${id}-layer-${layer.at}` }, html("code", {}, layer.name));
  const panel = html("div", { class: "layer", tabindex: -1, hidden: "" });
  const chart = layerChart(layers, layerCount, ranked[0], choose);
  const list = layerTable(ranked, link);

  function choose(layer) {
    fill(panel, layerDetail(layer, layers, link)).hidden = false;
    chart.mark(layer);
    list.mark(layer);
  }

  const cut = layers.length < layerCount && html("p", { class: "note" },
    `This page holds the ${count(layers.length)} most suspect of ${count(layerCount)} layers. All are in results.json.`);
  fill(host, cut, chart.element, panel, list.element);
  if (ranked[0].culprit || ranked[0].wrong) choose(ranked[0]);
  return (at) => {
    choose(layers.find((layer) => layer.at === at) ?? ranked[0]);
    return panel;
  };
}
