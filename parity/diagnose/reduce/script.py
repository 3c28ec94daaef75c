"""The script that goes with a reduced graph. It needs NumPy and the runtime, and nothing of Parity."""

from parity.diagnose.reduce.search import Failure

_RUNS = {
    "onnxruntime": """\
import onnxruntime

session = onnxruntime.InferenceSession(model, providers={providers})
outputs = dict(zip(expected, session.run(list(expected), inputs)))
""",
    "tensorrt": """\
from polygraphy.backend import trt

network = trt.NetworkFromOnnxPath(model, strongly_typed={strongly_typed})
with trt.TrtRunner(trt.EngineFromNetwork(network, trt.CreateConfig({flags}))) as runner:
    outputs = {{name: np.array(array) for name, array in runner.infer(inputs).items()}}
""",
    "tensorrt-rtx": """\
import os

os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
import torch
from polygraphy.backend import trt
from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

network = trt.NetworkFromOnnxPath(model, strongly_typed=True)
with trt.TrtRunner(trt.EngineFromNetwork(network, CreateConfigRTX(use_gpu=True))) as runner:
    on_gpu = {{name: torch.tensor(array, device="cuda") for name, array in inputs.items()}}
    outputs = {{name: tensor.cpu().numpy() for name, tensor in runner.infer(on_gpu).items()}}
""",
    "openvino": """\
import openvino

results = openvino.compile_model(model, "CPU", {{"INFERENCE_PRECISION_HINT": "f32"}})(inputs)
outputs = {{name: results[name] for name in expected}}
""",
}

_SCRIPT = """\
# {summary}
# expected.npz is what the ONNX specification gives for model.onnx on inputs.npz. Exits with 1 if the fault shows.
import sys
from pathlib import Path

import numpy as np

here = Path(__file__).parent
model = str(here / "model.onnx")
inputs, expected = dict(np.load(here / "inputs.npz")), dict(np.load(here / "expected.npz"))

{run}
errors = {{}}
for name, wanted in expected.items():
    a, b = (np.nan_to_num(x.astype(float), nan=1e30, posinf=1e30, neginf=-1e30) for x in (wanted, outputs[name]))
    a, b = (x.swapaxes(0, 1).reshape(x.shape[1], -1) if x.ndim > 2 else x.reshape(1, -1) for x in (a, b))
    errors[name] = np.mean(np.linalg.norm(a - b, axis=1) / np.maximum(np.linalg.norm(a, axis=1), 1e-30))
    print(f"{{name}}: a channel's mean relative error is {{errors[name]:.3g}}; rounding explains {limit:.3g}")
sys.exit(int(max(errors.values()) > {limit:.3g}))
"""


def script(failure: Failure, runtime: str, summary: str, **settings: object) -> str | None:
    """`None` for a runtime that is not known here. `settings` fill in its part."""
    if runtime not in _RUNS:
        return None
    run = _RUNS[runtime].format(**settings)
    return _SCRIPT.format(summary=ascii(summary)[1:-1], run=run, limit=failure.limit or 0.01)
