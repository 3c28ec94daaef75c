"""Which function explains the faults of which stage. Another package's stage may register its own."""

from collections.abc import Sequence
from functools import singledispatch

from parity.diagnose.causes.base import Cause, Observation
from parity.diagnose.causes.masks import explain_masks
from parity.diagnose.causes.scores import explain_scores
from parity.stages.base import Stage
from parity.stages.classes import TopFive
from parity.stages.masks import Masks
from parity.stages.pixels import PixelClasses


@singledispatch
def explain(stage: Stage, seen: Sequence[Observation]) -> list[Cause] | None:
    """The causes that reproduce what the target made of every sample in `seen`; `None` if no known one does."""
    return None


explain.register(Masks, lambda stage, seen: explain_masks(seen))
explain.register(TopFive, lambda stage, seen: explain_scores(seen))
explain.register(PixelClasses, lambda stage, seen: explain_scores(seen))
