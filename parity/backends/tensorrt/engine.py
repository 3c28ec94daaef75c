"""A network as a TensorRT engine: one built here, or the user's own file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from parity.backends.base import Engine, LayerInfo, Probe
from parity.backends.tensorrt import build, layers, library
from parity.backends.tensorrt.files import EngineFile
from parity.backends.tensorrt.probes import FusedProbe, MarkedProbe
from parity.backends.tensorrt.runner import LoadError, Runner, targets_other_gpus
from parity.core.case import QUANTISED, Case
from parity.core.errors import UnsupportedError
from parity.core.tensors import DeviceArray, Tensors, to_numpy
from parity.graph.model import Graph
from parity.graph.replay import Replay
from parity.graph.replay.distance import distance
from parity.io.calibration_cache import is_cache

_CHANGED = 3.0
"""Other fusions draw other rounding noise. An error that grows or shrinks by this factor is another error."""
_NOISE = 0.01


class _LoadedEngine(Engine):
    device = "cuda"
    on_device = True
    runner: Runner

    def run(self, feeds: Tensors) -> Tensors:
        with self.runner.lock:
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
            self.runner = Runner(recipe.plan(), cached=recipe.cached)
        except UnsupportedError:
            folded = build.fold_weights(recipe.graph) if recipe.precision in QUANTISED else recipe.graph
            if folded is recipe.graph:
                raise
            recipe = replace(recipe, graph=folded)
            self.runner = Runner(recipe.plan(), cached=recipe.cached)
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
                    self.notes += (
                        "reading every layer would stop fusion and change the results, so only the tensors between "
                        "fused layers were read",
                    )
            return chosen[0](feeds)

        return read

    def _changes_the_error(self, probe: Probe, feeds: Tensors) -> bool:
        """Whether `probe` hides a fault of the untouched engine, or adds one."""
        untouched, probed = self.runner(feeds), probe(feeds)
        if distance(untouched, probed) <= _NOISE:
            return False
        written = Replay(self.graph, "cuda").run(feeds)
        least, most = sorted(distance(written, side) for side in (untouched, probed))
        return most > _CHANGED * least + _NOISE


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
        stated = next(iter(case.precision), None) or layers.narrowest(self.runner.layers) or file.precision
        stated = stated or ("int8" if is_cache(case.calibration) else None)
        halves = any(spec.dtype == "float16" for spec in (*self.inputs, *self.runner.outputs))
        self.precision = stated or ("fp16" if halves else "fp32")
        self.precision_stated = stated is not None
        if (foreign and build.gpu_is_listed()) or (self.runner.for_another_gpu and not library.is_rtx()):
            self.notes += (f"{file.path.name} was built for another GPU than this {build.gpu()}, and may differ there",)

    def probe(self, tensors: Sequence[str]) -> Probe:
        return self.runner
