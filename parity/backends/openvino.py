"""Intel's OpenVINO. It runs its own IR, and builds from ONNX graphs too."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache as once
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from parity.backends.base import Engine, LayerInfo, ProgramBackend, RuntimeFault, Source
from parity.backends.native import Reader, TranslatedEngine, loading, not_installed, running, usual_inputs
from parity.backends.programs import program_graph
from parity.core import cache
from parity.core.case import OpenVinoSettings, Precision
from parity.core.errors import UnsupportedError
from parity.core.tensors import Array, Tensors, TensorSpec
from parity.graph.lower import to_qdq
from parity.graph.model import WEIGHTED, Graph
from parity.graph.session import Session, session_threads
from parity.graph.unsigned import with_unsigned_activations
from parity.io.native import files, openvino_ir
from parity.io.native.openvino_ir import IrFile
from parity.stages.base import Execute, Stage

if TYPE_CHECKING:
    from parity.graph.translate.builder import Translation

_HINT = "INFERENCE_PRECISION_HINT"
_FLOATS: dict[str, Precision] = {"f32": "fp32", "bf16": "bf16", "f16": "fp16"}
_TYPES: dict[str, str] = {"u8": "int8", "i8": "int8", **_FLOATS}
_IN_FP32 = f'{_HINT} = "f32"'
_NO_INTEGER_KERNELS = {"LP_TRANSFORMS_MODE": "NO", _HINT: "f32"}
_MENDED = 3.0
"""Roundings that fall the other way leave any two INT8 runs some distance apart, so a remedy must gain this factor."""
_MULTIPLYING = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")


class OpenVino(ProgramBackend):
    name = "openvino"
    precisions = ("fp32", "fp16", "bf16", "int8")
    by_default = False

    @classmethod
    def reads(cls, path: Path) -> bool:
        return bool(openvino_ir.find(path))

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        file = IrFile.read(path)
        return [file.xml, file.weights]

    @classmethod
    def file_precision(cls, path: Path) -> Precision | None:
        return IrFile.read(path).precision

    @classmethod
    def file_settings(cls, path: Path) -> dict[str, Any]:
        file = IrFile.read(path)
        return files.settings_beside(file.xml) | files.image_size(file.input_shape)

    def missing(self) -> str | None:
        return not_installed("openvino", "OpenVINO", "openvino")

    def describe(self) -> str:
        return f"OpenVINO {cache.version('openvino')}, {self.case.openvino.device.lower()}"

    def default_precisions(self) -> tuple[Precision, ...]:
        return ("fp32",)

    def compile(self, stage: Stage) -> Execute:
        graph = program_graph(stage)
        compiled = _Compiled(_from_onnx(graph), self.case.openvino, "f32", f"the {stage.name} stage")
        return lambda *arrays: compiled.run(arrays)

    def engine(self, source: Source, precision: Precision) -> Engine:
        settings = self.case.openvino
        if source.native_file:
            return IrEngine(IrFile.read(source.native_file), settings, source)
        if source.deployed:
            return OnnxEngine(source.graph_at(precision), precision, settings)
        if precision == "int8":  # OpenVINO 2026.5 computes signed codes wrongly after a Concat.
            return OnnxEngine(with_unsigned_activations(source.graph_at(precision)), precision, settings)
        # OpenVINO narrows a float graph by itself, where the device has the type.
        with loading("the model", "OpenVINO"):
            capabilities = _core().get_property(settings.device, "OPTIMIZATION_CAPABILITIES")
        if precision.upper() not in capabilities:
            raise UnsupportedError(
                f"OpenVINO's {settings.device} has no {precision.upper()} arithmetic on this machine"
            )
        hint = next(name for name, named in _FLOATS.items() if named == precision)
        return OnnxEngine(source.graph_at("fp32"), precision, settings, hint)


@once
def _core() -> Any:
    import openvino

    return openvino.Core()


def _from_onnx(graph: Graph) -> Any:
    with loading("the ONNX graph", "OpenVINO"):
        return _core().read_model(graph.copy_model().SerializeToString())


class _Compiled:
    """`hint` is the float type to compute in. With none, the case's is used, or else OpenVINO chooses."""

    def __init__(self, model: Any, settings: OpenVinoSettings, hint: str | None, what: Path | str) -> None:
        cpu = settings.device == "CPU"
        config: dict[str, Any] = (
            {"INFERENCE_NUM_THREADS": session_threads(), "ENABLE_CPU_PINNING": False} if cpu else {}
        )
        with loading(what, "OpenVINO"):
            config |= settings.config | ({_HINT: hint} if hint else {})
            self.model = _core().compile_model(model, settings.device, config)
            self._request = self.model.create_infer_request()

    @property
    def floats(self) -> Precision:
        """AUTO and some devices do not tell."""
        told = _HINT in self.model.get_property("SUPPORTED_PROPERTIES")
        return _FLOATS.get(self.model.get_property(_HINT).get_type_name(), "fp32") if told else "fp16"

    def infer(self, arrays: Sequence[Array]) -> Callable[[int], Array]:
        with running("OpenVINO"):
            self._request.infer(list(arrays), share_outputs=True)
        return lambda index: np.array(self._request.get_output_tensor(index).data)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return list(map(self.infer(arrays), range(len(self.model.outputs))))


