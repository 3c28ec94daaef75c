"""The loss of top-1 accuracy to expect from a change in a classifier's probabilities, when there are no labels.

Few inputs hold few that change class, so counting those says little. Instead each input stands for others that are a
little harder or easier, whose lead over a rival class would change by as much.

The constants were set on the classifiers of `benchmarks.verdicts`.
"""

import numpy as np

from parity.core.tensors import Array

_LEAST = 1e-9
_KNEE = 2.0
"""In logits. A lead above this changes in proportion to its size, so leads are measured on a scale that bends here."""
_SPREAD = 2.0
"""Of the logistic distribution of how much harder the other inputs are, on that scale."""
_TRUST, _GAIN = 0.35, 1.6
"""Models are surer than they are right: a lead tells this share of the odds that it claims."""
_STEPS = (np.arange(8)[:, None] + 0.5) / 8


def expected_loss(reference: Array, actual: Array) -> float:
    """For one input. Each side has rows of class and probability, best first."""
    if not len(actual) or not len(reference):
        return float(reference[:1, 1].sum())
    classes = list(dict.fromkeys([*reference[:, 0], actual[0, 0]]))
    before, after = (
        np.array([dict(rows.tolist()).get(one, np.nan) for one in classes]) for rows in (reference, actual)
    )
    before = np.maximum(np.nan_to_num(before, nan=_unlisted(reference)), _LEAST)
    best = max(_unlisted(actual) if np.isnan(after[0]) else after[0], _LEAST)
    # A class that is not listed, or was rounded to zero, is taken to have changed as little as it can have.
    unchanged = best * before / before[0]
    after = np.where(after > 0, after, np.where(after == 0, unchanged, np.minimum(unchanged, _unlisted(actual))))
    after = np.maximum(np.append(best, after[1:]), _LEAST)
    lead, new_lead = (_KNEE * np.arcsinh(np.log(shares[0] / shares[1:]) / _KNEE) for shares in (before, after))
    # An input that is harder by any amount between the two leads changes class.
    harder = lead + (new_lead - lead) * _STEPS
    density = 1 / (4 * _SPREAD * np.cosh(harder / (2 * _SPREAD)) ** 2)
    lost = np.abs(new_lead - lead) * (density * np.tanh(_TRUST * np.abs(lead - harder) / 2)).mean(0)
    return min(_GAIN * float(((before[0] + before[1:]) * lost).max(initial=0)), 1.0)


def loss_from_changes(changed: int, inputs: int) -> float:
    """The loss to expect where the best class changes on this many inputs, whatever the probabilities say.

    A model that was trained to be unsure has small leads even where it is right, and `expected_loss` then reads low.
    The first inputs to change are the doubtful ones, so the loss grows with the square of their share.
    """
    return 0.5 * changed * (changed - 1) / (inputs * max(inputs - 1, 1))


def _unlisted(rows: Array) -> float:
    """The most that a class which is not among the rows can have."""
    return float(min(rows[-1, 1], max(1 - rows[:, 1].sum(), 1e-7)))
