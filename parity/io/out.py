"""The `--out` folder, where only what Parity wrote is ever replaced or removed."""

import contextlib
import json
import os
from pathlib import Path

from parity.core.errors import InputError
from parity.core.paths import write_atomically, writing

_LEDGER = ".parity-files"


class OutFolder:
    """Keeps a ledger of its files, which several processes may add to at once."""

    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise InputError(f"{root}: --out must be a folder")
        self.root = root
        self._ledger = root / _LEDGER
        self._ours = self._read_ledger()

    def claim(self, name: str) -> Path:
        """The path to write `name` to. Refuses if somebody else's file is there."""
        path = self.root / name
        if name not in self._ours and os.path.lexists(path) and name not in self._read_ledger():
            raise InputError(f"{path} exists and Parity did not write it; move it, or choose another --out")
        with writing(self.root):
            path.parent.mkdir(parents=True, exist_ok=True)
            if name not in self._ours:
                with self._ledger.open("a") as ledger:
                    ledger.write("\n" + json.dumps(name))  # First, in case a full disk cut the last line short.
                self._ours.add(name)
        return path

    def holds(self, prefix: str, path: Path) -> bool:
        """Whether `path` is, or is a folder with, one of our files whose name starts with `prefix`."""
        root, path = self.root.resolve(), path.resolve()
        return any((root / name).is_relative_to(path) for name in self._ours if name.startswith(prefix))

    def clear(self, prefix: str) -> None:
        """Remove our files whose names start with `prefix`, and the folders that this empties."""
        stale = {name for name in self._ours if name.startswith(prefix)}
        if not stale:
            return
        for name in stale:
            (self.root / name).unlink(missing_ok=True)
        for folder in sorted({parent for name in stale for parent in Path(name).parents[:-1]}, reverse=True):
            with contextlib.suppress(OSError):
                (self.root / folder).rmdir()
        self._ours -= stale
        write_atomically(self._ledger, "\n".join(map(json.dumps, sorted(self._ours))).encode())

    def _read_ledger(self) -> set[str]:
        names = set()
        for line in self._ledger.read_text().splitlines() if self._ledger.exists() else ():
            with contextlib.suppress(ValueError):  # A killed run may have cut its last line short.
                names.add(json.loads(line))
        return {name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts}
