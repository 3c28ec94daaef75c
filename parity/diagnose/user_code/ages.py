"""Dumps that an earlier run of the user's program may have left."""

import time
from datetime import datetime
from pathlib import Path

from parity.core.words import some
from parity.io.dumps import DumpFolder
from parity.io.samples import Samples

_PAUSE, _DAY = 3600, 86_400
"""In seconds: no run pauses this long between two dumps; and dumps this old may not be of today's program."""


def age_notes(folder: DumpFolder, samples: Samples, weights: Path | None) -> list[str]:
    files = {folder.source(name, stage) for name in samples.names for stage in folder.stages(name)}
    written = sorted((file.stat().st_mtime, file) for file in files)
    newest, again = written[-1][0], "; if they are left from an earlier run, delete them and dump again"
    if pauses := [place for place in range(1, len(written)) if written[place][0] - written[place - 1][0] > _PAUSE]:
        old = written[: pauses[-1]]
        names = some([file.relative_to(folder.path) for _, file in old])
        return [f"some dumps are much older than the others, from {_date(old[-1][0])}: {names}{again}"]
    if weights and weights.stat().st_mtime > newest + _PAUSE:
        return [f"the dumps are from {_date(newest)}, and so older than {weights.name}{again}"]
    return [f"the dumps are old, from {_date(newest)}{again}"] if time.time() - newest > _DAY else []


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).isoformat(" ", "minutes")
