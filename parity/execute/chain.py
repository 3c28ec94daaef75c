"""The one loop that takes an input through a pipeline's stages."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from parity.core.tensors import Sample, StageFunction, Tensors, Trace
from parity.execute.network import EngineStage
from parity.stages.base import Pipeline


@dataclass(frozen=True, eq=False)
class Route:
    """A pipeline in which some stages are a target's own. The others are the reference's."""

    pipeline: Pipeline
    own: Mapping[str, StageFunction] = field(default_factory=dict)
    concurrent: bool = True
    """Several threads may run its own stages at once. An `EngineStage` says that for itself."""
    narrow: Callable[[Tensors], Tensors] | None = None
    """Takes out of the reference network's outputs what a deployment does not give."""

    @property
    def engine(self) -> EngineStage | None:
        return next((stage for stage in self.own.values() if isinstance(stage, EngineStage)), None)


class Chain:
    """One input on its way. Routes share whatever they have in common, so that each step is done once."""

    def __init__(self, sample: Sample, network: Callable[[Tensors], Tensors]) -> None:
        """`network` is the reference's."""
        self.sample, self._network = sample, network
        self._done: dict[Hashable, Tensors] = {}

    def trace(self, route: Route, until: str | None = None) -> Trace:
        trace: Trace = {}
        for name in route.pipeline.order:
            with np.errstate(all="ignore"):  # A broken model's outputs may be infinite.
                trace[name] = self._step(route, name, trace)
            if name != "engine" and isinstance(route.own.get(name), EngineStage) and len(trace[name]) > 1:
                trace |= self._parted(name, trace)
            if name == until:
                break
        return trace

    def feeds(self, route: Route) -> Tensors:
        first = route.pipeline.before.name
        return self.trace(route, first)[first]

    def supply(self, stage: EngineStage, feeds: Tensors, outputs: Tensors) -> None:
        """Outputs that were computed apart, as in a batch."""
        self._done[stage, id(feeds)] = outputs

    def _parted(self, name: str, trace: Trace) -> Trace:
        """An engine with NMS inside gives its rows, then the outputs that NMS does not touch, such as prototypes."""
        others = {key: array for key, array in trace[name].items() if key != name}
        return {
            "engine": self._once(("engine", id(trace[name])), lambda: trace["engine"] | others),
            name: self._once((name, id(trace[name])), lambda: {name: trace[name][name]}),
        }

    def _step(self, route: Route, name: str, trace: Trace) -> Tensors:
        own, feeds = route.own.get(name), trace.get(route.pipeline.before.name, {})
        if isinstance(own, EngineStage):
            return self._once((own, id(feeds)), lambda: own(self.sample, trace))
        if own is None and name == "engine":
            outputs, narrow = self._once((name, id(feeds)), lambda: self._network(feeds)), route.narrow
            return self._once((narrow, id(outputs)), lambda: narrow(outputs)) if narrow else outputs
        run = own or route.pipeline.stages[name].reference
        key = own or repr(route.pipeline.stages[name]), *(id(trace[x]) for x in route.pipeline.reads(name))
        return self._once(key, lambda: run(self.sample, trace))

    def _once(self, key: Hashable, run: Callable[[], Tensors]) -> Tensors:
        if key not in self._done:
            self._done[key] = run()
        return self._done[key]
