"""The kernels at full size, and on real models."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnxruntime
import pytest
import torch

from parity.backends.cuda.engine import CudaEngine
from parity.backends.cuda.letterbox import letterbox
from parity.backends.cuda.meter import GpuMeter
from parity.backends.cuda.nms import nms
from parity.backends.cuda.rows import Rows
from parity.core.case import Case, NmsSettings, PreprocessSettings
from parity.core.tensors import first
from parity.graph.model import Graph
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead
from parity.stages.nms import greedy
from parity.stages.preprocess import Preprocess
from tests.backends.test_cuda_stages import boxes, levels_off, picture, sample_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("settings", "size", "levels"),
    [
        (PreprocessSettings(), (640, 640), 0),
        (PreprocessSettings(fit="crop", sampling="cubic", antialias=True, crop_fraction=0.875), (224, 224), 1.001),
    ],
)
def test_letterbox_from_one_pixel_to_8k(settings, size, levels):
    sizes = [(1, 1), (4320, 7680), (7679, 4321), (1081, 1919), *np.random.default_rng(0).integers(50, 900, (12, 2))]
    assert max(levels_off(Preprocess(settings, size), [picture(*size) for size in sizes])) <= levels


@pytest.mark.parametrize("settings", [NmsSettings(), NmsSettings(iou_threshold=0.25, max_detections=30_000)])
def test_nms_of_30000_boxes_is_greedy_on_every_run(settings):
    rows = boxes(30_000, classes=80, field=100)
    wanted = greedy(rows, settings)
    for got in nms(Rows.from_host([rows] * 4), settings).to_host():
        np.testing.assert_array_equal(got, wanted)


def test_kernels_follow_the_current_stream_in_any_thread():
    stage, image = Preprocess(PreprocessSettings(), (64, 64)), picture(64, 64)

    def on_a_busy_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            source, late = torch.from_numpy(image).cuda(), torch.zeros((64, 64, 3), dtype=torch.uint8, device="cuda")
            torch.cuda._sleep(20_000_000)
            return letterbox([late.copy_(source)], stage).cpu().numpy()

    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(
            pool.submit(on_a_busy_stream).result(), first(stage.reference(sample_of(image), {}))
        )


def test_statistics_past_two_billion_elements():
    reference = torch.ones(1, 2, (1 << 30) + 4, dtype=torch.float16, device="cuda")
    actual = reference.clone()
    actual[0, 1, -1] = 3
    meter = GpuMeter()
    meter.add("x", reference, actual)
    stats = meter.totals()["x"]
    assert (stats.max_error, stats.worst_index, stats.worst_channel) == (2, (0, 1, (1 << 30) + 3), 1)


def test_a_dynamic_int8_model_finds_what_onnx_runtime_finds(data, photos):
    path = data / "deployed" / "yolov8n_640_dynint8.onnx"
    engine, session = CudaEngine(Graph.load(path)), onnxruntime.InferenceSession(path)
    assert [info.precision for info in engine.layer_info().values()] == ["int8"] * 64
    pipeline = DetectionPipeline(Case(family="yolov8"), (640, 640), DecodedHead(((1, 84, 8400),)))
    sample = sample_of(cv2.imread(str(photos / "000000000009.jpg")))
    feeds = {engine.inputs[0].name: first(pipeline.before.reference(sample, {}))}
    outputs = session.run(None, feeds)[0], first(engine.run(feeds))
    agreement = pipeline.agreement(*(pipeline.finish(sample, {"engine": {"out": output}}) for output in outputs))
    assert agreement.weight > 1
    assert agreement.loss < 0.2  # One flipped rounding spreads, so two correct INT8 runtimes differ.
