"""An ncnn model as an ONNX graph. A tensor's key is its blob's name, and it gains a batch axis."""

import math
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any

import numpy as np

from parity.core.tensors import Array, TensorSpec
from parity.graph.translate.builder import Builder, Constant, Shown, Translation, integers, require, same_padding
from parity.io.native.ncnn_param import NcnnFile, WeightReader

_SAME_UPPER, _SAME_LOWER = -233, -234
_UNSET = -233
_REQUANTISED = 100
"""Above it, a layer's scale term says that its output is INT8 too."""
_PLAIN = {"Sigmoid": "Sigmoid", "TanH": "Tanh", "Mish": "Mish", "AbsVal": "Abs", "Softplus": "Softplus", "Erf": "Erf"}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "ExpandDims")
_BINARY = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Pow", "Sub", "Div", "Pow")
_REVERSED = 7
"""From this binary operator on, the operands change places."""
_UNARY = {0: "Abs", 1: "Neg", 2: "Floor", 3: "Ceil", 5: "Sqrt", 7: "Exp", 8: "Log", 15: "Reciprocal", 16: "Tanh"}
_REDUCTIONS = {0: "ReduceSum", 3: "ReduceMean", 4: "ReduceMax", 5: "ReduceMin"}


def translate(
    file: NcnnFile, shapes: Mapping[str, tuple[int, ...]], inputs: Sequence[TensorSpec], outputs: Sequence[str]
) -> Translation:
    """The file has no `shapes`; they are those of a run, batch axis included."""
    return _Translator(file, shapes, Builder(inputs, outputs)).result(outputs)


