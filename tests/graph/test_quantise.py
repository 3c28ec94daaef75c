import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from parity.core.errors import InputError, UnsupportedError
from parity.core.tensors import first
from parity.diagnose.repair.cost import multiply_adds
from parity.graph.calibrate import Histogram
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.graph.quantise import quantise
from parity.graph.quantisers import quantiser_behind
from parity.graph.session import Session

RANDOM = np.random.default_rng(0)
FEEDS = [{"x": RANDOM.normal(size=(1, 16, 8, 8)).astype(np.float32) * gain} for gain in (1, 2, 1)]


def network(opset=13):
    model = parser.parse_model(f"""<ir_version: 8, opset_import: ["" : {opset}]>
    g (float[1,16,8,8] x) => (float[1,6] y) <float[4] scales = {{1, 1, 2.0, 2.0}}> {{
        [conv] a = Conv<pads=[1,1,1,1]>(x, wc, bias)
        [depthwise] b = Conv<group=32>(a, wd)
        c = Resize(b, , scales)
        [up] d = ConvTranspose<strides=[2,2]>(c, wt)
        e = GlobalMaxPool(d)
        f = Flatten(e)
        [gemm] g = Gemm<transB=1>(f, wg)
        turned = Transpose(wm)
        [matmul] y = MatMul(g, turned) }}""")
    shapes = {
        "wc": (32, 16, 3, 3),
        "bias": (32,),
        "wd": (32, 1, 1, 1),
        "wt": (32, 16, 2, 2),
        "wg": (48, 16),
        "wm": (6, 48),
    }
    weights = {
        name: np.random.default_rng(1).normal(size=shape).astype(np.float32) / 4 for name, shape in shapes.items()
    }
    weights["wc"][0] = 0
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return Graph(model)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_each_kind_of_layer_gets_scales_along_its_output_channels(precision):
    graph = network()
    low = quantise(graph, FEEDS, precision)
    onnx.checker.check_model(low.model, full_check=True)
    assert low.precision == precision and graph.activations <= low.activations
    weights = {name: quantiser_behind(low, low.by_name[name].input[1]) for name in ("conv", "up", "gemm", "matmul")}
    assert [(q.axis, q.scale.size) for q in weights.values()] == [(0, 32), (1, 16), (0, 48), (1, 6)]
    assert all((q.scale > 0).all() and not q.zero_point.any() for q in weights.values())
    assert list(low.by_name["depthwise"].input) == ["a", "wd"] and low.by_name["conv"].input[2] == "bias"
    peak = max(np.abs(feed["x"]).max() for feed in FEEDS)
    assert quantiser_behind(low, low.by_name["conv"].input[0]).range[1] == pytest.approx(peak)
    right, got = (first(Session(g, literal=True).run(FEEDS[1])) for g in (graph, low))
    assert 0 < np.linalg.norm(got - right) / np.linalg.norm(right) < (0.05 if precision == "int8" else 0.2)


@pytest.mark.parametrize("precision", ["int8", "fp8", "fp16", "bf16"])
def test_tensorrt_parses_every_precision(precision):
    trt = pytest.importorskip("tensorrt_rtx_bindings")
    graph = quantise(network(), FEEDS, precision) if "8" in precision else to_float_type(network(), precision)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    definition = builder.create_network(0)
    assert trt.OnnxParser(definition, logger).parse(graph.model.SerializeToString())


def test_nothing_to_quantise_or_to_calibrate_on_is_refused():
    plain = parser.parse_model('<ir_version: 8, opset_import: ["" : 13]> g (float[1] x) => (float[1] y) { y = Exp(x) }')
    with pytest.raises(UnsupportedError, match="no Conv"):
        quantise(Graph(plain), FEEDS)
    with pytest.raises(InputError, match="at least one image"):
        quantise(network(), [])


def test_multiply_adds():
    assert multiply_adds(network(), FEEDS[0]) == {
        "conv": 32 * 64 * 16 * 9,
        "depthwise": 32 * 64,
        "up": 32 * 256 * 16 * 4,
        "gemm": 48 * 16,
        "matmul": 6 * 48,
    }


def streamed(*batches):
    histogram = Histogram()
    for batch in batches:
        histogram.add(np.asarray(batch, np.float32))
    return histogram


def test_a_growing_range_loses_no_values():
    batches = [RANDOM.laplace(size=200_000) * gain for gain in (0, 0.01, 1, 7, 2)]
    histogram, every = streamed(*batches, [np.nan, np.inf]), np.abs(np.concatenate(batches))
    assert histogram.limit("minmax") == pytest.approx(every.max())
    assert histogram.limit("percentile") == pytest.approx(np.percentile(every, 99.99), rel=0.01)


def divergence(counts, cut):
    """KL divergence of one cut, bin by bin."""
    p = counts[:cut].copy()
    p[-1] += counts[cut:].sum()
    level, used = np.arange(cut) * 128 // cut, counts[:cut] > 0
    q = (np.bincount(level, counts[:cut]) / np.maximum(np.bincount(level, used), 1))[level] * used
    p, q = p / p.sum(), q / q.sum()
    return np.inf if (q[p > 0] == 0).any() else (p[p > 0] * np.log(p[p > 0] / q[p > 0])).sum()


def test_entropy_takes_the_cut_of_least_divergence_and_so_clips_a_long_tail():
    values = RANDOM.standard_t(4, size=1_000_000)
    counts = np.histogram(np.abs(values), 2048, (0, np.abs(values).max()))[0].astype(float)
    counts[0] = counts[1]
    best = min(divergence(counts, cut) for cut in range(128, 2049))
    limit = streamed(values).limit("entropy")
    assert limit < np.abs(values).max() / 2
    assert divergence(counts, round(limit / np.abs(values).max() * 2048)) < 1.25 * best
    assert streamed(RANDOM.random(1_000_000)).limit("entropy") > 0.99
