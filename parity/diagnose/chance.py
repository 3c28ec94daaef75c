"""How far two sound quantisations of one model can differ by chance, when there are few results to average."""

import math
from collections.abc import Sequence

from parity.core.results import Agreement

_INDEPENDENT = 10
"""The boxes or pixels of one image move together, and count as this many results at most."""


def chance(images: Sequence[Agreement]) -> float:
    """1 for a single result, falling as there are more."""
    return 1 / math.sqrt(max(sum(min(sum(image.counts.values()), _INDEPENDENT) for image in images), 1))


def far_worse(distortion: float, sound: float, images: Sequence[Agreement], alike: bool = True) -> bool:
    """Whether `distortion` is too far above `sound` for chance. NaN is.

    Quantisations that are not `alike` differ in which tensors they round and in their calibration images.
    """
    least, spread = (1.35, 1.25) if alike else (1.7, 3.0)
    return not distortion <= sound * (least + spread * chance(images))
