"""The user's own Python, named as `module:name` or `file.py:name`."""

import contextlib
import importlib
import re
import runpy
import site
import sys
import sysconfig
import time
from collections.abc import Iterator
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from parity.core.errors import InputError, one_line


def names_code(text: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[\w.]{2,}):\w+", text))


def load_object(text: str) -> Any:
    """A module is looked for in the working folder too, and a file may import its neighbours."""
    if not names_code(text):
        raise InputError(f"{text!r} is not of the form module:function or file.py:function")
    where, _, name = text.rpartition(":")
    is_file = where.endswith(".py")
    _OWN.enter(Path(where).resolve().parent if is_file else Path.cwd())
    try:
        members = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    except Exception as error:  # The user's code.
        raise InputError(f"{text}: cannot be imported ({one_line(error)})") from error
    if not is_file:
        _OWN.watch(where)
    if name not in members:
        raise InputError(f"{text}: {where} has no {name!r}")
    return members[name]


class _OwnCode:
    """Python imports a module once, so a second run in one process would check code that has since been edited.

    While nothing changes the modules stay, with whatever state the caller has given them.
    """

    def __init__(self) -> None:
        self._roots: set[Path] = set()
        """The folders that the user's modules are imported from."""
        self._added: set[str] = set()
        """Those that we put on `sys.path`."""
        self._entered = 0

    def enter(self, folder: Path) -> None:
        """Make the next import see the files as they are now, and `folder`'s before those of an earlier folder."""
        since, self._entered = self._entered, time.time_ns()
        modules = list(self._modules())
        edited = [file for _, _, file in modules if _changed_since(file, since)]
        earlier = {package for root, package, _ in modules if root != folder and str(root) in self._added}
        shadowed = any(_offers(folder, package) for package in earlier)
        for file in edited:  # Bytecode is trusted if the source has the same size and the same second.
            with contextlib.suppress(OSError):
                Path(cache_from_source(str(file))).unlink()
        if edited or shadowed:  # All of them, since each may hold names from the others.
            packages = {package for _, package, _ in modules}
            for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
                del sys.modules[name]
        self._search(str(folder))
        self._roots.add(folder)
        importlib.invalidate_caches()

    def watch(self, module: str) -> None:
        """It may come from elsewhere, as by `PYTHONPATH` or an editable install."""
        top = sys.modules.get(module.partition(".")[0])
        places = getattr(top, "__path__", None) or filter(None, [getattr(top, "__file__", None)])
        self._roots.update(Path(place).parent for place in places)

    def _search(self, folder: str) -> None:
        if folder in self._added or folder not in sys.path:
            self._added.add(folder)
            first = next((index for index, entry in enumerate(sys.path) if entry in self._added), len(sys.path))
            sys.path[first:] = [folder, *(entry for entry in sys.path[first:] if entry != folder)]

    def _modules(self) -> Iterator[tuple[Path, str, Path]]:
        """Each one's root, top-level name and file. Installed libraries do not survive a second import."""
        installed = {*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")}
        roots = self._roots - set(map(Path, installed))
        for name, module in list(sys.modules.items()) if roots else ():
            package, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
            if package not in ("parity", "__main__") and isinstance(file, str):
                for root in roots:
                    if file.startswith(stem := str(root / package)) and file[len(stem) :][:1] in (".", "/", "\\"):
                        yield root, package, Path(file)


def _changed_since(file: Path, moment: int) -> bool:
    """By its inode's time too, since a copy may keep the time of its original."""
    try:
        found = file.stat()
    except OSError:
        return True
    return max(found.st_mtime_ns, found.st_ctime_ns) >= moment


def _offers(folder: Path, package: str) -> bool:
    return (folder / f"{package}.py").is_file() or any((folder / package).glob("*.py"))


_OWN = _OwnCode()
