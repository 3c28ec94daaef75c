"""Writing and damaging the files of OpenVINO, LiteRT and ncnn."""

import shutil
import struct
from types import SimpleNamespace

import numpy as np

from parity.backends import BACKENDS
from parity.core.case import Case
from parity.core.tensors import ShapeRange
from parity.io.native.ncnn_param import INT8_TAG, NcnnFile, WeightReader
from parity.io.native.openvino_ir import IrFile
from parity.io.native.tflite import TfliteFile
from parity.models.artifact import Artifact

_CONVOLUTIONS = ("Convolution", "ConvolutionDepthWise")


def opened(path, shape=(), **tables):
    """The engine of a file, for a reference whose input has this shape."""
    case = Case(family="custom", deployed=str(path), **tables)
    source = SimpleNamespace(native_file=path, input_ranges=lambda: [ShapeRange(shape, shape, shape)])
    return BACKENDS.load(Artifact.of(case).format)(case).engine(source, "fp32")


def distance(actual, expected):
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual.astype(np.float32) - expected) / (np.linalg.norm(expected) + 1e-20))


def write_ncnn(path, lines, *blocks):
    """A block is raw floats, or bytes as they are."""
    blobs = sum(int(line.split()[3]) for line in lines)
    path.write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]))
    content = (block if isinstance(block, bytes) else np.asarray(block, "<f4").tobytes() for block in blocks)
    path.with_suffix(".bin").write_bytes(b"".join(content))
    return path


def tagged(values, tag=0):
    content = struct.pack("<I", tag) + values.tobytes()
    return content + bytes(-len(content) % 4)


def _ncnn_blocks(file, content):
    """Each layer with views of its weights. Only convolutions and constants may have any."""
    reader = WeightReader(content)
    for layer in file.layers:
        get, blocks = layer.params.get, []
        if layer.kind == "MemoryData":
            blocks = [reader.plain(int(np.prod([get(key, 1) for key in (0, 1, 2, 11)])))]
        elif layer.kind in _CONVOLUTIONS:
            blocks = [reader.tagged(get(6)), reader.plain(get(0) * get(5, 0))]
            if layer.quantised:
                blocks += [reader.plain(get(0) if layer.kind == "Convolution" else get(7)), reader.plain(1)]
        yield layer, blocks


def quantise_ncnn(source, path, inputs):
    """In the form that ncnn2int8 writes, with min-max scales: its wheel has no such tool."""
    file = NcnnFile.read(source)
    engine = opened(source, inputs[0].shape)
    peaks = {layer.inputs[0]: 0.0 for layer in file.layers if layer.kind in _CONVOLUTIONS}
    for array in inputs:
        _, fetch = engine._reader(list(peaks))({engine.inputs[0].name: array})
        peaks = {blob: max(peak, np.abs(fetch(blob)).max()) for blob, peak in peaks.items()}
    lines, written = file.param.read_text().splitlines()[2:], []
    for place, (layer, blocks) in enumerate(_ncnn_blocks(file, file.content)):
        if layer.kind in _CONVOLUTIONS:
            rows = blocks[0].astype(np.float32).reshape(layer.params.get(7, layer.params[0]), -1)
            factors = 127 / np.maximum(np.abs(rows).max(1), 1e-6)
            codes = np.rint(rows * factors[:, None]).astype(np.int8)
            blocks = [tagged(codes, INT8_TAG), blocks[1], factors, [127 / peaks[layer.inputs[0]]]]
            lines[place] += " 8=2" if layer.kind == "Convolution" else " 8=1"
        written += blocks
    return write_ncnn(path, lines, *written)


def planted(source, folder, place, weights=None, scale=None):
    """A copy with a fault at the convolution in this place: its `weights` changed by a function, or the `scale`
    of an activation next to it multiplied. Returns the copy, and the name of the layer that has the fault."""
    folder.mkdir(parents=True, exist_ok=True)
    kind = Artifact.of(Case(family="custom", deployed=str(source))).format
    return {"openvino": _in_openvino, "litert": _in_litert, "ncnn": _in_ncnn}[kind](
        source, folder, place, weights, scale
    )


def _changed(array, weights):
    values = weights(array.astype(np.float32))
    return (np.rint(values).clip(-127, 127) if array.dtype == np.int8 else values).astype(array.dtype)


