"""A detector on the GPU, a batch at a time: only the resized images go up, and only the kept boxes come down."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import TYPE_CHECKING, TypeAlias

import torch

from parity.accuracy.boxes import BoxMetric
from parity.accuracy.metric import Predictions
from parity.backends import cuda
from parity.commands.gate.measure import Side, Work
from parity.core.devices import cores
from parity.core.errors import InputError, UnsupportedError
from parity.core.tensors import Array
from parity.core.threads import ahead
from parity.models.binding import bind_outputs
from parity.stages.decode import Decode
from parity.stages.detection import DetectionPipeline
from parity.stages.geometry import Placement

if TYPE_CHECKING:
    from parity.commands.gate.measure import Measurer

Network: TypeAlias = Callable[[torch.Tensor], Sequence[torch.Tensor]]

_PIXELS = 32 * 640 * 640
"""In a batch."""
_MOST_IMAGES = 32
_MOST_READERS = 6
"""More only keep the interpreter from the thread that feeds the GPU."""


def can_batch(measurer: "Measurer", side: Side) -> bool:
    """The kernels stand in for the reference's stages, so a target's other stages of its own are run one by one."""
    reference = measurer.data.evaluated
    if type(reference.pipeline) is not DetectionPipeline or side not in ((), ("engine",)) or cuda.missing():
        return False
    from parity.backends.cuda.heads import layout

    try:
        layout(reference.pipeline.head)
    except UnsupportedError:
        return False
    if not side:
        return reference.weights.graph is None
    if measurer.engine is None:
        return False
    (shape,), specs = (array.shape for array in reference.example.values()), measurer.engine.inputs
    fits = len(specs) == 1 and "float" in specs[0].dtype and specs[0].accepts((*specs[0].sizes[:1], *shape[1:]))
    return fits and hasattr(measurer.engine, "run_on_device")


class Batches:
    def __init__(self, measurer: "Measurer") -> None:
        self._measurer, self._reference = measurer, measurer.data.evaluated
        pipeline, metric = self._reference.pipeline, measurer.data.metric
        assert isinstance(pipeline, DetectionPipeline) and isinstance(metric, BoxMetric)
        self._pipeline, self._metric = pipeline, metric
        self._size = max(1, min(_MOST_IMAGES, _PIXELS // (pipeline.before.size[0] * pipeline.before.size[1])))
        self._reference_batch = 0

    def run(self, work: Iterable[Work]) -> Iterator[list[Predictions]]:
        from parity.backends.cuda.letterbox import letterbox

        read = ahead(self._read, work, min(cores(), _MOST_READERS), depth=3 * self._size)
        for sides, group in groupby(read, lambda entry: entry[0]):
            while batch := list(islice(group, self._size)):
                _, canvases, placements = zip(*batch, strict=True)
                inputs = letterbox(canvases, self._pipeline.before)
                outputs = (self._target(inputs) if side else self._model(inputs) for side in sides)
                yield from map(list, zip(*(self._finish(one, placements) for one in outputs), strict=True))

    def _read(self, work: Work) -> tuple[tuple[Side, ...], Array, Placement]:
        """Resized here, by the library that the model was trained with; the kernel then only normalises."""
        sample, stage = self._reference.samples.named(work[0]), self._pipeline.before
        placement = stage.placement(sample.size)
        return work[1], stage.canvas(sample.image, placement), placement

    def _finish(self, outputs: Sequence[torch.Tensor], placements: Sequence[Placement]) -> list[Predictions]:
        from parity.backends.cuda.decode import decode
        from parity.backends.cuda.letterbox import restore
        from parity.backends.cuda.nms import nms

        stage = self._pipeline.stages["decode"]
        assert isinstance(stage, Decode)
        found = restore(nms(decode(outputs, stage), self._reference.case.nms), placements).to_host()
        kept = [self._metric.keep_rows(place.source, rows) for place, rows in zip(placements, found, strict=True)]
        finite = torch.stack([output.flatten(1).isfinite().all(1) for output in outputs]).all(0)
        for one, sound in zip(kept, finite.tolist(), strict=True):
            one.spoilt = "" if sound else "engine"
        return kept

    def _forward(self, images: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._reference.forward_on_device({"images": images})

    def _model_batch(self, inputs: torch.Tensor) -> int:
        self._reference_batch = self._reference_batch or (self._size if _takes_batches(self._forward, inputs) else 1)
        return self._reference_batch

    def _model(self, inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        outputs = _in_parts(self._forward, inputs, self._model_batch(inputs))
        if not all(output.isfinite().all() for output in outputs):
            raise InputError("the reference's own output is NaN or infinite on one of the images")
        return outputs

    def _target(self, inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        engine, artifact = self._measurer.engine, self._reference.job.artifact
        assert engine
        spec, what = engine.inputs[0], str(artifact.path) if artifact else "the deployment"
        is_module = self._measurer.target.backend == "torch"
        size = self._model_batch(inputs) if is_module else spec.shape[0] or engine.batch_for(self._size)

        def network(images: torch.Tensor) -> Sequence[torch.Tensor]:
            outputs = engine.run_on_device({spec.name: images})  # type: ignore[attr-defined]
            if is_module:
                return list(outputs.values())
            if size == 1:
                return list(bind_outputs(self._reference, outputs, what).values())
            slots = (
                bind_outputs(self._reference, {name: tensor[slot : slot + 1] for name, tensor in outputs.items()}, what)
                for slot in range(size)
            )
            return [torch.cat(parts) for parts in zip(*(slot.values() for slot in slots), strict=True)]

        return _in_parts(network, inputs, size)


def _in_parts(network: Network, inputs: torch.Tensor, size: int) -> list[torch.Tensor]:
    """Always `size` images at a time, so that an image's results do not depend on where a batch began or ended."""
    gathered: list[torch.Tensor] = []
    for start in range(0, len(inputs), size):
        part = inputs[start : start + size]
        count = len(part)
        outputs = network(part if count == size else torch.cat([part, part[:1].expand(size - count, -1, -1, -1)]))
        gathered = gathered or [one.new_empty((len(inputs), *one.shape[1:]), dtype=torch.float32) for one in outputs]
        for whole, output in zip(gathered, outputs, strict=True):
            whole[start : start + count] = output[:count]  # A runtime may write its next outputs over these.
    return gathered


def _takes_batches(network: Network, inputs: torch.Tensor) -> bool:
    """A model written for one image may refuse a batch, or mix its images up."""
    pair = torch.cat([inputs[:1].flip(-1), inputs[:1]])
    alone = network(pair[1:])
    try:
        together = network(pair)
    except Exception:  # The user's model.
        return False
    return all(
        len(both) == 2 and both[1:].shape == one.shape and (both[1:] - one).norm() <= 1e-3 * one.norm()
        for both, one in zip(together, alone, strict=True)
    )
