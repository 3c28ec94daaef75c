"""A `.tflite` file as an ONNX graph. A tensor's key is its index.

LiteRT has its channels last. Each tensor is held in whichever order of axes its node made it, and is transposed only
where a reader needs another. So the file's own TRANSPOSE operators mostly cancel, and need no node.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import helper

from parity.core.errors import UnsupportedError
from parity.core.tensors import TensorSpec
from parity.graph.translate.builder import Builder, Constant, Shown, Translation, integers, require, same_padding
from parity.io.native.tflite import Operator, Tensor, TfliteFile

Order: TypeAlias = tuple[int, ...]

_CHANNELS_FIRST = (0, 3, 1, 2)
_SAME, _RELU, _RELU_N1_TO_1, _RELU6, _TANH = 0, 1, 2, 3, 4
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_BY_ELEMENT = {name.upper(): name for name in ("Abs", "Add", "Cos", "Div", "Elu", "Exp", "Floor", "Log", "Mul", "Neg")}
_BY_ELEMENT |= {
    name.upper(): name for name in ("Pow", "Relu", "Sin", "Sqrt", "Sub", "Tanh", "Equal", "Greater", "Less")
}
_BY_ELEMENT |= {"LOGISTIC": "Sigmoid", "HARD_SWISH": "HardSwish", "MAXIMUM": "Max", "MINIMUM": "Min", "PRELU": "PRelu"}
_BY_ELEMENT |= {"SELECT_V2": "Where"}
_CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_REDUCTIONS = {"MEAN": "ReduceMean", "SUM": "ReduceSum", "REDUCE_MAX": "ReduceMax", "REDUCE_MIN": "ReduceMin"}


class Held(NamedTuple):
    name: str
    order: Order
    """The transposition that takes the file's tensor to this one."""


