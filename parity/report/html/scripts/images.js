// The images section: the worst photos to choose from, and the list of all images.

function drawImages(host, { images, imageCount }) {
  const differs = (image) => `${(100 * image.loss).toFixed(1)}%`;
  const plural = `${data.noun}s`;
  const pictured = images.filter((image) => image.photo);
  const viewer = html("div", { class: "viewer" });
  const buttons = pictured.map((image) => html("button", { title: `${image.name}: ${image.summary}`, onclick: () => show(image) },
    html("img", { src: picture(data.pictures[image.photo.picture]), alt: image.name }),
    html("span", { "aria-hidden": true }, image.summary.replace(/^[\d,]+ kept, |;.*/g, ""))));

  function show(image) {
    const { photo, name, summary } = image;
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", pictured[i] === image));
    const view = photoView(photo, name);
    const rows = photoTable(photo, view.highlight);
    fill(viewer, view.element, html("div", {},
      html("h3", {}, name),
      html("p", { class: "dim" }, summary),
      rows && html("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": "Results on this image" }, rows),
      photo.maps && html("p", { class: "note" }, "On the target's side, pixels that changed class are striped."),
      photo.left_out > 0 && html("p", { class: "note" }, `${count(photo.left_out)} more are not drawn.`)));
  }

  const title = images.length < imageCount
    ? `List of ${count(images.length)} of the ${count(imageCount)} ${plural}`
    : `List of all ${count(imageCount)} ${plural}`;
  const list = html("details", { open: pictured.length || images.length > 10 ? null : "" }, html("summary", {}, title), table(
    [["Name"], ["Changes"], ["Results differ by", "figure"]], images.map((image) => [image.name, image.summary, differs(image)])));
  const strip = html("div", { class: "strip", role: "group", "aria-label": "The worst images" }, buttons);
  const lead = html("p", { class: "note" }, `${pictured.length} of ${count(imageCount)} images, most changed first.`);
  fill(host, pictured.length > 1 && [lead, strip], pictured.length > 0 && viewer, list);
  if (pictured.length) show(pictured[0]);
}
