"""Parity's CUDA kernels beside Ultralytics, torchvision and PyTorch's GPU operators, on YOLOv8n and coco128.

    PARITY_TEST_DATA=... python -m benchmarks.gpu_kernels

Times are medians of wall-clock time, from the call until the GPU is idle, after a warm-up.
"""

import os
import statistics
import time
from pathlib import Path

import cv2
import numpy as np
import torch
import torchvision
from torch.nn import functional as F

from parity.backends.cuda.decode import decode
from parity.backends.cuda.letterbox import letterbox
from parity.backends.cuda.meter import GpuMeter
from parity.backends.cuda.nms import nms
from parity.backends.cuda.rows import Rows
from parity.core.case import DecodeSettings, NmsSettings, PreprocessSettings
from parity.stages.decode import Decode
from parity.stages.heads import DecodedHead
from parity.stages.preprocess import Preprocess

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
PREPROCESS = Preprocess(PreprocessSettings(), (640, 640))


def milliseconds(function, prepare=tuple, repeats=30):
    times = []
    for _ in range(repeats + 3):
        arguments = prepare()
        torch.cuda.synchronize()
        start = time.perf_counter()
        function(*arguments)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[3:])


def report(what, ours, **peers):
    beside = "".join(f"; {name} {theirs:.3f} ms ({theirs / ours:.1f}x)" for name, theirs in peers.items())
    print(f"{what}: {ours:.3f} ms{beside}")


def torch_letterbox(images):
    out = torch.full((len(images), 3, *PREPROCESS.size), 114.0, device="cuda")
    for canvas, image in zip(out, images, strict=True):
        placement = PREPROCESS.placement(image.shape[:2])
        (top, left), (height, width) = placement.offset, placement.resized
        planes = torch.from_numpy(image).to("cuda", non_blocking=True).permute(2, 0, 1)
        if placement.resized != placement.source:
            planes = F.interpolate(planes[None].float(), placement.resized, mode="bilinear")[0]
        canvas[:, top : top + height, left : left + width] = planes
    return out.flip(1).div_(255)


def time_letterbox(images, predictor):
    ours = letterbox(images, PREPROCESS)
    assert (ours - predictor.preprocess(images)).abs().max() < 1.5 / 255
    assert (ours - torch_letterbox(images)).abs().max() < 1.5 / 255
    report(
        f"letterbox with upload, {len(images)} images",
        milliseconds(lambda: letterbox(images, PREPROCESS)),
        ultralytics=milliseconds(lambda: predictor.preprocess(images), repeats=10),
        pytorch=milliseconds(lambda: torch_letterbox(images)),
    )
    resident = [torch.from_numpy(image).cuda() for image in images]
    report("  the images already on the GPU", milliseconds(lambda: letterbox(resident, PREPROCESS)))


def time_detections(output, threshold=0.25, multi_label=False):
    from ultralytics.utils.nms import non_max_suppression

    stage = Decode(DecodeSettings(score_threshold=threshold, multi_label=multi_label), DecodedHead(((1, 84, 8400),)))

    def ours(output):
        return nms(decode([output], stage), NmsSettings()).split()

    def theirs(output):
        return non_max_suppression(output, threshold, 0.7, multi_label=multi_label)

    def fresh():  # Ultralytics changes its input.
        return (output.clone(),)

    kept, expected = (sum(map(len, function(*fresh()))) for function in (ours, theirs))
    what = f"decode with NMS above {threshold}, {len(output)} images, {kept} boxes (Ultralytics: {expected})"
    report(what, milliseconds(ours, fresh), ultralytics=milliseconds(theirs, fresh, 10))


def time_crowded_nms(count=30_000):
    rng = np.random.default_rng(0)
    corner = rng.random((count, 2)) * 600
    rows = np.column_stack([corner, corner + 20 + rng.random((count, 2)) * 100, rng.random(count), np.zeros(count)])
    rows, settings = Rows.from_host([rows]), NmsSettings()
    boxes, scores = rows.values[0, :, :4].contiguous(), rows.values[0, :, 4].contiguous()
    peer = milliseconds(lambda: torchvision.ops.nms(boxes, scores, 0.7)[:300], repeats=5)
    report(f"NMS of {count} boxes to the best 300", milliseconds(lambda: nms(rows, settings).split()), torchvision=peer)


def time_pairs(pairs):
    meter = GpuMeter()

    def measure():
        for key, (reference, actual) in enumerate(pairs):
            meter.add(str(key), reference, actual)
        meter.finish_image("image")

    return milliseconds(measure)


def time_statistics():
    reference = torch.randn(1, 256, 1024, 1024, device="cuda")
    actual = torch.empty_like(reference)
    bandwidth = 2 * reference.nbytes / milliseconds(lambda: actual.copy_(reference))
    print(f"copy of 1 GiB: {bandwidth / 1e9:.2f} TB/s, read and written")
    actual += torch.randn_like(reference) * 1e-3
    for other in (actual, actual.half()):
        spent = time_pairs([(reference, other)])
        share = (reference.nbytes + other.nbytes) / spent / bandwidth
        report(f"statistics of 1 GiB against {other.dtype}, at {share:.0%} of the copy's bandwidth", spent)


def time_layers(network, tensor):
    layers = []
    convolutions = [module for module in network.modules() if isinstance(module, torch.nn.Conv2d)]
    for convolution in convolutions:
        convolution.register_forward_hook(lambda module, inputs, output: layers.append(output.contiguous()))
    network(tensor)
    pairs = [(layers[i % len(layers)].clone(), layers[i % len(layers)] * 1.001) for i in range(500)]
    size = sum(2 * layer.nbytes for layer, _ in pairs)
    report(f"statistics of 500 pairs of YOLOv8n's layers, {size / 1e9:.1f} GB", time_pairs(pairs))


@torch.inference_mode()
def main():
    import ultralytics

    data = Path(os.environ["PARITY_TEST_DATA"])
    images = [cv2.imread(str(path)) for path in sorted((data / "coco128/images/train2017").glob("*.jpg"))[:32]]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Ultralytics {ultralytics.__version__}")
    model = ultralytics.YOLO(data / "models/yolov8n.pt")
    model.predict(images[0], device=0, rect=False, verbose=False)
    network, tensor = model.predictor.model, letterbox(images, PREPROCESS)
    output = network(tensor)[0].contiguous()

    time_letterbox(images, model.predictor)
    time_detections(output)
    time_detections(output[:1])
    time_detections(output, 0.001, multi_label=True)
    time_crowded_nms()
    time_statistics()
    time_layers(ultralytics.YOLO(data / "models/yolov8n.pt").model.cuda().eval(), tensor[:1])


if __name__ == "__main__":
    main()
