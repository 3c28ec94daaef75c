"""A classifier's labels as a list, in the order of its inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from parity.core.errors import InputError
from parity.io.labels import Labels, spelling
from parity.io.tensor_inputs import LABEL_KEYS, SUFFIXES, read_arrays
from parity.io.text_inputs import lines_of


def read_label_list(
    source: Path, inputs: Mapping[str, Path], names: Sequence[str], classes: int, limited: bool
) -> Labels[int]:
    """Class numbers or names: one to a line, or a NumPy array. Only `limited` inputs may leave labels over."""
    if source.suffix.lower() in SUFFIXES:
        arrays = read_arrays(source)
        key = next((key for key in (*LABEL_KEYS, "y") if key in arrays), None)
        if key is None and len(arrays) > 1:
            raise InputError(f"{source}: holds no array named labels")
        entries = [f"{x:g}" if isinstance(x, float) else str(x) for x in arrays[key or min(arrays)].ravel().tolist()]
    else:
        entries = list(lines_of(source).values())
    if len(entries) < len(inputs) or (len(entries) > len(inputs) and not limited):
        raise InputError(
            f"{source}: has {len(entries):,} labels for {len(inputs):,} inputs; give one for each, in order"
        )
    index = {spelling(name): place for place, name in enumerate(names)} | {
        str(place): place for place in range(classes)
    }
    truths = {}
    for name, entry in zip(inputs, entries, strict=False):
        if (key := spelling(entry) if entry[:1].isalpha() else entry) not in index:
            raise InputError(
                f"{source}: {entry[:40]!r} is neither the name nor the number of one of the model's classes"
            )
        truths[name] = index[key]
    return Labels(str(source), truths)
