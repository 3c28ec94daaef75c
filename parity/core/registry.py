"""Finding families and backends by name, ours and other packages' alike."""

from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from parity.core.errors import InputError, one_line, unknown


class Registry:
    """Built-in `name` is the attribute `attribute` of the module `package.name`; others come from entry points."""

    def __init__(
        self, what: str, package: str, attribute: str, built_in: Iterable[str], replaceable: Iterable[str] = ()
    ) -> None:
        """`replaceable` names yield to an entry point: a plugin may have had one before it was built in."""
        self._replaceable = set(replaceable)
        self._what, self._group = what, package
        self._built_in = {
            name: EntryPoint(name, f"{package}.{name.replace('-', '_')}:{attribute}", package) for name in built_in
        }

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._built_in, *sorted(entry_points(group=self._group).names)]))

    def load(self, name: str) -> Any:
        if name in self._built_in and not (name in self._replaceable and entry_points(group=self._group, name=name)):
            return self._built_in[name].load()
        for entry in entry_points(group=self._group, name=name):
            try:
                return entry.load()
            except Exception as error:  # Another package's code.
                raise InputError(
                    f"the {self._what} {name!r} ({entry.value}) failed to load: {one_line(error)}"
                ) from error
        raise unknown(self._what, name, self.names())