def _in_ncnn(source, folder, place, weights, scale):
    file = NcnnFile.read(source)
    content = bytearray(file.content)
    layer, blocks = [one for one in _ncnn_blocks(file, content) if one[0].kind in _CONVOLUTIONS][place]
    if weights:
        blocks[0][:] = _changed(blocks[0].reshape(layer.params[0], -1), weights).ravel()
    else:
        blocks[3] /= scale
    (folder / "model.bin").write_bytes(content)
    return shutil.copyfile(file.param, folder / "model.param"), layer.name


def _in_litert(source, folder, place, weights, scale):
    from ai_edge_litert import schema_py_generated as schema

    operators = TfliteFile.read(source).operators
    operator = [one for one in operators if one.kind == "CONV_2D"][place]
    widened = {one.outputs[0]: one.inputs[0] for one in operators if one.kind == "DEQUANTIZE"}
    content = bytearray(source.read_bytes())
    model = schema.Model.GetRootAs(content)
    if weights:
        old = widened.get(operator.inputs[1], operator.inputs[1]).data
        start = content.index(old.tobytes())
        content[start : start + old.nbytes] = _changed(old, weights).tobytes()
    else:
        model.Subgraphs(0).Tensors(operator.outputs[0].index).Quantization().ScaleAsNumpy()[:] *= scale
    (folder / "model.tflite").write_bytes(content)
    return folder / "model.tflite", operator.name


def _in_openvino(source, folder, place, weights, scale):
    import openvino
    from openvino import opset13 as ops

    model = openvino.Core().read_model(IrFile.read(source).xml)
    node = faulty = [one for one in model.get_ordered_ops() if one.get_type_name() == "Convolution"][place]
    if weights:
        port = node.input(1)
        while (stored := port.get_source_output().get_node()).get_type_name() != "Constant":
            port = stored.input(0)
        port.replace_source_output(ops.constant(_changed(stored.data, weights)).output(0))
    else:
        while node.get_type_name() != "FakeQuantize":
            node = node.input_value(0).get_node()
        faulty = node.input_value(0).get_node()
        for port in node.inputs()[1:]:
            port.replace_source_output(
                ops.constant(port.get_source_output().get_node().data * np.float32(scale)).output(0)
            )
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
    return folder / "model.xml", faulty.get_friendly_name()


class TfliteWriter:
    """A `.tflite` file, one operator after another."""

    def __init__(self):
        from ai_edge_litert import schema_py_generated as schema

        self.schema, self.model, self.graph = schema, schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators = [], []

    def tensor(self, shape, dtype="float32", scale=None, zero=0, data=None, axis=0):
        tensor = self.schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", list(shape)
        tensor.type = getattr(self.schema.TensorType, dtype.upper())
        if scale is not None:
            grid = tensor.quantization = self.schema.QuantizationParametersT()
            grid.scale, grid.zeroPoint, grid.quantizedDimension = (
                np.ravel(scale).tolist(),
                [zero] * np.size(scale),
                axis,
            )
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(self.schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, values, **grid):
        data = values if isinstance(values, np.ndarray) else np.array(values, np.int32)
        return self.tensor(data.shape, data.dtype.name, data=data, **grid)

    def add(self, kind, inputs, *outputs, options=None, **fields):
        """Inputs are tensors, or else constants. Outputs are tensors, or else the shapes of float ones."""
        code, operator = self.schema.OperatorCodeT(), self.schema.OperatorT()
        code.builtinCode = getattr(self.schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs = [x if isinstance(x, int) else self.constant(x) for x in inputs]
        operator.outputs = [x if isinstance(x, int) else self.tensor(x) for x in outputs]
        if options:
            operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(self.schema, f"{options}OptionsT")()
            vars(operator.builtinOptions).update(fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return operator.outputs[0]

    def save(self, path):
        """The first tensor is the input, and those that nothing reads are the outputs."""
        import flatbuffers

        read = {x for operator in self.graph.operators for x in operator.inputs}
        self.graph.inputs = [0]
        self.graph.outputs = [x for operator in self.graph.operators for x in operator.outputs if x not in read]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        path.write_bytes(builder.Output())
        return path
