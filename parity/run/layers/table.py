"""The layer table: accumulated and isolated error, and which layers are themselves wrong."""

from dataclasses import dataclass

import numpy as np

from parity.backends.base import Engine, LayerInfo
from parity.core.case import QUANTISED, Precision
from parity.core.progress import track
from parity.core.results import Coverage, Layer
from parity.core.stats import Stats
from parity.core.tensors import DeviceArray, Tensors, to_numpy
from parity.graph.attention import masked_scores
from parity.graph.model import WEIGHTED
from parity.graph.pairing import Pair, span_of
from parity.run import limits
from parity.run.binding import bind_inputs, bind_outputs
from parity.run.layers.bias_shifts import BiasShifts
from parity.run.layers.reader import LayerReader
from parity.run.reference.model import Reference

_MASK = 1e30
"""Attention masks hold the lowest float32 on purpose; in a half type that is minus infinity, which does as well."""

_EXACT_ERROR = 2e-5
"""True FP32 stays far below this relative error, and TF32 above it."""

_REWRITTEN_ERROR, _REWRITTEN_WEIGHTED_ERROR = 0.01, 0.1
"""In a quantised graph, what nodes that are written differently may be off by with their activations left in float.
Weights may have been clipped, and a bias that is added apart may have been corrected."""


@dataclass
class LayerTable:
    reader: LayerReader
    layers: list[Layer]
    pairs: dict[str, Pair]
    """Every pair, compared or not, by the target's tensor."""
    coverage: Coverage
    parts: dict[str, Stats]
    """The probed model's outputs."""
    precision: Precision
    """What the layers were judged as."""
    shifts: BiasShifts


def compare_layers(reference: Reference, engine: Engine, isolate: bool = True) -> LayerTable:
    reader = LayerReader(reference, engine, isolate)
    accumulated, isolated, outputs = reader.meter(), reader.meter(), reader.meter()
    judge = _Judge(reader, engine.precision)
    moved = False

    def see(name: str, exact: DeviceArray, seen: DeviceArray) -> None:
        accumulated.add(name, exact, seen)
        if engine.precision in QUANTISED:
            judge.shifts.add(name, exact, seen)

    images = zip(track("comparing layers", reference.samples.names), reader.each_feeds(), strict=True)
    for index, (image, feeds) in enumerate(images):
        wanted, probed = reader.read(feeds, see, isolated if isolate else None)
        accumulated.finish_image(image)
        got = bind_outputs(reference, probed)
        reference.pipeline.measure(outputs, wanted, got, image)
        if isolate:
            isolated.finish_image(image)
            if index == 0:
                moved = _probing_moved(reference, engine, feeds, wanted, got)
                judge.learn(feeds, isolated.totals())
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
    return LayerTable(reader, layers, pairs, coverage, outputs.totals(), judge.precision, judge.shifts)


def inspected_layers(reference: Reference, engine: Engine) -> list[Layer]:
    """What a finished engine tells of its layers. Their tensors cannot be read, so nothing is measured."""
    layers = []
    for name, ran in engine.layer_info().items():
        layer = Layer(name=name, precision=ran.precision, fused=ran.fused)
        if node := reference.graph.by_name.get(name):
            layer.op, layer.module = node.op_type, reference.module_pairs.owners.get(node.output[0]) or None
        layers.append(layer)
    return layers


def _probing_moved(reference: Reference, engine: Engine, feeds: Tensors, wanted: Tensors, probed: Tensors) -> bool:
    """Whether the probed and the untouched model differ by more than two draws of the same noise would."""
    untouched = bind_outputs(reference, engine.run(bind_inputs(reference, engine.inputs, feeds)))
    sides = (reference.pipeline.parts(side).values() for side in (wanted, untouched, probed))
    for exact, plain, exposed in (
        (to_numpy(part).astype(np.float64) for part in three) for three in zip(*sides, strict=True)
    ):
        noise = min(float(np.linalg.norm(side - exact)) for side in (plain, exposed))
        allowed = 2 * noise + limits.FLOOR["fp32"] * np.linalg.norm(exact)
        if np.linalg.norm(plain - exposed) > allowed:
            return True
    return False


