"""Whole ways to quantise, as suspects for an error that no single layer makes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from parity.core.case import Calibrator, PreprocessSettings
from parity.core.tensors import Array, Tensors, to_numpy
from parity.diagnose.infer.faults import clipped, fixed, on_inputs
from parity.diagnose.infer.network import Network, Patches
from parity.diagnose.infer.precision import BY_CHANNEL, ONE_SCALE, Rounding, output_steps
from parity.diagnose.infer.trials import Suspect, Trials
from parity.graph.calibrate import PERCENTILE, STEPS, Histogram
from parity.graph.replay import Function
from parity.io.calibration_cache import CalibrationCache
from parity.models.reference import Reference
from parity.stages.preprocess import Preprocess

_CALIBRATION_INPUTS = 8
_COARSE_TENSORS = 4
_WIDENED = (0.75, 1.0, 1.35, 1.8)
"""Other calibration inputs, and more of them, give other ranges."""
_MIN_MAX = "Calibrate with min-max (IInt8MinMaxCalibrator, or ModelOpt's `max`), and delete the old calibration cache."
_METHODS: dict[Calibrator, str] = {"entropy": "entropy", "percentile": f"the {PERCENTILE} percentile"}
_NORMALISATIONS = {
    "pixels from 0 to 255": PreprocessSettings(divisor=1),
    "pixels from 0 to 1": PreprocessSettings(),
    "pixels from -1 to 1": PreprocessSettings(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)),
    "ImageNet's mean and std": PreprocessSettings(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
}
_MOVES = ("Concat", "Reshape", "Transpose", "Split", "Slice", "Flatten", "Squeeze", "Unsqueeze", "Identity")


class Recipes:
    def __init__(self, reference: Reference, trials: Trials) -> None:
        self.reference, self.trials, self.network = reference, trials, trials.network
        layers = self.network.layers
        self.layers = [name for name, layer in layers.items() if not layer.narrow] or list(layers)
        """Those that a quantiser takes by default."""
        self._exact = {name: self.network.weight(name) for name in layers}

    def round_weights(self, rounding: Rounding) -> None:
        """From now on, the part of the error that this rounding makes is no longer looked for elsewhere."""
        for name, weight in self._rounded(rounding).items():
            self.network.set_weight(name, weight)
        for trial in self.trials.all:
            trial.restart()

    def _rounded(self, rounding: Rounding) -> dict[str, Tensor]:
        return {name: rounding(self._exact[name], self.network.layers[name].axis) for name in self.layers}

    @cached_property
    def _inputs(self) -> list[str]:
        return list(dict.fromkeys(self.network.layers[name].activation for name in self.layers))

    @cached_property
    def _histograms(self) -> dict[str, Histogram]:
        return self._observe(self.reference.calibration_feeds()[:_CALIBRATION_INPUTS], self._inputs, True)

    def _observe(self, feeds: Iterable[Tensors], tensors: Sequence[str], counting: bool) -> dict[str, Histogram]:
        histograms = {name: Histogram(counting) for name in tensors}

        def visit(name: str, x: Tensor) -> None:
            if name in histograms:
                histograms[name].add(to_numpy(x.flatten() if counting else x.abs().max()))

        for inputs in map(self.network.inputs, feeds):
            for name, x in inputs.items():
                visit(name, x)
            self.network.run(inputs, visit=visit)
        return histograms

    def _ranges(self, calibrator: Calibrator) -> dict[str, float]:
        return {name: histogram.limit(calibrator) for name, histogram in self._histograms.items()}

    def _peaks(self, tensors: Iterable[str]) -> dict[str, float]:
        return {name: max(float(t.tensors[name].abs().max()) for t in self.trials.all) for name in tensors}

    @cached_property
    def _min_max(self) -> dict[str, float]:
        ranges, seen = self._ranges("minmax"), self._peaks(self._inputs)
        return {name: max(ranges[name], seen[name]) for name in ranges}

    def sound(self, widened: float = 1) -> Patches:
        """Min-max calibration on typical inputs, and a scale for each channel of the weights."""
        inputs = quantised(self.network, self.layers, {name: limit * widened for name, limit in self._min_max.items()})

        def layer(name: str, weight: Tensor, *given: Tensor) -> Tensor:
            slot = self.network.slot(name)
            return inputs[name](*given[:slot], weight, *given[slot + 1 :])

        return {name: partial(layer, name, weight) for name, weight in self._rounded(BY_CHANNEL).items()}

    def allow_for_rounding(self) -> None:
        """Sound INT8 is biased too: values near zero, such as all of SiLU's negative ones, round the same way.

        A fit by channel would take that for a fault. It hangs on the engine's ranges, so several are allowed for.
        """
        ranges, tensors = self._min_max, self.trials.all[0].tensors

        def coarseness(name: str) -> float:
            return float((_near_zero(x := tensors[name], ranges[name]) - x).mean().abs() / x.std().clamp(min=1e-30))

        coarsest = sorted(ranges, key=coarseness, reverse=True)[:_COARSE_TENSORS]
        groups = [[name] for name in coarsest] + [[name for name in ranges if name not in coarsest]]
        biases = [
            on_inputs(self.network, readers, {name: ranges[name] * widened for name in group}, _near_zero)
            for group in groups
            if (readers := [name for name in self.layers if self.network.layers[name].activation in group])
            for widened in _WIDENED
        ]
        sound = self.sound(1.15)
        for trial in self.trials.all:
            trial.expect(biases, sound)

    def suspects(self, cache: CalibrationCache | None) -> Iterator[Suspect]:
        yield from self._calibrators()
        yield from self._heads()
        yield from self._other_preprocessing()
        if cache is not None:
            yield from self._cached(cache)

    def one_scale(self) -> Iterator[Suspect]:
        fix = "Quantise the weights with a scale for each output channel (per_channel=True)."
        for rounding in ONE_SCALE:
            patches = self.network.with_weights(self._rounded(rounding))
            yield fixed("shared-scale", "one-scale", (), patches, f"its weights are {rounding.words}", fix)

    def _calibrators(self) -> Iterator[Suspect]:
        """Only their clipping: their rounding would be other noise than the engine's, whose inputs we do not know."""

        def patches(ranges: Mapping[str, float], value: float) -> Patches:
            return clipped(self.network, self.layers, {name: limit * 2**value for name, limit in ranges.items()})

        for method, name in _METHODS.items():
            words = partial(lambda name, _: f"its ranges are clipped as calibration by {name} clips them", name)
            yield Suspect("clipping", method, (), partial(patches, self._ranges(method)), words, _MIN_MAX, step=0.1)

    def _heads(self) -> Iterator[Suspect]:
        network, graph, tensors = self.network, self.network.graph, self.trials.all[0].tensors
        fix = "Keep everything after the last weighted layers in float: quantise only Conv, Gemm and MatMul."
        steps = output_steps(self.trials.all[0].residual)
        on_grid = {graph.producer[graph.outputs[index].name].name: step for index, step in steps.items()}
        if on_grid and all(len(graph.by_name[name].output) == 1 for name in on_grid):
            patches = {name: partial(_to_step, network.replay.steps[name].function, on_grid[name]) for name in on_grid}
            words = f"its outputs are quantised, with one step of {max(steps.values()):.3g} for all of their values"
            yield fixed("shared-scale", "outputs", (), patches, words, fix)
        before = set(self.layers)
        for node in reversed(graph.nodes):
            if any(other.name in before for name in node.output for other in graph.consumers.get(name, ())):
                before.add(node.name)
        head = [name for name, step in network.replay.steps.items() if step.active and name not in before]
        read = {x for name in head for x in graph.by_name[name].input if x in graph.activations and x in tensors}
        # Joining unlike values on one scale shows in the outputs' grid, so the operators that only move them are left.
        working = [name for name in head if graph.by_name[name].op_type not in _MOVES]
        if working:
            ranges = self._peaks(name for name in read if tensors[name].is_floating_point() and tensors[name].numel())
            words = "the operators after its last weighted layers are quantised too"
            yield fixed("sensitive-layer", "head", (), quantised(network, working, ranges), words, fix)

    def _other_preprocessing(self) -> Iterator[Suspect]:
        stage = self.reference.input_stage
        if not isinstance(stage, Preprocess):
            return
        fed = [trial.residual.observed.feeds for trial in self.trials.all]
        fix = "Calibrate again on inputs from the same preprocessing as in production, and delete the old cache."
        for name, other in _NORMALISATIONS.items():
            feeds = [{key: _renormalised(x, stage.settings, other) for key, x in one.items()} for one in fed[:2]]
            if all(np.allclose(array, fed[0][key], atol=1e-3) for key, array in feeds[0].items()):
                continue
            ranges = {tensor: found.peak for tensor, found in self._observe(feeds, self._inputs, False).items()}
            patches = quantised(self.network, self.layers, ranges)
            yield fixed("calibration-input", name, (), patches, f"its ranges are those of a calibration on {name}", fix)

    def _cached(self, cache: CalibrationCache) -> Iterator[Suspect]:
        ranges = {name: limit for name, limit in cache.ranges.items() if 0 < limit < np.inf}
        if layers := [name for name, layer in self.network.layers.items() if layer.activation in ranges]:
            method = f", which were made by {cache.calibrator} calibration," if cache.calibrator else ""
            words = f"the ranges in {cache.path.name}{method} do not fit its activations"
            fix = _MIN_MAX if cache.calibrator == "entropy" else "Delete the cache, and calibrate on typical inputs."
            yield fixed("clipping", "cache", (), quantised(self.network, layers, ranges), words, fix)


def _renormalised(x: Array, own: PreprocessSettings, other: PreprocessSettings) -> Array:
    shape = (-1, 1, 1) if own.layout == "nchw" else (-1,)
    pixels = (x * np.reshape(own.std, shape) + np.reshape(own.mean, shape)) * own.divisor
    return ((pixels / other.divisor - np.reshape(other.mean, shape)) / np.reshape(other.std, shape)).astype(np.float32)


def _near_zero(x: Tensor, limit: float) -> Tensor:
    """Rounded only within a step or two of zero. Further out, another range would round in another way."""
    step = max(limit, 1e-30) / STEPS
    codes = torch.round(x / step)
    return torch.where(codes.abs() <= 1, codes * step, x)


def _to_step(function: Function, step: float, *given: Tensor) -> Tensor:
    return (function(*given) / step).round() * step


def quantised(network: Network, nodes: Sequence[str], ranges: Mapping[str, float]) -> Patches:
    def rounded(x: Tensor, limit: float) -> Tensor:
        step = max(limit, 1e-30) / STEPS
        return torch.round(x / step).clamp_(-STEPS - 1, STEPS).mul_(step)

    return on_inputs(network, nodes, ranges, rounded)
