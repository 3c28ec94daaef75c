"""A box detector on the GPU, a batch at a time: only the resized images go up, and only the kept boxes come down."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import TypeAlias, TypeVar

import torch

from parity.backends import cuda
from parity.core.devices import cores
from parity.core.errors import InputError, UnsupportedError
from parity.core.tensors import Array, Sample, Trace
from parity.core.threads import ahead
from parity.execute.chain import Route
from parity.execute.executor import Reduce, Work
from parity.execute.network import EngineStage
from parity.io.views import view
from parity.models.reference import Reference
from parity.stages.detection import DetectionPipeline, OrientedPipeline, PosePipeline
from parity.stages.geometry import Placement

T = TypeVar("T")
Network: TypeAlias = Callable[[torch.Tensor], Sequence[torch.Tensor]]

_WITH_KERNELS = (DetectionPipeline, PosePipeline, OrientedPipeline)
"""A subclass may have other stages."""
_PIXELS = 32 * 640 * 640
"""In a batch."""
_MOST_IMAGES = 32
_MOST_READERS = 6
"""More only keep the interpreter from the thread that feeds the GPU."""


def runs_on_device(reference: Reference, route: Route) -> bool:
    """The kernels stand in for the reference's stages, so a route with other stages of its own cannot use them."""
    pipeline, stage = route.pipeline, route.engine
    if type(pipeline) not in _WITH_KERNELS or set(route.own) - {"engine"} or route.narrow or cuda.missing():
        return False
    from parity.backends.cuda.heads import layout

    assert isinstance(pipeline, DetectionPipeline)
    try:
        layout(pipeline.head)
    except UnsupportedError:
        return False
    if not route.own:
        return reference.weights.graph is None
    if stage is None or not stage.engine.on_device or not stage.adapter.plain:
        return False
    (shape,), specs = (array.shape for array in reference.example.values()), stage.engine.inputs
    return len(specs) == 1 and "float" in specs[0].dtype and specs[0].accepts((*specs[0].sizes[:1], *shape[1:]))


class DeviceExecutor:
    """As `Executor`, for routes that `runs_on_device`. A trace holds `engine`, still on the GPU, and `restore`."""

    def __init__(self, reference: Reference) -> None:
        assert isinstance(reference.pipeline, DetectionPipeline)
        self.reference, self._preprocess = reference, reference.pipeline.before
        height, width = self._preprocess.size
        self._size = max(1, min(_MOST_IMAGES, _PIXELS // (height * width)))
        self._reference_batch = 0

    def run(self, work: Iterable[Work], routes: Sequence[Route], reduce: Reduce[T]) -> Iterator[T]:
        from parity.backends.cuda.letterbox import letterbox

        read = ahead(self._read, work, min(cores(), _MOST_READERS), depth=3 * self._size)
        for its_routes, group in groupby(read, lambda entry: entry[0]):
            while batch := list(islice(group, self._size)):
                _, samples, canvases, placements = zip(*batch, strict=True)
                inputs = letterbox(canvases, self._preprocess)
                outputs = {engine: self._outputs(engine, inputs) for engine in {route.engine for route in its_routes}}
                done: dict[Hashable, list[Trace]] = {}
                keys = [(route.engine, id(route.pipeline)) for route in its_routes]
                for key, route in dict(zip(keys, its_routes, strict=True)).items():
                    done[key] = self._finish(route, outputs[route.engine], placements)
                for slot, sample in enumerate(samples):
                    yield reduce(sample, [done[key][slot] for key in keys])

    def _read(self, work: Work) -> tuple[Sequence[Route], Sample, Array, Placement]:
        """Resized here, by the library that the model was trained with; the kernel then only normalises."""
        sample = view(self.reference.samples.named(work.name), work.view)
        placement = self._preprocess.placement(sample.size)
        return work.routes, sample, self._preprocess.canvas(sample.image, placement), placement

    def _finish(self, route: Route, outputs: Sequence[torch.Tensor], placements: Sequence[Placement]) -> list[Trace]:
        from parity.backends.cuda.detect import detect

        assert isinstance(route.pipeline, DetectionPipeline)
        found = detect(outputs, route.pipeline, placements).to_host()
        names = [spec.name for spec in self.reference.output_specs]
        slots = zip(*(output.split(1) for output in outputs), strict=True)
        return [
            {"engine": dict(zip(names, slot, strict=True)), "restore": {"restore": rows}}
            for slot, rows in zip(slots, found, strict=True)
        ]

    def _outputs(self, stage: EngineStage | None, inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        if stage is not None:
            return self._target(stage, inputs)
        outputs = _in_parts(self._forward, inputs, self._model_batch(inputs))
        if not all(output.isfinite().all() for output in outputs):
            raise InputError("the reference's own output is NaN or infinite on one of the images")
        return outputs

    def _forward(self, images: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.reference.forward_on_device({"images": images})

    def _model_batch(self, inputs: torch.Tensor) -> int:
        self._reference_batch = self._reference_batch or (self._size if _takes_batches(self._forward, inputs) else 1)
        return self._reference_batch

    def _target(self, stage: EngineStage, inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        engine, name = stage.engine, stage.engine.inputs[0].name
        if engine.runs_the_module:
            size = self._model_batch(inputs)
            return _in_parts(lambda images: list(engine.run_on_device({name: images}).values()), inputs, size)
        size = stage.adapter.batch or engine.batch_for(self._size)

        def network(images: torch.Tensor) -> Sequence[torch.Tensor]:
            outputs = engine.run_on_device({name: images})
            slots = (stage.adapter.outputs(outputs, slot).values() for slot in range(size))
            return [torch.cat(parts) if size > 1 else parts[0] for parts in zip(*slots, strict=True)]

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
