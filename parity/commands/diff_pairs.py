"""Which tensor of one side goes with which of the other. Names pair exactly or by the user's map, never by likeness."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from parity.core.errors import InputError, unknown
from parity.io.catalogue import Catalogue
from parity.io.dumps import STAGES
from parity.io.formats.trtexec import file_safe, without_counter


def pair_names(reference: Catalogue, actual: Catalogue, renames: Mapping[str, str]) -> dict[str, str]:
    """The actual side's name for each of the reference's that has a partner."""
    if not renames and _lone_files(reference, actual):
        return dict(zip(reference.entries, actual.entries, strict=True))
    mapped = _apply(renames, reference.entries, actual.entries)
    taken = set(mapped.values())
    pairs = {name: name for name in reference.entries if name in actual.entries and name not in taken} | mapped
    taken = set(pairs.values())
    left = [name for name in reference.entries if name not in pairs]
    right = [name for name in actual.entries if name not in taken]
    pairs |= _by_file_name(left, right, actual)
    return pairs | {b: a for a, b in _by_file_name(right, left, reference).items() if b not in pairs}


def selected(name: str, patterns: Sequence[str]) -> bool:
    """Whether a glob matches the name or whole `/`-separated parts of it. No patterns select everything."""
    return not patterns or any(fnmatchcase(f"/{name}/", f"*/{pattern.strip('/')}/*") for pattern in patterns)


def check_patterns(patterns: Sequence[str], names: Sequence[str]) -> None:
    """Beside a pattern that selects something, a misspelt one would go unnoticed. Any stage may be absent, though."""
    idle = [pattern for pattern in patterns if not any(selected(name, [pattern]) for name in names)]
    if len(idle) < len(patterns) and (misspelt := [pattern for pattern in idle if pattern and pattern not in STAGES]):
        raise InputError(f"--only {misspelt[0]!r} matches no image, stage or tensor on either side")


def _lone_files(*sides: Catalogue) -> bool:
    """Two files of one tensor each, of which at least one has no name but its file's."""
    lone = all(side.root.is_file() and len(side.entries) == 1 for side in sides)
    return lone and any(entry.key is None for side in sides for entry in side.entries.values())


def _apply(renames: Mapping[str, str], left: Iterable[str], right: Mapping[str, object]) -> dict[str, str]:
    """A rename holds for a whole name, and for its last parts under every image."""
    pairs: dict[str, str] = {}
    for old, new in renames.items():
        found = {name: name.removesuffix(old) + new for name in left if name == old or name.endswith(f"/{old}")}
        if not found:
            raise unknown("reference tensor", old, list(left)[:1000])
        if not any(name in right for name in found.values()):
            raise unknown("actual tensor", new, list(right)[:1000])
        pairs |= {name: partner for name, partner in found.items() if partner in right}
    if repeated := [name for name, count in Counter(pairs.values()).items() if count > 1]:
        raise InputError(f"the map sends two tensors to {repeated[0]!r}")
    return pairs


def _by_file_name(names: list[str], file_names: list[str], files: Catalogue) -> dict[str, str]:
    """Pairs where a file is named after a tensor as trtexec does it, and after no other tensor."""
    spelt: dict[str, list[str]] = {}
    for name in file_names:
        if files.entries[name].key is None:
            folder, slash, stem = name.rpartition("/")
            spelt.setdefault(file_safe(folder + slash + without_counter(stem)), []).append(name)
    counts = Counter(map(file_safe, names))
    return {n: spelt[safe][0] for n in names if counts[safe := file_safe(n)] == 1 and len(spelt.get(safe, ())) == 1}
