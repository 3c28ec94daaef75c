"""How often `parity run` is wrong about the drop on 8 random unlabelled inputs, and how often its interval holds.

    PARITY_TEST_DATA=... python -m benchmarks.verdicts FOLDER [--trials 100] [--models NAME ...] [--each]

Each deployment runs once, which takes about 12 CPU minutes in all, and its results are kept in FOLDER. The trials draw
from those, and go through the functions that a run uses.
"""

import argparse
import pickle
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.verdicts.collect import FLOAT, POOL, VIEWS, collect
from benchmarks.verdicts.models import FITTED, HELD_OUT
from parity.accuracy.boxes import BoxMetric
from parity.accuracy.choice import metric_for
from parity.accuracy.estimate import estimate_drop
from parity.accuracy.metric import Predictions
from parity.core.case import Case
from parity.families import FAMILIES
from parity.verdict.drop import RUN_LIMIT, judge_drop, views_wanted
from parity.verdict.threshold import score_problems

SOUND, HARMFUL = 0.01, 0.03


def collected(name, folder):
    if not (path := folder / f"{name}.pickle").exists():
        path.write_bytes(pickle.dumps(collect((FITTED | HELD_OUT)[name](folder))))
    return pickle.loads(path.read_bytes())


def as_dumped(metric, kept):
    """Cut at the case's own threshold, as a program's final boxes are."""
    shown = np.flatnonzero(metric.rows(kept)[:, 4] > metric.lowest_score)
    return Predictions.of(kept.size, metric.rows(kept)[shown], [kept.blobs[row] for row in shown if kept.blobs])


def trial(metric, reference, target, terms, inputs, most_views):
    """The drop, its decision, and whether the scores at the threshold are found wrong."""
    counts = np.ones(len(inputs), int)
    while True:
        drop = estimate_drop(metric, [terms[one][:count] for one, count in zip(inputs, counts, strict=True)])
        wanted = min(views_wanted(drop, RUN_LIMIT), most_views * len(inputs))
        if wanted <= drop.views:
            break
        counts = np.bincount(np.arange(wanted) % len(inputs))
    problems = score_problems(metric, *({str(one): side[one][0] for one in inputs} for side in (reference, target)))
    return drop, judge_drop(drop, RUN_LIMIT), bool(problems)


def trials(name, arguments):
    """A row for each trial: the true drop, passed, failed, held by the interval, views, and wrong scores."""
    found, random = collected(name, arguments.folder), np.random.default_rng(0)
    case = msgspec.convert(found["case"] | {"dumps": "dumps" if arguments.dumps else None}, Case)
    metric, kept = metric_for(FAMILIES.load(case.family)().pipeline(case, found["outputs"]), case), found["kept"]
    if arguments.dumps and isinstance(metric, BoxMetric):
        kept = {key: [[as_dumped(metric, views[0])] for views in side] for key, side in kept.items()}
    most_views, table = 1 if arguments.dumps else VIEWS, []
    for deployment in (key for key in kept if key != FLOAT):
        true = max(np.subtract(found["accuracy"][FLOAT], found["accuracy"][deployment]))
        sides = kept[FLOAT], kept[deployment]
        pairs = zip(*sides, strict=True)
        terms = [list(map(metric.drop_terms, ours[:most_views], theirs)) for ours, theirs in pairs]
        rows, values = [], []
        for _ in range(arguments.trials):
            inputs = random.choice(POOL, arguments.inputs, replace=False)
            drop, decision, wrong = trial(metric, *sides, terms, inputs, most_views)
            passed, failed = decision == "pass" and not wrong, decision == "fail" or wrong
            rows.append((true, passed, failed, drop.low <= true <= drop.high, drop.views, wrong))
            values.append(drop.value)
        if arguments.each:
            _, passed, failed, held, views, wrong = np.mean(rows, 0)
            print(
                f"  {deployment:33} true {true:7.4f}, estimated {np.median(values):.4f}: passes {passed:4.0%}, "
                f"fails {failed:4.0%} ({wrong:4.0%} by scores), held {held:4.0%}, {views:2.0f} views"
            )
        table += rows
    if isinstance(metric, BoxMetric):
        report_score_faults(metric, found["kept"], arguments)
    return np.array(table)


def report_score_faults(metric, kept, arguments):
    """Faults that mAP cannot see, planted in the scores of Parity's INT8."""
    commonest = np.argmax(sum(metric.presence(views[0]) for views in kept[FLOAT]))
    faults = {
        "scores quartered": lambda classes: 0.25,
        "scores halved": lambda classes: 0.5,
        "the commonest class quartered": lambda classes: np.where(classes == commonest, 0.25, 1),
    }
    random, shares = np.random.default_rng(0), []
    for name, factor in faults.items():
        tables = [metric.rows(views[0]).copy() for views in kept["Parity's INT8"]]
        for rows in tables:
            rows[:, 4] *= factor(rows[:, 5])
        reference = [views[0] for views in kept[FLOAT]]
        sides = reference, list(map(Predictions.of, (one.size for one in reference), tables))
        draws = (random.choice(POOL, arguments.inputs, replace=False) for _ in range(arguments.trials))
        seen = [bool(score_problems(metric, *({str(i): side[i] for i in one} for side in sides))) for one in draws]
        shares.append(f"{name} {np.mean(seen):.0%}")
    print("  found under INT8 noise:", ", ".join(shares))


def report(title, table, each):
    true, passed, failed, held, views, _ = table.T
    harmful, sound = true >= HARMFUL, true <= SOUND
    parts = [f"{title}: {len(table) // each} deployments"]
    if harmful.any():
        parts.append(f"{harmful.sum() // each} harmful pass {passed[harmful].mean():.1%}")
    if sound.any():
        rates = f"{1 - passed[sound].mean():.1%} (fail {failed[sound].mean():.1%})"
        parts.append(f"{sound.sum() // each} sound do not pass {rates}, on {views[sound].mean():.0f} views")
    print(*parts, f"the 90% interval holds {held.mean():.1%}", sep="; ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=[*FITTED, *HELD_OUT])
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--inputs", type=int, default=8)
    parser.add_argument("--dumps", action="store_true", help="with no further views, and boxes cut at the threshold")
    parser.add_argument("--each", action="store_true", help="show each deployment")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for title, models in (("Fitted on", FITTED), ("Held out", HELD_OUT)):
        tables = []
        for name in (name for name in models if name in arguments.models):
            tables.append(trials(name, arguments))
            report(name, tables[-1], arguments.trials)
        if tables:
            report(title, np.concatenate(tables), arguments.trials)


if __name__ == "__main__":
    main()
