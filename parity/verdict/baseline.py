"""A baseline: the figures of an accepted run, and what they were measured on."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from parity.core.accuracy import Accuracy, BaselineComparison, Figure
from parity.core.errors import InputError
from parity.core.paths import write_atomically
from parity.core.words import plural
from parity.io.text import read_text
from parity.verdict.gate import CLASS_LIMIT, FEWEST_CLASS_IMAGES

FORMAT = 1

_PLACES = 4
_CLASS_SHARE, _TOTAL_SHARE = 0.5, 0.8
"""Without labels: how much of the baseline's findings a target must keep, in each class and in all."""
_CHANGED = {
    "weights": "the reference's weights",
    "model": "the deployed model",
    "settings": "the settings",
}


class Entry(Struct, kw_only=True, omit_defaults=True):
    """One target. Each has its own hashes and versions, since machines with other backends may share the file."""

    images: int
    figures: dict[str, float]
    reference: dict[str, float]
    hashes: dict[str, str]
    versions: dict[str, str]
    classes: dict[str, float]
    found: dict[str, int] | None = None
    """`Accuracy.found`, for a gate without labels. Older files lack it."""

    @classmethod
    def of(cls, accuracy: Accuracy) -> "Entry":
        figures = [*accuracy.figures, *accuracy.sizes]
        return cls(
            images=accuracy.images,
            figures={figure.name: round(figure.value, _PLACES) for figure in figures},
            reference={figure.name: round(figure.reference, _PLACES) for figure in accuracy.figures},
            hashes=accuracy.hashes,
            versions=accuracy.versions,
            classes=dict(sorted((figure.name, round(figure.value, _PLACES)) for figure in accuracy.classes)),
            found=None if accuracy.labelled else dict(sorted(accuracy.found.items())),
        )


class Baseline(Struct, kw_only=True):
    parity_baseline: int
    targets: dict[str, Entry]


def read_baseline(path: Path) -> Baseline:
    if not path.exists():
        raise InputError(f"{path}: no such baseline; write it with --update-baseline")
    try:
        baseline = msgspec.json.decode(read_text(path), type=Baseline)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: not a Parity baseline ({error})") from error
    if baseline.parity_baseline != FORMAT:
        raise InputError(f"{path}: baseline format {baseline.parity_baseline}, but this Parity reads format {FORMAT}")
    return baseline


def write_baseline(path: Path, measured: dict[str, Accuracy]) -> None:
    """Targets that did not run keep their entries."""
    targets = read_baseline(path).targets if path.exists() else {}
    targets |= {name: Entry.of(accuracy) for name, accuracy in measured.items()}
    content = msgspec.json.encode(Baseline(parity_baseline=FORMAT, targets=dict(sorted(targets.items()))))
    write_atomically(path, msgspec.json.format(content) + b"\n")


def entry_for(path: Path, target: str, hashes: dict[str, str], images: int) -> Entry:
    """Figures from other images or labels say nothing about these, so they are refused."""
    targets = read_baseline(path).targets
    if (entry := targets.get(target)) is None:
        raise InputError(f"{path}: has no figures for {target}; add them with --update-baseline")
    for part in ("images", "labels"):
        if entry.hashes.get(part) != hashes.get(part):
            counts = f" ({entry.images:,} images then, {images:,} now)" if entry.images != images else ""
            raise InputError(f"{path}: written for other {part}{counts}; use the same data, or --update-baseline")
    return entry


def compare(path: Path, entry: Entry, accuracy: Accuracy) -> BaselineComparison:
    """The images are the same, so a difference is no accident of sampling, and needs no interval."""
    figures = [_since(figure, entry.figures) for figure in accuracy.figures if figure.name in entry.figures]
    if not figures:
        raise InputError(f"{path}: holds no {accuracy.metric}; write it again with --update-baseline")
    # Where the reference fell too, as after new weights, the gate itself cannot see a class die.
    for figure in (_since(figure, entry.classes) for figure in accuracy.classes if figure.name in entry.classes):
        died = figure.value < figure.reference / 10 and figure.count >= FEWEST_CLASS_IMAGES
        if died and figure.drop > max(figure.limit or 0, CLASS_LIMIT):
            figure.decision = "fail"
            figures.append(figure)
    changes = list(_changes(entry, accuracy))
    failed = [figure for figure in figures if figure.decision == "fail"]
    shown = (failed or figures)[0]
    summary = f"{shown.name} was {shown.reference:.4f} in the baseline and is {shown.value:.4f}"
    summary += f", over the limit of {shown.limit:g}" if failed else ""
    if not accuracy.labelled and (lost := _found_since(path, entry, accuracy)):
        figures, failed, summary = figures + lost, lost, lost[0].reason
        summary += f", and {plural(len(lost) - 1, 'more class')} changed as much" if len(lost) > 1 else ""
    elif not accuracy.labelled and _CHANGED["weights"] in changes:
        summary += "; only labels could show whether the new weights are as accurate as the old"
    summary += f"; changed since: {', '.join(changes)}" if changes else "; nothing else has changed"
    return BaselineComparison(
        path=str(path), status="fail" if failed else "pass", summary=summary, figures=figures, changes=changes
    )


def _found_since(path: Path, entry: Entry, accuracy: Accuracy) -> list[Figure]:
    """The classes that are found in far fewer or far more images than they were.

    Agreement is measured against today's reference, so it stays the same when new weights make both sides worse.
    """
    if entry.found is None:
        if entry.hashes.get("weights") == accuracy.hashes.get("weights"):
            return []
        raise InputError(
            f"{path}: was written for other weights, and without labels it holds nothing to compare the new ones "
            "with; write it again from the old weights, or accept the new ones, with --update-baseline"
        )
    counts = {name: (entry.found.get(name, 0), accuracy.found.get(name, 0)) for name in entry.found | accuracy.found}
    changed = {f"class {name}": pair for name, pair in counts.items() if _far_apart(*pair, _CLASS_SHARE)}
    totals = sum(entry.found.values()), sum(accuracy.found.values())
    if not changed and _far_apart(*totals, _TOTAL_SHARE):
        changed = {"a class": totals}
    figures = [
        Figure(
            name=name.removeprefix("class "),
            value=now / accuracy.images,
            reference=then / accuracy.images,
            drop=(then - now) / accuracy.images,
            decision="fail",
            reason=f"{name} was found {plural(then, 'time')} in the baseline and is found {plural(now, 'time')}",
        )
        for name, (then, now) in changed.items()
    ]
    return sorted(figures, key=lambda figure: -abs(figure.drop))


def _far_apart(then: int, now: int, share: float) -> bool:
    """Retraining changes a few images either way, and better weights find more, though not several times more."""
    return now < share * then - 1 or now > 3 * then + 10


def _since(now: Figure, then: dict[str, float]) -> Figure:
    drop = round(then[now.name] - round(now.value, _PLACES), _PLACES)
    figure = Figure(
        name=now.name, value=now.value, reference=then[now.name], drop=drop, limit=now.limit, count=now.count
    )
    if now.limit is not None:
        figure.decision = "fail" if drop > now.limit else "pass"
    return figure


def _changes(entry: Entry, accuracy: Accuracy) -> Iterator[str]:
    yield from (words for part, words in _CHANGED.items() if entry.hashes.get(part) != accuracy.hashes.get(part))
    for name in sorted(entry.versions.keys() | accuracy.versions.keys()):
        if (then := entry.versions.get(name)) != (now := accuracy.versions.get(name)):
            yield f"{name} {then or 'absent'} to {now or 'absent'}"
