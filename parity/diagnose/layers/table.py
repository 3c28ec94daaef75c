"""The layer table: each layer's accumulated and isolated error over the images."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parity.backends.base import Engine, LayerInfo
from parity.core.case import QUANTISED, Precision
from parity.core.progress import track
from parity.core.results import Coverage, Finding, Layer, Target
from parity.core.stats import Meter, Stats
from parity.core.tensors import DeviceArray, Tensors, to_numpy
from parity.diagnose.dumper import Dumper
from parity.execute.subject import RuntimeSubject
from parity.graph.model import WEIGHTED
from parity.graph.pairing import Pair
from parity.measure.evidence.layers import worst_others
from parity.measure.layers.bias_shifts import BiasShifts
from parity.measure.layers.by_value import PairedByValue
from parity.measure.layers.reader import LayerReader, LayerTensors
from parity.measure.layers.shortfall import shortfall
from parity.models.adapter import Adapter
from parity.models.reference import Reference
from parity.verdict import limits
from parity.verdict.layers import LayerJudge

_DUMPED_LAYERS = 10
_EXACT_ERROR = 2e-5
"""True FP32 stays far below this relative error, and TF32 above it."""


@dataclass
class LayerTable:
    reader: LayerReader
    layers: list[Layer]
    pairs: dict[str, Pair]
    """Every pair, compared or not, by the target's tensor."""
    coverage: Coverage
    precision: Precision
    """What the layers were judged as."""
    shifts: BiasShifts


def layered(subject: RuntimeSubject) -> Engine:
    """Its engine, with a graph that names its layers."""
    engine = subject.engine
    return engine if engine.graph is not None else PairedByValue(engine, subject.reference, subject.adapter)


def compare_layers(
    reference: Reference,
    engine: Engine,
    isolate: bool = True,
    adapter: Adapter | None = None,
    watch: Callable[[str, Tensors, Tensors, Tensors], object] | None = None,
) -> LayerTable:
    """`watch` gets each input's name and feeds, then the outputs of the reference and of the probed target."""
    reader = LayerReader(reference, engine, isolate, adapter)
    adapter = reader.adapter
    accumulated, isolated = reader.meter(), reader.meter()
    judge = LayerJudge(reader, engine.precision)

    def measure(feeds: Tensors) -> tuple[Meter, Meter, Tensors, LayerTensors, LayerTensors]:
        summed, alone = accumulated.fork(), isolated.fork()

        def see(name: str, exact: DeviceArray, seen: DeviceArray) -> None:
            summed.add(name, exact, seen)
            if engine.precision in QUANTISED:
                judge.shifts.add(name, exact, seen)

        return summed, alone, feeds, *reader.read(feeds, see, alone if isolate else None)

    first: tuple[dict[str, Stats], Tensors, Tensors] | None = None
    images = zip(track("comparing layers", reference.samples.names), reader.each(measure), strict=True)
    for image, (summed, alone, feeds, wanted, probed) in images:
        summed.finish_image(image)
        alone.finish_image(image)
        sides = _copied(wanted), _copied(adapter.outputs(probed, 0, feeds))
        sides = adapter.comparable(*sides), sides[1]
        if watch:
            watch(image, feeds, *sides)
        if isolate and first is None:
            first = isolated.totals(), *sides

    moved = False
    if first:
        feeds = reference.feeds(reference.samples[0])
        judge.learn(feeds, first[0])
        moved = adapter.stage == "engine" and _probing_moved(reference, engine, adapter, feeds, *first[1:])
    layers = _rows(reader, accumulated.totals(), isolated.totals(), judge)
    compared = {layer.tensor for layer in layers}
    modules = reference.module_pairs
    coverage = Coverage(
        tensors=len(reader.pairs),
        compared=len(layers),
        unmatched=list(dict.fromkeys(pair.node for pair in reader.pairs if pair.tensor not in compared)),
        module_calls=modules.leaf_calls,
        paired_calls=modules.leaf_calls - len(modules.unpaired),
        probing_moved_output=moved,
    )
    pairs = {pair.tensor: pair for pair in reader.pairs}
    return LayerTable(reader, layers, pairs, coverage, judge.precision, judge.shifts)


