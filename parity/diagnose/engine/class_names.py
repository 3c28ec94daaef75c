"""The class names that a deployed file carries, against the reference's."""

import re
from collections.abc import Sequence

from parity.core.results import Finding, Target
from parity.core.words import some
from parity.models.reference import Reference

_PLACEHOLDER = re.compile(r"(class|label|item|cls)?\d*")
_FIX = (
    "Export again from the reference's checkpoint. If the file's names are right, give them as `names` in a case file."
)


def class_name_findings(reference: Reference, target: Target) -> list[Finding]:
    """A program that reads its labels from the file would report other classes. A few synonyms get a note."""
    artifact = reference.job.artifact
    ours, theirs = reference.case.names, artifact.settings(reference.family).get("names", ()) if artifact else ()
    expected, actual = _spelled(ours), _spelled(theirs)
    if not expected or not actual or expected == actual:
        return []
    changed = [index for index, (a, b) in enumerate(zip(expected, actual, strict=False)) if a != b]
    listed = some([f"class {index} is {theirs[index]!r}, not {ours[index]!r}" for index in changed], 2)
    moved = set(expected).intersection(actual[index] for index in changed)
    if len(expected) == len(actual) and not moved and 2 * len(changed) <= len(expected):
        target.notes.append(f"the file spells some class names differently: {listed}")
        return []
    what = listed or f"it has {len(actual)}, not {len(expected)}"
    message = f"the class names in the file contradict the reference's: {what}"
    evidence = {"classes": changed[:20]}
    return [
        Finding(target=target.name, stage="engine", cause="class-names", message=message, fix=_FIX, evidence=evidence)
    ]


def _spelled(names: Sequence[str]) -> list[str]:
    """Without case and separators. Nothing, if they are an exporter's placeholders."""
    plain = [re.sub(r"[\W_]", "", str(name)).casefold() for name in names]
    return [] if all(map(_PLACEHOLDER.fullmatch, plain)) else plain
