"""Dividing the images of a repair: to calibrate on, to search on, and to verify on."""

from dataclasses import dataclass

from parity.core.errors import InputError
from parity.io.samples import Samples

MOST_SEARCHED = 32


@dataclass(frozen=True)
class Split:
    calibration: Samples
    search: Samples
    held_out: Samples
    """Shares no file with the other two, nor a copy of one."""


def split(samples: Samples, calibration: Samples) -> Split:
    """At least half of `samples` are held out. If there are enough, the search avoids the calibration images too."""
    names = {samples.digest(name): name for name in samples.names}
    if len(names) < 2:
        raise InputError("give at least 2 different images: a repair is checked on images that it was not fitted to")
    calibrated = {name: calibration.digest(name) for name in calibration.names}
    unseen = [key for key in names if key not in calibrated.values()]
    count = min(MOST_SEARCHED, len(names) // 2)
    pool = unseen if len(unseen) - count >= len(names) // 2 else list(names)
    # Evenly spread, because names often sort by class or by camera.
    search = [pool[index * len(pool) // count] for index in range(count)]
    rest = [key for key in pool if key not in search]
    held_out = set(
        sorted(rest, key=lambda key: key not in unseen)[: max(len(names) // 2, len(set(rest) & set(unseen)))]
    )
    searched = samples.only([names[key] for key in search])
    usable = calibration.only([name for name, key in calibrated.items() if key not in held_out])
    return Split(usable or searched, searched, samples.only([names[key] for key in rest if key in held_out]))