def record_layers(
    table: LayerTable, findings: list[Finding], target: Target, dumper: Dumper, more: bool = True
) -> None:
    """Put the table in `target`, and dump the layers that the findings name; with `more`, look at the next worst."""
    target.layers, target.coverage, reader = table.layers, table.coverage, table.reader
    if note := shortfall(reader.reference.graph, reader.graph, reader.pairs, {layer.tensor for layer in table.layers}):
        target.notes.append(note)
    named = {finding.layer for finding in findings}
    suspects = sorted((x for x in table.layers if x.wrong or x.name in named), key=lambda x: x.name not in named)
    suspects = suspects[:_DUMPED_LAYERS]
    others = worst_others(table.layers, suspects) if more else []
    dumper.layers(target.name, table.reader, table.layers, suspects, others, failing=bool(findings))
    for layer in table.layers:
        for stats in (layer.accumulated, layer.isolated):
            if stats and layer.name not in named:
                stats.channel_errors = []  # Most of a results file otherwise.


def inspected_layers(reference: Reference, engine: Engine) -> list[Layer]:
    """What a finished engine tells of its layers. Their tensors cannot be read, so nothing is measured."""
    layers = []
    for name, ran in engine.layer_info().items():
        layer = Layer(name=name, precision=ran.precision, fused=ran.fused)
        if node := reference.graph.by_name.get(name):
            layer.op, layer.module = node.op_type, reference.module_pairs.owners.get(node.output[0]) or None
        layers.append(layer)
    return layers


def _copied(tensors: LayerTensors) -> Tensors:
    return {name: to_numpy(tensor).copy() for name, tensor in tensors.items()}


def _probing_moved(
    reference: Reference, engine: Engine, adapter: Adapter, feeds: Tensors, wanted: Tensors, probed: Tensors
) -> bool:
    """Whether the probed and the untouched model differ by more than two draws of the same noise would."""
    untouched = adapter.outputs(engine.run(adapter.inputs([feeds])), 0, feeds)
    untouched, probed = (reference.pipeline.aligned(wanted, side) for side in (untouched, probed))
    sides = (reference.pipeline.parts(side).values() for side in (wanted, untouched, probed))
    for exact, plain, exposed in ((part.astype(np.float64) for part in three) for three in zip(*sides, strict=True)):
        noise = min(float(np.linalg.norm(side - exact)) for side in (plain, exposed))
        allowed = limits.MARGIN * noise + limits.FLOOR["fp32"] * np.linalg.norm(exact)
        if np.linalg.norm(plain - exposed) > allowed:
            return True
    return False


def _rows(
    reader: LayerReader, accumulated: dict[str, Stats], isolated: dict[str, Stats], judge: LayerJudge
) -> list[Layer]:
    owners, info = reader.reference.module_pairs.owners, reader.engine.layer_info()
    usual = LayerInfo(None if judge.precision in QUANTISED else judge.precision)
    nearest: dict[str, list[str]] = {}
    layers = []
    for pair in reader.pairs:
        feeding = list(dict.fromkeys(name for source in pair.sources for name in nearest.get(source, ())))
        name = pair.reference or ""
        nearest[pair.tensor] = [pair.node] if name in accumulated else feeding
        if name in accumulated:
            alone, ran = isolated.get(name), info.get(pair.node, usual)
            rounded = limits.finite_error(alone) > _EXACT_ERROR and pair.op in WEIGHTED
            if (ran.precision, judge.precision) == ("fp32", "tf32") and rounded:  # Its tensors' types cannot show TF32.
                ran = LayerInfo("tf32", ran.fused)
            layers.append(
                Layer(
                    name=pair.node,
                    op=pair.op,
                    tensor=pair.tensor,
                    module=owners.get(name) or None,
                    inputs=feeding,
                    precision=ran.precision,
                    fused=ran.fused,
                    accumulated=accumulated[name],
                    isolated=alone,
                    limit=judge.limit(name, alone) if alone else None,
                    wrong=judge.is_wrong(pair, accumulated[name], alone),
                )
            )
    return layers
