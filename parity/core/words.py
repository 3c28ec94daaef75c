"""Counts, names and shapes as messages give them."""

from collections.abc import Iterable, Sequence

from parity.core.tensors import Array, TensorSpec


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def some(names: Sequence[object], most: int = 3) -> str:
    """The first few, and how many are left out."""
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def shapes_text(tensors: Iterable[Array | TensorSpec]) -> str:
    return " and ".join(str(list(tensor.shape)) for tensor in tensors)
