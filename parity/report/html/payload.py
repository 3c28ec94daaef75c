"""The data that the page's scripts draw, cut to a size that is fit to attach."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from parity.compare.channels import drowned
from parity.compare.detections import describe
from parity.core.evidence import LayerDetail
from parity.core.results import Finding, ImageResult, Layer, Results, Target
from parity.core.stats import Stats
from parity.report.drops import input_noun

LAYER_BYTES = 4_000_000
PHOTO_BYTES = 3_000_000
"""Each for all targets together."""
LISTED_IMAGES = 200
_CULPRITS = 100


class LayerRow(Struct, kw_only=True, omit_defaults=True):
    at: int
    """Its place in the target's layers, which is how rows and links refer to it."""
    name: str
    op: str
    module: str | None = None
    inputs: list[int]
    precision: str | None = None
    fused: str | None = None
    accumulated: float | None = None
    isolated: float | None = None
    limit: float | None = None
    impact: float | None = None
    nonfinite: int = 0
    wrong: bool = False
    culprit: bool = False
    dump: str | None = None
    detail: LayerDetail | None = None
    drowned: list[int] = []
    """The channels of its detail that its quantiser's step is too coarse for."""


def payload(results: Results) -> dict[str, Any]:
    budget = LAYER_BYTES // max(1, sum(bool(target.layers) for target in results.targets))
    ranked = [sorted(t.images, key=lambda i: (-i.agreement.cost, i.photo is None)) for t in results.targets]
    pictures, shown = _photos(ranked)
    targets = [
        {
            "layers": _layers(target, results.findings, budget),
            "layerCount": len(target.layers),
            "findings": {
                index: list(places_of(finding, target).values())
                for index, finding in enumerate(results.findings[:_CULPRITS])
                if finding.target == target.name
            },
            "images": [_image(image, shown.get(id(image))) for image in images[:LISTED_IMAGES]],
            "imageCount": max(len(images), target.accuracy.images if target.accuracy else 0),
        }
        for target, images in zip(results.targets, ranked, strict=True)
    ]
    shared = {"classNames": results.class_names, "noun": input_noun(results), "repair": results.repair}
    return shared | {"targets": targets, "pictures": pictures}


def named_layers(finding: Finding) -> list[str]:
    """For a finding about several layers."""
    names = finding.evidence.get("layers") or finding.evidence.get("layers_without_scale") or []
    return [] if names == [finding.layer] else [name for name in names if isinstance(name, str)]


def places_of(finding: Finding, target: Target) -> dict[str, int]:
    """Those of its `named_layers` that were compared."""
    names = set(named_layers(finding))
    return {layer.name: place for place, layer in enumerate(target.layers if names else ()) if layer.name in names}


def place_of(finding: Finding, target: Target) -> int | None:
    """The layer that shows this finding: the one it names, or else the next that was compared."""
    for name in filter(None, (finding.layer, finding.evidence.get("seen_at"))):
        if places := [place for place, layer in enumerate(target.layers) if layer.name == name]:
            return max(places, key=lambda place: target.layers[place].suspicion)  # A node may have several outputs.
    return None


def _layers(target: Target, findings: list[Finding], budget: int) -> list[LayerRow]:
    """As many as fit: the culprits in the findings' order, then the most suspect first."""
    own = [finding for finding in findings if finding.target == target.name][:_CULPRITS]
    culprits = {place_of(finding, target): -rank for rank, finding in reversed(list(enumerate(own)))}
    latest: dict[str, int] = {}
    rows = []
    for place, layer in enumerate(target.layers):
        rows.append(_row(layer, place, [latest[name] for name in layer.inputs if name in latest], place in culprits))
        latest[layer.name] = place
    rows.sort(key=lambda row: (row.culprit, culprits.get(row.at, 0), target.layers[row.at].suspicion), reverse=True)
    kept: list[LayerRow] = []
    for row in rows:
        budget -= len(msgspec.json.encode(row).replace(b"<", b"\\u003c"))
        if budget >= 0 or row.culprit or row.detail or not kept:
            kept.append(row)
    return kept


def _row(layer: Layer, place: int, inputs: list[int], culprit: bool) -> LayerRow:
    return LayerRow(
        at=place,
        name=layer.name,
        op=layer.op,
        module=layer.module,
        inputs=inputs,
        precision=layer.precision,
        fused=layer.fused,
        accumulated=_error(layer.accumulated),
        isolated=_error(layer.isolated),
        limit=_short(layer.limit),
        impact=_short(layer.impact),
        nonfinite=layer.accumulated.actual_nonfinite if layer.accumulated else 0,
        wrong=layer.wrong,
        culprit=culprit,
        dump=layer.dump,
        detail=layer.detail,
        drowned=drowned(layer.detail.channels, layer.detail.step) if layer.detail else [],
    )


def _error(stats: Stats | None) -> float | None:
    return _short(stats.finite_error) if stats else None


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.3g}")


def _photos(ranked: list[list[ImageResult]]) -> tuple[list[bytes], dict[int, Any]]:
    """Each picture once, and by the `id` of each image that fits, its photo with the picture's number in its place."""
    pictures: dict[bytes, int] = {}
    shown, budget = {}, PHOTO_BYTES
    for image in _in_turns(ranked):
        assert image.photo is not None
        picture = image.photo.picture
        photo = msgspec.to_builtins(image.photo) | {"picture": pictures.get(picture, len(pictures))}
        budget -= len(msgspec.json.encode(photo)) + (0 if picture in pictures else len(picture) * 4 // 3)
        if budget >= 0:
            pictures.setdefault(picture, len(pictures))
            shown[id(image)] = photo
    return list(pictures), shown


def _in_turns(ranked: list[list[ImageResult]]) -> Iterator[ImageResult]:
    """Those with photos: every target's worst, then every target's second worst, and so on."""
    turns = [(turn, image) for images in ranked for turn, image in enumerate(images) if image.photo]
    return (image for _, image in sorted(turns, key=lambda entry: entry[0]))


def _image(image: ImageResult, photo: Any) -> dict[str, Any]:
    summary = image.summary or describe(image.agreement.counts)
    return {"name": image.name, "loss": _short(image.agreement.loss), "summary": summary, "photo": photo}
