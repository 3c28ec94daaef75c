// Showing one target at a time, and following links such as #t1, #t1-stage-0, #t1-layer-42 and #t1-finding-2.

const layerChoosers = new Map();

/** A target is drawn when it is first shown, so that a page with many opens as fast as a page with one. */
function showTarget(article) {
  for (const other of document.querySelectorAll(".target")) other.hidden = other !== article;
  for (const tab of document.querySelectorAll(".tabs a")) tab.setAttribute("aria-current", tab.hash === `#${article.id}`);
  if (layerChoosers.has(article)) return;
  const target = data.targets[article.dataset.number];
  const [layers, images] = ["layers", "images"].map((part) => article.querySelector(`[data-draw=${part}]`));
  layerChoosers.set(article, layers && drawLayers(layers, target, article.id));
  if (images) drawImages(images, target);
}

function follow(hash) {
  const [, id, kind, index] = hash.match(/^#(t\d+)(?:-(layer|finding)-(\d+))?/) ?? [];
  const article = id && document.getElementById(id);
  if (!(article || leading)) return;
  showTarget(article || leading);
  const layers = layerChoosers.get(article || leading);
  if (!kind) layers?.reset();
  if (!article) return;
  const place = (kind ? layers?.[kind](Number(index)) : document.getElementById(hash.slice(1))) ?? article;
  if (place.matches("details")) place.open = true;
  place.scrollIntoView({ block: kind === "layer" ? "nearest" : "start" });
  (place.matches("details") ? place.firstElementChild : place).focus({ preventScroll: true });
}

const curve = document.querySelector("[data-draw=curve]");
if (curve) drawCurve(curve, data.repair);
const leading = document.querySelector(".target:not([hidden])");
follow(location.hash);
addEventListener("hashchange", () => follow(location.hash));
// A link to where the address already points changes no hash, but the reader may have moved on since.
addEventListener("click", ({ target, defaultPrevented }) =>
  !defaultPrevented && target.closest("a")?.hash === location.hash && follow(location.hash));
