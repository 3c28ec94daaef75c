"""What a gate is measured on and by: the images, their labels and the metric."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from parity.accuracy.choice import metric_for
from parity.core import cache
from parity.core.case import QUANTISED, DecodeSettings, NmsSettings, PreprocessSettings, Table
from parity.core.devices import cores
from parity.core.errors import InputError, unknown
from parity.core.words import plural
from parity.execute.plan import CANDIDATES, DUMPS, TargetPlan
from parity.io.calibration_cache import is_cache
from parity.io.labels import Labels
from parity.io.samples import Samples
from parity.io.text import is_yaml
from parity.models.inputs import calibration_samples, samples_at
from parity.models.reference import Reference

_LAST_ORIGINAL_KEY = {PreprocessSettings: "layout", DecodeSettings: "probabilities", NmsSettings: "max_detections"}
"""The last key that each table had in baseline format 1."""


class DataSet:
    """Shared by the targets of one run."""

    def __init__(self, reference: Reference) -> None:
        self.metric = metric_for(reference.pipeline, reference.case)
        self.reference, self.case = reference, reference.case

    @cached_property
    def labels(self) -> Labels[Any] | None:
        case, images = self.case, self.reference.samples.paths
        if case.labels is not None:
            source = Path(case.labels).expanduser()
        elif is_yaml(case.images or ""):
            source = Path(str(case.images)).expanduser()
        elif case.images is None and case.weights is None and self.metric.demo_labels:
            scenes = next(parent for parent in next(iter(images.values())).parents if parent.name == "images")
            source = scenes.parent / self.metric.demo_labels
        else:
            source = None
        known = ("agreement",) if source is None else self.metric.figures
        if wrong := [name for name in case.gate.floors if name not in known]:
            if wrong[0] in self.metric.figures:
                raise InputError(f"the floor on {wrong[0]} cannot be checked without labels; give --labels")
            raise unknown("figure for a floor", wrong[0], known)
        if source is None:
            return None
        labels = self.metric.read_labels(source, images)
        if unlisted := len(images) - len(labels.truths):
            labels.notes.append(f"left out {plural(unlisted, 'image')} that the labels do not list")
        return labels

    @cached_property
    def samples(self) -> Samples:
        """The images that can be scored."""
        samples, labels = self.reference.samples, self.labels
        return samples.only([name for name in samples.names if name in labels.truths]) if labels else samples

    @cached_property
    def digests(self) -> dict[str, str]:
        return digests(self.samples)

    def images_for(self, plan: TargetPlan) -> list[str]:
        """All but those that the target was calibrated on, under whatever name."""
        case, family = self.case, self.reference.family
        if is_cache(case.calibration):
            return self.samples.names
        if self.reference.job.artifact or plan.backend in (DUMPS, CANDIDATES):
            # Which of them its maker used is not known.
            seen = samples_at(case.calibration, case, family) if case.calibration else None
        else:
            seen = calibration_samples(case, family) if plan.precision in QUANTISED else None
        calibrated = set(digests(seen).values()) if seen else set()
        names = [name for name, digest in self.digests.items() if digest not in calibrated]
        if not names:
            raise InputError(
                "every image is a calibration image, so none is left to evaluate; give other --calibration"
            )
        return names

    def hashes(self, names: list[str]) -> dict[str, str]:
        """Of content alone, so that a data set may move."""
        names = sorted(names, key=self.digests.__getitem__)
        hashes = {"images": cache.digest(*(self.digests[name] for name in names))}
        if self.labels:
            hashes["labels"] = cache.digest(*(self.metric.digest(self.labels.truths[name]) for name in names))
        case = self.metric.evaluation_case()
        hashes["settings"] = cache.digest(case.imgsz, *map(_spelled, (case.preprocess, case.decode, case.nms)))
        return hashes | ({"weights": content} if (content := self.reference.weights.content) else {})

    def notes(self) -> list[str]:
        if self.labels is None:
            return ["no labels: each drop is estimated from agreement with the reference"]
        return [*self.labels.notes, *self.metric.notes()]


def digests(samples: Samples) -> dict[str, str]:
    with ThreadPoolExecutor(min(cores(), 4)) as pool:
        return dict(zip(samples.names, pool.map(samples.digest, samples.names), strict=True))


def _spelled(table: Table) -> bytes:
    """Its `repr` as the first baselines hashed it: a key that came later counts only if it is set."""
    default, last = type(table)(), _LAST_ORIGINAL_KEY[type(table)]
    keys = table.__struct_fields__
    keys = tuple(x for i, x in enumerate(keys) if i <= keys.index(last) or getattr(table, x) != getattr(default, x))
    return f"{type(table).__name__}({', '.join(f'{key}={getattr(table, key)!r}' for key in keys)})".encode()