class OpenVinoEngine(TranslatedEngine):
    _outputs: list[str]

    def __init__(
        self, model: Any, written: Precision, settings: OpenVinoSettings, hint: str | None, what: Path | str
    ) -> None:
        self._settings, self._hint, self._what = settings, hint, what
        self._compiled = _Compiled(model, settings, hint, what)
        self._floats = self._compiled.floats
        self.precision = written if written == "int8" or self._floats == "fp32" else self._floats
        self._chose = self._floats not in ("fp32", written) and not hint and _HINT not in settings.config
        if self._chose:
            part = "the layers that are not quantised" if written == "int8" else f"this {written.upper()} file"
            self._notes += (
                f"on this device OpenVINO chooses {self._floats.upper()} for {part}; set {_IN_FP32} under "
                "[openvino.config] for the result of a device without it",
            )

    @abstractmethod
    def _model(self) -> Any:
        """Read again, since exposing tensors changes it."""

    @abstractmethod
    def _ports(self, model: Any) -> Mapping[Hashable, Any]:
        """The layers' outputs, by key."""

    def _arrays(self, feeds: Tensors) -> list[Array]:
        return [feeds[spec.name] for spec in self.inputs]

    def run(self, feeds: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._compiled.run(self._arrays(feeds)), strict=True))

    def _reader(self, keys: Sequence[Hashable]) -> Reader:
        import openvino

        model = self._model()
        ports, ends = self._ports(model), [result.input_value(0) for result in model.get_results()]
        places = {key: len(ends) + place for place, key in enumerate(keys)}
        exposed = openvino.Model([*ends, *(ports[key] for key in keys)], model.get_parameters())
        # A quantised layer's limit comes from the replay, which has FP32 around the integers.
        compiled = _Compiled(exposed, self._settings, "f32" if self.precision == "int8" else self._hint, self._what)

        def read(feeds: Tensors) -> tuple[Tensors, Callable[[Hashable], Array]]:
            fetch = compiled.infer(self._arrays(feeds))
            return {name: fetch(place) for place, name in enumerate(self._outputs)}, lambda key: fetch(places[key])

        return read

    def layer_info(self) -> dict[str, LayerInfo]:
        """A kernel's precision holds for all that was fused into it.

        It is the type of its first input. `runtimePrecision` would give that of the weights, if they are narrower.
        """
        info: dict[str, LayerInfo] = {}
        ops = self._compiled.model.get_runtime_model().get_ordered_ops()
        kernels = [(op.get_rt_info()["layerType"].astype(str), op) for op in ops if op.get_input_size()]
        # A layer can be spread over several kernels. That which multiplies comes last, and so counts.
        for kind, op in sorted(kernels, key=lambda kernel: kernel[0] in _MULTIPLYING):
            ran = _TYPES.get(op.get_input_element_type(0).get_type_name())
            for name in op.get_rt_info()["originalLayersNames"].astype(str).split(",") if ran else ():
                info[name.removesuffix("_original").removesuffix("/WithoutBiases")] = LayerInfo(ran, kind)
        if self.graph is None:
            return {name: info[name] for name in self._keys() if name in info}
        found = ((node.name, self._kernel_name(node, info)) for node in self.graph.nodes)
        return {node: info[name] for node, name in found if name}

    def _kernel_name(self, node: Any, known: Mapping[str, LayerInfo]) -> str | None:
        """OpenVINO names some layers after their output, or after the Add of their bias."""
        assert self.graph is not None
        readers = self.graph.consumers.get(node.output[0], ()) if node.op_type in WEIGHTED else ()
        names = (node.name, node.output[0], *(reader.name for reader in readers if reader.op_type == "Add"))
        return next((name for name in names if name in known), None)

    def _remedies(self) -> Iterator[tuple[Any, dict[str, str], RuntimeFault]]:
        """Other ways to run the same arithmetic, each with the fault that it would mend."""
        if self._chose:
            message = f"OpenVINO chose {self._floats.upper()} for the layers that are not quantised"
            fix = f"Compile it with {_IN_FP32}."
            yield self._model(), {_HINT: "f32"}, RuntimeFault(message, fix, "runtime-precision")
        if self._settings.device == "CPU" and _cpu_saturates():
            message = "OpenVINO's INT8 kernels saturate on this CPU, which lacks VNNI"
            fix = "Quantise the weights to 7 bits, as NNCF does with OverflowFix.ENABLE."
            yield self._model(), _NO_INTEGER_KERNELS, RuntimeFault(message, fix, "cpu-saturation")

    def explain(self, feeds: Sequence[Tensors]) -> RuntimeFault | None:
        """The first remedy that brings the outputs much nearer to those of the graph as written."""
        if self.precision != "int8" or self.graph is None:
            return None
        written = Session(self.graph, literal=True)
        right = [array for one in feeds for array in written.run(one).values()]

        def distance(compiled: _Compiled) -> float:
            outputs = (array for one in feeds for array in compiled.run(self._arrays(one)))
            return sum(
                float(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30)) for a, b in zip(outputs, right, strict=True)
            )

        now = distance(self._compiled)
        for model, config, fault in self._remedies():
            settings = replace(self._settings, config=self._settings.config | config)
            if _MENDED * distance(_Compiled(model, settings, self._hint, self._what)) < now:
                return fault
        return None


