"""YOLOv8n on OpenVINO, LiteRT and ncnn: `python -m benchmarks.runtimes {export,sound,planted,speed} FOLDER`.

`export` fills the folder through Ultralytics, and needs each runtime's converter: nncf, litert-torch,
ai-edge-quantizer and pnnx. They pin other versions of shared libraries, so give them an environment of their own.
"""

import argparse
import shutil
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import PARITY, data, measure
from parity import api
from parity.models.job import Job
from parity.models.reference import Reference
from tests.backends.native_files import planted, quantise_ncnn

FILES = {
    "openvino": {32: "{}_openvino_model", 16: "{}_openvino_model", 8: "{}_int8_openvino_model"},
    "litert": {32: "{}.tflite", 16: "{}.tflite", 8: "{}.tflite"},
    "ncnn": {32: "{}_ncnn_model", 16: "{}_ncnn_model", 8: "{}.param"},
}
LEARNED = 63
WEIGHTS, PHOTOS = data("models/yolov8n.pt"), data("coco128/images/train2017")


def file_of(folder: Path, runtime: str, bits: int, size: int) -> Path:
    return folder / FILES[runtime][bits].format(f"y{size}_{bits}")


def export(folder: Path, runtime: str, size: int) -> None:
    from ultralytics import YOLO

    (images := folder / "cal" / "images").mkdir(parents=True, exist_ok=True)
    for photo in sorted(PHOTOS.glob("*.jpg"))[-32:]:
        shutil.copyfile(photo, images / photo.name)
    (folder / "cal.yaml").write_text(f"path: {images.parent}\ntrain: images\nval: images\nnc: 80\n")
    for bits in (bits for bits in FILES[runtime] if not file_of(folder, runtime, bits, size).exists()):
        if (runtime, bits) in (("ncnn", 8), ("litert", 16), ("litert", 8)):
            reference = Reference(Job.of(weights=WEIGHTS, images=images, imgsz=size))
            inputs = [array for sample in reference.samples for array in reference.feeds(sample).values()]
            convert = quantise_ncnn if runtime == "ncnn" else partial(narrow_tflite, bits=bits)
            convert(file_of(folder, runtime, 32, size), file_of(folder, runtime, bits, size), inputs)
        else:
            checkpoint = shutil.copyfile(WEIGHTS, folder / f"y{size}_{bits}.pt")
            calibration = {"data": str(folder / "cal.yaml")} if bits == 8 else {}
            YOLO(checkpoint).export(format=runtime, imgsz=size, quantize=bits, **calibration)


def narrow_tflite(source: Path, path: Path, inputs: list[np.ndarray], bits: int) -> None:
    """Ultralytics writes no FP16 file, and its INT8 one is not sound: it has the mean of the images' ranges, which
    clips the scores, and it quantises the box decode."""
    from ai_edge_quantizer import qtyping, quantizer, recipe
    from ai_edge_quantizer.utils.qsv_utils import min_max_update

    tool, ranges, every = quantizer.Quantizer(str(source)), {}, qtyping.TFLOperationName.ALL_SUPPORTED
    if bits == 16:
        tool.add_weight_only_config(".*", every, 16, algorithm_key=recipe.AlgorithmName.FLOAT_CASTING)
    else:
        tool.load_quantization_recipe(recipe.static_wi8_ai8())
        decode = r"Detect_22;|DFL_dfl|_NormalizeCoords;|serving_default_output"
        tool.update_quantization_recipe(decode, every, algorithm_key=recipe.AlgorithmName.NO_QUANTIZE)
        for array in inputs:
            seen = tool.calibrate({"serving_default": [{"args_0": array}]}, num_threads=1)
            ranges = {name: min_max_update(ranges.get(name), one) for name, one in seen.items()}
    tool.quantize(ranges or None).export_model(str(path))


def run(file: Path, size: int, photos: int) -> api.Results:
    with tempfile.TemporaryDirectory() as out:
        return api.run(weights=WEIGHTS, deployed=file, images=PHOTOS, limit=photos, imgsz=size, out=out)


def sound(folder: Path, runtime: str, size: int) -> None:
    for bits in FILES[runtime]:
        results = run(file_of(folder, runtime, bits, size), size, 8)
        (target,) = results.targets
        paired = {layer.module for layer in target.layers if layer.op == "Conv" and "dfl" not in str(layer.module)}
        print(f"{runtime}, {bits} bits: {target.status}; {len(paired)} of {LEARNED} learned convolutions paired")
        for finding in results.findings:
            print(f"  {finding.layer} [{finding.cause}] {finding.message}")


def plant(folder: Path, runtime: str, size: int, fault: str, trials: int, seed: int, photos: int) -> None:
    rng = np.random.default_rng([seed, list(FILES).index(runtime)])

    def gains(weights: np.ndarray) -> np.ndarray:
        return weights * rng.uniform(0.6, 1, (len(weights), *[1] * (weights.ndim - 1)))

    def noise(weights: np.ndarray) -> np.ndarray:
        return weights + rng.normal(0, 0.2 * weights.std(), weights.shape)

    def dead_channel(weights: np.ndarray) -> np.ndarray:
        weights[rng.integers(len(weights))] = 0
        return weights

    outcomes: Counter[str] = Counter()
    while (trial := outcomes.total() - outcomes["refused by the runtime"]) < trials:
        bits = list(FILES[runtime])[trial % len(FILES[runtime])] if fault == "weights" else 8
        how = rng.choice([gains, noise, dead_channel] if fault == "weights" else [1 / 16, 1 / 8, 16, 32])
        with tempfile.TemporaryDirectory() as scratch:
            source, place = file_of(folder, runtime, bits, size), int(rng.integers(LEARNED))
            file, layer = planted(source, Path(scratch), place, **{fault: how})
            results = run(file, size, photos)
        outcome = "refused by the runtime" if "cannot load" in results.reason else results.verdict
        if results.findings:
            first = results.findings[0]
            # ncnn keeps an activation's scale with the convolution that reads it.
            readers = first.evidence.get("readers", ()) if (runtime, fault) == ("ncnn", "scale") else ()
            outcome = "named first" if layer in (first.layer, first.evidence.get("tensor"), *readers) else "misnamed"
        outcomes[outcome] += 1
        if outcome != "named first":
            told = results.findings[0].message if results.findings else results.reason or results.targets[0].notes
            print(f"  {bits} bits, {getattr(how, '__name__', how)} at {layer}: {outcome}; {told}", flush=True)
    print(f"{runtime}, planted {fault}: {dict(outcomes)}", flush=True)


def speed(folder: Path, runtime: str, size: int) -> None:
    for bits in (32, 8):
        with tempfile.TemporaryDirectory() as out:
            file = file_of(folder, runtime, bits, size)
            command = *PARITY, "layers", WEIGHTS, file, "--images", PHOTOS, "--limit", 8, "--imgsz", size, "--out", out
            first, again = measure(*command), measure(*command)
        print(f"{runtime}, {bits} bits, all layers of 8 photos: first {first}; again {again}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("export", "sound", "planted", "speed"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runtimes", nargs="+", default=list(FILES), choices=list(FILES))
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--photos", type=int, default=8)
    parser.add_argument("--faults", nargs="+", default=["weights", "scale"], choices=["weights", "scale"])
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for runtime in given.runtimes:
        if given.what == "planted":
            for fault in given.faults:
                plant(given.folder.resolve(), runtime, given.imgsz, fault, given.trials, given.seed, given.photos)
        else:
            {"export": export, "sound": sound, "speed": speed}[given.what](given.folder.resolve(), runtime, given.imgsz)


if __name__ == "__main__":
    main()
