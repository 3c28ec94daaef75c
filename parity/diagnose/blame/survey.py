"""One float pass over the images: each site's range and own error, and from gradients its likely harm.

The pass is made with every site switched off. In the target itself a saturated or dead tensor would hide both the
errors and the gradients of everything before it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from parity.core.progress import track
from parity.diagnose.blame.ablation import Ablation, with_arguments
from parity.diagnose.blame.sites import Site
from parity.graph.model import Graph
from parity.graph.replay import Function, strict_fp32

PROBES = 2
"""Backward passes for each image."""


@dataclass
class Reading:
    """What the float model shows at one site, over all images."""

    low: float = math.inf
    high: float = -math.inf
    typical: float = 0.0
    """The largest magnitude in the median channel."""
    parts: dict[str, float] = field(default_factory=dict)
    """The largest magnitude in each tensor that a Concat has joined into this one."""
    count: int = 0
    signal: float = 0.0
    """The sum of squared values."""
    error: float = 0.0
    """The sum of its own squared errors."""
    impact: float = 0.0
    """Its estimated share of the harm; the shares add up to 1."""
    harm: float = 0.0
    """`impact` before it is divided by the total, and so comparable between targets."""

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def relative_error(self) -> float:
        if not math.isfinite(self.error):
            return math.inf
        return math.sqrt(self.error / self.signal) if self.signal else 0.0


def survey(ablation: Ablation, gradients: bool = True) -> dict[Site, Reading]:
    """Read every site. With `gradients`, estimate the impacts too."""
    readings = {site: Reading() for site in ablation.sites}
    parts = {site: joined(ablation.replay.graph, site.tensor) for site in ablation.sites if site.kind == "activation"}
    for index in track("Ranking layers", range(ablation.used)):
        if (index, gradients) not in ablation.surveyed:
            one = ablation.surveyed[index, gradients] = _Pass(ablation, gradients, parts)
            with torch.inference_mode(False), torch.set_grad_enabled(gradients):
                outputs = one.forward(ablation.feeds[index])
                if gradients:
                    one.backward(outputs, torch.Generator().manual_seed(index))
            with torch.no_grad():
                ablation.remember_float(index, outputs)
            del outputs  # They hold every activation of the pass.
        ablation.surveyed[index, gradients].collect(readings)
    if gradients and _has_blind_sites(ablation):
        for reading, impact in zip(readings.values(), sweep(ablation), strict=True):
            reading.impact = impact * impact
    for reading in readings.values():
        reading.impact = math.sqrt(reading.impact) if math.isfinite(reading.impact + reading.error) else math.inf
    finite = sum(reading.impact for reading in readings.values() if math.isfinite(reading.impact))
    shares = [min(reading.impact, 100 * finite or 1) for reading in readings.values()]  # An overflow dwarfs the rest.
    total = sum(shares) or 1
    for reading, share in zip(readings.values(), shares, strict=True):
        reading.harm, reading.impact = reading.impact, share / total
    return readings


def impacts(readings: dict[Site, Reading]) -> dict[str, float]:
    """Each layer's share of the harm."""
    found: dict[str, float] = defaultdict(float)
    for site, reading in readings.items():
        found[site.layer] += reading.impact
    return dict(found)


def joined(graph: Graph, tensor: str, inside: bool = False) -> list[str]:
    """The tensors that Concats have joined into `tensor`, if any."""
    node = graph.producer.get(tensor)
    if node is not None and node.op_type == "Concat":
        return [part for name in node.input for part in joined(graph, name, True)]
    if node is not None and node.op_type in ("Identity", "Cast", "Reshape", "Transpose", "Flatten", "Unsqueeze"):
        return joined(graph, node.input[0], inside)
    return [tensor] if inside and tensor in graph.activations else []


def sweep(ablation: Ablation) -> list[float]:
    """Each site's distortion when it alone is on: what the gradients estimate, measured one site at a time."""
    alone, (clean,) = ablation.alone(ablation.sites), ablation.evaluate([{}])
    return [max(score.distortion - clean.distortion, 0) for score in alone]


def _has_blind_sites(ablation: Ablation) -> bool:
    """Whether a site's error passes through a node that ONNX Runtime ran, and which therefore has no gradient."""
    if not (fallbacks := set(ablation.replay.fallbacks)):
        return False
    graph = ablation.replay.graph
    starts = {site.layer if site.weights else graph.producer[next(iter(site.hooks))].name for site in ablation.sites}
    return any(step.name in fallbacks for step, _ in ablation.replay.plan(starts).steps)


