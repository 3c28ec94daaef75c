"""Each family through pytest, the command and the API, and each other command, as whole processes.

The models are the bundled ones. Cold is with an empty cache. The usual load is 8 scenes.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import PARITY, Cost, measure

FAMILIES = ("yolov8", "yolov8-seg", "yolov5", "yolov3", "unet", "classifier")
API = "import sys; from parity import api; sys.exit(api.run(sys.argv[1]).exit_status)"
COMMANDS = (
    "--help",
    "doctor",
    "report reports/yolov8",
    "diff reports/yolov8/dumps/reference reports/yolov8/dumps/reference",
    "run --dumps reports/yolov8/dumps/reference --out other",
    "layers --out other",
    "layers --no-isolate --out other",
    "inputs --out other",
    "probes --out other",
    "study --out other",
    "repair --ort-defaults --out other",
    "gate --max-drop 0.02 --out other",
    "init other/float.onnx",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    print("| Family | pytest, cold | pytest | command | API | 1 image | 80 images | memory |")
    for family in parser.parse_args().families:
        with tempfile.TemporaryDirectory() as scratch:
            front = sys.executable, "-m", "pytest", "parity", "--model", family
            command = *PARITY, "run", "--model", family
            loads = (*command, "--limit", 1, "--out", "one"), (*command, "--limit", 80, "--out", "many")
            rows = front, front, command, (sys.executable, "-c", API, family), *loads
            costs = [timed(scratch, *row) for row in rows]
            print(f"| {family} |", *(f"{cost.seconds:.1f} |" for cost in costs), f"{costs[-1].gigabytes:.1f} GB |")
            if family == "yolov8":
                others = {words: timed(scratch, *PARITY, *words.split()) for words in COMMANDS}
                print(*(f"    parity {words}: {cost}" for words, cost in others.items()), sep="\n")
            sys.stdout.flush()


def timed(scratch: str, *command: object) -> Cost:
    return measure(*command, cwd=Path(scratch), PARITY_CACHE=Path(scratch, "cache"))


if __name__ == "__main__":
    main()
