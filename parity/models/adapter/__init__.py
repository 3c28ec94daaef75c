"""How a deployment's inputs and outputs relate to the reference's, found by running both. See docs/adapter.md."""

from parity.models.adapter.adapter import Adapter
from parity.models.adapter.arrays import laid_out
from parity.models.adapter.search import adapter_by_shape, adapter_for

__all__ = ["Adapter", "adapter_by_shape", "adapter_for", "laid_out"]
