"""FP16 overflow, which the reference's own values predict."""

from collections.abc import Sequence

import torch
from torch import Tensor

from parity.diagnose.infer.faults import fixed
from parity.diagnose.infer.network import Network
from parity.diagnose.infer.observed import Observed
from parity.diagnose.infer.trials import Suspect
from parity.graph.model import FP16_MAX
from parity.graph.replay import Function
from parity.graph.replay.numbers import as_tensor


def overflow(network: Network, observations: Sequence[Observed]) -> Suspect | None:
    """Infinity wherever the reference passes FP16's largest value, if it does. The first such node is named."""
    peaks: dict[str, float] = {}

    def visit(name: str, x: Tensor) -> None:
        # An attention mask's lowest value is meant to act as infinity.
        if x.is_floating_point() and x.numel() and FP16_MAX < (peak := float(x.abs().max())) < 1e30:
            node = network.graph.producer[name].name
            peaks[node] = max(peak, peaks.get(node, 0))

    for seen in observations:
        network.run(network.inputs(seen.feeds), visit=visit)
    nodes = [name for name, step in network.replay.steps.items() if name in peaks and len(step.outputs) == 1]
    if not nodes:
        return None

    def overflowing(function: Function) -> Function:
        return lambda *given: torch.where((x := function(*given)).abs() > FP16_MAX, x * torch.inf, x)

    patches = {name: overflowing(network.replay.steps[name].function) for name in nodes}
    words = f"its output reaches {peaks[nodes[0]]:,.0f} in the reference, and FP16 ends at {FP16_MAX:,.0f}"
    fix = "Keep this node in FP32, with those after it up to where the values are small again; or use BF16."
    return fixed("fp16-overflow", "overflow", nodes, patches, words, fix)


def nonfinite_overlap(network: Network, observations: Sequence[Observed], suspect: Suspect) -> float:
    """Of the output values that are NaN or infinite in the engine or with the suspect, the share that are in both."""
    both = either = 0
    for seen in observations:
        outputs = network.run(network.inputs(seen.feeds), suspect.patches(0))
        for own, given in zip(outputs, map(as_tensor, seen.outputs.values()), strict=True):
            if own.shape == given.shape:
                one, other = ~own.isfinite().cpu(), ~given.isfinite()
                both, either = both + int((one & other).sum()), either + int((one | other).sum())
    return both / max(either, 1)
