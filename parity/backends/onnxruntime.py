"""ONNX Runtime: the providers that the case names, or else CUDA where there is a GPU and that provider, or the CPU."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property, partial

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto, helper

from parity.backends.base import Engine, LayerInfo, Probe, ProgramBackend, RuntimeFault, Source, Stream
from parity.backends.programs import program_graph
from parity.core.case import QUANTISED, OnnxRuntimeSettings, Precision
from parity.core.devices import gpu_missing
from parity.core.errors import ParityError, UnsupportedError
from parity.core.tensors import Tensors
from parity.graph.convert import emulate_rounding
from parity.graph.kernels import Kernel, kernels
from parity.graph.lower import to_qdq
from parity.graph.model import WEIGHTED, Graph
from parity.graph.quantisers import quantiser_behind
from parity.graph.segments import Segments
from parity.graph.session import CPU, CUDA, GPU_PROVIDERS, Session
from parity.stages.base import Execute, Stage

_EXACT_KERNELS = "session.x64quantprecision"
_SATURATION_FIX = f"Set the session option {_EXACT_KERNELS}=1, or quantise with reduce_range."
_SAFE_WEIGHT = 64
"""Two products of 255 and a weight of this size still fit in 16 bits."""


class OnnxRuntime(ProgramBackend):
    name = "onnxruntime"
    precisions = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")

    @cached_property
    def _provider(self) -> str:
        if named := self.case.onnxruntime.providers:
            return named[0]
        return CUDA if not gpu_missing() and CUDA in _available() else CPU

    @property
    def _cuda(self) -> bool:
        return self._provider in GPU_PROVIDERS

    def missing(self) -> str | None:
        settings = self.case.onnxruntime
        if absent := [name for name in (*settings.providers, *settings.provider_options) if name not in _available()]:
            return f"this ONNX Runtime has no provider {absent[0]!r}; it has {', '.join(_available())}"
        return None

    def describe(self) -> str:
        import onnxruntime

        return f"ONNX Runtime {onnxruntime.__version__}, {self._provider.removesuffix('ExecutionProvider').lower()}"

    def default_precisions(self) -> tuple[Precision, ...]:
        return "fp32", "fp16", "int8"

    def compile(self, stage: Stage) -> Execute:
        graph = program_graph(stage)
        session = Session(graph, cuda=self._cuda)
        names = [spec.name for spec in graph.inputs]
        return lambda *arrays: list(session.run(dict(zip(names, arrays, strict=True))).values())

    def engine(self, source: Source, precision: Precision) -> Engine:
        if precision == "tf32" and not self._cuda:
            raise UnsupportedError("TF32 needs the CUDA provider; see `python -m parity.install gpu`")
        return OnnxRuntimeEngine(source.graph_at(precision), precision, self._cuda, self.case.onnxruntime)


class OnnxRuntimeEngine(Engine):
    graph: Graph
    concurrent = True

    def __init__(
        self, graph: Graph, precision: Precision, cuda: bool = False, settings: OnnxRuntimeSettings | None = None
    ) -> None:
        self._settings = settings or OnnxRuntimeSettings()
        self._cpu = not cuda and self._settings.providers[:1] in ((), (CPU,))
        self.precision, self.device, self._cuda = precision, "cuda" if cuda else "cpu", cuda
        # The CPU provider computes half types in float32, which hides their rounding and overflow.
        self._deployed = emulate_rounding(graph) if self._cpu else graph
        self.emulated = self._deployed is not graph
        self.inputs = self._deployed.inputs
        self.graph = to_qdq(graph)
        self._lowered = self.graph is not graph
        self._probed = to_qdq(self._deployed) if self._lowered else self._deployed
        # Without TF32, the CUDA provider would keep half-precision convolutions off the tensor cores too.
        self._tf32 = precision != "fp32"
        # The optimiser has no FP8 kernels to fuse into, and fails trying.
        self._open = partial(
            Session, self._deployed, literal=precision == "fp8", cuda=cuda, tf32=self._tf32, settings=self._settings
        )

    @cached_property
    def _session(self) -> Session:
        return self._open()

    @cached_property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        notes = []
        if self.emulated:
            notes.append("emulated: the CPU provider cannot compute in 16 bits, so Parity rounds each tensor")
        if self._lowered:
            notes.append("layers are read from an equivalent Q/DQ graph; the verdict is on the file itself")
        if not self._cpu and (left := Counter(self._session.left_to_cpu().values())):
            listed = ", ".join(f"{count} {op}" for op, count in left.most_common(4))
            notes.append(f"{left.total()} nodes ran on the CPU, and not on the chosen provider ({listed})")
        if (count := self._may_saturate()) and not _cpu_saturates():
            notes.append(
                f"this file can lose more accuracy on an x86 CPU without VNNI, where {count} of its layers can "
                f"saturate. For such a CPU, set {_EXACT_KERNELS}=1 or quantise with reduce_range"
            )
        return tuple(notes)

    def run(self, feeds: Tensors) -> Tensors:
        return self._session.run(feeds)

    def probe(self, tensors: Sequence[str]) -> Probe:
        stream = self.stream(tensors)
        return lambda feeds: {name: tensor for some in stream(feeds) for name, tensor in some.items()}

    def stream(self, tensors: Sequence[str]) -> Stream:
        present = [name for name in tensors if name in self._probed.producer]
        return Segments(self._probed, present, cuda=self._cuda, tf32=self._tf32)

    @cached_property
    def _kernels(self) -> dict[str, Kernel]:
        """Empty if a provider compiles the graph, since ONNX Runtime cannot then write it out."""
        # The last level changes only layouts, and renames nodes as it does.
        level = "extended" if self._settings.optimization == "all" else self._settings.optimization
        settings = replace(self._settings, optimization=level)
        try:
            return kernels(self.graph, lambda path: self._open(settings=settings, optimised=path))
        except ParityError:
            return {}

    def layer_info(self) -> dict[str, LayerInfo]:
        if self.precision not in QUANTISED:
            return {}
        return {
            name: LayerInfo("int8" if kernel.integer else "fp32", kernel.op + (" on the CPU" if kernel.on_cpu else ""))
            for name, kernel in self._kernels.items()
        }

    def _may_saturate(self) -> int:
        """How many integer kernels have signed weights that are too large for 16-bit sums."""
        if self.precision != "int8" or not self._cpu or self._session.config.get(_EXACT_KERNELS) == "1":
            return 0
        count = 0
        for node in (node for node in self.graph.nodes if node.op_type in WEIGHTED):
            weights = quantiser_behind(self.graph, node.input[1])
            codes = self.graph.constant(weights.codes) if weights else None
            if codes is None or codes.dtype != np.int8 or (node.op_type == "Conv" and codes.shape[1] == 1):
                continue  # Depthwise kernels add in 32 bits.
            if max(int(codes.max()), -int(codes.min())) > _SAFE_WEIGHT and (kernel := self._kernels.get(node.name)):
                count += kernel.integer and kernel.op != "ConvInteger"  # That one widens its weights first.
        return count

    def explain(self, feeds: Sequence[Tensors]) -> RuntimeFault | None:
        """Without VNNI, x86 kernels add pairs of products in 16 bits, which saturates."""
        if self.precision != "int8" or not self._cpu or not _cpu_saturates():
            return None
        try:
            exact = self._open(entries={_EXACT_KERNELS: "1"})
        except ParityError:  # That option's own rewrite fails on some graphs.
            return None
        pairs = (zip(self.run(one).values(), exact.run(one).values(), strict=True) for one in feeds)
        if all(np.array_equal(fast, right, equal_nan=True) for outputs in pairs for fast, right in outputs):
            return None
        message = "ONNX Runtime's INT8 kernels saturate on this CPU, which lacks VNNI"
        return RuntimeFault(message, _SATURATION_FIX, "cpu-saturation")


def _available() -> list[str]:
    """Asked of the build on disk. `onnxruntime` and `onnxruntime-gpu` overwrite each other, so metadata cannot tell."""
    import onnxruntime

    return onnxruntime.get_available_providers()


@cache
def _cpu_saturates() -> bool:
    """Whether the largest products add up wrongly here."""
    feeds: Tensors = {"a": np.full((4, 16), 255, np.uint8), "b": np.full((16, 16), 127, np.int8)}
    kinds = {"a": TensorProto.UINT8, "b": TensorProto.INT8, "y": TensorProto.INT32}
    *inputs, output = (helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items())
    body = helper.make_graph([helper.make_node("MatMulInteger", ["a", "b"], ["y"])], "sum", inputs, [output])
    model = helper.make_model(body, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    return bool(Session(Graph(model)).run(feeds)["y"][0, 0] != 16 * 255 * 127)


BACKEND = OnnxRuntime
