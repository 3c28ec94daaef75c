"""A program that decodes its network's outputs as if they were written as the reference's are."""

from collections.abc import Iterator

from parity.core.tensors import Tensors
from parity.diagnose.causes.base import Cause
from parity.models.adapter import Adapter
from parity.models.adapter.assembly import Assembly


def misreadings(adapter: Adapter, outputs: Tensors) -> Iterator[tuple[Cause, Tensors]]:
    """For each convention in `outputs`: the cause, and what a program that overlooks it takes them for."""
    if not isinstance(reading := adapter.reading, Assembly):
        return
    conventions = {piece.field.role: piece.field.convention.words for piece in reading.pieces}
    for role, words in conventions.items():
        if words:
            message = f"it does not convert the engine's {role}: {words}"
            fix = f"Convert the {role} in decode, or export the model in the way that your code expects."
            name = "box-format" if role == "boxes" else "decode-formula"
            yield Cause("decode", name, message, fix), reading(outputs, 0, ignoring=role)
