"""What a precision costs a sound deployment: run the reference with that rounding and see."""

from collections.abc import Callable

from parity.core.case import QUANTISED, Precision
from parity.core.devices import best_device
from parity.core.tensors import Tensors, to_numpy
from parity.graph.session import Session
from parity.models.reference import Reference


def emulation(reference: Reference, precision: Precision) -> Callable[[Tensors], Tensors]:
    """The float graph, run as a sound deployment at `precision` would."""
    if precision in QUANTISED:
        return Session(reference.converted(precision, "minmax"), literal=precision == "fp8").run
    from parity.graph.replay.healthy import HealthyReplay

    replay = HealthyReplay(reference.graph, best_device(), precision)
    return lambda feeds: {name: to_numpy(tensor) for name, tensor in replay.run(feeds).items()}
