"""From layers that are themselves wrong to findings."""

from collections import defaultdict

from parity.core.results import Finding, Layer
from parity.diagnose.layers.table import LayerTable
from parity.graph.model import FP16_MAX
from parity.graph.pairing import MOVEMENT, Pair, span_of
from parity.verdict.limits import finite_error

_LISTED = 3
"""More wrong layers than this with one cause are one fault, such as another checkpoint, and get one finding."""

_FIXES = {
    "weights": "Export again from the reference's checkpoint, and check any step that folds or edits weights.",
    "resize-mode": "Give the Resize node the reference's mode, or export again at opset 13 or later.",
    "train-mode": "Call model.eval() before exporting.",
    "fp16-overflow": "Keep this layer, and those after it until the values are small again, in FP32; or use BF16.",
    "unknown": "Compare this layer's dump with the reference's, and try running it in FP32.",
}


def layer_findings(target: str, table: LayerTable) -> list[Finding]:
    """In the order of the network."""
    order = {layer.tensor: index for index, layer in enumerate(table.layers)}
    by_cause: dict[str, list[tuple[int, Finding]]] = defaultdict(list)
    named = set()
    for layer in table.layers:
        if layer.wrong and (finding := _finding(target, table, layer, set(order))).layer not in named:
            named.add(finding.layer)  # A node that nothing pairs shows in each of its readers.
            by_cause[finding.cause].append((order[layer.tensor], finding))
    kept = []
    for found in by_cause.values():
        if len(found) > _LISTED:
            found[0][1].message += f"; it is the first of {len(found)} such layers"
            found[0][1].evidence["layers"] = [finding.layer for _, finding in found]
        kept += found[:1] if len(found) > _LISTED else found
    return [finding for _, finding in sorted(kept, key=lambda entry: entry[0])]


def added_findings(target: str, table: LayerTable, problem: str) -> list[Finding]:
    """For outputs that are wrong though no layer is: the first arithmetic after the reference's own last node."""
    if table.coverage.probing_moved_output:  # Then the layers that were read are not those that failed.
        return []
    ends = {spec.name for spec in table.reader.reference.graph.outputs}
    past = {pair.tensor for pair in table.pairs.values() if pair.reference in ends}
    for pair in table.pairs.values():
        if pair.reference is None and pair.sources and past.issuperset(pair.sources):
            if pair.op not in MOVEMENT:
                message = f"this {pair.op} changes what the reference gives as its output: {problem}"
                return [Finding(target=target, stage="engine", layer=pair.node, message=message, fix="Remove it.")]
            past.add(pair.tensor)
    return []


def _finding(target: str, table: LayerTable, layer: Layer, compared: set[str]) -> Finding:
    stats = layer.isolated or layer.accumulated
    assert stats is not None
    span = span_of(table.pairs, table.pairs[layer.tensor], compared)
    # Between two compared tensors, the fault is where the graph is written differently, if anywhere.
    rewritten = next((pair for pair in span if pair.difference and pair.difference.text), None)
    stranger = next((pair for pair in span if pair.reference is None), None)
    culprit = rewritten or stranger or span[-1]
    cause, error = "unknown", f"off by {_share(finite_error(stats))} given right inputs"
    if not layer.isolated:
        error = f"off by {_share(finite_error(stats))}"
    elif layer.limit and layer.limit < finite_error(stats):
        error += f", where {table.precision} explains {layer.limit:.2%}"
    if stats.actual_nonfinite:
        error = f"NaN or infinite in {stats.actual_nonfinite:,} places, from finite inputs"
    message = f"its output is {error}"
    if rewritten and rewritten.difference:
        cause, message = rewritten.difference.cause, f"{rewritten.difference.text}, and {message}"
    elif (
        stats.actual_nonfinite
        and table.reader.graph.precision in ("fp16", table.precision)
        and table.precision == "fp16"
    ):
        cause, message = "fp16-overflow", f"it overflows FP16, whose largest value is {FP16_MAX:,.0f}: {message}"
    elif len(span) > 1:
        message = (
            f"the output of {layer.name} is {error}; the {len(span)} nodes from {span[0].node} on were compared as one"
        )
    elif lacking := _lacking(table, culprit):
        message += f"; before it the reference has {lacking}, which has no twin here"
    return Finding(
        target=target,
        stage="engine",
        layer=culprit.node,
        module=table.reader.reference.module_pairs.owners.get(culprit.reference or "") or layer.module,
        cause=cause,
        message=message,
        fix=_FIXES[cause],
        emulated=table.reader.engine.emulated,
        evidence={
            "seen_at": layer.name,
            "error": finite_error(stats),
            "limit": layer.limit,
            "image": stats.worst_image,
        },
    )


def _lacking(table: LayerTable, pair: Pair) -> str | None:
    """A node that was left out, such as an activation, shows only in its reader."""
    graph, paired = table.reader.reference.graph, set(table.reader.names.values())
    twin = graph.producer.get(pair.reference or "")
    inputs = (name for name in (twin.input if twin else ()) if name in graph.activations and name not in paired)
    return next((graph.producer[name].name for name in inputs if name in graph.producer), None)


def _share(error: float) -> str:
    return f"{error:.2%}" if error < 10 else f"{error:.2g} times the signal"
