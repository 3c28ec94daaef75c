"""All layers of models that Parity was not tuned for, FP32 against FP16 on one photo and on ten, beside Polygraphy.

ResNet-50 and ViT-B/16 come from Hugging Face. YOLOv8x and ViT-H/14, whose file is past 2 GB, have random weights.
Both tools get the same two ONNX files. Polygraphy is left out where its saved outputs would not fit in memory.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.layers import LOADER, polygraphy
from benchmarks.measure import PARITY, data, measure
from parity.graph.storage import save_graph
from parity.models.job import Job
from parity.models.reference import Reference


def resnet50():
    import timm

    return timm.create_model("resnet50.a1_in1k", pretrained=True)


def vit():
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")


def vit_huge():
    import timm
    import torch

    torch.manual_seed(0)
    return timm.create_model("vit_huge_patch14_224", num_classes=1000)


def yolov8x():
    import torch
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    model = DetectionModel("yolov8x.yaml", verbose=False)
    for layer in model.modules():  # Without real statistics, random activations vanish within a few layers.
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.data.fill_(0.5)
    photo = Reference(Job.of(weights=model, images=data("coco128/images/train2017"), imgsz=1280)).example["preprocess"]
    with torch.no_grad():
        model.train()(torch.tensor(photo))
    return model


MODELS = {
    "resnet50": ("classifier", resnet50, 224),
    "vit": ("classifier", vit, 224),
    "vit-huge": ("classifier", vit_huge, 224),
    "yolov8x": ("yolov8", yolov8x, 1280),
}
RUNS = ("--limit 1 --no-isolate", "--limit 1 --no-isolate", "--limit 10 --no-isolate", "--limit 1")
"""The first finds the cache empty."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    photos = data("coco128/images/train2017")
    for name in parser.parse_args().models:
        family, build, size = MODELS[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            reference = Reference(Job.of(family, weights=build(), images=photos, imgsz=size))
            save_graph(reference.graph, folder / "float.onnx")
            save_graph(reference.converted("fp16"), folder / "fp16.onnx")
            np.save(folder / "inputs.npy", [reference.example["preprocess"]])
            (folder / "loader.py").write_text(LOADER)
            del reference
            files = "--weights", "float.onnx", "--onnx", "fp16.onnx", "--images", photos
            for options in RUNS:
                command = *PARITY, "layers", "--model", family, *files, *options.split()
                cost = measure(*command, expect=(0, 1, 2), cwd=folder, PARITY_CACHE=folder / "cache")
                print(f"{name}, parity layers {options:24}{cost}, status {cost.status}", flush=True)
            if name in ("resnet50", "vit"):
                polygraphy(folder, "fp16.onnx")


if __name__ == "__main__":
    main()
