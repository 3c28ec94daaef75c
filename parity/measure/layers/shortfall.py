"""Why only a small share of a deployment's layers was compared."""

from collections import Counter
from collections.abc import Container, Sequence

from parity.core.words import some
from parity.graph.model import STANDARD_DOMAINS, Graph
from parity.graph.pairing import Pair
from parity.graph.tail import learns, tail_of

_ENOUGH = 0.5


def shortfall(reference: Graph, graph: Graph, pairs: Sequence[Pair], compared: Container[str]) -> str:
    """A sentence, or nothing if most were compared. `compared` holds the tensors of `graph` that were measured."""
    # What follows the last learned layers, such as NMS, is judged by the outputs.
    after = {name for name in tail_of(graph) if not learns(graph, graph.producer[name])}
    body = [pair for pair in pairs if pair.made not in after] or list(pairs)
    left = [pair for pair in body if pair.tensor not in compared]
    layers, done = sum(learns(reference, node) for node in reference.nodes), len(body) - len(left)
    if done >= _ENOUGH * max(len(body), layers):
        return ""
    unpaired = [pair for pair in left if pair.reference is None]
    own = [pair for pair in unpaired if (node := graph.by_name.get(pair.node)) and node.domain not in STANDARD_DOMAINS]
    reasons = []
    if hidden := len(left) - len(unpaired):
        reasons.append(f"the runtime does not show {hidden:,}, or shows them in another layout or type")
    if own:
        reasons.append(f"{len(own):,} come from a runtime's own operators ({_kinds(own)}), which the reference lacks")
    if others := [pair for pair in unpaired if pair not in own]:
        reasons.append(
            f"{len(others):,} ({_kinds(others)}), from {others[0].node} on, match none of the reference's "
            "in operator, weights or values"
        )
    why = "; ".join(reasons) or f"it has far fewer nodes than the reference, which has {layers:,} learned layers"
    return f"only {done:,} of its {len(body):,} tensors were compared, so the verdict rests on its outputs: {why}"


def _kinds(pairs: Sequence[Pair]) -> str:
    return some([op for op, _ in Counter(pair.op for pair in pairs).most_common()])
