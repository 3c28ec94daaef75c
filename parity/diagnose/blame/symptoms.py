"""Checks of each scale against the values that it has to hold. A symptom is a lead; only intervention convicts."""

import math
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import torch

from parity.diagnose.blame.ablation import Ablation
from parity.diagnose.blame.form import wrong_axis
from parity.diagnose.blame.sites import Site, is_input, mismatched, origin
from parity.diagnose.blame.survey import Reading
from parity.diagnose.blame.weights import misfit
from parity.graph.model import WEIGHTED, Graph

Kind: TypeAlias = Literal["overflow", "mismatch", "misfit", "shared", "clipped", "oversize", "input"]

OVERSIZE = 6.0
"""A range this many times too wide is suspect. A few images alone leave a sound range up to about 4 times too wide."""
FEW_STEPS = 4.0
FAR_APART = 32.0
_REAL_SHARE = 0.25
_BULK, _FAR_OUTSIDE = 0.05, 3.0
"""Sound calibrations, entropy among them, have clipped up to 0.02 of a tensor's energy."""
_VISIBLE, _FEW = 0.02, 3
"""The share of the outputs' distortion that such a scale must make. Many such scales are left to the drop."""
_SATURATING, _SATURATED = ("Sigmoid", "HardSigmoid", "HardSwish", "Gelu"), -6.0
"""These give nearly 0 for any input below that, so a range need not reach further down."""
HEADROOM = 1.25
"""What calibration on more images than were seen here would add to a range."""


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    text: str
    refit: float | None = None
    """The factor that would make the scale fit."""
    slight: bool = False
    """Clipping that a calibrator may have chosen on purpose."""
    bulk: bool = False
    """Clipping of much of the tensor, not of its outliers, that shows in the outputs."""

    @property
    def gross(self) -> bool:
        """No sound calibration gives this scale. Any may meet ranges that are far apart."""
        return not self.slight and self.kind != "shared"


def symptoms(ablation: Ablation, readings: dict[Site, Reading]) -> dict[Site, Symptom]:
    checks = {"activation": _activation, "weight": _weight, "rounding": _rounding}
    found = {site: checks[site.kind](ablation.graph, site, reading) for site, reading in readings.items()}
    marks = {site: symptom for site, symptom in found.items() if symptom is not None}
    return marks | {
        site: replace(marks[site], slight=False, bulk=True) for site in _cut_in_bulk(ablation, marks, readings)
    }


def _cut_in_bulk(ablation: Ablation, marks: dict[Site, Symptom], readings: dict[Site, Reading]) -> list[Site]:
    """The scales that cut off much of their tensor, where that alone shows in the outputs.

    A quantiser may leave out the values that the next activation ignores, which does not show.
    """
    suspects = [
        site
        for site, mark in marks.items()
        if (site.kind, mark.kind) == ("activation", "clipped")
        and readings[site].error > _BULK * readings[site].signal
        and site.quantiser
        and site.quantiser.range
        and readings[site].high > _FAR_OUTSIDE * float(site.quantiser.range[1].max())
    ]
    if not suspects or len(suspects) > _FEW:
        return []
    (clean,), (target,) = ablation.evaluate([{}]), ablation.evaluate([ablation.without()], with_drop=True)
    least = clean.distortion + _VISIBLE * (target.distortion - clean.distortion)
    alone = ablation.evaluate([{site: "clipping"} for site in suspects])
    return [site for site, score in zip(suspects, alone, strict=True) if score.distortion > least]


def _rounding(graph: Graph, site: Site, reading: Reading) -> Symptom | None:
    assert site.dtype is not None
    largest = torch.finfo(site.dtype).max
    if not math.isfinite(reading.peak) or torch.tensor(reading.peak).to(site.dtype).isfinite():
        return None
    return Symptom("overflow", f"its output reaches {reading.peak:,.0f} in float, past the limit of {largest:,.0f}")


