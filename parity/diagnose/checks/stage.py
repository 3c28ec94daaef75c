"""Judging one stage of one target over all the images."""

from parity.compare.stats import CpuMeter
from parity.core.evidence import InputPair
from parity.core.tensors import Sample, Tensors, Trace, first
from parity.core.words import plural
from parity.measure.evidence.inputs import MOST_INPUTS, input_pair
from parity.measure.evidence.pictures import Worst
from parity.stages.base import Comparison, Pipeline, Stage
from parity.stages.preprocess import Preprocess
from parity.verdict.evidence import StageEvidence


class StageCheck:
    def __init__(self, pipeline: Pipeline, stage: Stage) -> None:
        self.pipeline, self.stage = pipeline, stage
        self.failed: list[str] = []
        """The images on which it is wrong."""
        self._meter = CpuMeter()
        self._worst: tuple[str, Comparison] | None = None
        self._images = 0
        self._overall: str | None = None
        self._inputs = Worst[InputPair](MOST_INPUTS)

    def add(self, sample: Sample, given: Trace, expected: Tensors, actual: Tensors) -> Comparison:
        """`expected` and `actual` are the stage's outputs for the same earlier outputs, `given`."""
        comparison = self.compare(sample, given, expected, actual)
        for part, (wanted, got) in comparison.pairs.items():
            self._meter.add(part, wanted, got)
        self._meter.finish_image(sample.name)
        self._images += 1
        if comparison.problem:
            self.failed.append(sample.name)
            if isinstance(self.stage, Preprocess):
                shown = self.stage.settings, sample.name, comparison.problem, first(expected), first(actual)
                self._inputs.offer(comparison.severity, lambda: input_pair(*shown))
        if not comparison.empty and (self._worst is None or _rank(comparison) > _rank(self._worst[1])):
            self._worst = sample.name, comparison
        return comparison

    def compare(self, sample: Sample, given: Trace, expected: Tensors, actual: Tensors) -> Comparison:
        return self.stage.compare(expected, actual, sample, given)

    def fail(self, images: list[str], problem: str) -> None:
        """For what only these images together show."""
        self.failed, self._overall = list(dict.fromkeys([*self.failed, *images])), problem

    def result(self) -> StageEvidence:
        if self._worst is None:
            summary = f"no {self.pipeline.unit} on either side, so nothing was compared"
        elif self._overall:
            summary = self._overall
        elif self.failed:
            name, worst = self._worst
            summary = f"wrong on {len(self.failed)} of {self._images} images; on {name}: {worst.problem}"
        else:
            summary = f"right on {plural(self._images, 'image')}; on {self._worst[0]}: {self._worst[1].summary}"
        return StageEvidence(
            name=self.stage.name,
            summary=summary,
            problem=summary if self.failed and self._worst else "",
            empty=self._worst is None,
            isolated=self._meter.totals(),
            inputs=self._inputs.items,
        )


def _rank(comparison: Comparison) -> tuple[bool, float]:
    return comparison.problem is not None, comparison.severity
