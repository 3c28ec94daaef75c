"""Finding attention masks, whose huge negative values only have to stay very low."""

from parity.graph.model import FP16_MAX, Graph

_CARRIERS = frozenset({"Add", "Cast", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze", "Where"})


def masked_scores(graph: Graph) -> set[str]:
    """The tensors that carry a constant below FP16's range, and that nothing but a softmax finally reads."""
    for_softmax: set[str] = set()
    for node in reversed(graph.nodes):
        for name in node.output:
            readers = [reader for reader in graph.consumers.get(name, ()) if reader.op_type != "Shape"]
            passed_on = (
                r.op_type == "Softmax" or (r.op_type in _CARRIERS and r.output[0] in for_softmax) for r in readers
            )
            if readers and all(passed_on):
                for_softmax.add(name)
    masked: set[str] = set()
    for node in graph.nodes:
        if node.output[0] in for_softmax and node.op_type in _CARRIERS | {"Mul"}:
            constants = (value for name in node.input if (value := graph.constant(name)) is not None)
            low = any(value.dtype.kind == "f" and value.min(initial=0) < -FP16_MAX for value in constants)
            if low or not masked.isdisjoint(node.input):
                masked.add(node.output[0])
    return masked
