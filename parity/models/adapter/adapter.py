"""Feeding a deployment as it wants to be fed, and reading its outputs as the reference lays them out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from parity.core.tensors import DeviceArray, Tensors, TensorSpec
from parity.core.words import some
from parity.models.adapter.feeding import Feeding
from parity.models.adapter.reading import Reading


@dataclass(frozen=True)
class Adapter:
    feeding: Feeding
    reading: Reading
    batch: int | None
    """The fixed batch; `None` where it is dynamic, and 1 where there is no batch axis."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Case settings read from the file, such as NMS thresholds."""

    @property
    def stage(self) -> str:
        """The stage whose output `outputs` gives: `engine`, or `nms` for a file with NMS inside."""
        return self.reading.stage

    @property
    def plain(self) -> bool:
        """Nothing is adapted but names, types, batch slots and the layouts that shapes declare."""
        return self.reading.plain and not self.feeding.words

    @property
    def description(self) -> str:
        """One line that says what was found. Empty if nothing was."""
        clauses, reading = [*self.feeding.words, *self.reading.words], self.reading
        if reading.missing:
            clauses.append(f"not compared, since only the reference has them: {some(reading.missing)}")
        if reading.unused:
            clauses.append(f"outputs of its own that were not compared: {some(reading.unused)}")
        return "; ".join(clauses)

    def inputs(self, feeds: Sequence[Tensors], specs: tuple[TensorSpec, ...] | None = None) -> Tensors:
        """One batch of the reference's feeds, a sample to a slot. The last is repeated to fill a fixed batch.

        `specs` are the inputs of a rewritten form of the deployment's graph, if it is that which is fed.
        """
        return (self.feeding if specs is None else replace(self.feeding, specs=specs))(feeds)

    def outputs(
        self, outputs: Mapping[str, DeviceArray], slot: int = 0, feeds: Tensors | None = None
    ) -> dict[str, DeviceArray]:
        """One slot's result, under the reference's names and in its layout. Gradients pass through it.

        If `stage` is `nms`: the rows under that name, then the outputs that NMS does not touch, such as prototypes.
        """
        return self.reading(outputs, slot)

    def comparable(self, reference_outputs: Tensors, outputs: Tensors | None = None) -> Tensors:
        """The reference's engine outputs, less the information that the deployment does not give.

        `outputs` are the deployment's on the same input, as `outputs()` gives them. They settle near-ties.
        """
        return self.reading.comparable(reference_outputs, outputs)
