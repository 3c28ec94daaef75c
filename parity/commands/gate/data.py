"""What a gate is measured on and by: the images, their labels and the metric."""

import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from parity.accuracy.bootstrap import draw_weights
from parity.accuracy.choice import metric_for
from parity.accuracy.metric import Predictions, Scores
from parity.core import cache
from parity.core.case import QUANTISED
from parity.core.devices import cores, gpu_name
from parity.core.errors import InputError, unknown
from parity.core.words import plural
from parity.execute.plan import CANDIDATES, DUMPS, TargetPlan
from parity.io.calibration_cache import is_cache
from parity.io.labels import Labels
from parity.io.samples import Samples
from parity.io.text import is_yaml
from parity.models.inputs import calibration_samples
from parity.models.reference import Reference


class GateData:
    """Shared by the targets of one run."""

    def __init__(self, reference: Reference) -> None:
        self.metric = metric_for(reference.pipeline, reference.case)
        self.reference, self.case = reference, reference.case
        self.evaluated = reference.variant(case=self.metric.evaluation_case())
        """The reference with the conventions under which accuracy is measured."""
        self._scores: dict[tuple[str, ...], Scores] = {}

    @classmethod
    def of(cls, reference: Reference) -> "GateData":
        if "_gate" not in vars(reference):
            vars(reference)["_gate"] = cls(reference)
        return vars(reference)["_gate"]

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
            seen = family.find_samples(case.calibration) if case.calibration else None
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
        case = self.evaluated.case
        hashes["settings"] = cache.digest(case.imgsz, case.preprocess, case.decode, case.nms)
        return hashes | ({"weights": content} if (content := self.reference.weights.content) else {})

    @cached_property
    def key(self) -> str:
        """Changes whenever the reference's results on an image could. The user's own code may change unseen."""
        pipeline = self.evaluated.pipeline
        modules = {type(part).__module__ for part in (pipeline, self.metric, *pipeline.stages.values())}
        code = cache.code(*sorted(modules))
        readers = [cache.version(name) for name in ("opencv-python", "opencv-python-headless", "pillow")]
        model = self.reference.weights.key or uuid.uuid4()
        return cache.digest(model, pipeline.stages, self.evaluated.case.decode, readers, gpu_name(), code)

    def reference_scores(self, results: Mapping[str, Predictions]) -> Scores:
        assert self.labels
        if (names := tuple(results)) not in self._scores:
            scores = self.metric.score(results, self.labels, draw_weights(len(results)))
            self.require_fit(scores.headline)
            self._scores[names] = scores
        return self._scores[names]

    def require_fit(self, headline: float) -> None:
        """Against labels that the reference misses too, a dead target would lose nothing."""
        assert self.labels
        if headline <= self.metric.chance:
            raise InputError(
                f"{self.labels.source}: the reference's own {self.metric.figures[0]} is {headline:.4f}, so these "
                "labels cannot show a drop; check that they are of these images and of the model's classes"
            )


def digests(samples: Samples) -> dict[str, str]:
    with ThreadPoolExecutor(min(cores(), 4)) as pool:
        return dict(zip(samples.names, pool.map(cache.digest, samples.paths.values()), strict=True))
