"""Accuracy outside a gate: of any network, on a few labelled images."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from parity.accuracy.metric import Predictions
from parity.commands.gate.data import GateData
from parity.core.progress import track
from parity.core.tensors import Tensors
from parity.io.samples import Samples
from parity.io.text import is_yaml
from parity.models.reference import Reference

Network: TypeAlias = Callable[[Tensors], Tensors]


def score(
    reference: Reference, samples: Samples, networks: Mapping[str, Network | None]
) -> tuple[str, dict[str, float]] | None:
    """The headline figure's name, and its value for each network between the reference's stages.

    `None` stands for the reference's own network. There is no result unless the images have labels.
    """
    case = reference.case
    if not (case.labels or case.images is None or is_yaml(case.images)):
        return None
    data = GateData(reference.variant(samples=samples))
    if not data.labels:
        return None
    pipeline = data.evaluated.pipeline
    results: dict[str, dict[str, Predictions]] = {name: {} for name in networks}
    for sample in track("scoring", data.samples):
        feeds = reference.feeds(sample)
        for name, network in networks.items():
            with np.errstate(all="ignore"):
                trace = pipeline.trace(sample, feeds, (network or reference.outputs)(feeds))
                results[name][sample.name] = data.metric.keep(sample, trace)
    values = {name: data.metric.score(kept, data.labels).headline for name, kept in results.items()}
    for name, network in networks.items():
        if network is None:
            data.require_fit(values[name])
    return data.metric.figures[0], values
