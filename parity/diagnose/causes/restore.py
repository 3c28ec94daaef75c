"""The ways in which boxes get mapped back to the source image."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from parity.core.detections import BOX
from parity.core.tensors import Array
from parity.diagnose.causes.base import Cause, Observation
from parity.diagnose.causes.pool import Pool, Slack, leeway
from parity.stages.geometry import Placement
from parity.stages.restore import TOLERANCE_NETWORK_PIXELS, Restore, by_corner

_VOTERS = 4


@dataclass(frozen=True)
class Inverse:
    """Each array is x, y, x, y."""

    offset: Array
    gain: Array
    limit: Array | None
    causes: tuple[Cause, ...] = ()
    tolerance: float = TOLERANCE_NETWORK_PIXELS
    clips: bool = True

    def __call__(self, boxes: Array) -> Array:
        restored = (boxes[:, BOX] - self.offset) / self.gain
        return restored if self.limit is None or not self.clips else np.clip(restored, 0, self.limit)

    def leeway(self, rows: Array) -> Array:
        """Whole pixels are no fault, nor is clipping to the last. A cv::Rect truncates both corner and size."""
        own = leeway(rows, self.tolerance / float(self.gain.min()))
        if (rows[:, BOX] % 1 == 0).all():
            return own + np.array([1, 1, 2, 2])
        return own if self.limit is None else own + (rows[:, BOX] == self.limit - 1)


def applied(seen: Observation) -> Placement:
    stage = seen.pipeline.stages[Restore.name]
    assert isinstance(stage, Restore)
    return stage.preprocess.placement(seen.sample.size)


def right_inverses(seen: Observation) -> list[Inverse]:
    """Of the geometry that the target applied, and of the reference's: mending the first makes the second right."""
    placements = applied(seen), seen.pipeline.before.placement(seen.sample.size)  # type: ignore[attr-defined]
    stage = seen.pipeline.stages[Restore.name]
    assert isinstance(stage, Restore)
    ways = [False] if stage.columns.angle else [True] if stage.must_clip else [True, False]
    return [
        replace(Inverse(*by_corner(placement)), clips=clips)
        for placement in dict.fromkeys(placements)
        for clips in ways
    ]


def sound_inverses(seen: Observation) -> list[Inverse]:
    """Each convention that correct code follows, the applied one first. Their number and order never vary.

    The gain and the pad may be those before rounding, and an affine warp maps pixel centres, not corners.
    """
    found = []
    for placement in (applied(seen), seen.pipeline.before.placement(seen.sample.size)):  # type: ignore[attr-defined]
        offset, gain, limit = by_corner(placement)
        canvas = np.tile(placement.canvas[::-1], 2)
        # A side is rounded by under a pixel, so a larger difference between the two gains is a stretch.
        even = np.full(4, (canvas / limit).min())
        even = even if np.abs((even - gain) * limit).max() < 1 else gain
        half = (canvas - limit * even) / 2
        pads = [np.where(np.abs(pad - offset) <= 1, pad, offset) for pad in (half, (canvas - limit * gain) / 2)]
        for pad, scale in product((offset, *pads, np.where(pads[0] == half, np.floor(half), offset)), (gain, even)):
            found += [Inverse(pad, scale, limit), Inverse(pad + (scale - 1) / 2, scale, limit)]
    return found


def inverses(seen: Observation, pool: Pool, rows: Array, slack: Slack) -> Iterator[Inverse]:
    """The right ones, then those with a fitted offset, then each without its clipping."""
    found = right_inverses(seen)
    yield from found
    for inverse in _shifted(seen, found[0], pool, rows, slack):
        found.append(inverse)
        yield inverse
    unclipped = Cause(Restore.name, "unknown", "boxes are not clipped to the image", "Clip each corner to the image.")
    noted = (unclipped,) * all(inverse.clips for inverse in right_inverses(seen))
    yield from (replace(inverse, limit=None, causes=inverse.causes + noted) for inverse in found)


def _shifted(seen: Observation, right: Inverse, pool: Pool, rows: Array, slack: Slack) -> Iterator[Inverse]:
    assert right.limit is not None
    canvas = np.tile(applied(seen).canvas[::-1], 2)
    fix = "Subtract the padding that preprocess really added, then divide by its scale."

    def inverse(offset: Array, gain: Array = right.gain, more: str = "") -> Inverse:
        used, added = (f"{pad[0] + 0:.3g} and {pad[1] + 0:.3g}" for pad in (np.round(offset, 1), right.offset))
        message = f"on {seen.sample.name} it takes off pads of {used} (x and y), but {added} were added{more}"
        fitted = {"image": seen.sample.name, "offset": offset[:2].tolist(), "applied": right.offset[:2].tolist()}
        # An offset that is hardly larger than what it leaves over would be absorbing some other slight fault.
        tolerance = right.tolerance if more else min(right.tolerance, float(np.abs(offset - right.offset).max()) / 6)
        cause = Cause(Restore.name, "pad-offset", message, fix, fitted)
        return Inverse(offset, gain, right.limit, (cause,), tolerance, right.clips)

    spare = canvas - right.limit * right.gain
    for offset in (0 * spare, spare / 2, spare, right.offset[::-1], -right.offset):
        yield inverse(offset)
    for offset in (0 * spare, right.offset):
        yield inverse(offset, canvas / right.limit, ", and it scales as if the image had been stretched")
    inside = (rows[:, BOX] > 0) & (rows[:, BOX] < right.limit - 1)
    voters = np.argsort(-inside.sum(1), kind="stable")[:_VOTERS]
    for voter, gaps in zip(voters, pool.alike(rows[voters], slack.widest), strict=True):
        for twin in np.argsort(gaps)[: min(np.isfinite(gaps).sum(), 6 if slack else 2)]:
            shift = (pool.rows[twin, BOX] - rows[voter, BOX] * right.gain - right.offset) * inside[voter]
            by_axis = shift.reshape(2, 2).sum(0) / np.maximum(inside[voter].reshape(2, 2).sum(0), 1)
            # A lone row fits any offset, so its other corner has to agree too.
            if len(rows) > 1 or inside[voter].sum() > 2:
                yield inverse(right.offset + np.tile(by_axis, 2))
