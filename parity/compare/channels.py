"""Channels that one quantiser's scale is too coarse for."""

from collections.abc import Sequence


def drowned(channels: Sequence[tuple[int, float, float]], step: float | None) -> list[int]:
    """Of (index, RMS error, RMS signal), those below one step that lose half their signal.

    None unless they are many and others fill the range, since most layers have a few channels that are nearly dead.
    """
    if not step:
        return []
    lost = [index for index, error, signal in channels if 0 < signal < step and error >= signal / 2]
    return lost if len(lost) >= len(channels) / 4 and any(signal > 4 * step for _, _, signal in channels) else []
