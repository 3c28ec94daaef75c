"""How far two runs of one graph are apart."""

from collections.abc import Mapping

import torch


def distance(wanted: Mapping[str, torch.Tensor], got: Mapping[str, torch.Tensor]) -> float:
    """The mean relative error of a channel, so that boxes do not drown scores. NaN on one side only counts as far."""
    worst = 0.0
    for name, expected in wanted.items():
        if expected.shape != got[name].shape:
            return torch.inf
        a, b = (t.double().nan_to_num(1e30, 1e30, -1e30) for t in (expected, got[name]))
        a, b = (t.transpose(0, 1).flatten(1) if t.dim() > 2 else t.reshape(1, -1) for t in (a, b))
        worst = max(worst, float(((a - b).norm(dim=1) / a.norm(dim=1).clamp(min=1e-30)).mean()))
    return worst
