"""`parity layers`, FP32 against INT8 YOLOv8n at 640, beside Polygraphy and ONNX Runtime's `qdq_loss_debug`.

All three get the same two ONNX files and the same 8 photos, and are timed as whole processes.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import PARITY, data, measure
from parity.graph.ort_defaults import quantise_with_defaults
from parity.graph.storage import save_graph
from parity.models.job import Job
from parity.models.reference import Reference

LOADER = """
import numpy as np
def load_data():
    for image in np.load("inputs.npy"):
        yield {"images": image}
"""
QDQ_LOSS_DEBUG = """
from onnxruntime.quantization import qdq_loss_debug as debug
from loader import load_data
seen = {}
for name in ("float", "int8"):
    debug.modify_model_output_intermediate_tensors(f"{name}.onnx", f"{name}_exposed.onnx")
    seen[name] = debug.collect_activations(f"{name}_exposed.onnx", load_data())
print(len(debug.compute_activation_error(debug.create_activation_matching(seen["int8"], seen["float"]))))
"""


def prepare(folder: Path, weights: Path, photos: Path) -> None:
    reference = Reference(Job.of(weights=weights, images=photos, limit=8))
    save_graph(reference.graph, folder / "float.onnx")
    save_graph(quantise_with_defaults(reference.graph, reference.calibration_feeds()), folder / "int8.onnx")
    np.save(folder / "inputs.npy", [reference.feeds(sample)["preprocess"] for sample in reference.samples])
    (folder / "loader.py").write_text(LOADER)


def polygraphy(folder: Path, other: str) -> float:
    run = Path(sys.executable).with_name("polygraphy"), "run", "--onnxrt", "--data-loader-script", "loader.py"
    everything = "--onnx-outputs", "mark", "all"
    saving = measure(*run, "float.onnx", *everything, "--save-outputs", "float.json", cwd=folder)
    comparing = measure(*run, other, *everything, "--load-outputs", "float.json", expect=(0, 1), cwd=folder)
    print(f"Polygraphy, saving {saving}, comparing {comparing}")
    return saving.seconds + comparing.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true")
    peers = not parser.parse_args().no_peers
    weights, photos = data("models/yolov8n.pt"), data("coco128/images/train2017")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prepare(folder, weights, photos)
        files = "--weights", "float.onnx", "--onnx", "int8.onnx"
        checkpoint = "--weights", weights, "--precision", "int8"
        rows = {
            "two files, --no-isolate, empty cache": (*files, "--limit", 8, "--no-isolate"),
            "two files, --no-isolate": (*files, "--limit", 8, "--no-isolate"),
            "two files, isolated": (*files, "--limit", 8),
            "checkpoint, --no-isolate, export and calibration too": (*checkpoint, "--limit", 8, "--no-isolate"),
            "checkpoint, --no-isolate": (*checkpoint, "--limit", 8, "--no-isolate"),
            "checkpoint, isolated": (*checkpoint, "--limit", 8),
            "two files, --no-isolate, 128 images": (*files, "--no-isolate"),
        }
        seconds = {}
        for label, options in rows.items():
            command = *PARITY, "layers", "--images", photos, *options
            cost = measure(*command, expect=(0, 1), cwd=folder, PARITY_CACHE=folder / "cache")
            seconds[label] = cost.seconds
            print(f"{label:55}{cost}")
        if peers:
            debug = measure(sys.executable, "-c", QDQ_LOSS_DEBUG, cwd=folder)
            print(f"qdq_loss_debug {debug}")
            slow = polygraphy(folder, "int8.onnx")
            for label in list(rows)[:-1]:
                ours = seconds[label]
                print(f"{label:55}{slow / ours:5.1f}x Polygraphy {debug.seconds / ours:5.1f}x qdq_loss_debug")


if __name__ == "__main__":
    main()
