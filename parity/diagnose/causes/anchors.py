"""Fitting the anchors and strides with which raw heads were decoded."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from parity.core.detections import CLASS, SCORE, centre_and_size
from parity.core.tensors import Array
from parity.diagnose.causes.decode import Outputs, Scores, Way, anchors_cause, formulas, levels_of
from parity.diagnose.causes.pool import Slack
from parity.stages.heads import AnchorHead, DistributionHead

_ROWS = 60
_SAME = 0.01


def fitted_boxings(images: Sequence[tuple[Outputs, Array]], scoring: Way[Scores], slack: Slack) -> Iterator[Way[Array]]:
    """`images` hold each image's rows in network pixels. A row's score tells which anchor it came from."""
    head = images[0][0].head
    if not isinstance(head, AnchorHead | DistributionHead):
        return
    for variant, formula in enumerate(formulas(head, {})):
        found = np.concatenate([_ratios(outputs, rows, scoring, formula, slack) for outputs, rows in images])
        levels, groups, moved, scaled = found[:, 0], found[:, 1], found[:, 2], found[:, 3:]
        if len(found) <= len(set(groups)):  # A table with an entry for each row explains anything.
            return
        changes: dict[str, Any] = {}
        stretch = [np.median(moved[levels == i]) if i in levels else 1 for i in range(len(head.strides))]
        if (strides := tuple(round(s * k) for s, k in zip(head.strides, stretch, strict=True))) != head.strides:
            changes["strides"] = strides
        shown = dict(changes)
        if isinstance(head, AnchorHead) and np.abs(scaled - 1).max() > _SAME:
            right = np.array(head.anchors)
            ratios = [
                np.median(scaled[groups == group] if group in groups else scaled, 0) for group in range(right.size // 2)
            ]
            anchors = right * np.reshape(ratios, right.shape)
            changes["anchors"] = tuple(tuple(map(tuple, level)) for level in anchors.tolist())
            shown["anchors"] = [
                [np.round(box, 2).tolist() if i * len(level) + j in groups else None for j, box in enumerate(level)]
                for i, level in enumerate(anchors)
            ]
        if changes:
            way = list(formulas(head, changes))[variant]
            yield Way(way.do, (*way.causes, anchors_cause(head, **shown)))


def _ratios(outputs: Outputs, rows: Array, scoring: Way[Scores], formula: Way[Array], slack: Slack) -> Array:
    """For each row that is traced: its level and anchor box, and the ratio of its centre, width and height."""
    table, (centres, sizes) = outputs(scoring).table, centre_and_size(outputs(formula))
    levels, groups = levels_of(outputs.head)
    rows = rows[np.isin(rows[:, CLASS], np.arange(table.shape[1]))]
    rows = rows[:: len(rows) // _ROWS + 1]
    found = []
    for row, centre, size in zip(rows, *centre_and_size(rows), strict=True):
        gaps = np.abs(table[:, int(row[CLASS])] - row[SCORE])
        near = np.flatnonzero(gaps <= slack.widest)
        if len(near):
            apart = np.minimum(np.abs(centres[near] - centre).max(1), 20)
            i = near[(apart + gaps[near] * 100 - 30 * (gaps[near] < 1e-6)).argmin()]
            found.append([levels[i], groups[i], centre.sum() / centres[i].sum(), *(size / sizes[i])])
    ratios = np.reshape(found, (-1, 5))
    return ratios[np.isfinite(ratios).all(1)]