class IrEngine(OpenVinoEngine):
    def __init__(self, file: IrFile, settings: OpenVinoSettings, source: Source) -> None:
        self._file, self._source = file, source
        model = self._model()
        super().__init__(model, file.precision, settings, None, file.xml)
        self.inputs = tuple(_spec(port, f"input{place}") for place, port in enumerate(model.inputs))
        self._outputs = [_spec(port, f"output{place}").name for place, port in enumerate(model.outputs)]

    def _model(self) -> Any:
        with loading(self._file.xml, "OpenVINO"):
            return _core().read_model(self._file.xml, self._file.weights)

    def _ports(self, model: Any) -> Mapping[Hashable, Any]:
        nodes = (node for node in model.get_ordered_ops() if node.get_type_name() not in ("Constant", "Result"))
        return {(node.get_friendly_name(), port.get_index()): port for node in nodes for port in node.outputs()}

    def _keys(self) -> Mapping[str, Hashable]:
        model = self._model()
        varying = {node.get_name() for node in model.get_parameters()}
        keys: dict[str, Hashable] = {}
        for node in model.get_ordered_ops():
            if node.get_type_name() != "Result" and any(
                x.get_node().get_name() in varying for x in node.input_values()
            ):
                varying.add(node.get_name())
                if node.output(0).get_element_type().is_real():
                    keys[node.get_friendly_name()] = node.get_friendly_name(), 0
        return keys

    def _translate(self) -> "Translation":
        from parity.graph.translate.openvino import translate

        model, inputs = self._model(), usual_inputs(self.inputs, self._source)
        if inputs != self.inputs:
            model.reshape({place: list(spec.shape) for place, spec in enumerate(inputs)})
        return translate(model, inputs, self._outputs)


class OnnxEngine(OpenVinoEngine):
    def __init__(self, graph: Graph, precision: Precision, settings: OpenVinoSettings, hint: str | None = None) -> None:
        self._graph, self.inputs, self._outputs = graph, graph.inputs, [spec.name for spec in graph.outputs]
        super().__init__(_from_onnx(graph), precision, settings, hint, "the ONNX graph")

    @cached_property
    def graph(self) -> Graph:  # type: ignore[override]
        return to_qdq(self._graph)

    def _model(self) -> Any:
        return _from_onnx(self.graph)

    def _ports(self, model: Any) -> Mapping[Hashable, Any]:
        nodes = (node for node in model.get_ordered_ops() if node.get_type_name() != "Result")
        return {name: port for node in nodes for port in node.outputs() for name in port.get_names()}

    def _keys(self) -> Mapping[str, Hashable]:
        ports = self._ports(self._model())
        return {name: name for name in self.graph.producer if name in ports and name not in self._outputs}

    def _remedies(self) -> Iterator[tuple[Any, dict[str, str], RuntimeFault]]:
        if (unsigned := with_unsigned_activations(self.graph)) is not self.graph:
            message = "OpenVINO gives wrong results for this graph's INT8 activations, and right ones if they are UINT8"
            yield _from_onnx(unsigned), {}, RuntimeFault(message, "Quantise the activations to UINT8.")
        yield from super()._remedies()


@once
def _cpu_saturates() -> bool:
    """Whether the largest products add up wrongly here."""
    import openvino
    from openvino import opset13 as ops

    x, limits = ops.parameter([1, 16, 4, 4], np.float32), [np.float32(0), np.float32(255)] * 2
    codes = ops.convert(ops.constant(np.full((16, 16, 1, 1), 127, np.int8)), np.float32)
    weights = ops.multiply(codes, np.full((16, 1, 1, 1), 0.5, np.float32))
    y = ops.convolution(ops.fake_quantize(x, *limits, 256), weights, [1, 1], [0, 0], [0, 0], [1, 1])
    compiled = _Compiled(openvino.Model([y], [x]), OpenVinoSettings(), "f32", "a test of its kernels")
    return bool(compiled.run([np.full((1, 16, 4, 4), 255, np.float32)])[0].max() < 0.9 * 16 * 255 * 127 * 0.5)


def _spec(port: Any, unnamed: str) -> TensorSpec:
    shape = port.get_partial_shape()
    sizes = tuple(size.get_length() if size.is_static else None for size in shape) if shape.rank.is_static else ()
    dtype = "float32" if port.get_element_type().is_real() else port.get_element_type().to_dtype().name
    return TensorSpec(min(port.get_names(), default=unnamed), dtype, sizes)


BACKEND = OpenVino
