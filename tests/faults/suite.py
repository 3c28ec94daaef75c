"""Faults with random parameters, planted in tests/faults/deployment.py, and scoring what Parity says of them."""

import copy
import shutil
from typing import NamedTuple

import cv2
import numpy as np
import torch

from parity import api
from tests.faults.deployment import Deployment

STAGES = ("preprocess", "engine", "decode", "nms", "restore")


def pick(rng, *options):
    return options[rng.integers(len(options))]


FAULTS = {
    ("preprocess", "channel-order"): lambda r: {"bgr": True},
    ("preprocess", "pad-value"): lambda r: {"fill": pick(r, 0, 127, 128, None, int(r.integers(130, 256)))},
    ("preprocess", "pad-position"): lambda r: {"position": pick(r, 0, 0, 1, "up", r.uniform(0.1, 0.4))},
    ("preprocess", "stretch"): lambda r: {"fit": pick(r, "stretch", "crop")},
    ("preprocess", "input-shape"): lambda r: {"rectangle": True},
    ("preprocess", "resize-sampling"): lambda r: {
        "sampler": pick(r, "nearest", "cubic", "area", "pillow", "asymmetric", "corners", "lanczos4")
    },
    ("preprocess", "normalization"): lambda r: pick(
        r,
        {"std": 1.0},
        {"mean": 127.5, "std": 127.5},
        {"mean": np.array([123.675, 116.28, 103.53]), "std": np.array([58.395, 57.12, 57.375])},
        {"mean": r.uniform(5, 120, 3), "std": r.uniform(100, 240, 3)},
    ),
    ("preprocess", "memory-layout"): lambda r: {"interleaved": True},
    ("preprocess", "orientation"): lambda r: dict(zip(("mirror", "turn"), divmod(r.integers(1, 8), 4), strict=True)),
    ("preprocess", "buffer-dtype"): lambda r: {"half_as_uint16": "preprocess"},
    ("engine", "buffer-dtype"): lambda r: {"half_as_uint16": "engine", "fp16": True},
    ("engine", "output-layout"): lambda r: {"mislabelled": True},
    ("decode", "output-layout"): lambda r: {"rows_first": True},
    ("decode", "decode-formula"): lambda r: {"objectness": True},
    ("decode", "double-sigmoid"): lambda r: {"twice": True},
    ("decode", "score-threshold"): lambda r: {"threshold": pick(r, r.uniform(0.02, 0.18), r.uniform(0.35, 0.7))},
    ("decode", "box-format"): lambda r: {"boxes": pick(r, "raw", "from centre", "rect")},
    ("nms", "box-format"): lambda r: {"nms_boxes": "as rect"},
    ("nms", "iou-formula"): lambda r: {pick(r, "plus_one", "unclamped"): True},
    ("nms", "iou-threshold"): lambda r: {"iou": pick(r, 0.45, r.uniform(0.15, 0.55), r.uniform(0.8, 0.92))},
    ("nms", "class-agnostic"): lambda r: {"agnostic": True},
    ("nms", "max-detections"): lambda r: {"cap": int(r.integers(1, 6))},
    ("restore", "pad-offset"): lambda r: {"pad_error": pick(r, (0, 0, 0), (2, 0, 0), (1, *r.uniform(3, 12, 2)))},
}
"""By stage and cause: from a random generator to a deployment's switches."""

HARMLESS = {
    "the same code": {},
    "a float bilinear resize": {"sampler": "float"},
    "a warp": {"sampler": "warp"},
    "another order among ties": {"reverse_ties": True, "fp16": True},
    "FP16": {"fp16": True},
    "rounded boxes": {"whole": np.round},
    "truncated boxes, unrounded pads": {"whole": np.trunc, "unrounded": True},
    "all at once": {"sampler": "float", "fp16": True, "reverse_ties": True, "whole": np.trunc},
}


