"""ONNX Runtime: its CUDA provider where `onnxruntime-gpu` and a GPU are present, else its CPU provider."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from parity.backends.base import Engine, LayerInfo, Probe, ProgramBackend, Source, Stream
from parity.backends.programs import program_graph
from parity.core import cache
from parity.core.case import QUANTISED, Precision
from parity.core.devices import gpu_missing
from parity.core.errors import ParityError, UnsupportedError
from parity.core.tensors import Tensors
from parity.graph.convert import emulate_rounding
from parity.graph.lower import to_qdq
from parity.graph.model import WEIGHTED, Graph
from parity.graph.quantisers import quantiser_behind
from parity.graph.segments import Segments
from parity.graph.session import Session
from parity.stages.base import Execute, Stage


class OnnxRuntime(ProgramBackend):
    name = "onnxruntime"
    precisions = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")

    @cached_property
    def _cuda(self) -> bool:
        return bool(cache.version("onnxruntime-gpu")) and not gpu_missing()

    def missing(self) -> str | None:
        return None

    def describe(self) -> str:
        return f"ONNX Runtime {cache.version('onnxruntime-gpu', 'onnxruntime')}, {'cuda' if self._cuda else 'cpu'}"

    def default_precisions(self) -> tuple[Precision, ...]:
        return "fp32", "fp16", "int8"

    def compile(self, stage: Stage) -> Execute:
        graph = program_graph(stage)
        session = Session(graph, cuda=self._cuda)
        names = [spec.name for spec in graph.inputs]
        return lambda *arrays: list(session.run(dict(zip(names, arrays, strict=True))).values())

    def engine(self, source: Source, precision: Precision) -> Engine:
        if precision == "tf32" and not self._cuda:
            raise UnsupportedError("TF32 needs the CUDA provider: install onnxruntime-gpu on a machine with a GPU")
        return OnnxRuntimeEngine(source.graph_at(precision), precision, self._cuda)


class OnnxRuntimeEngine(Engine):
    graph: Graph
    concurrent = True

    def __init__(self, graph: Graph, precision: Precision, cuda: bool = False) -> None:
        self.precision, self.device, self._cuda = precision, "cuda" if cuda else "cpu", cuda
        # The CPU provider computes half types in float32, which hides their rounding and overflow.
        self._deployed = graph if cuda else emulate_rounding(graph)
        self.emulated = self._deployed is not graph
        self.inputs = self._deployed.inputs
        self.graph = to_qdq(graph)
        if self.emulated:
            self.notes += ("emulated: the CPU provider has no half arithmetic, so each tensor is rounded by a cast",)
        if self.graph is not graph:
            self.notes += ("layers are read from an equivalent Q/DQ graph; the verdict is on the file itself",)
        self._probed = self._deployed if self.graph is graph else to_qdq(self._deployed)

    @cached_property
    def _session(self) -> Session:
        # The optimiser has no FP8 kernels to fuse into, and fails trying.
        return Session(self._deployed, literal=self.precision == "fp8", cuda=self._cuda, tf32=self.precision == "tf32")

    def run(self, feeds: Tensors) -> Tensors:
        return self._session.run(feeds)

    def probe(self, tensors: Sequence[str]) -> Probe:
        stream = self.stream(tensors)
        return lambda feeds: {name: tensor for some in stream(feeds) for name, tensor in some.items()}

    def stream(self, tensors: Sequence[str]) -> Stream:
        present = [name for name in tensors if name in self._probed.producer]
        return Segments(self._probed, present, cuda=self._cuda, tf32=self.precision == "tf32")

    def layer_info(self) -> dict[str, LayerInfo]:
        if self.precision not in QUANTISED:
            return {}
        quantised = {
            node.name: all(quantiser_behind(self.graph, name) for name in node.input[:2])
            for node in self.graph.nodes
            if node.op_type in WEIGHTED
        }
        return {name: LayerInfo(self.precision if narrow else "fp32") for name, narrow in quantised.items()}

    def explain(self, feeds: Sequence[Tensors]) -> tuple[str, str] | None:
        """Without VNNI, x86 kernels add pairs of products in 16 bits, which saturates."""
        if self.precision != "int8" or self._cuda:
            return None
        try:
            exact = Session(self._deployed, entries={"session.x64quantprecision": "1"})
        except ParityError:  # That option's own rewrite fails on some graphs.
            return None
        pairs = (zip(self.run(one).values(), exact.run(one).values(), strict=True) for one in feeds)
        if all(np.array_equal(fast, right, equal_nan=True) for outputs in pairs for fast, right in outputs):
            return None
        return (
            "ONNX Runtime's INT8 kernels saturate on this CPU, which lacks VNNI",
            "Set the session option session.x64quantprecision=1, or quantise with reduce_range.",
        )


BACKEND = OnnxRuntime
