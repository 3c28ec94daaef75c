"""Run the benchmarks one after another: `python -m benchmarks [--gpu] [NAME ...]`. Needs PARITY_TEST_DATA."""

import subprocess
import sys
import tempfile

from benchmarks.measure import PARITY, data, measure

CPU = {
    "main": [["main_job"], ["main_job", "--large"]],
    "verdicts": [["verdicts", "{scratch}"]],
    "fronts": [["fronts"]],
    "commands": [["commands"]],
    "untuned": [["untuned"]],
    "layers": [["layers"]],
    "kernel": [["kernel"]],
    "diff": [["diff"]],
    "weights": [["weights"]],
    "blame": [["blame", "speed"], ["blame", "planted", "--imgsz", "320"]],
    "repair": [["repair", "--peers", "ort-u8u8", "ort-u8s8", "ort-u8s8-reduced"]],
    "infer": [["infer"]],
    "any": [["any_model", "verdicts"], ["any_model", "flips"], ["any_model", "speed"]],
    "causes": [["causes"], ["causes", "--data", "{data}"]],
    "gate": [["gate"], ["gate", "--memory"]],
    "report": [["report", "{scratch}"]],
}
GPU = {
    "main": [["main_job", "--gpu"]],
    "kernels": [["gpu_kernels"]],
    "layers": [["gpu_layers", "--polygraphy", "2"]],
    "blame": [["blame", "speed", "--device", "cuda"]],
    "repair": [["repair"]],
    "infer": [["gpu_infer"], ["gpu_infer", "--reduce", "600"]],
    "gate": [["gate", "--gpu"]],
}


def main() -> None:
    known = GPU if "--gpu" in sys.argv else CPU
    names = [name for name in sys.argv[1:] if name != "--gpu"] or list(known)
    if wrong := set(names) - set(known):
        sys.exit(f"no benchmark {', '.join(wrong)}; choose from {', '.join(known)}")
    failed = False
    for module, *arguments in (command for name in names for command in known[name]):
        print(f"\n== {module} {' '.join(arguments)}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            if module == "report":
                real = "--weights", data("models/yolov8n.pt"), "--images", data("coco128/images")
                measure(*PARITY, "run", *real, "--backend", "onnxruntime", "--out", scratch)
            filled = [argument.format(data=data(), scratch=scratch) for argument in arguments]
            failed |= bool(subprocess.call([sys.executable, "-m", f"benchmarks.{module}", *filled]))
    sys.exit(failed)


if __name__ == "__main__":
    main()
