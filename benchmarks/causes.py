"""How often `parity run --dumps` names the right stage and cause. Run from the repository's root:

python -m benchmarks.causes [--data FOLDER] [--seeds 2] [--pairs 40]

With `--data`, the model is YOLOv8n on photos of coco128; without, the bundled one on generated scenes.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from tests.faults.ports import SLIPS
from tests.faults.suite import FAULTS, HARMLESS, STAGES, Rig, differ, named, scenes

PARTS = ("all", "pairs", "single", "final", "slips", "harmless")


def make_rig(folder, data, count, size):
    if data is None:
        from parity.demo.networks import load

        return Rig(folder, load("yolov8"), scenes(folder / "scenes", count), size)
    from ultralytics import YOLO

    weights = data / "models" / "yolov8n.pt"
    photos = sorted((data / "coco128" / "images" / "train2017").glob("*.jpg"))[3::13][:count]
    return Rig(folder, YOLO(weights).model.float().eval(), photos, size, weights=weights)


def trials(rng, options):
    """Each part's name, faults and dumped stages."""
    for _ in range(options.seeds):
        for fault in FAULTS:
            yield "all", [fault], STAGES
            before = STAGES[max(STAGES.index(fault[0]) - 1, 0)]
            yield "single", [fault], tuple(dict.fromkeys((before, fault[0])))
            if fault[1] != "buffer-dtype" and fault[0] != "engine":
                yield "final", [fault], ("restore",)
    faults = list(FAULTS)
    for _ in range(options.pairs):
        pair = [faults[index] for index in rng.choice(len(faults), 2, replace=False)]
        names = {cause for _, cause in pair}
        if len(names) == 2 and names != {"stretch", "input-shape"}:  # A stretched image has no padding to trim.
            yield "pairs", pair, STAGES


def slips(rig):
    """For each slip that leaves a mark, and each choice of dumps: a row of the table."""
    for name, slip in SLIPS.items():
        if not differ(dumps := slip.dumps(rig), rig.dumps(), "restore"):
            continue
        for part, stages in (("slips, all", STAGES), ("slips, final", ("restore",))):
            started = time.process_time()
            found = named(rig.check(dumps, stages))
            placed, wrong = {stage for stage, _ in found} == {slip.stage}, not slip.describes(found)
            if wrong or not found:
                print(f"{part}: {name} gave {found or 'a pass'}", flush=True)
            yield part, (placed, placed and not wrong, wrong, not found, time.process_time() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    for name, default in {"seeds": 2, "pairs": 40, "images": 6, "size": 320, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    rng, scores = np.random.default_rng(options.seed), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        rig = make_rig(Path(folder), options.data, options.images, options.size)
        for part, faults, stages in trials(rng, options):
            started = time.process_time()
            if part in options.parts and (outcome := rig.trial(rng, faults, stages)):
                trial, switches = outcome
                wrong = {cause for _, cause in trial.found} - {cause for _, cause in trial.planted} - {"unknown"}
                seconds = time.process_time() - started
                scores[part].append(
                    (trial.right_stages, trial.found == trial.planted, bool(wrong), not trial.found, seconds)
                )
                if trial.found != trial.planted:
                    print(
                        f"{part}: {faults} {switches} gave {sorted(trial.found) or trial.results.reason or 'a pass'}",
                        flush=True,
                    )
        for part, row in slips(rig) if "slips" in options.parts else ():
            scores[part].append(row)
        alarms = []
        for name, switches in HARMLESS.items() if "harmless" in options.parts else ():
            for stages in (STAGES, ("engine",), ("decode",), ("nms",), ("restore",), ("engine", "restore")):
                results = rig.check(rig.dumps(**switches), stages)
                alarms.append(results.verdict != "pass")
                if alarms[-1]:
                    print(f"harmless: {name} {stages} gave {[f.message for f in results.findings] or results.reason}")
    print("\n| Dumps | Trials | Right stage | Right cause | A wrong cause | Missed | CPU s each |\n" + "|---" * 7 + "|")
    for part, rows in scores.items():
        *counts, seconds = np.sum(rows, 0)
        print(f"| {part} | {len(rows)} | {' | '.join(f'{n:.0f}' for n in counts)} | {seconds / len(rows):.1f} |")
    print(f"\nFalse alarms: {sum(alarms)} of {len(alarms)}")


if __name__ == "__main__":
    main()
