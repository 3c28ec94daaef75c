"""How far two sound quantisations of one model can differ by chance, when there are few results to average."""

import math

from parity.core.results import Agreement


def chance(agreement: Agreement) -> float:
    """1 for a single box or image, falling as there are more."""
    return 1 / math.sqrt(max(sum(agreement.counts.values()), 1))


def far_worse(distortion: float, sound: float, agreement: Agreement) -> bool:
    """Whether `distortion` is more than another quantisation as sound as this one could show. NaN is."""
    return not distortion <= sound * (1.35 + 1.25 * chance(agreement))
