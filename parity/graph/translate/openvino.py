"""An `openvino.Model` with fixed shapes as an ONNX graph. A tensor's key is its layer's name and its port."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from parity.core.tensors import Array, TensorSpec
from parity.graph.translate.builder import Builder, Constant, Shown, Translation, integers, require, same_padding

_SAME = ("Abs", "Add", "Cos", "Equal", "Erf", "Exp", "Floor", "Greater", "Less", "Log", "Mish", "Relu", "Sigmoid")
_PLAIN = {name: name for name in (*_SAME, "Sign", "Sin", "Sqrt", "Tanh")} | {
    "Ceiling": "Ceil",
    "HSwish": "HardSwish",
    "Maximum": "Max",
    "Minimum": "Min",
    "Multiply": "Mul",
    "Negative": "Neg",
    "Power": "Pow",
    "Select": "Where",
    "SoftPlus": "Softplus",
    "Subtract": "Sub",
    "Divide": "Div",
    "FloorMod": "Mod",
}
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
_STORED = {"f32", "f16", "i8", "u8", "i16", "u16", "i32", "i64", "u32", "u64", "boolean"}
_NEAREST = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def key_of(port: Any) -> tuple[str, int]:
    return port.get_node().get_friendly_name(), port.get_index()


def translate(model: Any, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> Translation:
    return _Translator(Builder(inputs, outputs)).result(model, inputs, outputs)


def _id(port: Any) -> tuple[str, int]:
    """Friendly names need not be unique."""
    return port.get_node().get_name(), port.get_index()


def _shape(port: Any) -> tuple[int, ...]:
    require(port.get_partial_shape().is_static, f"{key_of(port)[0]}, whose shape depends on the data")
    return tuple(port.get_shape())


class _Translator:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.tensors: dict[tuple[str, int], str] = {}
        self.constants: dict[tuple[str, int], Constant] = {}
        self.absorbed: set[str] = set()

    def result(self, model: Any, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> Translation:
        self.tensors = {_id(port): spec.name for port, spec in zip(model.inputs, inputs, strict=True)}
        nodes = [node for node in model.get_ordered_ops() if node.get_type_name() not in ("Constant", "Result")]
        self.active = {name for name, _ in self.tensors}
        for node in nodes:
            if node.get_type_name() != "ShapeOf" and any(_id(port)[0] in self.active for port in node.input_values()):
                self.active.add(node.get_name())
        for node in nodes:
            if node.get_name() in self.active - self.absorbed and node.get_type_name() != "Parameter":
                self.node, self.name, self.options = node, node.get_friendly_name(), node.get_attributes()
                self.ports = node.input_values()
                made = self.convert(node.get_type_name())
                for port, tensor in zip(self.node.outputs(), [made] if isinstance(made, str) else made, strict=False):
                    self.tensors[_id(port)] = tensor
                    self.builder.shown.setdefault(tensor, Shown(key_of(port), _shape(port)))
        ends = [result.input_value(0) for result in model.get_results()]
        tensors = [(self.builder.operand(self.value(port), "output"), _shape(port)) for port in ends]
        return self.builder.finish(dict(zip(outputs, tensors, strict=True)))

    def value(self, port: Any) -> str | Constant:
        return self.tensors[_id(port)] if _id(port)[0] in self.active else self.constant(port)

    def constant(self, port: Any) -> Constant:
        require(_id(port)[0] not in self.active, f"{self.name}, whose settings or weights are computed")
        if _id(port) not in self.constants:
            self.constants[_id(port)] = self.folded(port.get_node(), port)
        return self.constants[_id(port)]

    def folded(self, node: Any, port: Any) -> Constant:
        """Weights keep their codes and scales on the way through the nodes that decompress them."""
        import openvino

        kind, element = node.get_type_name(), port.get_element_type()
        if kind == "Constant":
            require(element.get_type_name() in _STORED, f"weights of type {element.get_type_name()}")
            return Constant(np.array(node.data).reshape(_shape(port)))
        if kind == "ShapeOf":
            return Constant(np.array(_shape(node.input_value(0)), element.to_dtype()))
        first, *rest = (self.constant(source) for source in node.input_values())
        if kind == "Convert" and element.is_real():
            if first.scale is None and first.values.dtype in (np.int8, np.uint8):
                return Constant(first.values, np.ones((), np.float32))
            return first if first.real.dtype == np.float32 else Constant(first.values.astype(np.float32))
        if kind in _RESHAPES:
            return first.reshape(*_shape(port))
        if kind == "Transpose":
            return first.transpose(*rest[0].values)
        if kind == "FakeQuantize":
            return _rounded(first.real, [limit.real for limit in rest], node.get_attributes()["levels"])
        if first.scale is not None and _shape(port) == first.values.shape:
            if kind == "Multiply":
                return first._replace(scale=first.scale * rest[0].real)
            if kind == "Subtract" and (first.scale == 1).all() and not (rest[0].real % 1).any():
                return first._replace(zero=first.zero + rest[0].real)
        types = [source.get_element_type().to_dtype() for source in node.input_values()]
        given = [openvino.Tensor(np.array(one.real, dtype)) for one, dtype in zip((first, *rest), types, strict=True)]
        made = [openvino.Tensor(output.get_element_type(), output.get_shape()) for output in node.outputs()]
        require(node.evaluate(made, given), f"the {kind} {node.get_friendly_name()}")
        return Constant(np.array(made[port.get_index()].data))

    def numbers(self, place: int) -> list[Any]:
        return list(self.constant(self.ports[place]).real.reshape(-1).tolist())

    def add(self, op: str, *further: Any, **attributes: Any) -> str:
        """The node for this layer, on its first input."""
        return self.builder.add(op, [self.value(self.ports[0]), *further], self.name, **attributes)

    def convert(self, kind: str) -> str | list[str]:
        if method := getattr(self, f"_{kind}", None):
            return method()
        if kind in _PLAIN:
            return self.add(_PLAIN[kind], *map(self.value, self.ports[1:]))
        if kind in _RESHAPES:
            return self.add("Reshape", integers(self.after))
        if kind in _REDUCTIONS:
            return self.add(kind, integers(self.numbers(1)), keepdims=int(self.options["keep_dims"]))
        require(kind in ("Concat", "Softmax", "LogSoftmax", "GatherElements"), f"the {kind} {self.name}")
        return self.add(kind, *map(self.value, self.ports[1:]), axis=self.options["axis"])

    @property
    def before(self) -> tuple[int, ...]:
        return _shape(self.ports[0])

    @property
    def after(self) -> tuple[int, ...]:
        return _shape(self.node.output(0))

    def bias(self, axis: int) -> Constant | None:
        """The constant of an Add that alone reads this layer. That Add's output then stands for the layer's."""
        readers = [target.get_node() for target in self.node.output(0).get_target_inputs()]
        readers = [reader for reader in readers if reader.get_type_name() != "ShapeOf"]
        if [reader.get_type_name() for reader in readers] != ["Add"]:
            return None
        others = [port for port in readers[0].input_values() if _id(port)[0] not in self.active]
        wanted = [1] * len(self.after)
        wanted[axis] = self.after[axis]
        if not others or [*[1] * (len(wanted) - len(_shape(others[0]))), *_shape(others[0])] != wanted:
            return None
        self.node = readers[0]
        self.absorbed.add(self.node.get_name())
        return self.constant(others[0]).reshape(-1)

    def window(self, kernel: Sequence[int]) -> dict[str, Any]:
        options, mode = self.options, self.options["auto_pad"]
        strides, dilations = options["strides"], options.get("dilations") or [1] * len(kernel)
        pads = [0] * 2 * len(kernel) if mode == "valid" else [*options["pads_begin"], *options["pads_end"]]
        if mode.startswith("same"):
            pads = same_padding(self.before[2:], kernel, strides, dilations, mode == "same_upper")
        return {"kernel_shape": list(kernel), "strides": strides, "dilations": dilations, "pads": pads}

    def _Convolution(self) -> str:
        weights = self.constant(self.ports[1])
        return self.add("Conv", weights, self.bias(1), **self.window(weights.values.shape[2:]))

    def _GroupConvolution(self) -> str:
        weights = self.constant(self.ports[1])
        groups, _, *rest = weights.values.shape
        return self.add("Conv", weights.reshape(-1, *rest), self.bias(1), group=groups, **self.window(rest[1:]))

    def _ConvolutionBackpropData(self) -> str:
        weights = self.constant(self.ports[1])
        window = self.window(weights.values.shape[2:]) | {"output_padding": self.options["output_padding"] or None}
        return self.add("ConvTranspose", weights, self.bias(1), **window)

    def _MatMul(self) -> str:
        sides = [self.value(port) for port in self.ports]
        turned = self.options["transpose_a"], self.options["transpose_b"]
        if isinstance(sides[1], Constant) and sides[1].values.ndim == 2 and not turned[0]:
            weights = sides[1] if turned[1] else sides[1].transpose(1, 0)
            return self.builder.dense(sides[0], self.name, len(self.before), weights, self.bias(-1))
        for place, port in enumerate(self.ports):
            if turned[place] and (rank := len(_shape(port))) > 1:
                sides[place] = self.turned(sides[place], rank)
        return self.builder.add("MatMul", sides, self.name)

    def turned(self, x: str | Constant, rank: int) -> str:
        order = [*range(rank - 2), rank - 1, rank - 2]
        return self.builder.add("Transpose", [x], f"{self.name}/Transpose", perm=order)

    def _ScaledDotProductAttention(self) -> str:
        query, key, value, *rest = map(self.value, self.ports)
        plain = not self.options["causal"] and (not rest or self.ports[3].get_element_type().is_real())
        require(plain and len(rest) <= 2, f"the masked attention {self.name}")
        add, name = self.builder.add, self.name
        scores = add("MatMul", [query, self.turned(key, len(_shape(self.ports[1])))], f"{name}/MatMul")
        scores = add("Mul", [scores, rest[1] if rest[1:] else np.float32(self.before[-1] ** -0.5)], f"{name}/Mul")
        scores = add("Add", [scores, rest[0]], f"{name}/Add") if rest else scores
        return add("MatMul", [add("Softmax", [scores], f"{name}/Softmax"), value], name)

    def _FakeQuantize(self) -> str:
        levels, limits = self.options["levels"], [self.constant(port).real for port in self.ports[1:]]
        require(levels in (2**8, 2**16), f"{self.name}, which has {levels} levels")
        codes, back = _grid(limits[0], limits[1], levels), _grid(limits[2], limits[3], levels)
        return self.builder.quantised(self.tensors[_id(self.ports[0])], self.name, codes, len(self.before), back)

    def _Convert(self) -> str:
        old, new = self.ports[0].get_element_type(), self.node.output(0).get_element_type()
        dtype = np.dtype(np.float32 if new.is_real() else new.to_dtype())
        if old.is_real() and new.is_real():
            return self.tensors[_id(self.ports[0])]
        return self.add("Cast", to=helper.np_dtype_to_tensor_dtype(dtype))

    def _MaxPool(self) -> str:
        ceil = int(self.options["rounding_type"] != "floor")
        return self.add("MaxPool", ceil_mode=ceil, **self.window(self.options["kernel"]))

    def _AvgPool(self) -> str:
        ceil, padded = int(self.options["rounding_type"] != "floor"), int(not self.options["exclude-pad"])
        return self.add("AveragePool", ceil_mode=ceil, count_include_pad=padded, **self.window(self.options["kernel"]))

    def _AdaptiveAvgPool(self) -> str:
        require(set(self.after[2:]) == {1}, f"the adaptive pooling {self.name}")
        return self.add("GlobalAveragePool")

    def _Swish(self) -> str:
        require(len(self.ports) == 1 or self.numbers(1) == [1], f"the Swish {self.name}, which has a beta")
        return self.builder.silu(self.value(self.ports[0]), self.name)

    def _HSigmoid(self) -> str:
        return self.add("HardSigmoid", alpha=1 / 6)

    def _HardSigmoid(self) -> str:
        return self.add("HardSigmoid", alpha=self.numbers(1)[0], beta=self.numbers(2)[0])

    def _Clamp(self) -> str:
        return self.builder.clip(self.value(self.ports[0]), self.name, self.options["min"], self.options["max"])

    def _Elu(self) -> str:
        return self.add("Elu", alpha=self.options["alpha"])

    def _Gelu(self) -> str:
        return self.add(
            "Gelu", approximate="tanh" if self.options.get("approximation_mode", "").lower() == "tanh" else None
        )

    def _PRelu(self) -> str:
        slope = self.constant(self.ports[1])
        if slope.values.size == 1:
            return self.add("LeakyRelu", alpha=slope.real.item())
        by_channel = slope.values.shape == self.before[1:2]
        return self.add("PRelu", slope.reshape(-1, *[1] * (len(self.before) - 2)) if by_channel else slope)

    def _BatchNormInference(self) -> str:
        return self.add("BatchNormalization", *map(self.constant, self.ports[1:]), epsilon=self.options["epsilon"])

    def _MVN(self) -> str:
        rank, inside = len(self.before), self.options["eps_mode"].lower() == "inside_sqrt"
        axes = sorted(axis % rank for axis in self.numbers(1))
        require(
            inside and self.options["normalize_variance"] and axes == [*range(axes[0], rank)], f"the MVN {self.name}"
        )
        ones = np.ones(self.before[axes[0] :], np.float32)
        return self.add("LayerNormalization", ones, axis=axes[0] - rank, epsilon=self.options["eps"])

    def _Transpose(self) -> str:
        return self.add("Transpose", perm=self.numbers(1) or None)

    def _Split(self) -> list[str]:
        (axis,), ports = self.numbers(1), self.node.outputs()
        given = [self.value(self.ports[0]), integers([_shape(port)[axis] for port in ports])]
        return self.builder.add_many("Split", given, self.name, len(ports), axis=axis)

    _VariadicSplit = _Split

    def _Slice(self) -> str:
        return self.add(
            "Slice", *(integers(self.numbers(i)) for i in (1, 2)), self.slice_axes(), integers(self.numbers(3))
        )

    def slice_axes(self) -> Array:
        return integers(self.numbers(4) if len(self.ports) > 4 else range(len(self.numbers(1))))

    def _StridedSlice(self) -> str:
        masks = {name: [*self.options[f"{name}_mask"], *[0] * 8] for name in ("begin", "end", "shrink_axis")}
        require(not any([*self.options["new_axis_mask"], *self.options["ellipsis_mask"]]), f"the slice {self.name}")
        slices = [slice(None)] * len(self.before)
        for axis, (start, stop) in enumerate(zip(self.numbers(1), self.numbers(2), strict=True)):
            step = self.numbers(3)[axis] if len(self.ports) > 3 else 1
            slices[axis] = slice(None if masks["begin"][axis] else start, None if masks["end"][axis] else stop, step)
            if masks["shrink_axis"][axis]:
                slices[axis] = slice(start, start + 1 or None)
        y = self.builder.slice(self.value(self.ports[0]), self.name, self.before, slices)
        return self.builder.reshape(y, f"{self.name}/Reshape", self.after) if any(masks["shrink_axis"]) else y

    def _Gather(self) -> str:
        require(not self.options.get("batch_dims"), f"the batched Gather {self.name}")
        return self.add("Gather", self.value(self.ports[1]), axis=self.numbers(2)[0])

    def _Broadcast(self) -> str:
        require(self.options["mode"] != "explicit", f"the Broadcast {self.name}")
        return self.add("Expand", integers(self.after))

    def _Tile(self) -> str:
        return self.add("Tile", integers(self.numbers(1)))

    def _Pad(self) -> str:
        fill = np.float32(self.numbers(3)[0]) if len(self.ports) > 3 else None
        require(self.options["pad_mode"] != "symmetric", f"the symmetric Pad {self.name}")
        return self.add("Pad", integers(self.numbers(1) + self.numbers(2)), fill, mode=self.options["pad_mode"])

    def _Interpolate(self) -> str:
        options = self.options
        mode = {"nearest": "nearest", "linear": "linear", "linear_onnx": "linear", "cubic": "cubic"}.get(
            options["mode"]
        )
        transform, nearest = options["coordinate_transformation_mode"], options["nearest_mode"]
        padded = any([*options["pads_begin"], *options["pads_end"]])
        require(mode and not padded and not options["antialias"] and "tf_" not in transform, f"the resize {self.name}")
        return self.builder.resize(
            self.value(self.ports[0]),
            self.name,
            self.before,
            self.after,
            mode=mode,
            coordinate_transformation_mode=transform,
            nearest_mode=nearest if nearest in _NEAREST else "floor",
            cubic_coeff_a=options["cube_coeff"],
        )


def _grid(low: Array, high: Array, levels: int) -> Constant:
    """The unsigned codes that span this range. Quantisers place it so that zero is one of them."""
    scale = np.asarray((high - low) / np.float32(levels - 1), np.float32)
    require((scale > 0).all(), "a FakeQuantize whose range is empty or reversed")
    zero = np.rint(-low / scale)
    require(((zero >= 0) & (zero < levels)).all(), "a FakeQuantize whose range leaves out zero")
    return Constant(np.zeros((), np.uint8 if levels <= 256 else np.uint16), scale, zero)


def _rounded(values: Array, limits: Sequence[Array], levels: int) -> Constant:
    """Weights that a file leaves to a FakeQuantize to round."""
    low, high = limits[:2]
    grid = _grid(limits[2], limits[3], levels)
    codes = np.rint((np.clip(values, low, high) - low) / (high - low) * (levels - 1))
    return grid._replace(values=codes.astype(grid.values.dtype))
