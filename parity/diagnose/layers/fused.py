"""Saying where the reference's layers went, in a graph whose optimiser has fused them."""

from collections import Counter

from parity.core.words import plural, some
from parity.diagnose.layers.table import LayerTable
from parity.graph.model import STANDARD_DOMAINS


def fusion_notes(table: LayerTable) -> list[str]:
    graph, compared = table.reader.graph, {layer.name for layer in table.layers}
    own = [node for node in graph.nodes if node.domain not in STANDARD_DOMAINS and node.name in compared]
    if not own:
        return []
    kinds = some([f"{count} {op}" for op, count in Counter(node.op_type for node in own).most_common()], 6)
    note = f"its fused nodes ({kinds}) were compared at their outputs, each for several of the reference's layers"
    paired = {pair.node for pair in table.pairs.values() if pair.reference and pair.node in compared}
    left = Counter(
        f"further outputs of {pair.op}" if pair.node in paired else pair.op
        for pair in table.pairs.values()
        if pair.node not in compared or pair.reference is None
    )
    if left:
        note += f". The reference has nothing to compare with {plural(left.total(), 'tensor')}: {some(list(left), 5)}"
    return [note]
