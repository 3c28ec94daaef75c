"""How far two sound quantisations of one model can differ by chance, when there are few results to average."""

import math

from parity.core.results import Agreement


def chance(agreement: Agreement) -> float:
    """1 for a single box or image, falling as there are more."""
    return 1 / math.sqrt(max(sum(agreement.counts.values()), 1))


def far_worse(distortion: float, sound: float, agreement: Agreement, alike: bool = True) -> bool:
    """Whether `distortion` is too far above `sound` for chance. NaN is.

    Quantisations that are not `alike` differ in which tensors they round and in their calibration images.
    """
    least, spread = (1.35, 1.25) if alike else (1.7, 3.0)
    return not distortion <= sound * (least + spread * chance(agreement))
