"""From an ONNX graph to a serialised engine. TensorRT-RTX can do this with no GPU."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parity.backends.tensorrt import library
from parity.core import cache
from parity.core.case import Calibrator, Precision, TensorRTSettings
from parity.core.devices import gpu_missing
from parity.core.errors import InputError, UnsupportedError
from parity.core.tensors import ShapeRange, Tensors
from parity.graph.calibrate import PERCENTILE
from parity.graph.model import Graph
from parity.graph.nodes import drop_unused
from parity.graph.session import Session
from parity.graph.storage import loadable
from parity.graph.weights import stored_as

_CALIBRATORS = {
    "minmax": "IInt8MinMaxCalibrator",
    "entropy": "IInt8EntropyCalibrator2",
    "percentile": "IInt8LegacyCalibrator",
}


def has_builder_flags() -> bool:
    """Whether the builder can still choose precisions for a float graph, as 8.6 and 10 can."""
    return not library.is_rtx() and hasattr(library.load().BuilderFlag, "FP16")


def has_debug_tensors() -> bool:
    """Whether tensors can be read without undoing fusion, as from 10.12 on."""
    return hasattr(library.load().INetworkDefinition, "mark_unfused_tensors_as_debug_tensors")


def gpu() -> str | None:
    """The card that engines are built for."""
    if gpu_missing():
        return None
    import torch

    return "{} sm{}{}".format(torch.cuda.get_device_name(), *torch.cuda.get_device_capability())


def gpu_is_listed() -> bool:
    """Whether TensorRT-RTX has a name for this card. An engine that was built here for any other card names others."""
    return hasattr(getattr(library.load(), "ComputeCapability", None), (gpu() or "").rpartition(" ")[2].upper())


@dataclass(frozen=True)
class Recipe:
    """Everything that decides what engine is built.

    A typed or Q/DQ graph says its own precision. A float graph gets `precision` from the builder's flags.
    """

    graph: Graph
    precision: Precision = "fp32"
    ranges: Mapping[str, ShapeRange] = field(default_factory=dict)
    settings: TensorRTSettings = field(default_factory=TensorRTSettings)
    calibration: Sequence[Tensors] = ()
    calibrator: Calibrator = "minmax"
    exposed: tuple[str, ...] = ()
    """Tensors to make further outputs."""
    debug: bool = False
    """Let a listener read the tensors that pass between fused layers."""
    cached: bool = True

    @property
    def weakly_typed(self) -> bool:
        if not hasattr(library.load().NetworkDefinitionCreationFlag, "STRONGLY_TYPED"):
            return True
        return has_builder_flags() and self.graph.precision == "fp32" and self.precision not in ("fp32", "tf32")

    @property
    def pinned(self) -> bool:
        """A weakly typed builder may run a half-typed graph's FP32 nodes in FP16 too, unless it is told not to."""
        return self.weakly_typed and self.graph.precision in ("fp16", "bf16")

    @property
    def key(self) -> str:
        return cache.digest(
            *(self.graph.digest, self.precision, dict(self.ranges), self.settings.workspace_mb),
            *(self.settings.timing_cache, self.calibrator, self.exposed, self.debug),
            *(array for feeds in self.calibration for array in feeds.values()),
            *map(Path, self.settings.plugins),
            *(library.product(), gpu(), cache.version("polygraphy")),
            os.environ.get("NVIDIA_TF32_OVERRIDE"),  # It overrules the builder's flag.
        )

    def plan(self) -> bytes:
        """The engine, from the cache if it has been built before."""
        library.load_plugins(self.settings.plugins)
        return cache.blob("engine", self.key, self.build) if self.cached else self.build()

    def build(self) -> bytes:
        library.logger()
        from polygraphy.backend import trt as loaders
        from polygraphy.exception import PolygraphyException

        graph = self.graph.exposing(self.exposed)
        timing_cache = self.settings.timing_cache
        with loadable(graph) as source, library.listening(True) as log, library.quiet(), library.same_cuda_context():
            parse = loaders.NetworkFromOnnxBytes if isinstance(source, bytes) else loaders.NetworkFromOnnxPath
            network = parse(
                source, strongly_typed=not self.weakly_typed, mark_unfused_tensors_as_debug_tensors=self.debug
            )
            network = loaders.PostprocessNetwork(network, _keep_floats) if self.pinned else network
            try:
                return bytes(loaders.EngineBytesFromNetwork(network, self._config(), timing_cache)())
            except PolygraphyException as error:
                reason = log.reason(" ".join(str(error).split()))
                raise UnsupportedError(f"{library.product()} cannot build the graph: {reason}") from error
            except OSError as error:
                raise InputError(f"{timing_cache}: unusable as a timing cache ({error.strerror})") from error

    def _config(self) -> Callable[[Any, Any], Any]:
        from polygraphy.backend import trt as loaders

        trt, settings = library.load(), self.settings
        options: dict[str, Any] = {"profiles": [self._profile()], "load_timing_cache": settings.timing_cache}
        if settings.workspace_mb:
            options["memory_pool_limits"] = {trt.MemoryPoolType.WORKSPACE: settings.workspace_mb << 20}
        if library.is_rtx():
            from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

            config = CreateConfigRTX(use_gpu=gpu() is not None, **options)
        else:
            config = loaders.CreateConfig(**options, **self._flags())
        switch = "set_flag" if self.precision == "tf32" else "clear_flag"
        return loaders.PostprocessConfig(config, lambda _, __, made: getattr(made, switch)(trt.BuilderFlag.TF32))

    def _profile(self) -> Any:
        from polygraphy.backend.trt import Profile

        profile = Profile()
        for spec in self.graph.inputs:
            if None in spec.shape:
                if spec.name not in self.ranges:  # Polygraphy would make one up.
                    raise InputError(f"the input {spec.name} is dynamic: give its range under [shapes] in the case")
                shapes = self.ranges[spec.name]
                profile.add(spec.name, shapes.min, shapes.opt, shapes.max)
        return profile

    def _flags(self) -> dict[str, Any]:
        """A weakly typed build needs its precision's flag even for a graph that is typed or has Q/DQ."""
        if not self.weakly_typed or self.precision in ("fp32", "tf32"):
            return {}
        flags: dict[str, Any] = {self.precision: True, "precision_constraints": "obey" if self.pinned else None}
        if self.calibration:
            import torch
            from polygraphy.backend.trt import Calibrator

            # On the GPU already: Polygraphy's own uploads need a libcudart that it may not find.
            batches = [
                {name: torch.tensor(a, device="cuda") for name, a in feeds.items()} for feeds in self.calibration
            ]
            # Only the legacy calibrator reads the last two. Polygraphy's defaults would clip at the median.
            base = getattr(library.load(), _CALIBRATORS[self.calibrator])
            flags["calibrator"] = Calibrator(batches, BaseClass=base, quantile=PERCENTILE / 100, regression_cutoff=1.0)
        return flags


def _keep_floats(network: Any) -> None:
    """Hold each layer that the graph types as FP32 to FP32."""
    trt = library.load()
    for layer in map(network.get_layer, range(network.num_layers)):
        tensors = [layer.get_input(0) if layer.num_inputs else None, *map(layer.get_output, range(layer.num_outputs))]
        if all(tensor is not None and tensor.dtype == trt.float32 for tensor in tensors):
            layer.precision = trt.float32
            for index in range(layer.num_outputs):
                layer.set_output_type(index, trt.float32)


def fold_weights(graph: Graph) -> Graph:
    """`graph` with each quantised constant stored as the floats that it stands for. Activations keep their Q/DQ."""
    folded = [
        node.output[0]
        for node in graph.nodes
        if node.op_type == "DequantizeLinear" and node.output[0] not in graph.activations
    ]
    if not folded:
        return graph
    values = Session(graph.computing(folded), literal=True).run({})
    model, weights = graph.draft(), dict(graph.weights)
    del model.graph.node[:]
    model.graph.node.extend(node for node in graph.nodes if node.output[0] not in values)
    model.graph.initializer.extend(stored_as(name, array, weights) for name, array in values.items())
    drop_unused(model.graph)
    return Graph(model, weights)
