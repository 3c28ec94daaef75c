"""Weights that a quantiser changed on purpose, told apart from one layer that is wrong.

Equalisation and SmoothQuant move a factor for each channel from one layer to its neighbour. Further training, GPTQ and
the like change layers throughout the model. Only the drop can judge either.
"""

from collections.abc import Sequence
from statistics import median

from parity.graph.model import WEIGHTED
from parity.graph.pairing import Pair

_LEAST_LAYERS, _LEAST_SHARE = 3, 0.25
_OUTLIER, _LEAST_OUTLIER = 5.0, 0.3
"""Among retrained layers, one is still wrong if it has moved this many times as far as most, and by this share."""


def is_widespread(changed: int, layers: int) -> bool:
    return changed >= max(_LEAST_LAYERS, _LEAST_SHARE * layers)


def adapted(pairs: Sequence[Pair]) -> set[str]:
    """The tensors of the layers whose weights were equalised or retrained, and of the factors that were put in."""
    changed = {p.tensor: p.difference for p in pairs if p.difference and p.difference.cause == "weights"}
    by_tensor = {pair.tensor: pair for pair in pairs}
    rescaled = {tensor for tensor, difference in changed.items() if difference.rescaled}
    factors = {pair.tensor for pair in pairs if pair.reference is None and pair.op in ("Mul", "Div")}
    layers, near = sum(pair.op in WEIGHTED for pair in pairs), {t for t, d in changed.items() if d.near}
    found: set[str] = set()
    for tensor in rescaled:
        seen, waiting = set(), list(by_tensor[tensor].sources)
        while waiting:
            if (source := waiting.pop()) not in seen:
                seen.add(source)
                if source in rescaled or (source in factors and len(by_tensor[source].sources) < 2):
                    found |= {tensor, source}
                elif by_tensor[source].op not in WEIGHTED:
                    waiting += by_tensor[source].sources
    left = {tensor: difference for tensor, difference in changed.items() if tensor not in found}
    moved = [d.distance for tensor, d in left.items() if by_tensor[tensor].op in WEIGHTED and not d.shift]
    if is_widespread(len(moved), layers):
        farthest = max(_OUTLIER * median(moved), _LEAST_OUTLIER)
        found |= {t for t, d in left.items() if d.distance <= farthest or by_tensor[t].op not in WEIGHTED}
    return found | near if is_widespread(len(near), layers) else found
