"""ONNX Runtime's settings, and its own account of what it ran."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import parser

from parity.backends.onnxruntime import OnnxRuntime, OnnxRuntimeEngine
from parity.core.case import Case, OnnxRuntimeSettings
from parity.graph.model import WEIGHTED, Graph

FEEDS = {"x": np.full((1, 64, 4, 4), 255, np.float32)}


def convolution(weight=127, quantised_output=True):
    """With the largest codes on both sides, it gives 64 * 255 * weight."""
    ending = "q = QuantizeLinear(c, wide, zero) y = DequantizeLinear(q, wide, zero)"
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        main (float[1,64,4,4] x) => (float[1,16,4,4] y)
        <float one = {{1}}, float wide = {{10000}}, uint8 zero = {{0}}, int8 signed = {{0}},
         int8[16,64,1,1] w = {{{",".join([str(weight)] * 1024)}}}> {{
            codes = QuantizeLinear(x, one, zero)
            a = DequantizeLinear(codes, one, zero)
            b = DequantizeLinear(w, one, signed)
            [conv] c = Conv(a, b)
            {ending if quantised_output else "y = Sigmoid(c)"}
        }}""")
    return Graph(model)


def engine(graph, **settings):
    return OnnxRuntimeEngine(graph, "int8", settings=OnnxRuntimeSettings(**settings))


def test_a_convolution_is_integer_only_if_the_runtime_fused_it():
    assert engine(convolution()).layer_info()["conv"].precision == "int8"
    assert engine(convolution(quantised_output=False)).layer_info()["conv"].precision == "fp32"
    assert engine(convolution(), optimization="basic").layer_info()["conv"].precision == "fp32"


@pytest.mark.parametrize("file", ["yolov8n_320_qdq.onnx", "yolov8n_640_dynint8.onnx"])
def test_the_account_of_a_shipped_file_agrees_with_the_profiler(data, file, tmp_path):
    opened = engine(Graph.load(data / "deployed" / file))
    info = opened.layer_info()
    ran = [info[node.name].precision for node in opened.graph.nodes if node.op_type in WEIGHTED]
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(data / "deployed" / file, options, ["CPUExecutionProvider"])
    session.run(None, {spec.name: np.zeros(spec.sizes, spec.dtype) for spec in opened.inputs})
    events = json.loads(Path(session.end_profiling()).read_text())
    integer = [event for event in events if event["args"].get("op_name") in ("QLinearConv", "ConvInteger")]
    assert len(ran) == 64 and ran.count("int8") == len(integer) > 0


def test_saturation_is_a_cause_where_it_happens_and_a_note_elsewhere():
    opened = engine(convolution())
    saturated = opened.run(FEEDS)["y"].max() < 2e6
    fault = opened.explain([FEEDS])
    assert (fault and fault.cause) == ("cpu-saturation" if saturated else None)
    assert any("saturate" in note for note in opened.notes) != saturated


@pytest.mark.parametrize("config", [{"session.x64quantprecision": 1}, {"session": {"x64quantprecision": True}}])
def test_the_advised_option_can_be_given(config):
    opened = engine(convolution(), config=config)
    assert opened.run(FEEDS)["y"].max() == 2_070_000
    assert not opened.notes and opened.explain([FEEDS]) is None


def test_weights_of_seven_bits_cannot_saturate():
    opened = engine(convolution(64))
    assert not opened.notes and opened.explain([FEEDS]) is None


def test_a_provider_that_is_not_there_is_refused():
    case = Case(family="custom", onnxruntime=OnnxRuntimeSettings(providers=("NoSuchExecutionProvider",)))
    assert "CPUExecutionProvider" in OnnxRuntime(case).missing()


def test_nodes_that_a_provider_leaves_to_the_cpu_are_noted():
    # The CPU build's other provider has no kernel for any standard operator.
    if "AzureExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs ONNX Runtime's CPU build")
    opened = engine(convolution(), providers=("AzureExecutionProvider", "CPUExecutionProvider"))
    assert any("ran on the CPU" in note and "1 Conv" in note for note in opened.notes)
    assert opened.layer_info()["conv"].fused == "QLinearConv on the CPU"


def test_telemetry_is_off_before_any_runtime_is_imported():
    names = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT")
    code = f"import os, parity; print(*map(os.environ.get, {names}))"
    environment = {key: value for key, value in os.environ.items() if key not in names}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == ["1", "1"]