@dataclass
class _Pass:
    """One image. Figures stay on the device until `collect`, which waits for it once."""

    ablation: Ablation
    gradients: bool
    parts: dict[Site, list[str]]
    peaks: dict[str, Tensor] = field(default_factory=dict)
    figures: list[tuple[Site, int, Tensor]] = field(default_factory=list)
    effects: dict[tuple[Site, int], list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    probe: int = 0
    root: Tensor = field(init=False)

    def forward(self, feeds: dict[str, Tensor]) -> list[Tensor]:
        replay = self.ablation.replay
        self.root = torch.zeros((), device=replay.device, requires_grad=self.gradients)
        hooks = {name: (site, hook) for site in self.ablation.sites for name, hook in site.hooks.items()}
        parts = {name for names in self.parts.values() for name in names}

        def visit(name: str, value: Tensor) -> Tensor | None:
            if name in parts and value.numel():
                self.peaks[name] = torch.maximum(value.detach().amax(), -value.detach().amin()).float()
            if name not in hooks or not value.numel():
                return None
            site, hook = hooks[name]
            plain = value.detach()
            return self._watch(site, value, _error(site, hook(plain, "both"), plain))

        patches = {site.layer: partial(self._weighted, site) for site in self.ablation.sites if site.weights}
        return list(self.ablation.bind_outputs(replay.run(feeds, visit, patches)).values())

    def _weighted(self, site: Site, *arguments: Tensor) -> Tensor:
        """A weight's error is read at the layer's output, which spares the backward pass the weights' gradients."""
        function: Function = self.ablation.replay.steps[site.layer].function
        value = with_arguments(function, {i: weight for i, (weight, _) in site.weights.items()})(*arguments)
        if not self.gradients:  # The checks of weights need no reading.
            return value
        with torch.no_grad():
            held = function(*arguments)
        if not isinstance(value, Tensor):
            value, held = value[0], held[0]
        value, held = value.to(self.root.device), held.to(self.root.device)
        return self._watch(site, value, _error(site, held, value.detach()))

    def _watch(self, site: Site, value: Tensor, error: Tensor) -> Tensor:
        plain = value.detach()
        row = torch.stack([*_ranges(plain), _dot(plain, plain), _dot(error, error)])
        self.figures.append((site, plain.numel(), row))
        if not self.gradients:
            return value
        # A view of its own, since the same tensor may also reach readers that this site does not touch.
        value = value.view_as(value) if value.requires_grad else value + self.root
        value.register_hook(lambda gradient: self.effects[site, self.probe].append(_dot(gradient, error)))
        return value

    def backward(self, outputs: Sequence[Tensor], generator: torch.Generator) -> None:
        """Send random signs back from the outputs that matter. What meets a site's error is its effect on them."""
        expected = [output.detach() for output in outputs]
        for self.probe in range(PROBES):
            noises = (torch.randn(output.shape, generator=generator).to(output.device) for output in outputs)
            moved = [
                y * (1 + noise / 100) if y.is_floating_point() else y for y, noise in zip(outputs, noises, strict=True)
            ]
            distortion = self.ablation.pipeline.distortion(expected, moved)
            if distortion.requires_grad:
                with strict_fp32():
                    torch.autograd.grad(distortion, self.root, retain_graph=self.probe < PROBES - 1, allow_unused=True)

    def collect(self, readings: dict[Site, Reading]) -> None:
        rows = torch.stack([row for *_, row in self.figures]).tolist() if self.figures else []
        peaks = dict(zip(self.peaks, torch.stack([*self.peaks.values()]).tolist(), strict=True)) if self.peaks else {}
        for site, names in self.parts.items():
            known = readings[site].parts
            known |= {name: max(known.get(name, 0), peaks[name]) for name in names if name in peaks}
        for (site, count, _), (low, high, typical, signal, error) in zip(self.figures, rows, strict=True):
            reading = readings[site]
            reading.low, reading.high = min(reading.low, low), max(reading.high, high)
            reading.typical = max(reading.typical, typical)
            reading.count += count
            reading.signal += signal
            reading.error += error
        sums = [sum(parts[1:], parts[0]) for parts in self.effects.values()]
        for (site, _), effect in zip(self.effects, torch.stack(sums).tolist() if sums else [], strict=True):
            readings[site].impact += effect * effect


def _ranges(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The lowest value, the highest, and the median channel's peak. Only images have their channels on axis 1."""
    channel = 1 if x.ndim == 4 else x.ndim - 1
    others = [axis for axis in range(x.ndim) if axis != channel]
    lows, highs = (x.amin(others), x.amax(others)) if others else (x, x)
    return lows.amin(), highs.amax(), torch.maximum(-lows, highs).median()


def _error(site: Site, held: Tensor, value: Tensor) -> Tensor:
    """An attention mask's infinity, held as infinity, is no error."""
    return held - value if site.kind == "activation" else (held - value).masked_fill_(held == value, 0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 4 and a.stride(1) == 1:  # Channels last: flatten in the order of memory, which copies nothing.
        a, b = a.permute(0, 2, 3, 1), b.permute(0, 2, 3, 1)
    return torch.dot(a.reshape(-1), b.reshape(-1))