class _Judge:
    """Sets each layer's limit from a faultless emulation of the first image."""

    def __init__(self, reader: LayerReader, precision: Precision) -> None:
        self._reader, self.precision = reader, precision
        self._expected: dict[str, Stats] = {}
        self._masked = masked_scores(reader.reference.graph)
        self._first: dict[str, Stats] = {}
        self._miswritten: set[str] = set()
        self.shifts = BiasShifts(reader.pairs)

    def learn(self, feeds: Tensors, first: dict[str, Stats]) -> None:
        self._first = first
        # A layer that is written differently has a reason of its own to be off, and is no sign of TF32.
        rewritten = {pair.reference for pair in self._reader.pairs if pair.difference and pair.difference.text}
        beyond = sum(limits.finite_error(s) > self.limit(name, s) for name, s in first.items() if name not in rewritten)
        if self.precision == "fp32" and self._reader.engine.device != "cpu" and beyond > min(1, len(first) // 4):
            self.precision = "tf32"  # One layer among many is a fault; GPU runtimes use TF32 throughout or not at all.
        if self.precision != "fp32":
            self._expected = self._reader.emulated(feeds, first, self.precision)
        if self.precision in QUANTISED:
            self._find_miswritten(feeds)

    def _find_miswritten(self, feeds: Tensors) -> None:
        """The emulation ran the target's own graph, so it excuses what that graph has wrong."""
        reader, pairs = self._reader, {pair.tensor: pair for pair in self._reader.pairs}
        compared = {pair.tensor for pair in reader.pairs if pair.reference in self._first}
        if not (doubtful := [pairs[tensor] for tensor in compared if not pairs[tensor].proven]):
            return
        errors = reader.unrounded(feeds, self._first)
        for pair in doubtful:
            span = span_of(pairs, pair, compared)
            near = [*span, *(pairs[source] for source in pair.sources if pair.op == "Add" and pair.difference)]
            least = limits.FLOOR[self.precision] if pair.difference and pair.difference.text else _REWRITTEN_ERROR
            least = _REWRITTEN_WEIGHTED_ERROR if any(one.op in WEIGHTED for one in near) else least
            if limits.finite_error(errors.get(pair.reference or "")) > least + 2 * sum(one.coarseness for one in span):
                self._miswritten.add(pair.tensor)

    def limit(self, name: str, stats: Stats) -> float:
        return limits.relative_limit(stats, limits.finite_error(self._expected.get(name)), self.precision)

    def is_wrong(self, pair: Pair, accumulated: Stats, isolated: Stats | None) -> bool:
        stats = isolated or accumulated
        if stats.reference_peak > _MASK or (stats.reference_nonfinite and not isolated):
            return False
        # A product can make NaN of a mask's infinity; sums and choices cannot.
        if (
            self.precision == "fp16"
            and pair.reference in self._masked
            and not (pair.op == "Mul" and stats.actual_nonfinite)
        ):
            return False
        if isolated and stats.actual_nonfinite and not stats.reference_nonfinite:
            return True
        cause = pair.difference.cause if pair.difference and pair.difference.text else None
        if self.precision in QUANTISED and pair.difference and pair.difference.shift:
            return self.shifts.is_wrong(pair)
        if self.precision in QUANTISED and (cause or pair.tensor in self._miswritten):
            return (cause == "weights" and pair.op in WEIGHTED) or pair.tensor in self._miswritten
        if isolated is None:
            return cause is not None and limits.finite_error(stats) > limits.FLOOR[self.precision]
        name = pair.reference or ""
        if cause == "weights" and self._shows_other_constants(name, isolated):
            return True
        # Clipping varies from image to image, so a quantised layer is held to the image that was emulated.
        stats = self._first.get(name, stats) if self.precision in QUANTISED else stats
        return limits.finite_error(stats) > self.limit(name, stats)

    def _shows_other_constants(self, name: str, isolated: Stats) -> bool:
        """Stored values that rounding cannot explain need less proof: one channel or element, however wide the rest."""
        if self.precision == "tf32" and limits.finite_error(isolated) > limits.FLOOR["fp32"]:
            return True  # The file holds FP32 values, whatever the runtime rounds them to.
        stats, expected, floor = self._first.get(name, isolated), self._expected.get(name), limits.FLOOR[self.precision]
        if stats.max_error > limits.MARGIN * (expected.max_error if expected else 0) + floor * stats.reference_peak:
            return True
        healthy = np.array(expected.channel_errors if expected else 0)
        return bool((np.array(stats.channel_errors) > limits.MARGIN * healthy + floor * stats.reference_rms).any())


def _rows(reader: LayerReader, accumulated: dict[str, Stats], isolated: dict[str, Stats], judge: _Judge) -> list[Layer]:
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
