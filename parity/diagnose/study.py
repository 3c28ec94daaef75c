"""The calibration study: each calibrator at several numbers of images, from one pass over them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import get_args

from parity.core.case import Calibrator, Precision
from parity.core.repair import Study, StudyRow
from parity.core.tensors import Tensors
from parity.core.words import plural
from parity.diagnose.judge import Judge
from parity.graph.calibrate import Histogram, observe
from parity.graph.model import Graph
from parity.graph.quantise import default_layers, insert, weighted_layers

CALIBRATORS: tuple[Calibrator, ...] = get_args(Calibrator)


@dataclass(frozen=True)
class Calibration:
    """What one pass over the calibration images showed at the input of each weighted layer."""

    images: int
    histograms: Mapping[str, Histogram]
    ranges: dict[tuple[Calibrator, int], dict[str, float]]
    """By calibrator, and by the number of images seen so far."""

    @classmethod
    def of(cls, graph: Graph, feeds: Sequence[Tensors]) -> "Calibration":
        counts = {max(len(feeds) // part, 1) for part in (16, 4, 1)}
        ranges = {}
        for seen, histograms in enumerate(observe(graph, [x.activation for x in weighted_layers(graph)], feeds), 1):
            for calibrator in CALIBRATORS if seen in counts else ():
                ranges[calibrator, seen] = {name: found.limit(calibrator) for name, found in histograms.items()}
        return cls(len(feeds), histograms, ranges)


def study(graph: Graph, calibration: Calibration, judge: Judge, precision: Precision = "int8") -> Study:
    """Quantise a prepared graph as `quantise` does, once for each set of ranges, and judge it."""
    layers = default_layers(graph)
    tensors = list(dict.fromkeys(layer.activation for layer in layers))
    peaks = calibration.ranges["minmax", calibration.images]
    rows = []
    for calibrator, images in sorted(calibration.ranges, key=lambda key: (CALIBRATORS.index(key[0]), key[1])):
        ranges = calibration.ranges[calibrator, images]
        tally = judge(insert(graph, layers, ranges, precision), f"Trying {calibrator} calibration on {images} images")
        coverage = median(ranges[name] / peaks[name] if peaks[name] else 1 for name in tensors)
        rows.append(
            StudyRow(
                calibrator=calibrator, images=images, loss=tally.agreement.loss, drop=tally.drop, coverage=coverage
            )
        )
    return Study(
        precision=precision,
        judged_images=len(judge.examples),
        rows=rows,
        advice=_advice(rows, calibration.images),
        ranges={name: {c: calibration.ranges[c, calibration.images][name] for c in CALIBRATORS} for name in tensors},
    )


def _advice(rows: list[StudyRow], images: int) -> str:
    full = [row for row in rows if row.images == images]
    best = min(full, key=lambda row: row.drop)
    advice = f"Calibrated on {plural(images, 'image')}, {best.calibrator} loses least: an estimated {best.drop:.4f}."
    for row in full:
        if row.drop > 2 * best.drop + 0.002 and row.coverage < best.coverage:
            advice += (
                f" {row.calibrator.capitalize()} clips: it keeps {row.coverage:.0%} of the typical tensor's range."
            )
    fewer = [row for row in rows if row.calibrator == best.calibrator and row.images < images]
    if fewer and fewer[-1].drop > 1.25 * best.drop + 0.001:
        return f"{advice} It was still improving at {images} images, so more may help."
    return f"{advice} Going from {fewer[-1].images} to {images} images gained little." if fewer else advice
