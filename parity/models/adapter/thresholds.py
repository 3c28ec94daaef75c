"""The settings of an NMS that cannot be looked into, from the detections that it keeps."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from parity.compare.detections import match
from parity.core.detections import BOX, SCORE
from parity.core.tensors import Array, Sample, first
from parity.models.reference import Reference
from parity.stages.decode import Decode
from parity.stages.nms import Nms, by_score

T = TypeVar("T")

_INPUTS, _STRONGEST = 32, 200
_SCORES = (0.001, 0.005, 0.01, 0.02, *(step / 20 for step in range(1, 19)))
_OVERLAPS = tuple(step / 20 for step in range(4, 20))
"""Only round values, as people type them. A free threshold could be fitted to a fault."""


def fit_thresholds(reference: Reference, rows_of: Callable[[Sample], Array]) -> dict[str, Any]:
    """`[decode]` and `[nms]` as a case file has them. The case's own values stay unless others fit clearly better."""
    decode, nms = (reference.pipeline.stages.get(name) for name in (Decode.name, Nms.name))
    if not isinstance(decode, Decode) or not isinstance(nms, Nms):
        return {}
    samples = reference.samples[:_INPUTS]
    kept = [rows[np.isfinite(rows).all(1)] for rows in map(rows_of, samples)]
    weakest = min((float(rows[:, SCORE].min()) for rows in kept if len(rows)), default=None)
    if weakest is None:
        return {}
    several = decode.settings.multi_label or any(len(np.unique(rows[:, BOX], axis=0)) < len(rows) for rows in kept)
    faint = dataclasses.replace(
        decode, settings=replace(decode.settings, score_threshold=_SCORES[0], multi_label=several)
    )
    pools = [by_score(first(faint.reference(sample, reference.trace(sample))))[:_STRONGEST] for sample in samples]
    floors = [pool[-1, SCORE] if len(pool) == _STRONGEST else 0 for pool in pools]
    sample = samples[0]

    def suppressed(overlap: float, across: bool) -> list[Array]:
        stage = dataclasses.replace(nms, settings=replace(nms.settings, iou_threshold=overlap, class_agnostic=across))
        return [first(stage.reference(sample, {Decode.name: {Decode.name: pool}})) for pool in pools]

    def unmatched(ours: list[Array], score: float) -> int:
        sides = zip(ours, kept, floors, strict=True)
        pairs = (
            match(a[a[:, SCORE] > max(score, floor)], b[b[:, SCORE] > floor], columns=nms.columns)
            for a, b, floor in sides
        )
        return sum(len(pair.lost) + len(pair.new) for pair in pairs)

    own = nms.settings.iou_threshold, nms.settings.class_agnostic
    rules = [(overlap, across) for across in (False, True) for overlap in _OVERLAPS]
    rule = _best(
        own, sorted(rules, key=lambda x: abs(x[0] - 0.5)), lambda x: unmatched(suppressed(*x), weakest - 0.005)
    )
    survivors, possible = suppressed(*rule), [score for score in _SCORES[::-1] if score < weakest + 0.002] or [0.0]
    usual = decode.settings.score_threshold
    score = _best(usual if usual < weakest + 0.002 else possible[0], possible, lambda x: unmatched(survivors, x))
    return {
        "decode": {"score_threshold": score, "multi_label": several},
        "nms": {"iou_threshold": rule[0], "class_agnostic": rule[1]},
    }


def _best(own: T, others: Iterable[T], cost: Callable[[T], int]) -> T:
    if not (own_cost := cost(own)):
        return own
    least, other = min(((cost(other), other) for other in others), key=lambda entry: entry[0])
    return other if least <= own_cost / 2 else own
