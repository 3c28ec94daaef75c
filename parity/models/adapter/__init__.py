"""Feeding a deployment as it wants to be fed, and reading its outputs as the reference lays them out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parity.core.tensors import DeviceArray, Tensors, TensorSpec
from parity.graph.model import Graph
from parity.models.binding import bind_inputs, bind_outputs
from parity.models.reference import Reference


class Adapter:
    """How a deployment's inputs and outputs relate to the reference's."""

    stage = "engine"
    """The stage whose output `outputs` gives: `engine`, or `nms` for a file with NMS inside."""
    plain = True
    """Nothing but naming and batch slots is adapted."""
    description = ""
    """One line that says what was found. Empty if nothing was."""

    def __init__(self, reference: Reference, specs: tuple[TensorSpec, ...], what: str) -> None:
        self._reference, self._specs, self._what = reference, specs, what
        self.settings: dict[str, Any] = {}
        """Case settings read from the file, such as NMS thresholds."""
        batched = all(array.shape[:1] == (1,) for array in reference.example.values())
        self.batch: int | None = specs[0].shape[0] if batched and specs and specs[0].shape else 1
        """The fixed batch; `None` where it is dynamic, and 1 where there is no batch axis."""

    def inputs(self, feeds: Sequence[Tensors]) -> Tensors:
        """One batch of the reference's feeds, a sample to a slot. The last is repeated to fill a fixed batch."""
        if len(feeds) == 1:
            return bind_inputs(self._reference, self._specs, feeds[0])
        slots = [*feeds, *[feeds[-1]] * ((self.batch or 0) - len(feeds))]
        batch = {name: np.concatenate([slot[name] for slot in slots]) for name in feeds[0]}
        return bind_inputs(self._reference, self._specs, batch)

    def outputs(
        self, outputs: Mapping[str, DeviceArray], slot: int = 0, feeds: Tensors | None = None
    ) -> dict[str, DeviceArray]:
        """One slot's result, under the reference's names and in its layout. `feeds` are that slot's."""
        own = {name: tensor[slot : slot + 1] for name, tensor in outputs.items()} if slot else outputs
        return bind_outputs(self._reference, own, self._what)

    def comparable(self, reference_outputs: Tensors) -> Tensors:
        """The reference's outputs, less the information that the deployment does not give."""
        return reference_outputs


def adapter_for(
    reference: Reference,
    inputs: tuple[TensorSpec, ...],
    run: Callable[[Tensors], Tensors],
    graph: Graph | None,
    what: str,
) -> Adapter:
    """The adapter of a deployment that takes `inputs`. `graph` is its graph, if it shows one; `what` names it."""
    return Adapter(reference, inputs, what)