def translate(file: TfliteFile, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> Translation:
    for tensor in file.inputs:
        require(None not in tensor.signature[1:], f"the input {tensor.name}, whose size is dynamic")
    return _Translator(file, Builder(inputs, outputs)).result(inputs, outputs)


def _plain(tensor: Tensor) -> Order:
    return tuple(range(len(tensor.shape)))


def _grid(tensor: Tensor) -> Constant:
    """A tensor's type, scale and zero point, and its values if it has any."""
    values = np.zeros((), tensor.dtype) if tensor.data is None else tensor.data
    if tensor.scale is None or tensor.zero is None:
        return Constant(values)
    # Some converters give a bias the axis of its weights.
    axis = tensor.axis if len(tensor.shape) > 1 else 0
    shape = [-1 if place == axis else 1 for place in _plain(tensor)] if tensor.scale.size > 1 else []
    return Constant(values, tensor.scale.reshape(shape), tensor.zero.reshape(shape))


def _same_grid(one: Tensor, other: Tensor) -> bool:
    return all(np.array_equal(getattr(one, part), getattr(other, part)) for part in ("dtype", "scale", "zero"))


class _Translator:
    def __init__(self, file: TfliteFile, builder: Builder) -> None:
        self.file, self.builder = file, builder
        self.values: dict[Tensor, Held | Constant | UnsupportedError] = {}
        self.transposed: dict[tuple[Tensor, Order], str] = {}
        self.padded: dict[Tensor, tuple[Tensor, list[int]]] = {}
        self.readers: dict[Tensor | None, list[Operator]] = defaultdict(list)
        for operator in file.operators:
            for tensor in operator.inputs:
                self.readers[tensor].append(operator)

    def result(self, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> Translation:
        for tensor, spec in zip(self.file.inputs, inputs, strict=True):
            self.values[tensor] = Held(self.rounded(spec.name, tensor, spec.name), _plain(tensor))
        for operator in self.file.operators:
            self.operator, self.name, self.options = operator, operator.name, operator.options
            self.inputs = [tensor for tensor in operator.inputs if tensor is not None]
            self.builder.in_integers = any(tensor.scale is not None for tensor in operator.outputs)
            try:
                self.keep(self.convert(operator.kind))
            except UnsupportedError as error:  # It may be arithmetic on shapes, which no node will read.
                self.values |= dict.fromkeys(operator.outputs, error)
        self.name = "output"
        ends = [(self.builder.operand(self.take(x, _plain(x)), "output"), x.shape) for x in self.file.outputs]
        return self.builder.finish(dict(zip(outputs, ends, strict=True)))

    def keep(self, made: Held | list[Held] | None) -> None:
        if made is None:
            return
        for tensor, (x, order) in zip(self.operator.outputs, made if isinstance(made, list) else [made], strict=True):
            x = self.rounded(self.activated(x), tensor, self.name)
            self.values[tensor] = Held(x, order)
            self.show(x, tensor, order)

    def show(self, x: str, tensor: Tensor, order: Order) -> None:
        self.builder.shown.setdefault(x, Shown(tensor.index, tuple(tensor.shape[axis] for axis in order), order))

    def rounded(self, x: str, tensor: Tensor, name: str) -> str:
        if tensor.scale is None:
            return x
        require(tensor.scale.size == 1 and tensor.dtype in ("int8", "uint8", "int16"), f"the scale of {name}")
        return self.builder.quantised(x, name, _grid(tensor))

    def activated(self, x: str) -> str:
        fused = getattr(self.options, "fusedActivationFunction", 0)
        require(fused <= _TANH, f"the activation of {self.name}")
        if fused in (_RELU6, _RELU_N1_TO_1):
            return self.builder.clip(x, f"{self.name}/Clip", *_CLIPS["RELU6" if fused == _RELU6 else "RELU_N1_TO_1"])
        op = {_RELU: "Relu", _TANH: "Tanh"}.get(fused)
        return self.builder.add(op, [x], f"{self.name}/{op}") if op else x

    def value(self, tensor: Tensor) -> Held | Constant:
        found = _grid(tensor) if tensor.data is not None else self.values.get(tensor)
        if isinstance(found, UnsupportedError):
            raise found
        require(found is not None, f"a tensor that {self.name} reads")
        assert found is not None
        return found

    def take(self, tensor: Tensor, order: Order) -> str | Constant:
        """`tensor` with its axes in this order, and with leading axes added if `order` has more."""
        value, added = self.value(tensor), len(order) - len(tensor.shape)
        if isinstance(value, Constant):
            if not added or order == tuple(sorted(order)):
                return value if added else value.transpose(*order)
            return value.reshape(*[1] * added, *tensor.shape).transpose(*order)
        if added:
            x = self.builder.reshape(
                self.take(tensor, _plain(tensor)), f"{self.name}/Reshape", [1] * added + [*tensor.shape]
            )
            return self.builder.add("Transpose", [x], f"{self.name}/Transpose", perm=order)
        if value.order == order:
            return value.name
        if (tensor, order) not in self.transposed:
            perm = [value.order.index(axis) for axis in order]
            name = tensor.name if tensor in self.file.inputs else f"{self.name}/Transpose"
            x = self.builder.add("Transpose", [value.name], name, perm=perm)
            self.transposed[tensor, order] = x
            self.show(x, tensor, order)
        return self.transposed[tensor, order]

    def order_of(self, tensors: Sequence[Tensor], rank: int) -> Order:
        held = (self.value(tensor) for tensor in tensors if len(tensor.shape) == rank)
        return next((value.order for value in held if isinstance(value, Held)), tuple(range(rank)))

    def constant(self, tensor: Tensor) -> Constant:
        value = self.value(tensor)
        require(isinstance(value, Constant), f"{self.name}, whose settings or weights are computed")
        assert isinstance(value, Constant)
        return value

    def numbers(self, place: int) -> list[Any]:
        return list(self.constant(self.inputs[place]).real.reshape(-1).tolist())

    def as_held(self, place: int = 0) -> tuple[str | Constant, Order]:
        tensor = self.inputs[place]
        order = self.order_of([tensor], len(tensor.shape))
        return self.take(tensor, order), order

    def add(self, op: str, *further: Any, **attributes: Any) -> Held:
        """The node for an operator that does not mind the order of its first input's axes."""
        x, order = self.as_held()
        return Held(self.builder.add(op, [x, *further], self.name, **attributes), order)

    @property
    def after(self) -> tuple[int, ...]:
        return self.operator.outputs[0].shape

    def convert(self, kind: str) -> Held | list[Held] | None:
        if method := getattr(self, f"_{kind.lower()}", None):
            return method()
        if kind in _CLIPS:
            x, order = self.as_held()
            return Held(self.builder.clip(x, self.name, *_CLIPS[kind]), order)
        if kind in _REDUCTIONS:
            return self.reduced(_REDUCTIONS[kind])
        require(kind in _BY_ELEMENT, f"the operator {self.name}")
        order = self.order_of(self.inputs, len(self.after))
        return Held(self.builder.add(_BY_ELEMENT[kind], [self.take(x, order) for x in self.inputs], self.name), order)

    def reduced(self, op: str) -> Held:
        x, order = self.as_held()
        axes, keep = sorted({axis % len(order) for axis in self.numbers(1)}), bool(self.options.keepDims)
        y = self.builder.add(op, [x, integers(sorted(map(order.index, axes)))], self.name, keepdims=int(keep))
        left = [axis for axis in order if keep or axis not in axes]
        return Held(y, tuple(map(sorted(left).index, left)))

    def _dequantize(self) -> Held | None:
        value = self.values[self.operator.outputs[0]] = self.value(self.inputs[0])
        return value if isinstance(value, Held) and self.operator.kind == "QUANTIZE" else None

    _quantize = _dequantize

    def _transpose(self) -> Held | None:
        value, perm = self.value(self.inputs[0]), [axis % len(self.after) for axis in self.numbers(1)]
        moved = (
            value.transpose(*perm)
            if isinstance(value, Constant)
            else Held(value.name, tuple(map(perm.index, value.order)))
        )
        self.values[self.operator.outputs[0]] = moved
        return moved if isinstance(moved, Held) and not _same_grid(self.inputs[0], self.operator.outputs[0]) else None

    def _cast(self) -> Held:
        dtype = self.operator.outputs[0].dtype.replace("float16", "float32")
        return self.add("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _reshape(self) -> Held:
        x = self.take(self.inputs[0], _plain(self.inputs[0]))
        return Held(self.builder.reshape(x, self.name, self.after), _plain(self.operator.outputs[0]))

    _squeeze = _expand_dims = _reshape

    def window(self, source: Tensor, kernel: Sequence[int]) -> dict[str, Any]:
        options = self.options
        strides = [options.strideH, options.strideW]
        dilations = [getattr(options, "dilationHFactor", 1), getattr(options, "dilationWFactor", 1)]
        pads = same_padding(source.shape[1:3], kernel, strides, dilations) if options.padding == _SAME else [0] * 4
        return {"kernel_shape": list(kernel), "strides": strides, "dilations": dilations, "pads": pads}

    def multiplied(self, x: str | Constant, source: Tensor, weights: Tensor) -> str | Constant:
        """With integer weights and a float input, the kernel quantises that input as it runs."""
        if weights.scale is None or source.scale is not None or not isinstance(x, str):
            return x
        self.builder.in_integers = True
        return self.builder.quantised_inside(x, self.name, None)

    def bias(self, given: Sequence[Tensor], source: Tensor, weights: Tensor) -> Constant | None:
        """An integer kernel adds it to its sums as it is, whatever scale the file states for it."""
        if not given or given[0].scale is None or source.scale is None or weights.scale is None:
            return self.constant(given[0]) if given else None
        bias = Constant(self.constant(given[0]).values, source.scale * weights.scale)
        return bias if given[0].dtype == "int32" else Constant(bias.real)

    def _conv_2d(self) -> Held:
        source, stored, *bias = self.inputs
        source, pads = self.padded.get(source, (source, []))
        depthwise = self.operator.kind == "DEPTHWISE_CONV_2D"
        weights = self.constant(stored).transpose(*((3, 0, 1, 2) if depthwise else _CHANNELS_FIRST))
        x = self.multiplied(self.take(source, _CHANNELS_FIRST), source, stored)
        window = self.window(source, stored.shape[1:3]) | ({"pads": pads} if pads else {})
        groups = source.shape[3] // weights.values.shape[1]
        y = self.builder.add("Conv", [x, weights, self.bias(bias, source, stored)], self.name, group=groups, **window)
        return Held(y, _CHANNELS_FIRST)

    _depthwise_conv_2d = _conv_2d

    def _transpose_conv(self) -> Held:
        _, stored, source, *bias = self.inputs
        window = self.window(self.operator.outputs[0], stored.shape[1:3])
        axes = zip(source.shape[1:3], window["strides"], stored.shape[1:3], self.after[1:3], strict=True)
        excess = [(size - 1) * step + width - wanted for size, step, width, wanted in axes]
        ends = [extra - start for extra, start in zip(excess, window["pads"], strict=False)]
        window |= {"pads": window["pads"][:2] + [max(e, 0) for e in ends], "output_padding": [max(-e, 0) for e in ends]}
        x = self.multiplied(self.take(source, _CHANNELS_FIRST), source, stored)
        given = [x, self.constant(stored).transpose(3, 0, 1, 2), self.bias(bias, source, stored)]
        return Held(self.builder.add("ConvTranspose", given, self.name, **window), _CHANNELS_FIRST)

    def _fully_connected(self) -> Held:
        source, stored, *bias = self.inputs
        x, shape = self.take(source, _plain(source)), (*self.after[:-1], stored.shape[1])
        x = x if source.shape == shape else self.builder.reshape(x, f"{self.name}/Reshape", shape)
        x, offset = self.multiplied(x, source, stored), self.bias(bias, source, stored)
        y = self.builder.dense(x, self.name, len(shape), self.constant(stored), offset)
        return Held(y, _plain(self.operator.outputs[0]))

    def _batch_matmul(self) -> Held:
        sides = []
        for tensor, turned in zip(self.inputs, (self.options.adjX, self.options.adjY), strict=True):
            order = _plain(tensor)
            sides.append(self.take(tensor, (*order[:-2], order[-1], order[-2]) if turned else order))
        sides[0] = self.multiplied(sides[0], *self.inputs)
        return Held(self.builder.add("MatMul", sides, self.name), _plain(self.operator.outputs[0]))

    def _max_pool_2d(self) -> Held:
        window = self.window(self.inputs[0], [self.options.filterHeight, self.options.filterWidth])
        op = "MaxPool" if self.operator.kind == "MAX_POOL_2D" else "AveragePool"
        x = self.take(self.inputs[0], _CHANNELS_FIRST)
        return Held(self.builder.add(op, [x], self.name, **window), _CHANNELS_FIRST)

    _average_pool_2d = _max_pool_2d

    def _pad(self) -> Held | None:
        source, output = self.inputs[0], self.operator.outputs[0]
        pads = np.reshape(self.numbers(1), (-1, 2))
        readers = self.readers[output]
        convolved = all(one.kind in _CONVOLUTIONS and one.options.padding != _SAME for one in readers)
        zeros = len(self.inputs) == 2 and _same_grid(source, output)
        if readers and convolved and zeros and not pads[[0, 3]].any() and output not in self.file.outputs:
            self.padded[output] = source, pads[1:3].T.reshape(-1).tolist()
            return None
        fill = np.float32(self.numbers(2)[0]) if len(self.inputs) > 2 else None
        return self.add("Pad", integers(pads[list(self.as_held()[1])].T.reshape(-1)), fill)

    _padv2 = _pad

    def _resize_nearest_neighbor(self) -> Held:
        corners, centres = self.options.alignCorners, self.options.halfPixelCenters
        transform = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
        mode = "linear" if self.operator.kind == "RESIZE_BILINEAR" else "nearest"
        rounding = "round_prefer_ceil" if mode == "nearest" and (corners or centres) else "floor"
        before, after = ([shape[axis] for axis in _CHANNELS_FIRST] for shape in (self.inputs[0].shape, self.after))
        x = self.take(self.inputs[0], _CHANNELS_FIRST)
        options = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": rounding}
        return Held(self.builder.resize(x, self.name, before, after, **options), _CHANNELS_FIRST)

    _resize_bilinear = _resize_nearest_neighbor

    def _concatenation(self) -> Held:
        order = self.order_of(self.inputs, len(self.after))
        given = [self.take(tensor, order) for tensor in self.inputs]
        return Held(
            self.builder.add("Concat", given, self.name, axis=order.index(self.options.axis % len(order))), order
        )

    def _split(self) -> list[Held]:
        first = self.operator.kind == "SPLIT"  # That one has its axis first.
        x, order = self.as_held(int(first))
        axis = self.numbers(0 if first else 2)[0] % len(order)
        sizes = integers([tensor.shape[axis] for tensor in self.operator.outputs])
        return [
            Held(y, order)
            for y in self.builder.add_many("Split", [x, sizes], self.name, len(sizes), axis=order.index(axis))
        ]

    _split_v = _split

    def sliced(self, slices: Sequence[slice], shrunk: bool = False) -> Held:
        source = self.inputs[0]
        x, order = (self.take(source, _plain(source)), _plain(source)) if shrunk else self.as_held()
        y = self.builder.slice(x, self.name, [source.shape[axis] for axis in order], [slices[axis] for axis in order])
        if shrunk:
            return Held(self.builder.reshape(y, f"{self.name}/Reshape", self.after), _plain(self.operator.outputs[0]))
        return Held(y, order)

    def _slice(self) -> Held:
        return self.sliced(
            [slice(start, start + size) for start, size in zip(self.numbers(1), self.after, strict=True)]
        )

    def _strided_slice(self) -> Held:
        options = self.options
        require(not (options.ellipsisMask or options.newAxisMask or options.offset), f"the slice {self.name}")
        slices = [slice(None)] * len(self.inputs[0].shape)
        for axis, (start, stop, step) in enumerate(zip(*map(self.numbers, (1, 2, 3)), strict=True)):
            bit = 1 << axis
            slices[axis] = slice(
                None if options.beginMask & bit else start, None if options.endMask & bit else stop, step
            )
            if options.shrinkAxisMask & bit:
                slices[axis] = slice(start, start + 1 or None)
        return self.sliced(slices, bool(options.shrinkAxisMask))

    def _gather(self) -> Held:
        require(not self.options.batchDims, f"the batched {self.name}")
        given = [self.take(tensor, _plain(tensor)) for tensor in self.inputs]
        return Held(
            self.builder.add("Gather", given, self.name, axis=self.options.axis), _plain(self.operator.outputs[0])
        )

    def _softmax(self) -> Held:
        require(self.options.beta == 1, f"{self.name}, which has a beta")
        return self.add("Softmax", axis=self.as_held()[1].index(len(self.after) - 1))

    def _leaky_relu(self) -> Held:
        return self.add("LeakyRelu", alpha=self.options.alpha)

    def _gelu(self) -> Held:
        return self.add("Gelu", approximate="tanh" if getattr(self.options, "approximate", False) else None)

    def _rsqrt(self) -> Held:
        x, order = self.as_held()
        return Held(
            self.builder.add("Reciprocal", [self.builder.add("Sqrt", [x], f"{self.name}/Sqrt")], self.name), order
        )

    def _squared_difference(self) -> Held:
        order = self.order_of(self.inputs, len(self.after))
        x = self.builder.add("Sub", [self.take(tensor, order) for tensor in self.inputs], f"{self.name}/Sub")
        return Held(self.builder.add("Mul", [x, x], self.name), order)
