"""Each translated operator against the runtime's own kernel for it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from parity.core.case import OpenVinoSettings
from parity.graph.session import Session
from parity.io.native.ncnn_param import FP16_TAG, INT8_TAG
from tests.backends.native_files import TfliteWriter, distance, opened, tagged, write_ncnn

SHAPE = (1, 4, 9, 7)
IN_FP32 = OpenVinoSettings(config={"INFERENCE_PRECISION_HINT": "f32"})


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def codes(*shape):
    return np.random.default_rng(sum(shape)).integers(-60, 60, shape, np.int8)


def agrees(path, tolerance=1e-4):
    """The graph gives every tensor that the runtime shows."""
    engine = opened(path, SHAPE, openvino=IN_FP32)
    graph = engine.graph
    assert graph is not None, engine.notes
    feeds = {spec.name: 2 * normal(*spec.shape) for spec in graph.inputs}
    shown = engine.probe(list(graph.producer))(feeds) | engine.run(feeds)
    written = Session(graph.exposing(shown), literal=True).run(feeds)
    assert {name: error for name, x in shown.items() if not (error := distance(written[name], x)) <= tolerance} == {}
    return engine


NCNN = {
    "Convolution 0=6 1=3 11=2 3=2 4=1 15=0 5=1 6=144 9=2 -23310=1,0.1": [tagged(normal(144)), normal(6)],
    "Convolution 0=6 1=2 3=2 4=-233 6=96 9=3 10=-1.0,2.0": [tagged(normal(96).astype("<f2"), FP16_TAG)],
    "Convolution 0=3 1=2 2=2 4=-234 6=48 9=6 -23310=2,0.2,0.5": [
        tagged(np.append(normal(256), codes(48).view("<f4")), 1)
    ],
    "ConvolutionDepthWise 0=8 1=3 4=1 6=144 7=2 9=5": [tagged(normal(144))],
    "Deconvolution 0=6 1=3 3=2 4=1 18=1 5=1 6=216 9=1": [tagged(normal(216)), normal(6)],
    "DeconvolutionDepthWise 0=6 1=2 3=2 6=48 7=2": [tagged(normal(48))],
    "InnerProduct 0=5 1=1 2=1260 9=4": [tagged(normal(1260) / 10), normal(5)],
    "BatchNorm 0=4 1=0.01": [normal(4), normal(1, 4), normal(4) ** 2, normal(2, 2)],
    "Scale 0=4 1=1": [normal(4), normal(1, 4)],
    "PReLU 0=4": [normal(4)],
    "LayerNorm 0=7 1=0.1": [normal(7), normal(1, 7)],
} | dict.fromkeys(
    [
        *("ReLU 0=0.1", "Swish", "Sigmoid", "TanH", "Mish", "AbsVal", "Softplus", "Erf", "GELU", "GELU 0=1", "ELU"),
        *("HardSwish 0=0.1666667", "HardSwish", "HardSigmoid", "Clip 0=0.0 1=1.5", "Dropout 0=0.5", "UnaryOp 0=7"),
        *("BinaryOp 0=7 1=1 2=3.0", "BinaryOp 0=4 1=1 2=0.5", "Softmax 0=-1 1=1", "Softmax 0=1 1=1", "Flatten"),
        *("Reshape 0=-1 1=4", "ShuffleChannel 0=2", "Reduction 0=3 1=0 -23303=2,1,2 4=1 5=1"),
        *(f"Permute 0={order}" for order in range(1, 6)),
        *("Crop -23309=2,1,-3 -23310=2,3,7 -23311=2,0,2", "Crop 0=1 1=2 2=1 3=3 4=4 5=2"),
        *("Padding 0=1 1=2 2=3 3=0 5=2.0", "Padding 0=1 1=1 2=2 3=2 4=2"),
        *("Pooling 1=2 2=2", "Pooling 1=3 2=2 3=1 5=1", "Pooling 0=1 1=3 3=1 5=1 6=1", "Pooling 0=1 1=3 3=1 5=1"),
        *("Pooling 1=2 2=2 5=2", "Pooling 0=1 4=1", "Pooling 0=1 7=1 8=1"),
        *("Interp 0=1 1=2.0 2=2.0", "Interp 0=2 3=13 4=10", "Interp 0=2 1=2.0 2=2.0 6=1", "Interp 0=3 1=2.0 2=2.0"),
    ],
    (),
)


@pytest.mark.parametrize("layer", NCNN)
def test_an_ncnn_layer(layer, tmp_path):
    kind, _, params = layer.partition(" ")
    agrees(write_ncnn(tmp_path / "a.param", ["Input in 0 1 x", f"{kind} one 1 1 x y {params}"], *NCNN[layer]), 1e-3)


@pytest.mark.parametrize("constant", ["0=4", "0=7", "0=9 1=4", "0=1 1=9 2=4"])
def test_ncnn_broadcasts_from_the_outer_axis(constant, tmp_path):
    lines = ["Input in 0 1 x", f"MemoryData c 0 1 c {constant}", "BinaryOp sub 2 1 x c y 0=1"]
    agrees(write_ncnn(tmp_path / "a.param", lines, normal(36)))


def test_ncnn_layers_with_several_blobs(tmp_path):
    lines = [
        "Input in 0 1 x",
        "Split fork 1 2 x a b",
        "Slice halves 1 2 a c d -23300=2,-233,-233 1=0",
        "Concat swap 2 1 d c e 0=0",
        "Split again 1 2 e f g",
        "Eltwise most 2 1 f b h 0=2",
        "MatMul product 2 1 h g y 0=1",
    ]
    agrees(write_ncnn(tmp_path / "a.param", lines))


def test_ncnn_convolutions_that_pass_integers_on(tmp_path):
    lines = [
        "Input in 0 1 x",
        "Convolution a 1 1 x y 0=8 1=1 6=32 8=102 9=1",
        "ConvolutionDepthWise b 1 1 y z 0=8 1=3 6=72 7=8 8=1",
    ]
    first = tagged(codes(32), INT8_TAG), np.arange(50, 58), [16], [10]
    engine = agrees(
        write_ncnn(tmp_path / "a.param", lines, *first, tagged(codes(72), INT8_TAG), np.arange(60, 68), [10]), 0.01
    )
    assert engine.precision == "int8" and {engine.layer_info()[name].precision for name in "ab"} == {"int8"}


def test_an_unknown_layer_costs_the_graph_and_not_the_run(tmp_path):
    engine = opened(write_ncnn(tmp_path / "a.param", ["Input in 0 1 x", "ReLU a 1 1 x y", "BNLL b 1 1 y z"]), SHAPE)
    assert engine.graph is None and "BNLL b" in engine.notes[0]
    assert list(engine.layer_names()) == ["a", "b"]
    np.testing.assert_array_equal(engine.probe(["a"])({"x": normal(*SHAPE)})["a"], normal(*SHAPE).clip(0))


def test_litert_float_operators(tmp_path):
    file, full = TfliteWriter(), (1, 10, 7, 4)
    add, start = file.add, file.tensor((1, 10, 7, 3))
    stride2 = {"strideH": 2, "strideW": 2}
    halves = add("DEQUANTIZE", [normal(4, 3, 3, 3).astype(np.float16)], (4, 3, 3, 3))
    x = add("CONV_2D", [start, halves, normal(4)], full, options="Conv2D", strideH=1, strideW=1)
    given = [x, normal(1, 3, 3, 8), normal(8)]
    add(
        "DEPTHWISE_CONV_2D",
        given,
        (1, 5, 4, 8),
        options="DepthwiseConv2D",
        **stride2,
        depthMultiplier=2,
        fusedActivationFunction=3,
    )
    padded = add("PAD", [x, [[0, 0], [1, 0], [2, 1], [0, 0]]], (1, 11, 10, 4))
    add("CONV_2D", [padded, normal(2, 3, 3, 4), normal(2)], (1, 5, 4, 2), options="Conv2D", padding=1, **stride2)
    add("PADV2", [x, [[0, 0], [1, 0], [2, 1], [0, 1]], np.array(2, np.float32)], (1, 11, 10, 5))
    for padding, shape in ((0, (1, 20, 14, 2)), (1, (1, 21, 15, 2))):
        add(
            "TRANSPOSE_CONV", [shape, normal(2, 3, 3, 4), x], shape, options="TransposeConv", padding=padding, **stride2
        )
    for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        add(kind, [x], (1, 5, 4, 4), options="Pool2D", filterHeight=3, filterWidth=2, **stride2)
    for kind, options in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")):
        for setting in ({}, {"halfPixelCenters": True}, {"alignCorners": True}):
            add(kind, [x, [20, 14]], (1, 20, 14, 4), options=options, **setting)
    for kind in ("LOGISTIC", "TANH", "HARD_SWISH", "RELU", "RELU6", "ELU", "GELU", "NEG"):
        add(kind, [x], full)
    add("RSQRT", [add("EXP", [x], full)], full)
    add("LEAKY_RELU", [x], full, options="LeakyRelu", alpha=0.2)
    add("PRELU", [x, normal(1, 1, 4)], full)
    add("SOFTMAX", [x], full, options="Softmax", beta=1.0)
    mean = add("MEAN", [x, [1, 2]], (1, 4), options="Reducer")
    add("SUB", [x, mean], full, options="Sub", fusedActivationFunction=1)
    add("SUM", [x, [1]], (1, 7, 4), options="Reducer")
    add("SQUARED_DIFFERENCE", [x, add("REDUCE_MAX", [x, [-1]], (1, 10, 7, 1), options="Reducer", keepDims=True)], full)
    add("FULLY_CONNECTED", [mean, normal(5, 4), normal(5)], (1, 5), options="FullyConnected")
    add("FULLY_CONNECTED", [x, normal(5, 4), -1], (1, 10, 7, 5), options="FullyConnected", keepNumDims=True)
    add("BATCH_MATMUL", [x, x], (1, 10, 7, 7), options="BatchMatMul", adjY=True)
    add("SPLIT", [np.array(3, np.int32), x], (1, 10, 7, 2), (1, 10, 7, 2), options="Split", numSplits=2)
    add("SPLIT_V", [x, [3, 7], np.array(1, np.int32)], (1, 3, 7, 4), (1, 7, 7, 4), options="SplitV", numSplits=2)
    add("CONCATENATION", [start, x], (1, 10, 7, 7), options="Concatenation", axis=-1)
    add("SLICE", [x, [0, 1, 2, 0], [1, 3, -1, 2]], (1, 3, 5, 2))
    bounds = [0, 1, -1, 2], [1, 0, 0, 3], [1, 2, -1, 1]
    add("STRIDED_SLICE", [x, *bounds], (1, 5, 7), options="StridedSlice", endMask=6, shrinkAxisMask=8)
    add("GATHER", [x, [2, 0]], (1, 10, 7, 2), options="Gather", axis=3)
    add("RESHAPE", [add("TRANSPOSE", [x, [0, 2, 3, 1]], (1, 7, 4, 10)), [1, 28, 10]], (1, 28, 10))
    graph = agrees(file.save(tmp_path / "a.tflite")).graph
    assert graph.precision == "fp16" and sum(node.op_type == "Pad" for node in graph.nodes) == 1


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_litert_integer_convolutions(dtype, tmp_path):
    """With a float input, the kernel measures its scale. With an integer one, it ignores the bias's."""
    file, scales = TfliteWriter(), np.linspace(0.01, 0.02, 4)
    step, zero = {"int8": (0.06, -5), "int16": (0.001, 0), "float32": (None, 0)}[dtype]
    x = file.tensor((1, 8, 8, 4), dtype, step, zero)
    bias = normal(4)
    if step:
        bias = file.constant((bias / step / scales).astype("int32" if zero else "int64"), scale=step * scales * 3)
    y = file.tensor((1, 8, 8, 4), dtype, step and step * 5, zero)
    file.add(
        "CONV_2D", [x, file.constant(codes(4, 3, 3, 4), scale=scales), bias], y, options="Conv2D", strideH=1, strideW=1
    )
    engine = agrees(file.save(tmp_path / "a.tflite"), 0.02)
    assert engine.inputs[0].dtype == "float32" and engine.layer_info()["CONV_2D_0"].precision == "int8"


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.same_size = nn.ModuleList(
            [
                *(
                    nn.Conv2d(4, 8, 3, 2, 1, groups=2),
                    nn.Conv2d(4, 2, 2, padding="same", bias=False),
                    nn.BatchNorm2d(4),
                ),
                *(nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.Linear(7, 3), nn.LayerNorm(7), nn.PReLU(4), nn.LeakyReLU()),
                *(
                    nn.SiLU(),
                    nn.Hardswish(),
                    nn.Hardsigmoid(),
                    nn.ReLU6(),
                    nn.ELU(),
                    nn.GELU(),
                    nn.GELU("tanh"),
                    nn.Mish(),
                ),
                *(nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Softmax(1)),
                *(nn.Upsample(scale_factor=2), nn.Upsample((13, 10), mode="bilinear"), nn.ReflectionPad2d(1)),
                nn.Sequential(nn.Flatten(), nn.Linear(252, 5)),
            ]
        )

    def forward(self, x):
        a, b = x.chunk(2, 1)
        moved = x[:, 1:, ::2], x[:, 2], x.permute(0, 2, 3, 1), x.repeat(1, 2, 1, 1), F.pad(x, (1, 2), value=3.0)
        mixed = (
            torch.cat([b, a], 2),
            a @ b.transpose(2, 3),
            F.scaled_dot_product_attention(a, b, a),
            torch.where(a > b, a, -b),
        )
        return *(layer(x) for layer in self.same_size), *moved, *mixed, x.amax(1), x / x.shape[2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamic", [False, True])
def test_openvino_operators_as_its_converter_writes_them(dynamic, tmp_path):
    import openvino

    shape = [-1, 4, 9, 7] if dynamic else list(SHAPE)
    model = openvino.convert_model(Zoo().eval(), example_input=torch.zeros(SHAPE), input=shape)
    openvino.save_model(model, tmp_path / "a.xml", compress_to_fp16=dynamic)
    assert agrees(tmp_path / "a.xml").precision == ("fp16" if dynamic else "fp32")


def test_openvino_weights_behind_a_fake_quantize_and_scales_by_channel(tmp_path):
    import openvino
    from openvino import opset13 as ops

    x, weights = ops.parameter(SHAPE, np.float32), normal(4, 1, 3, 3)
    high = np.linspace(4, 7, 4, dtype=np.float32).reshape(1, 4, 1, 1)
    peaks = np.abs(weights).max((1, 2, 3), keepdims=True)
    rounded = ops.reshape(ops.fake_quantize(weights, -peaks, peaks, -peaks, peaks, 255), [4, 1, 1, 3, 3], False)
    limits = [-high * np.float32(128 / 127), high] * 2
    y = ops.group_convolution(ops.fake_quantize(x, *limits, 256), rounded, [1, 1], [1, 1], [1, 1], [1, 1])
    openvino.save_model(openvino.Model([y], [x]), tmp_path / "a.xml", compress_to_fp16=False)
    assert agrees(tmp_path / "a.xml", 0.01).graph.precision == "int8"