def _activation(graph: Graph, site: Site, reading: Reading) -> Symptom | None:
    quantiser = site.quantiser
    if quantiser is None or quantiser.scale is None:
        return None
    if not quantiser.scale.max() < 1e20:
        return Symptom("shared", f"a mask's fill value has made its scale {quantiser.scale.max():.3g}")
    if quantiser.range is None or not 0 < reading.peak < math.inf:
        return None
    if mismatched(graph, quantiser):
        return Symptom("mismatch", "its output is quantised on one scale or zero point and dequantised on another")
    low, high, step = float(quantiser.range[0].min()), float(quantiser.range[1].max()), float(quantiser.scale.max())
    if not high > low:
        return Symptom("mismatch", f"its scale is {step:g}, and a scale must be positive")
    maker = origin(graph, site.tensor, through_movers=True)
    holds = f"covers {low:.4g} to {high:.4g}, but the values run from {reading.low:.4g} to {reading.high:.4g}"
    saturates = any(graph.by_name[name].op_type in _SATURATING for name in site.readers if name in graph.by_name)
    matters = low < 0 and not (saturates and low < _SATURATED)
    needed = max(reading.high / high if high > 0 else 0, reading.low / low if matters else 0)
    outside = max(reading.high - high, low - reading.low)
    oversize = max(-low, high) / reading.peak
    # A range that is not symmetric goes below zero only if calibration saw such values.
    never_negative = reading.low >= 0 and -low > (high - low) / 4 and abs(low + high) > 2 * step
    if is_input(graph, site.tensor) and (never_negative or oversize >= OVERSIZE or outside >= 0.4 * reading.peak):
        return Symptom("input", f"the input's scale {holds}")
    # Rounding alone makes an error of a twelfth of a squared step, or about 3% of the value in FP8.
    rounding = reading.signal / 1000 if quantiser.is_float else reading.count * step * step / 12
    if outside > step and reading.error > 2 * rounding:
        return Symptom("clipped", f"its output's scale {holds}", max(needed, 1) * HEADROOM, needed < OVERSIZE)
    if quantiser.is_float:  # Its steps shrink with the value, so a wide range costs nothing.
        return None
    parts = sorted(peak for peak in reading.parts.values() if peak > 0)
    if parts and parts[0] < FEW_STEPS * step and parts[-1] >= FAR_APART * parts[0]:
        return Symptom(
            "shared",
            f"it joins values up to {parts[-1]:.4g} with values up to {parts[0]:.3g}, and both are rounded to "
            f"multiples of {step:.4g}, which leaves the small values {_levels(parts[0] / step)}",
        )
    if oversize >= OVERSIZE:
        text = f"its output's scale is {oversize:,.0f} times too large: it {holds}"
        return Symptom("oversize", text, 2 * HEADROOM / oversize)
    sparse = maker is not None and maker.op_type in ("Sigmoid", "Softmax")
    if 0 < reading.typical < 2 * step and reading.peak >= FAR_APART * reading.typical and not sparse:
        return Symptom(
            "shared",
            f"a few of its channels reach {reading.peak:.4g} while half stay under {reading.typical:.3g}, and all are "
            f"rounded to multiples of {step:.4g}, which leaves the small values {_levels(reading.typical / step)}",
        )
    return None


def _levels(steps: float) -> str:
    """What is left of values that reach this many quantisation steps."""
    return "all at zero" if steps < 0.5 else f"only {round(steps) + 1} levels"


def _weight(graph: Graph, site: Site, reading: Reading) -> Symptom | None:
    for value, hook in site.weights.values():
        if hook(value, "both").isinf().any() and value.isfinite().all():
            return Symptom("overflow", f"a constant of it reaches {float(value.abs().max()):,.0f} and is infinite here")
    value, hook = next(iter(site.weights.values()))
    held, quantiser = hook(value, "both"), site.quantiser
    if misfit(site):
        factor = float((held * value).sum() / (value * value).sum())
        text = f"its weights are {factor:.3g} times the float ones"
        if 0.8 < factor < 1.25:
            text = "its weights or bias are further from the float ones than rounding explains"
        return Symptom("misfit", wrong_axis(graph, graph.by_name[site.layer]) or text)
    if quantiser is None or quantiser.range is None or quantiser.scale is None or value.ndim < 2:
        return None
    if float((hook(value, "clipping") - value).norm()) > float((hook(value, "rounding") - value).norm()):
        lost = float((hook(value, "clipping") != value).float().mean())
        return Symptom("clipped", f"the scale of its weights cuts off {lost:.1%} of them", slight=lost < 0.05)
    if quantiser.is_float or quantiser.scale.ndim > 1 or graph.by_name[site.layer].op_type not in WEIGHTED:
        return None
    peaks = value.abs().movedim(quantiser.axis or 0, 0).flatten(1).amax(1).cpu().numpy()
    used = peaks / np.maximum(-quantiser.range[0], quantiser.range[1])
    if quantiser.axis is None:
        fullest = float(used.max())
    else:
        # Quantisers give a dead channel any scale. It counts only if a real share of the error lies in it.
        errors = (held - value).movedim(quantiser.axis, 0).flatten(1).square().sum(1).cpu().numpy()
        errors_if_wide = np.where(used < 1 / OVERSIZE, errors, 0)
        fullest = float(used[errors_if_wide.argmax()]) if errors_if_wide.sum() > _REAL_SHARE * errors.sum() else 1
    if 0 < fullest < 1 / OVERSIZE:
        return Symptom("oversize", f"a scale of its weights is {1 / fullest:,.0f} times too large for them")
    if quantiser.axis is None and (narrow := float(np.median(peaks / quantiser.scale))) < 2 * FEW_STEPS:
        return Symptom(
            "shared", f"all its weights share one scale, which leaves half of its channels {_levels(narrow)}"
        )
    return None
