"""A network as a TensorRT engine: one built here, or the user's own file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from parity.backends.base import Engine, LayerInfo, Probe
from parity.backends.tensorrt import build, layers, library
from parity.backends.tensorrt.files import EngineFile
from parity.backends.tensorrt.probes import FusedProbe, MarkedProbe
from parity.backends.tensorrt.runner import LoadError, Runner, targets_other_gpus
from parity.core.case import QUANTISED, Case, Precision
from parity.core.errors import UnsupportedError
from parity.core.tensors import DeviceArray, Tensors, to_numpy
from parity.graph.model import Graph
from parity.graph.replay import Replay

_CHANGED = 3.0
"""Other fusions draw other rounding noise. An error that grows or shrinks by this factor is another error."""
_NOISE = 0.01


class _LoadedEngine(Engine):
    device = "cuda"
    runner: Runner

    def run(self, feeds: Tensors) -> Tensors:
        return {name: to_numpy(tensor) for name, tensor in self.run_on_device(feeds).items()}

    def run_on_device(self, feeds: Mapping[str, DeviceArray]) -> dict[str, torch.Tensor]:
        """Valid until the next run."""
        return self.runner(feeds)

    def batch_for(self, images: int) -> int:
        shapes = next(iter(self.runner.ranges.values()))
        return max(shapes.min[0], min(shapes.max[0], images))

    def layer_info(self) -> dict[str, LayerInfo]:
        return layers.by_node(self.runner.layers)


class BuiltEngine(_LoadedEngine):
    graph: Graph

    def __init__(self, recipe: build.Recipe) -> None:
        self.graph, self.precision, self.inputs = recipe.graph, recipe.precision, recipe.graph.inputs
        try:
            self.runner = Runner(recipe.plan())
        except UnsupportedError:
            folded = build.fold_weights(recipe.graph) if recipe.precision in QUANTISED else recipe.graph
            if folded is recipe.graph:
                raise
            recipe = replace(recipe, graph=folded)
            self.runner = Runner(recipe.plan())
            self.notes = (
                f"{library.product()} does not build fused {recipe.precision.upper()} layers on this GPU, so this is "
                "the activations' Q/DQ with folded weights: the same values, multiplied in float",
            )
        self._recipe = recipe

    def run_on_device(self, feeds: Mapping[str, DeviceArray]) -> dict[str, torch.Tensor]:
        """In the graph's order, which an engine need not keep: outputs of one shape are told apart by it."""
        outputs = self.runner(feeds)
        return {spec.name: outputs[spec.name] for spec in self.graph.outputs}

    def probe(self, tensors: Sequence[str]) -> Probe:
        graph = self._recipe.graph
        wanted = [name for name in tensors if name in graph.activations and name in graph.producer]
        mode = self._recipe.settings.probe if build.has_debug_tensors() else "all"
        if mode == "fused":
            return FusedProbe(self._recipe, wanted)
        # A quantiser's codes cannot be an output in every version, and its dequantiser's output says the same.
        marked = MarkedProbe(self._recipe, [n for n in wanted if graph.producer[n].op_type != "QuantizeLinear"])
        if mode == "all":
            return marked
        chosen: list[Probe] = []

        def read(feeds: Tensors) -> Mapping[str, torch.Tensor]:
            if not chosen:
                changed = self._changes_the_error(marked, feeds)
                chosen.append(FusedProbe(self._recipe, wanted) if changed else marked)
                if changed:
                    self.notes += ("undoing fusion changed its error, so only tensors between fused layers were read",)
            return chosen[0](feeds)

        return read

    def _changes_the_error(self, probe: Probe, feeds: Tensors) -> bool:
        """Whether `probe` hides a fault of the untouched engine, or adds one."""
        untouched, probed = self.runner(feeds), probe(feeds)
        if _distance(untouched, probed) <= _NOISE:
            return False
        written = Replay(self.graph, "cuda").run(feeds)
        least, most = sorted(_distance(written, side) for side in (untouched, probed))
        return most > _CHANGED * least + _NOISE


def _distance(wanted: Mapping[str, torch.Tensor], got: Mapping[str, torch.Tensor]) -> float:
    """The mean relative error of a channel, so that boxes do not drown scores. NaN on one side only counts as far."""
    worst = 0.0
    for name, expected in wanted.items():
        if expected.shape != got[name].shape:
            return torch.inf
        a, b = (t.double().nan_to_num(1e30, 1e30, -1e30) for t in (expected, got[name]))
        a, b = (t.transpose(0, 1).flatten(1) if t.dim() > 2 else t.reshape(1, -1) for t in (a, b))
        worst = max(worst, float(((a - b).norm(dim=1) / a.norm(dim=1).clamp(min=1e-30)).mean()))
    return worst


class FileEngine(_LoadedEngine):
    """A finished engine shows only its outputs. Its layers are known if it was built with detailed profiling."""

    graph = None

    def __init__(self, file: EngineFile, case: Case) -> None:
        library.load_plugins(case.tensorrt.plugins)
        foreign = targets_other_gpus(file.plan)
        try:
            self.runner = Runner(file.plan, trust=case.trust)
        except LoadError as error:
            raise file.refusal(library.product(), build.gpu(), error.reason, foreign) from error
        self.inputs = self.runner.inputs
        found = layers.narrowest(self.runner.layers)
        self.precision = case.precision[0] if case.precision else found or self._declared(file)
        if foreign or self.runner.for_another_gpu:
            self.notes += (f"{file.path.name} was built for another GPU than this {build.gpu()}, and may differ there",)
        if found is None:
            self.notes += (
                f"{file.path.name} does not say what precision its layers run at, so it is judged as "
                f"{self.precision.upper()}; give --precision, or build it with detailed profiling verbosity",
            )

    def _declared(self, file: EngineFile) -> Precision:
        options = file.metadata.get("args")
        options = options if isinstance(options, dict) else {}
        if options.get("int8") or options.get("quantize") == 8:
            return "int8"
        halves = any(spec.dtype == "float16" for spec in (*self.inputs, *self.runner.outputs))
        return "fp16" if halves or options.get("half") or options.get("quantize") == 16 else "fp32"

    def probe(self, tensors: Sequence[str]) -> Probe:
        return self.runner
