"""What a model takes, as far as inputs must know it to be valid."""

from dataclasses import dataclass
from typing import TypeAlias

from parity.core.tensors import TensorSpec


@dataclass(frozen=True)
class ModelInput(TensorSpec):
    table: int | None = None
    """The number of rows in the embedding table that its values index."""
    used: bool = True

    @property
    def is_image(self) -> bool:
        pixels = self.dtype.startswith("float") or self.dtype == "uint8"
        return (
            pixels and len(self.shape) == 4 and 3 in (self.shape[1], self.shape[3]) and not self.name.startswith("past")
        )


Signature: TypeAlias = tuple[ModelInput, ...]


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def takes_an_image(signature: Signature) -> bool:
    return len(signature) == 1 and signature[0].is_image
