"""PyTorch, on the GPU where there is one."""

import copy
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from parity.backends.base import Engine, Probe, ProgramBackend, Source
from parity.core import cache
from parity.core.case import Precision
from parity.core.devices import best_device, gpu_missing
from parity.core.errors import ParityError, UnsupportedError
from parity.core.tensors import DeviceArray, Tensors, to_numpy
from parity.graph.modules import is_program, watching
from parity.stages.base import Execute, Stage, eager

if TYPE_CHECKING:
    import torch

_DTYPES = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Torch(ProgramBackend):
    name = "torch"
    precisions = ("fp32", "tf32", "fp16", "bf16")
    runs_onnx = False

    def missing(self) -> str | None:
        return None

    def describe(self) -> str:
        return f"PyTorch {cache.version('torch')}, {best_device()}"

    def default_precisions(self) -> tuple[Precision, ...]:
        return ("fp32",) if gpu_missing() else self.precisions

    def compile(self, stage: Stage) -> Execute:
        return eager(stage.program(), best_device())

    def engine(self, source: Source, precision: Precision) -> Engine:
        if source.module is None:
            raise UnsupportedError("the reference is an ONNX file, not a PyTorch model")
        if precision != "fp32" and is_program(source.module):
            raise UnsupportedError("an exported program runs only at the precision that it was saved in")
        if precision == "tf32" and gpu_missing():
            raise UnsupportedError(f"TF32 needs a GPU: {gpu_missing()}")
        return _TorchEngine(source, Forward(source.module, precision), precision)


class Forward:
    """A copy of a module at one precision on the best device: arrays in, a flat list of tensors out."""

    def __init__(self, module: "torch.nn.Module", precision: Precision = "fp32") -> None:
        import torch

        self.device = "cpu" if is_program(module) else best_device()
        self._dtype, self._tf32 = getattr(torch, _DTYPES[precision]), precision == "tf32"
        untouched = self.device == "cpu" and self._dtype == torch.float32
        self._module = module if untouched else copy.deepcopy(module).to(self.device, self._dtype)
        self._thread, self._copying = threading.local(), threading.Lock()

    @property
    def module(self) -> "torch.nn.Module":
        """This thread's own, on the same weights. A module may hold state and hooks between its layers."""
        if not hasattr(self._thread, "module"):
            with self._copying:
                weights = {id(parameter): parameter for parameter in self._module.parameters()}
                self._thread.module = copy.deepcopy(self._module, weights)
        return self._thread.module

    def __call__(self, feeds: Tensors) -> list["torch.Tensor"]:
        import torch
        from torch.utils._pytree import tree_leaves

        from parity.graph.replay.executor import strict_fp32, use_tf32

        tensors = [x.clone() if torch.is_tensor(x) else torch.tensor(x, device=self.device) for x in feeds.values()]
        with torch.no_grad(), strict_fp32():
            if self._tf32:  # Put back when the block ends.
                use_tf32(True)
            outputs = self.module(*(x.to(self._dtype) if x.is_floating_point() else x for x in tensors))
        return [output for output in tree_leaves(outputs) if isinstance(output, torch.Tensor)]

    def named(self, feeds: Tensors) -> dict[str, "torch.Tensor"]:
        """The outputs under the model's own names, if it has any."""
        tensors = self(feeds)
        names = vars(self.module).get("output_names") or [f"output{index}" for index in range(len(tensors))]
        return dict(zip(names, tensors, strict=True))


class _TorchEngine(Engine):
    """Its layers go by the names of the float graph's tensors that its module calls are paired with."""

    concurrent = on_device = runs_the_module = True

    def __init__(self, source: Source, forward: Forward, precision: Precision) -> None:
        self._source, self._forward = source, forward
        self.precision, self.device, self.inputs = precision, forward.device, source.inputs
        try:
            self.graph = source.graph
        except ParityError as error:
            self.graph, self.notes = None, (f"its layers were not compared, since the model does not export: {error}",)

    def run(self, feeds: Tensors) -> Tensors:
        return {name: to_numpy(tensor) for name, tensor in self._outputs_of(feeds, nullcontext()).items()}

    def run_on_device(self, feeds: Mapping[str, DeviceArray]) -> dict[str, DeviceArray]:
        return self._outputs_of(dict(feeds), nullcontext())

    def probe(self, tensors: Sequence[str]) -> Probe:
        wanted = set(tensors)
        calls = {index: name for index, name in self._source.module_pairs.calls.items() if name in wanted}

        def read(feeds: Tensors) -> dict[str, DeviceArray]:
            seen = {}

            def see(index: int, path: str, leaf: bool, output: Any) -> None:
                if index in calls:
                    seen[calls[index]] = output.clone()  # The next activation may work in place.

            outputs = self._outputs_of(feeds, watching(self._forward.module, see))
            return seen | {name: output.clone() for name, output in outputs.items()}

        return read

    def _outputs_of(self, feeds: Tensors, hooks: AbstractContextManager[None]) -> dict[str, DeviceArray]:
        with hooks:
            return self._forward.named(feeds)


BACKEND = Torch
