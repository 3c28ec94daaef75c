"""Replay against ONNX Runtime on seeded random attributes, shapes and opsets, which ONNX's node cases leave out."""

import random

import numpy as np
import pytest
from onnx import helper, numpy_helper

from parity.core.errors import ParityError
from parity.graph.model import Graph
from parity.graph.replay import Replay
from parity.graph.session import Session

TRIALS = 60
TELLING = {"resize": (335, 347, 386), "reshape": (136, 142)}
"""Seeds that reach rare corners."""


class Draw(random.Random):
    """Each public method gives an operator, its inputs and its attributes. `None` leaves one out."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numpy, self.opset = np.random.default_rng(seed), self.randint(11, 21)

    def _pick(self, *options):
        return self.choice(options)

    def _ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def _x(self, *shape, dtype="f4"):
        return np.asarray(self.numpy.standard_normal(shape) * 4).astype(dtype)

    def _any(self, low=1, dtypes=("f4", "f4", "i4", "i8")):
        return self._x(*self._ints(self.randint(low, 4), 1, 5), dtype=self.choice(dtypes))

    def _axis(self, x):
        return self.randrange(-x.ndim, x.ndim)

    def _axes(self, rank):
        return [axis - self._pick(0, rank) for axis in self.sample(range(rank), self.randint(1, rank))]

    def _moved(self, op, x, since, name, values, **attributes):
        """An attribute that became an input."""
        if self.opset < since:
            return op, [x], {name: values or None, **attributes}
        return op, [x, None if values is None else np.int64(values)], attributes

    def _window(self, dilated=True):
        rank, auto = self._pick(1, 2, 2, 3), self._pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
        kernel = self._ints(rank, 1, 4)
        pads = [self.randrange(k) for k in kernel]
        pads += self._pick(pads, [self.randrange(k) for k in kernel])
        return self._x(1, 4, *self._ints(rank, 2, 9)), {
            "kernel_shape": kernel,
            "auto_pad": auto,
            "pads": None if auto else self._pick(pads, pads, None),
            "strides": self._pick(None, self._ints(rank, 1, 3), [2] * rank),
            "dilations": self._pick(None, None, self._ints(rank, 1, 2)) if dilated else None,
        }

    def conv(self):
        (x, window), group = self._window(), self._pick(1, 2, 4)
        inputs = [x, self._x(4, 4 // group, *window["kernel_shape"]), self._pick(None, self._x(4))]
        if self.random() < 0.5:
            return "Conv", inputs, {**window, "group": group}
        extra = [self.randrange(stride) for stride in window["strides"] or []] or None
        return "ConvTranspose", inputs, {**window, "group": group, "output_padding": extra}

    def max_pool(self):
        x, window = self._window()
        return "MaxPool", [x], {**window, "ceil_mode": self._pick(0, 1)}

    def average_pool(self):
        x, window = self._window(self.opset >= 19)
        return "AveragePool", [x], {**window, "ceil_mode": self._pick(0, 1), "count_include_pad": self._pick(0, 1)}

    def resize(self):
        x = self._x(1, 2, *self._ints(2, 1, 14))
        scales = np.float32([1, 1, *self.choices([0.3, 0.5, 0.7, 1, 1.05, 1.5, 2, 2, 3, 4], k=2)])
        nothing = np.float32([]) if self.opset < 13 else self._pick(None, np.float32([]))
        target = self._pick([scales], [nothing, np.int64([1, 2, *self._ints(2, 1, 24)])])
        transform = self._pick(None, "pytorch_half_pixel", "asymmetric", "align_corners")
        attributes = {
            "mode": self._pick("nearest", "nearest", "linear", "cubic"),
            "coordinate_transformation_mode": transform,
            "nearest_mode": self._pick(None, "floor", "ceil", "round_prefer_ceil"),
            "cubic_coeff_a": self._pick(None, -0.5),
        }
        return "Resize", [x, nothing, *target], attributes

    def reduce(self):
        x, op = self._any(), "Reduce" + self._pick("Sum", "Mean", "Max", "Min", "L2")
        since = 13 if op == "ReduceSum" else 18
        noop = self._pick(0, 1) if self.opset >= since else None
        axes = self._pick(None, [], self._axes(x.ndim), self._axes(x.ndim))
        return self._moved(op, x, since, "axes", axes, keepdims=self._pick(None, 0), noop_with_empty_axes=noop)

    def along_an_axis(self):
        x = self._any(dtypes=["f4"]).round()
        axis = {"axis": self._pick(None, self._axis(x))}
        return self._pick(
            (self._pick("Softmax", "LogSoftmax", "Flatten"), [x], axis),
            (self._pick("ArgMax", "ArgMin"), [x], {**axis, "keepdims": self._pick(None, 0)}),
            ("TopK", [x, np.int64([self.randint(0, 3)])], {**axis, "largest": self._pick(0, 1), "outputs": 2}),
            ("CumSum", [x, np.int64(self._axis(x))], {}),
            ("Gather", [x, self.numpy.integers(-2, 2, self._ints(self.randint(0, 2), 0, 2))], axis),
            ("GatherElements", [x, self.numpy.integers(-2, 2, x.shape)], axis),
            ("GatherND", [x, self.numpy.integers(-2, 2, self._ints(self.randint(1, 3), 1, 2))], {}),
        )

    def binary(self):
        op = self._pick("Div", "Mod", "Pow", "Sub", "Max", "Less", "PRelu")
        a = self._any(0, ("f4", "f4", "f8", "i4", "i8"))
        dtype = self._pick("f4", "i8", a.dtype) if op == "Pow" else a.dtype
        b = self._x(*a.shape[self.randint(0, a.ndim) :], dtype=dtype)
        b = (b / 3).astype(dtype) if op == "Pow" else np.where(b == 0, 3, b)
        a = np.where(a == 0, 2, a)
        return op, [a, b], {"fmod": int(a.dtype.kind == "f" or self._pick(0, 1)) if op == "Mod" else None}

    def unary(self):
        x = np.float32([0, -0.0, 0.5, 1.5, -2.5, 30, -30, 100, -100, 1e30, np.inf, -np.inf, *self._x(4)])
        names = "Round Sign Softplus Mish HardSwish HardSigmoid Elu LeakyRelu Gelu Sigmoid Tanh Erf Log Reciprocal"
        bounds = [self._pick(None, self._x(), self._x(1)) for _ in range(2)]
        if self.random() < 0.3:
            return "Clip", [x[:-6], *bounds], {}
        return self.choice(names.split()), [np.delete(x, [10, 11])], {}

    def slice(self):
        x = self._any()
        axes = self._axes(x.ndim)
        limits = [*range(-7, 8), 2**63 - 1, -(2**63), 1 - 2**63, 2**31 - 1]
        starts, ends = (np.int64(self.choices(limits, k=len(axes))) for _ in range(2))
        steps = self._pick(None, np.int64(self.choices([1, 2, 3, -1, -2], k=len(axes))))
        return "Slice", [x, starts, ends, self._pick(None, np.int64(axes)), steps], {}

    def split(self):
        sizes = self._ints(self.randint(1, 4), 0, 3)
        listed = self._pick(None, sizes)
        count = len(sizes) if listed is None and self.opset >= 18 else None
        x = self._x(2, sum(sizes))
        return self._moved(
            "Split", x, 13, "split", listed, axis=self._pick(1, -1), num_outputs=count, outputs=len(sizes)
        )

    def pad(self):
        x = self._any()
        pads = [0 if axis < 2 < x.ndim else self.randint(self._pick(0, 0, 0, -1), 3) for axis in range(x.ndim)]
        pads += [self._pick(pad, max(pad - 1, 0)) for pad in pads]
        value = self._pick(None, self._x(dtype=x.dtype), self._x(1, dtype=x.dtype))
        return "Pad", [x, np.int64(pads), value], {"mode": self._pick(None, "reflect", "edge")}

    def reshape(self):
        x = self._any(0)
        ones = [axis - self._pick(0, x.ndim) for axis, size in enumerate(x.shape) if size == 1]
        return self._pick(
            self._moved("Squeeze", x, 13, "axes", self._pick(None, [], ones[:2])),
            self._moved("Unsqueeze", x, 13, "axes", self._axes(x.ndim + 1)),
            ("Reshape", [x, np.int64(self._pick([0, -1], [-1], [1, -1, 1], []))], {}),
            ("Expand", [x, np.int64(self._pick([], [1], [2, 1, 1, 1, 1]))], {}),
            ("Tile", [x, np.int64(self._ints(x.ndim, 0, 2))], {}),
            ("Transpose", [x], {"perm": self._pick(None, self.sample(range(x.ndim), x.ndim) or None)}),
            ("Concat", [x, self._pick(x, x[..., :0] if x.ndim else x)], {"axis": -1}),
            ("Trilu", [x, self._pick(None, np.int64(-1), np.int64([1]))], {"upper": self._pick(0, 1)}),
            ("DepthToSpace", [self._x(1, 12, 2, 3)], {"blocksize": 2, "mode": self._pick(None, "CRD")}),
            ("Range", list(self._pick(self._x(3), np.float32([0, self.randint(1, 20) / 10, 0.1]))), {}),
        )

    def products(self):
        turns = {"transA": self._pick(0, 1), "transB": self._pick(0, 1), "alpha": 0.5, "beta": self._pick(0.0, 2.0)}
        bias = self._pick(None, self._x(), self._x(3), self._x(3, 1))
        return self._pick(
            ("Gemm", [self._x(3, 3), self._x(3, 3), bias], turns),
            ("MatMul", [self._x(*self._pick([3], [2, 1, 2, 3])), self._x(*self._pick([3], [4, 3, 2]))], {}),
        )

    def normalise(self):
        x = self._x(1, 4, *self._ints(self.randint(0, 3), 1, 3))
        axis, each = self._axis(x), [self._x(4), self._x(4)]
        last = [self._x(*x.shape[self._pick(axis, axis, -1) :]) for _ in range(self.randint(1, 2))]
        return self._pick(
            ("BatchNormalization", [x, *each, self._x(4), abs(self._x(4))], {"epsilon": 0.1}),
            ("InstanceNormalization", [x, *each], {"epsilon": 0.1}),
            ("GroupNormalization", [x, *each], {"num_groups": 2, "epsilon": 0.1}),
            ("LayerNormalization", [x, *last], {"axis": axis, "epsilon": 0.1}),
            (self._pick("GlobalAveragePool", "GlobalMaxPool"), [x], {}),
        )

    def quantise(self):
        x, dtype = self._any(dtypes=["f4"]), self._pick("i1", "u1", *["i2", "u2"] * (self.opset >= 21))
        shape, attributes, axis = self._pick([], [1]), {}, self._axis(x)
        if self.opset >= 13 and self.random() < 0.7:
            shape, attributes = [x.shape[axis]], {"axis": axis}
            if self.opset >= 21 or self.random() < 0.3:
                self.opset, shape, attributes["block_size"] = 21, list(x.shape), 2
                shape[axis] = (shape[axis] + 1) // 2
        scale = np.asarray(self.numpy.choice([2**-6, 0.03, 2], shape), "f4")
        zero = self._pick(None, np.asarray(self.numpy.integers(0, 100, shape), dtype))
        return self._pick(
            ("QuantizeLinear", [x.round(), scale, zero], attributes),
            ("DequantizeLinear", [abs(x).astype(dtype), scale, zero], attributes),
            ("DynamicQuantizeLinear", [self._pick(x, abs(x), -abs(x), x * 0)], {"outputs": 3}),
            ("Cast", [self._pick(x, x > 0, x.astype("i8") * 99)], {"to": self._pick(1, 6, 7, 9, 10, 11)}),
        )


def model_of(draw, op, inputs, attributes):
    outputs = [helper.make_empty_tensor_value_info(f"y{i}") for i in range(attributes.pop("outputs", 1))]
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    while not names[-1]:
        names.pop()
    node = helper.make_node(op, names, [output.name for output in outputs], "node", **attributes)
    x = np.asarray(inputs[0])
    fed = helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    fixed = [
        numpy_helper.from_array(np.asarray(v), name) for name, v in zip(names[1:], inputs[1:], strict=False) if name
    ]
    graph = helper.make_graph([node], "g", [fed], outputs, fixed)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", draw.opset)], ir_version=10), {"x0": x}


@pytest.mark.parametrize("kind", [name for name in vars(Draw) if not name.startswith("_")])
def test_random_nodes(kind):
    compared = 0
    for seed in (*range(TRIALS), *TELLING.get(kind, ())):
        draw = Draw(seed)
        model, feeds = model_of(draw, *getattr(draw, kind)())
        try:
            expected = Session(Graph(model), literal=True).run(feeds)
        except ParityError:
            continue  # The draw is not valid.
        compared += 1
        for got, wanted in zip(Replay(Graph(model)).run(feeds).values(), expected.values(), strict=True):
            assert got.shape == wanted.shape, f"seed {seed}"
            np.testing.assert_allclose(got.numpy(), wanted, 1e-4, 2e-4, err_msg=f"seed {seed}")
    assert compared > TRIALS / 3