class _Translator:
    def __init__(self, file: NcnnFile, shapes: Mapping[str, tuple[int, ...]], builder: Builder) -> None:
        self.file, self.shapes, self.builder = file, shapes, builder
        self.weights = WeightReader(file.content)
        self.values: dict[str, str | Constant] = {}
        self.codes: set[str] = set()
        """Blobs of integers, which ncnn shows without their scale."""

    def result(self, outputs: Sequence[str]) -> Translation:
        for layer in self.file.layers:
            self.layer, self.name = layer, layer.name
            self.inputs = [self.values[blob] for blob in layer.inputs]
            self.builder.in_integers = layer.quantised
            made = self.convert(layer.kind)
            self.values |= dict(zip(layer.outputs, made if isinstance(made, list) else [made], strict=True))
            if self.get(8) > _REQUANTISED if layer.quantised else not self.codes.isdisjoint(layer.inputs):
                self.codes.update(layer.outputs)
            for blob in layer.outputs:
                if isinstance(tensor := self.values[blob], str) and blob not in self.codes:
                    self.builder.shown.setdefault(tensor, Shown(blob, self.shapes[blob]))
        ends = {name: (self.builder.operand(self.values[name], name), self.shapes[name]) for name in outputs}
        return self.builder.finish(ends)

    def get(self, key: int, default: Any = 0) -> Any:
        """One of this layer's parameters."""
        return self.layer.params.get(key, default)

    def convert(self, kind: str) -> str | Constant | list[Any]:
        if method := getattr(self, f"_{kind}", None):
            return method()
        if kind in _RESHAPES:
            require(kind != "Reshape" or not self.get(3), f"{self.name}, which permutes as it reshapes")
            x = self.inputs[0]
            return x.reshape(*self.after) if isinstance(x, Constant) else self.add("Reshape", integers(self.after))
        require(kind in _PLAIN, f"the {kind} {self.name}")
        return self.add(_PLAIN[kind])

    def add(self, op: str, *further: Any, **attributes: Any) -> str:
        """The node for this layer, on its first input."""
        return self.builder.add(op, [self.inputs[0], *further], self.name, **attributes)

    @property
    def before(self) -> tuple[int, ...]:
        return self.shapes[self.layer.inputs[0]]

    @property
    def after(self) -> tuple[int, ...]:
        return self.shapes[self.layer.outputs[0]]

    def axis(self, axis: int) -> int:
        return axis + (1 if axis >= 0 else len(self.before))

    def pair(self, key: int, default: int) -> list[int]:
        """A height and a width. The height's key is 10 more, and it follows the width."""
        width = self.get(key, default)
        return [self.get(key + 10, width), width]

    def _Input(self) -> str:
        return self.layer.outputs[0]

    def _Split(self) -> list[str | Constant]:
        return self.inputs[:1] * len(self.layer.outputs)

    def _Noop(self) -> list[str | Constant]:
        return self.inputs

    def _Dropout(self) -> str | Constant:
        return self.inputs[0] if self.get(0, 1) == 1 else self.add("Mul", np.float32(self.get(0)))

    def _MemoryData(self) -> Constant:
        read = self.weights.plain if self.get(21, 1) else self.weights.tagged
        return Constant(read(math.prod(self.after)).reshape(self.after))

    def learned(self, count: int, biased: bool, scales: int) -> tuple[str | Constant, Constant, Constant | None]:
        """The input as the layer multiplies it, its weights in a row for each output, and its bias."""
        rows = self.get(0)
        values = self.weights.tagged(count).reshape(rows, -1)
        bias = Constant(self.weights.plain(rows)) if biased else None
        x = self.inputs[0]
        if not self.layer.quantised:
            return x, Constant(values), bias
        factors = np.repeat(self.weights.plain(scales), rows // scales)[:, None]  # The inverse of a scale.
        if values.dtype != np.int8:
            values = np.rint(values * factors).clip(-127, 127).astype(np.int8)
        weights = Constant(values, np.divide(1, factors, out=np.ones_like(factors), where=factors != 0))
        x = self.builder.quantised_inside(self.builder.operand(x, self.name), self.name, self.scale())
        return x, weights, bias

    def scale(self) -> float:
        (factor,) = self.weights.plain(1).tolist()
        require(factor > 0, f"a scale of {self.name} that is not positive")
        return float(1 / factor)

    def window(self) -> dict[str, Any]:
        kernel, dilations, strides = self.pair(1, 0), self.pair(2, 1), self.pair(3, 1)
        top, left = self.pair(4, 0)
        pads = [top, left, self.get(16, top), self.get(15, left)]
        if left in (_SAME_UPPER, _SAME_LOWER):
            pads = same_padding(self.before[2:], kernel, strides, dilations, left == _SAME_UPPER)
        return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}

    def _Convolution(self) -> str:
        require(len(self.inputs) == 1 and len(self.before) == 4 and not self.get(18), f"the convolution {self.name}")
        term, groups, window = self.get(8), self.get(7, 1), self.window()
        scales = self.get(0) if self.layer.kind == "Convolution" else groups if term % _REQUANTISED == 1 else 1
        x, weights, bias = self.learned(self.get(6), self.get(5), scales)
        weights = weights.reshape(self.get(0), -1, *window["kernel_shape"])
        y = self.activated(self.builder.add("Conv", [x, weights, bias], self.name, group=groups, **window))
        if term <= _REQUANTISED:
            return y
        return self.builder.quantised(y, f"{self.name}/output", Constant(np.zeros((), np.int8), np.array(self.scale())))

    _ConvolutionDepthWise = _Convolution

    def _Deconvolution(self) -> str:
        require(len(self.inputs) == 1 and not self.get(20) and self.get(4) >= 0, f"the deconvolution {self.name}")
        groups, window = self.get(7, 1), self.window()
        x, weights, bias = self.learned(self.get(6), self.get(5), 0)
        rows, kernel = self.get(0) // groups, window["kernel_shape"]
        weights = weights.reshape(groups, rows, -1, *kernel).transpose(0, 2, 1, 3, 4).reshape(-1, rows, *kernel)
        window |= {"output_padding": [self.get(19, self.get(18)), self.get(18)], "group": groups}
        return self.activated(self.builder.add("ConvTranspose", [x, weights, bias], self.name, **window))

    _DeconvolutionDepthWise = _Deconvolution

    def _InnerProduct(self) -> str:
        x, weights, bias = self.learned(self.get(2), self.get(1), self.get(0))
        shape = (*self.after[:-1], weights.values.shape[1])
        x = x if self.before == shape else self.builder.reshape(x, f"{self.name}/Reshape", shape)
        return self.activated(self.builder.dense(x, self.name, len(shape), weights, bias))

    def activated(self, x: str) -> str:
        """With the activation that is fused into a learned layer."""
        kind, params, name = self.get(9), self.get(10, []), f"{self.name}/activation"
        params = [float(value) for value in np.atleast_1d(params)]
        if kind == 2:
            return self.builder.add("LeakyRelu", [x], name, alpha=params[0])
        if kind == 3:
            return self.builder.clip(x, name, *params)
        if kind == 6:
            return self.hard_swish(x, name, *params)
        require(kind in (0, 1, 4, 5), f"the activation of {self.name}")
        return self.builder.add({1: "Relu", 4: "Sigmoid", 5: "Mish"}[kind], [x], name) if kind else x

    def hard_swish(self, x: str | Constant, name: str, alpha: float, beta: float) -> str:
        if np.allclose([alpha, beta], [1 / 6, 0.5]):
            return self.builder.add("HardSwish", [x], name)
        gate = self.builder.add("HardSigmoid", [x], f"{name}/HardSigmoid", alpha=float(alpha), beta=float(beta))
        return self.builder.add("Mul", [x, gate], name)

    def _HardSwish(self) -> str:
        return self.hard_swish(self.inputs[0], self.name, self.get(0, 0.2), self.get(1, 0.5))

    def _HardSigmoid(self) -> str:
        return self.add("HardSigmoid", alpha=float(self.get(0, 0.2)), beta=float(self.get(1, 0.5)))

    def _ReLU(self) -> str:
        return self.add("LeakyRelu", alpha=float(self.get(0))) if self.get(0) else self.add("Relu")

    def _Swish(self) -> str:
        return self.builder.silu(self.inputs[0], self.name)

    def _Clip(self) -> str:
        return self.builder.clip(self.inputs[0], self.name, self.get(0, -np.inf), self.get(1, np.inf))

    def _ELU(self) -> str:
        return self.add("Elu", alpha=float(self.get(0, 0.1)))

    def _GELU(self) -> str:
        return self.add("Gelu", approximate="tanh" if self.get(0) else None)

    def by_channel(self, count: int) -> Array:
        return self.weights.plain(count).reshape(-1, *[1] * (len(self.before) - 2))

    def _PReLU(self) -> str:
        return self.add("PRelu", self.by_channel(self.get(0)))

    def _BatchNorm(self) -> str:
        gain, mean, variance, shift = (self.weights.plain(self.get(0)) for _ in range(4))
        return self.add("BatchNormalization", gain, shift, mean, variance, epsilon=float(self.get(1)))

    def _Scale(self) -> str:
        require(self.get(0) != _UNSET, f"the Scale {self.name}, whose factors are computed")
        y = self.add("Mul", self.by_channel(self.get(0)))
        return self.builder.add("Add", [y, self.by_channel(self.get(0))], f"{self.name}/Add") if self.get(1) else y

    def _LayerNorm(self) -> str:
        size = self.get(0)
        require(size == self.before[-1] and self.get(2, 1), f"the LayerNorm {self.name}")
        gain, shift = self.weights.plain(size), self.weights.plain(size)
        return self.add("LayerNormalization", gain, shift, epsilon=float(self.get(1, 0.001)))

    def _UnaryOp(self) -> str:
        require(self.get(0) in _UNARY, f"the UnaryOp {self.name}")
        return self.add(_UNARY[self.get(0)])

    def _BinaryOp(self) -> str:
        kind = self.get(0)
        require(kind < len(_BINARY), f"the BinaryOp {self.name}")
        sides: list[Any] = [self.inputs[0], np.float32(self.get(2))] if self.get(1) else list(self.inputs)
        for place, blob in enumerate(self.layer.inputs):
            shape = self.shapes[blob]
            ones = [1] * (len(self.after) - len(shape))
            if ones:  # ncnn lines the outer axes up. Only a vector that does not fit there goes along the width.
                inner = len(shape) == 2 and shape[1] != self.after[1]
                shape = (*ones, *shape) if inner else (*shape, *ones)
                x = sides[place]
                sides[place] = (
                    x.reshape(*shape)
                    if isinstance(x, Constant)
                    else self.builder.reshape(x, f"{self.name}/Reshape", shape)
                )
        return self.builder.add(_BINARY[kind], sides[::-1] if kind >= _REVERSED else sides, self.name)

    def _Eltwise(self) -> str:
        require(set(np.atleast_1d(self.get(1, 1))) == {1}, f"the weighted sum {self.name}")
        op, total = ("Mul", "Add", "Max")[self.get(0)], self.inputs[0]
        for x in self.inputs[1:-1]:
            total = self.builder.add(op, [total, x], f"{self.name}/{op}")
        return self.builder.add(op, [total, self.inputs[-1]], self.name)

    def _MatMul(self) -> str:
        ranks = [len(self.shapes[blob]) for blob in self.layer.inputs]
        require(ranks[0] == ranks[1] > 2, f"the MatMul {self.name}")
        right, order = self.inputs[1], [*range(ranks[1] - 2), ranks[1] - 1, ranks[1] - 2]
        if self.get(0):
            right = self.builder.add("Transpose", [right], f"{self.name}/Transpose", perm=order)
        return self.add("MatMul", right)

    def _Reduction(self) -> str:
        require(self.get(0) in _REDUCTIONS and self.get(2, 1) == 1, f"the Reduction {self.name}")
        axes = range(1, len(self.before)) if self.get(1, 1) else map(self.axis, np.atleast_1d(self.get(3)))
        return self.add(_REDUCTIONS[self.get(0)], integers(list(axes)), keepdims=self.get(4))

    def _Softmax(self) -> str:
        return self.add("Softmax", axis=self.axis(self.get(0)))

    def _Concat(self) -> str:
        return self.add("Concat", *self.inputs[1:], axis=self.axis(self.get(0)))

    def _Slice(self) -> list[str]:
        axis, blobs = self.axis(self.get(1)), self.layer.outputs
        given = [self.inputs[0], integers([self.shapes[blob][axis] for blob in blobs])]
        return self.builder.add_many("Split", given, self.name, len(blobs), axis=axis)

    def _Crop(self) -> str:
        require(len(self.inputs) == 1 and not self.get(19), f"the Crop {self.name}, whose bounds are computed")
        rank = len(self.before)
        starts = [0, *(self.get(key) for key in {2: [0], 3: [1, 0], 4: [2, 1, 0], 5: [2, 13, 1, 0]}[rank])]
        if 9 in self.layer.params:
            starts = [0] * rank
            for axis, start in zip(np.atleast_1d(self.get(11, range(rank))), np.atleast_1d(self.get(9)), strict=False):
                starts[self.axis(axis)] = 0 if start == _UNSET else start % self.before[self.axis(axis)]
        slices = [slice(start, start + size) for start, size in zip(starts, self.after, strict=True)]
        return self.builder.slice(self.inputs[0], self.name, self.before, slices)

    def _Permute(self) -> str:
        """ncnn numbers the orders of axes as a dictionary would list them."""
        return self.add("Transpose", perm=[0, *list(permutations(range(1, len(self.before))))[self.get(0)]])

    def _ShuffleChannel(self) -> str:
        batch, channels, *rest = self.before
        groups = channels // self.get(0, 1) if self.get(1) else self.get(0, 1)
        x = self.builder.reshape(self.inputs[0], f"{self.name}/Reshape", [batch, groups, channels // groups, *rest])
        x = self.builder.add("Transpose", [x], f"{self.name}/Transpose", perm=[0, 2, 1, *range(3, len(rest) + 3)])
        return self.builder.reshape(x, self.name, self.after)

    def _Padding(self) -> str:
        require(len(self.before) == 4 and not self.get(6), f"the Padding {self.name}")
        pads = integers([0, *(self.get(key) for key in (7, 0, 2)), 0, *(self.get(key) for key in (8, 1, 3))])
        return self.add("Pad", pads, np.float32(self.get(5)), mode=("constant", "edge", "reflect")[self.get(4)])

    def _Pooling(self) -> str:
        op = "AveragePool" if self.get(0) else "MaxPool"
        if self.get(4) or self.get(7):
            require(math.prod(self.after[2:]) == 1, f"the adaptive pooling {self.name}")
            return self.builder.reshape(self.add(f"Global{op}"), f"{self.name}/Reshape", self.after)
        kernel, strides, mode = self.pair(1, 0), self.pair(2, 1), self.get(5)
        top, left = self.pair(3, 0)
        pads = [top, left, self.get(15, top), self.get(14, left)]
        if mode > 1:
            pads = same_padding(self.before[2:], kernel, strides, [1, 1], mode == 2)
        padded = {"count_include_pad": self.get(6)} if self.get(0) else {}
        return self.add(op, kernel_shape=kernel, strides=strides, pads=pads, ceil_mode=int(mode == 0), **padded)

    def _Interp(self) -> str:
        require(len(self.before) == 4 and self.get(0) in (1, 2, 3), f"the Interp {self.name}")
        mode = ("nearest", "linear", "cubic")[self.get(0) - 1]
        transform = "asymmetric" if mode == "nearest" else "align_corners" if self.get(6) else "half_pixel"
        options = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": "floor"}
        return self.builder.resize(self.inputs[0], self.name, self.before, self.after, **options)
