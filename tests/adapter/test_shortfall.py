from msgspec.structs import replace

from parity.measure.layers.reader import pair_with_reference
from parity.measure.layers.shortfall import shortfall
from parity.models.job import Job
from parity.models.reference import Reference


def test_a_small_share_of_layers_gets_its_reasons():
    reference = Reference(Job.of(limit=1))
    graph = reference.graph
    pairs = pair_with_reference(reference, graph)
    assert not shortfall(graph, graph, pairs, {pair.tensor for pair in pairs})
    pairs[20:] = [replace(pair, reference=None) for pair in pairs[20:]]
    sentence = shortfall(graph, graph, pairs, {pair.tensor for pair in pairs[:9]})
    assert "only 9 of its" in sentence
    assert "the runtime does not show 11" in sentence
    assert f"from {pairs[20].node} on" in sentence