class Network:
    """A module that gives one output for each input. FP16 is emulated by rounding weights and each layer's output."""

    def __init__(self, module):
        self.modules, self.known = {False: module, True: copy.deepcopy(module)}, {}
        for tensor in self.modules[True].parameters():
            tensor.data = tensor.data.half().float()
        for layer in self.modules[True].modules():
            if not list(layer.children()):
                layer.register_forward_hook(lambda _, __, out: out.half().float())

    def __call__(self, tensor, fp16):
        if (key := (hash(tensor.tobytes()), fp16)) not in self.known:
            with torch.no_grad():
                output = self.modules[fp16](torch.tensor(tensor))
            output = (output[0] if isinstance(output, tuple | list) else output).numpy()
            self.known[key] = np.float32(np.float16(output)) if fp16 else output
        return self.known[key]


class Trial(NamedTuple):
    planted: frozenset
    found: frozenset
    results: object

    @property
    def right_stages(self):
        return {stage for stage, _ in self.planted} == {stage for stage, _ in self.found}


class Rig:
    """One model and its images. `options` go to `parity.api.run`."""

    def __init__(self, folder, module, paths, size, **options):
        self.folder, self.network, self.size, self.options = folder, Network(module), size, options
        (folder / "images").mkdir(parents=True)
        self.images = {path.stem: cv2.imread(str(shutil.copy(path, folder / "images"))) for path in paths}

    def dumps(self, **switches):
        deployment = Deployment(self.network, self.size, **switches)
        return {name: deployment(image) for name, image in self.images.items()}

    def check(self, dumps, stages=STAGES, **options):
        shutil.rmtree(self.folder / "dumps", ignore_errors=True)
        for name, tensors in dumps.items():
            (self.folder / "dumps" / name).mkdir(parents=True)
            for stage in stages:
                np.save(self.folder / "dumps" / name / f"{stage}.npy", tensors[stage])
        return self.run(dumps=self.folder / "dumps", **options)

    def run(self, **options):
        paths = {"images": self.folder / "images", "out": self.folder / "out"}
        return api.run(**paths | {"imgsz": self.size} | self.options | options)

    def trial(self, rng, faults, stages=STAGES, **base):
        """`None` if, after some draws, one of the faults still leaves no mark on the dumps."""
        for _ in range(4):
            parts = [FAULTS[fault](rng) for fault in faults]
            dumps = self.dumps(**merged([base, *parts]))
            others = [self.dumps(**merged([base, *parts[:i], *parts[i + 1 :]])) for i in range(len(parts))]
            marked = [stage if stage in stages else stages[-1] for stage, _ in faults]
            if all(differ(dumps, other, stage) for other, stage in zip(others, marked, strict=True)):
                results = self.check(dumps, stages)
                return Trial(frozenset(faults), frozenset((f.stage, f.cause) for f in results.findings), results), parts
        return None


def merged(parts):
    return {key: value for part in parts for key, value in part.items()}


def differ(dumps, others, stage):
    tolerance = {"preprocess": 2 / 255, "restore": 0.01}.get(stage, 1e-3)
    pairs = ((dumps[name][stage], others[name][stage]) for name in dumps)
    return any(a.shape != b.shape or not np.allclose(a, b, 0, tolerance) for a, b in pairs)


def scenes(folder, count):
    """Generated scenes of unlike proportions, some enlarged and some shrunk on their way into the network."""
    from parity.demo.scenes import scene

    sizes = [(501, 334), (203, 281), (640, 427), (375, 500), (320, 237), (433, 433)]
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image = cv2.resize(
            scene("val", index).image[..., ::-1], sizes[index % len(sizes)], interpolation=cv2.INTER_CUBIC
        )
        cv2.imwrite(str(folder / f"scene{index}.png"), image)
    return sorted(folder.glob("*.png"))


def named(results):
    return [(finding.stage, finding.cause) for finding in results.findings]
