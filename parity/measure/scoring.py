"""Accuracy outside a gate: of any network, on a few labelled images."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from parity.accuracy.label_fit import require_fit
from parity.core.progress import track
from parity.core.tensors import Tensors
from parity.execute.chain import Route
from parity.execute.executor import Executor, Work
from parity.io.samples import Samples
from parity.io.text import is_yaml
from parity.measure.dataset import DataSet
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
    data = DataSet(reference.variant(samples=samples))
    if not (labels := data.labels):
        return None
    metric, names = data.metric, data.samples.names
    pipeline = reference.variant(case=metric.evaluation_case()).pipeline

    def route(network: Network | None) -> Route:
        if network is None:
            return Route(pipeline)
        return Route(pipeline, {"engine": lambda _, trace: network(trace[pipeline.before.name])}, concurrent=False)

    routes = list(map(route, networks.values()))
    work = (Work(name, routes) for name in track("scoring", names))
    kept = Executor(data.reference).run(work, routes, lambda sample, traces: [metric.keep(sample, x) for x in traces])
    values = {}
    for (name, network), column in zip(networks.items(), zip(*kept, strict=True), strict=True):
        scores = metric.score(predictions := dict(zip(names, column, strict=True)), labels)
        if network is None:
            require_fit(metric, labels, predictions, scores)
        values[name] = scores.headline
    return metric.figures[0], values
