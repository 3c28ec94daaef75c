"""One way to read a deployment's outputs, and the sample on which the ways are tried."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from parity.core.detections import SCORE
from parity.core.tensors import DeviceArray, Sample, Tensors, Trace, first
from parity.models.reference import Reference

EXACT = 0.02
"""A reading with a smaller error is right: no other convention comes as close."""

_TRIED_SAMPLES = 4


class Reading(ABC):
    stage = "engine"
    """The stage whose output it gives."""
    plain = False
    """It only names the outputs and lays them out as their shapes declare."""
    converts = False
    """Some values are written in another convention than the reference's."""
    error = 0.0
    """How far it is from the reference on the probe, as `mismatch` counts."""
    words: Sequence[str] = ()
    """What it found, in clauses."""
    unused: Sequence[str] = ()
    """The deployment's outputs that it does not read."""
    missing: Sequence[str] = ()
    """The reference's outputs that it does not give."""

    @abstractmethod
    def __call__(self, outputs: Mapping[str, DeviceArray], slot: int) -> dict[str, DeviceArray]: ...

    def comparable(self, wanted: Tensors, got: Tensors | None) -> Tensors:
        """The reference's outputs, less what the deployment does not tell."""
        return wanted


@dataclass(frozen=True)
class Probe:
    """A sample, and what the reference makes of it."""

    sample: Sample
    trace: Trace

    @property
    def feeds(self) -> Tensors:
        return next(iter(self.trace.values()))

    @property
    def outputs(self) -> Tensors:
        return self.trace["engine"]

    @classmethod
    def surest(cls, reference: Reference) -> "Probe":
        """Of the first few samples, the one with the best detection. An NMS inside may keep nothing of the others."""
        probes = (cls(sample, reference.trace(sample)) for sample in reference.samples[: 4 * _TRIED_SAMPLES])
        return max(probes, key=lambda probe: first(probe.trace["nms"])[:, SCORE].max(initial=0))

    @classmethod
    def of(cls, reference: Reference) -> "Probe":
        """The first sample that can tell conventions apart: one in colour, on which the reference finds something."""
        tried = []
        for index in range(min(len(reference.samples), _TRIED_SAMPLES)):
            sample = reference.samples[index]
            probe = cls(sample, trace := reference.trace(sample))
            coloured = not sample.image.size or bool(np.ptp(sample.image[::16, ::16], axis=2).any())
            tried.append((min(reference.pipeline.agreement(trace, trace).weight, 0.8), coloured, probe))
            if tried[-1][:2] == (0.8, True):
                break
        return max(tried, key=lambda entry: entry[:2])[2]
