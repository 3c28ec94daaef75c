"""From layers that are themselves wrong to findings."""

from collections import defaultdict
from collections.abc import Container

from parity.core.results import Finding, Layer
from parity.diagnose.layers.table import LayerTable
from parity.graph.changes import Change, Changes
from parity.graph.model import FP16_MAX
from parity.graph.pairing import MOVEMENT, span_of
from parity.verdict.limits import finite_error

_LISTED = 3
"""More wrong layers than this with one cause are one fault, such as another checkpoint, and get one finding."""

_FIXES = {
    "weights": "Export again from the reference's checkpoint, and check any step that folds or edits weights.",
    "resize-mode": "Give the Resize node the reference's mode, or export again at opset 13 or later.",
    "train-mode": "Call model.eval() before exporting.",
    "fp16-overflow": "Keep this layer, and those after it until the values are small again, in FP32; or use BF16.",
    "changed-attribute": "Give this node the reference's value. Check the configuration that it was exported with.",
    "changed-constant": "Give this node the reference's constant. Check the configuration that it was exported with.",
    "changed-operator": "Use the reference's operator here. Check the exporter's and the optimiser's approximations.",
    "changed-input": "Connect this node's inputs as the reference does.",
    "missing-node": "Export again with all the model's inputs, and check any step that removes or fuses nodes.",
    "added-node": "Remove this node, or add the same step to the reference.",
    "unknown": "Compare this layer's dump with the reference's.",
}


def layer_findings(target: str, table: LayerTable) -> list[Finding]:
    """In the order of the network."""
    order = {layer.tensor: index for index, layer in enumerate(table.layers)}
    by_cause: dict[str, list[tuple[int, Finding]]] = defaultdict(list)
    named: set[str | None] = set()
    if not (wrong := [layer for layer in table.layers if layer.wrong]):
        return []
    changes = Changes(table.reader.reference.graph, table.reader.graph, {table.pairs[t].reference for t in order})
    for layer in wrong:
        if (finding := _finding(target, table, layer, order, changes)).layer not in named:
            named.add(finding.layer)  # A node that nothing pairs shows in each of its readers.
            by_cause[finding.cause].append((order[layer.tensor], finding))
    kept = []
    for found in by_cause.values():
        if len(found) > _LISTED:
            found[0][1].message += f". It is the first of {len(found)} layers with this cause"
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
                cause, fix = "added-node", _FIXES["added-node"]
                return [Finding(target=target, stage="engine", layer=pair.node, cause=cause, message=message, fix=fix)]
            past.add(pair.tensor)
    return []


def _finding(target: str, table: LayerTable, layer: Layer, compared: Container[str], changes: Changes) -> Finding:
    stats = layer.isolated or layer.accumulated
    assert stats is not None
    span = span_of(table.pairs, table.pairs[layer.tensor], compared)
    # Between two compared tensors, the fault is where the graph is written differently, if anywhere.
    # Beside nodes that the reference lacks, a cast or a reshape may differ only to serve those.
    alike = all(pair.reference for pair in span)
    telling = [pair for pair in span if pair.op != "Cast" and (alike or pair.op not in MOVEMENT)]
    rewritten = next((pair for pair in telling if pair.difference and pair.difference.text), None)
    suspect = next((pair for pair in span if pair.reference is None and pair.op != "Cast"), span[-1])
    overflows = stats.actual_nonfinite and table.reader.graph.precision == table.precision == "fp16"
    if rewritten and rewritten.difference:
        change = Change(rewritten.difference.cause, rewritten.node, rewritten.reference, rewritten.difference.text)
    elif overflows:
        text = f"it overflows FP16, whose largest value is {FP16_MAX:,.0f}"
        change = Change("fp16-overflow", suspect.node, suspect.reference, text)
    else:
        text = f"the {len(span)} nodes from {span[0].node} on could only be compared as one" if span[1:] else ""
        change = changes.within(span) or Change("unknown", suspect.node, suspect.reference, text)
    whose = "its output" if change.layer == layer.name else f"the output of {layer.name}"
    effect = f"{whose} is {_error(table, layer)}"
    fix = _FIXES[change.cause]
    if change.cause == "unknown" and table.precision != "fp32":
        fix += " Try running it in FP32."
    return Finding(
        target=target,
        stage="engine",
        layer=change.layer,
        module=_module(table, change) or layer.module,
        cause=change.cause,
        message=f"{change.text}. {effect[0].upper()}{effect[1:]}" if change.text else effect,
        fix=fix,
        emulated=table.reader.engine.emulated,
        evidence={
            "seen_at": layer.name,
            "error": finite_error(stats),
            "limit": layer.limit,
            "image": stats.worst_image,
        },
    )


def _module(table: LayerTable, change: Change) -> str | None:
    """A module that ends in an activation owns its tensors too, but the exporter's name tells the inner one."""
    reference = table.reader.reference
    if not (owner := reference.module_pairs.owners.get(change.reference or "")):
        return module_in_name(change.layer)
    inner = module_in_name(reference.graph.producer[str(change.reference)].name) or ""
    return inner if inner.startswith(f"{owner}.") else owner


def _error(table: LayerTable, layer: Layer) -> str:
    stats = layer.isolated or layer.accumulated
    if stats and stats.actual_nonfinite:
        return f"NaN or infinite in {stats.actual_nonfinite:,} places, although its inputs are finite"
    text = f"off by {_share(finite_error(stats))}"
    if layer.isolated and layer.limit and layer.limit < finite_error(stats):
        return f"{text} on correct inputs, and the limit for {table.precision} is {_share(layer.limit)}"
    return f"{text} on correct inputs" if layer.isolated else text


def module_in_name(node: str) -> str | None:
    """The module in a name that PyTorch's exporter gave, as `layer1.0.conv1` in `/layer1/layer1.0/conv1/Conv`."""
    parts = node.split("/")[1:-1] if node.startswith("/") else []
    own = [part for part, inner in zip(parts, [*parts[1:], ""], strict=False) if not inner.startswith(f"{part}.")]
    return ".".join(own) or None


def _share(error: float) -> str:
    if error < 1e-4:
        return f"{100 * error:.2g}%"
    return f"{error:.2%}" if error < 10 else f"{error:.2g} times the signal"
