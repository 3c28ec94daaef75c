"""Faults in the key points or angles of rows whose boxes are right."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from parity.compare.detections import Matches, match
from parity.compare.overlaps import long_side_first
from parity.core.detections import BASIC, BOX, CLASS, PLAIN, SCORE, Columns, Detections, centre_and_size
from parity.core.tensors import Array, first
from parity.diagnose.causes.base import Cause, Observation
from parity.diagnose.causes.decode import sigmoid
from parity.diagnose.causes.pool import Slack
from parity.diagnose.causes.restore import applied
from parity.stages.boxes import PIXEL_TOLERANCE, SCORE_TOLERANCE, misplacement
from parity.stages.detection import DetectionPipeline
from parity.stages.restore import TOLERANCE_NETWORK_PIXELS, Restore, by_corner, unwarp

_Change = Callable[[Detections], object]
"""Spoils rows in place."""
_Undo = Callable[[Array, Array, Array], Array]
"""From points in network pixels, the pad and the scale, to points in source pixels."""
_STRAY = 3.0


def agrees(
    seen: Observation, span: Sequence[str], slack: Slack, early: _Change | None = None, late: _Undo | None = None
) -> bool:
    """Whether each row has the key points or angle of the candidate that has its box.

    `early` changes the candidates in network pixels, and `late` stands in for the restoring of their key points.
    """
    pipeline, got = seen.pipeline, first(seen.actual).astype(np.float32)
    assert isinstance(pipeline, DetectionPipeline)
    columns = pipeline.columns
    if columns == PLAIN:
        return True
    candidates = Detections(first(seen.given["decode" if {"decode", "nms"} & {*span} else "nms"]), columns).final.copy()
    if early:
        early(Detections(candidates, columns))
    pixels, gain = PIXEL_TOLERANCE, 1.0
    if isinstance(last := pipeline.stages[span[-1]], Restore):
        placement, points = applied(seen), Detections(candidates, columns).keypoints[..., :2]
        gain, candidates = min(placement.gain), unwarp(candidates, placement, columns)
        if late:
            offset, scale, _ = by_corner(placement)[:, :2]
            Detections(candidates, columns).keypoints[..., :2] = late(points, offset, scale)
        candidates, got = (last.clipped(rows, placement.source) for rows in (candidates, got))
        written = Detections(got, columns).keypoints[..., :2] if columns.keypoints else got[:, BOX]
        pixels = TOLERANCE_NETWORK_PIXELS / gain + (written % 1 == 0).all()
    found = match(long_side_first(candidates, columns)[:, BASIC], long_side_first(got, columns)[:, BASIC])
    wanted, own = Matches(candidates, got, found.left, found.right, columns).pairs
    same = wanted[:, CLASS] == own[:, CLASS]
    wanted, own = wanted[same], own[same]
    if not np.isfinite(got).all():
        return False
    if not len(wanted):
        return True
    noise = slack.pixels / gain + slack.share * np.abs(centre_and_size(wanted)[1]).max(1)
    worst = misplacement(
        wanted, own, columns, pixels + _STRAY * noise, SCORE_TOLERANCE + 2 * slack.widest * bool(slack)
    )
    usual = misplacement(wanted, own, columns, pixels + noise / _STRAY, SCORE_TOLERANCE + slack.score)
    # Under noise, a row may be a neighbouring anchor's, which can see another pose or angle in the same box.
    strays = int((worst > 1).any(1).sum()) - bool(slack) * (len(wanted) // 4)
    exact = np.abs(wanted[:, SCORE] - own[:, SCORE]).max() <= SCORE_TOLERANCE / 100 and len(wanted) > 1
    if exact and slack:  # Equal scores leave no noise.
        return agrees(seen, span, Slack(), early, late)
    return strays <= 0 and bool(np.median(usual) <= 1)


def explain_geometry(seen: Sequence[Observation], span: Sequence[str], slack: Slack) -> list[Cause] | None:
    """No causes if every key point and angle is right, and `None` if no known mistake gives them."""
    with np.errstate(all="ignore"):
        if all(agrees(one, span, slack) for one in seen):
            return []
        pipeline, stage = seen[0].pipeline, next(name for name in span if name in ("decode", "nms", "restore"))
        assert isinstance(pipeline, DetectionPipeline)
        for change, cause in _of_angles(stage) if pipeline.columns.angle else _of_points(stage, pipeline.columns):
            if all(agrees(one, span, slack, change) for one in seen):
                return [cause]
        for undo, cause in _of_restoring() if pipeline.columns.keypoints and Restore.name in span else ():
            if all(agrees(one, span, slack, None, undo) for one in seen):
                return [cause]
    return None


def _of_angles(stage: str) -> Iterator[tuple[_Change, Cause]]:
    fix = "Keep the network's angle: in radians, clockwise in the image, from the x axis to the side that is the width."
    mistakes: dict[str, Callable[[Array], Array]] = {
        "are in degrees": np.degrees,
        "are read as degrees and converted to radians": np.radians,
        "turn anticlockwise": np.negative,
        "are all 0": np.zeros_like,
        "are a quarter turn off, without width and height swapped": lambda angles: angles + np.pi / 2,
        "are reduced to a quarter turn, without width and height swapped": lambda angles: angles % (np.pi / 2),
        "are decoded a second time": lambda angles: (sigmoid(angles) - 0.25) * np.pi,
    }
    for words, mistake in mistakes.items():
        cause = Cause(stage, "angle-convention", f"the angles {words}", fix)
        yield partial(lambda mistake, rows: np.copyto(rows.angles, mistake(rows.angles)), mistake), cause


def _of_points(stage: str, columns: Columns) -> Iterator[tuple[_Change, Cause]]:
    def changed(mistake: Callable[[Array], Array]) -> _Change:
        return lambda rows: np.copyto(rows.keypoints, mistake(rows.keypoints.copy()))

    fix = (
        f"Read the key points one after another, each as {', '.join(('x', 'y', 'visibility')[: columns.point_values])}."
    )
    layouts: dict[str, Callable[[Array], Array]] = {
        "key points have y before x": lambda points: points[..., [1, 0, 2][: columns.point_values]],
        "key points are read as all x, then all y": lambda p: p.reshape(len(p), *p.shape[:0:-1]).transpose(0, 2, 1),
        "key points are written as all x, then all y": lambda p: p.transpose(0, 2, 1).reshape(p.shape),
    }
    for words, mistake in layouts.items():
        yield changed(mistake), Cause(stage, "output-layout", words, fix)
    if columns.point_values == 3:
        words = "a sigmoid is applied to the key points' visibility, which is a probability already"
        twice = changed(lambda points: np.concatenate([points[..., :2], sigmoid(points[..., 2:])], -1))
        yield twice, Cause(stage, "double-sigmoid", words, "Remove the sigmoid.")


def _of_restoring() -> Iterator[tuple[_Undo, Cause]]:
    fix = "Restore key points as boxes are restored: subtract the padding, then divide by the scale."
    mistakes: dict[str, _Undo] = {
        "are scaled with the padding still on": lambda points, pad, gain: points / gain,
        "are left in the network's pixels": lambda points, pad, gain: points,
        "have the padding taken off, but are not scaled": lambda points, pad, gain: points - pad,
        "are scaled before the padding is taken off": lambda points, pad, gain: points / gain - pad,
        "have the pads of x and y swapped": lambda points, pad, gain: (points - pad[::-1]) / gain,
    }
    for words, undo in mistakes.items():
        yield undo, Cause(Restore.name, "pad-offset", f"the boxes are right, but their key points {words}", fix)
