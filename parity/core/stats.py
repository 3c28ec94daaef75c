"""How two tensors differ."""

import math
from typing import Protocol

from msgspec import Struct

from parity.core.tensors import DeviceArray


class Stats(Struct, kw_only=True, omit_defaults=True):
    """Error figures over the elements that are finite on both sides; the others are counted."""

    count: int
    max_error: float
    mean_error: float
    rms_error: float
    reference_rms: float
    reference_peak: float
    snr_db: float | None
    """`None` where the error or the reference is all zero."""
    cosine: float | None
    reference_nonfinite: int
    actual_nonfinite: int
    worst_index: tuple[int, ...]
    worst_reference: float
    worst_actual: float
    worst_channel: int | None
    """The channel with the largest squared error."""
    worst_image: str = ""
    channel_errors: list[float] = []
    """RMS error by channel."""

    @property
    def finite_error(self) -> float:
        """RMS error over the reference's RMS, of the finite elements."""
        return self.rms_error / max(self.reference_rms, 1e-30)

    @property
    def relative_error(self) -> float:
        """`finite_error`, or infinity if anything is not finite."""
        return math.inf if self.reference_nonfinite or self.actual_nonfinite else self.finite_error


class Meter(Protocol):
    """Sums the differences of many named tensors over many images."""

    def add(self, key: str, reference: DeviceArray, actual: DeviceArray) -> None:
        """Measure one pair of equal shape. Neither may be changed in place before `finish_image`."""

    def finish_image(self, name: str) -> None:
        """Charge the pairs added since the last call to this image."""

    def fork(self) -> "Meter":
        """A meter to which another thread may add one image. Finishing that image adds it to these totals."""

    def totals(self) -> dict[str, Stats]: ...
