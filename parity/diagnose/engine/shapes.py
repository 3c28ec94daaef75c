"""A dynamic network at the corners of its range and between them, and each slot of a batch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from msgspec.structs import replace

from parity.backends.base import Engine
from parity.compare.stats import CpuMeter
from parity.core.case import Precision, ShapeSettings
from parity.core.errors import InputError, ParityError
from parity.core.progress import track
from parity.core.results import Finding, Target
from parity.core.stats import Stats
from parity.core.tensors import Tensors, specs_of
from parity.core.words import shapes_text
from parity.diagnose.checks.network import ReferenceNetwork
from parity.graph.model import Graph
from parity.measure.emulation import emulation
from parity.models.adapter import Adapter, adapter_by_shape
from parity.models.adapter.reading import Reading
from parity.models.adapter.search import reading_at
from parity.models.reference import Reference
from parity.verdict.outputs import judge_repeat

if TYPE_CHECKING:
    from parity.diagnose.frozen import Frozen

Shape: TypeAlias = tuple[int, int, int]
"""Batch, height and width."""

_PICTURES = 4
"""Different pictures in a batch; a larger batch repeats them."""

_STEP = 64
"""Nearly every network's strides divide this."""
_FIXES = {
    "frozen-shape": "Compute this size from the tensor, with no int() or stored grid, and export with dynamic axes.",
    "train-mode": "Call model.eval() before exporting, and look for a statistic that is taken over the batch.",
    "unknown": "Check this size alone, with --imgsz, to see its layers.",
}


def spell(shape: Shape) -> str:
    return "x".join(map(str, shape))


class ShapeBatch:
    """Pictures at one shape, and what the reference makes of each alone."""

    def __init__(self, reference: Reference, shape: Shape) -> None:
        self.reference, self.shape = reference, shape
        case = replace(reference.case, imgsz=shape[1:])
        stage, samples = reference.family.input_stage(case), reference.samples
        self.pictures = []
        for index in range(min(max(shape[0], 2), _PICTURES)):
            feeds = stage.reference(samples[index % len(samples)], {})
            # With too few images, dimmer copies stand in: equal batch mates could not show a dependence.
            self.pictures.append({name: array / (1 + index // len(samples)) for name, array in feeds.items()})
        self.right = [reference.outputs(feeds) for feeds in self.pictures]
        self._specs = specs_of(self.right[0])
        self._pipeline = reference.family.pipeline(case, self._specs)
        self._reading: Reading | None = None

    @cached_property
    def slots(self) -> list[int]:
        """The picture in each slot of the batch."""
        return [slot % len(self.pictures) for slot in range(self.shape[0])]

    def run(self, engine: Engine, adapter: Adapter, pictures: list[int]) -> list[Tensors]:
        """Each slot's outputs. Raises `InputError` if the engine does not offer the shape at all."""
        outputs = engine.run(adapter.inputs([self.pictures[index] for index in pictures]))
        if len(pictures) > 1 and not any(len(array) == len(pictures) for array in outputs.values() if array.ndim):
            raise ParityError(f"its output is {list(next(iter(outputs.values())).shape)}")
        try:
            if self._reading is None:
                slots = max(len(pictures), adapter.batch or 1)
                self._reading = reading_at(self.reference, adapter, self.shape[1:], self._specs, outputs, slots)
                self.right = [self._reading.comparable(wanted, None) for wanted in self.right]
            return [self._reading(outputs, slot) for slot in range(len(pictures))]
        except InputError as error:
            found, wanted = shapes_text(outputs.values()), shapes_text(self.right[0].values())
            raise ParityError(f"it outputs {found}, where the reference outputs {wanted} for one image") from error

    def measure(self, expected: list[Tensors], actual: list[Tensors]) -> dict[str, Stats]:
        meter = CpuMeter()
        for slot, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
            self._pipeline.measure(meter, wanted, got, f"slot {slot}")
        return meter.totals()


def declared_sizes(reference: Reference, engine: Engine) -> list[ShapeBatch]:
    """A smaller input, if the deployment says that it takes any size and the reference takes that one too."""
    if reference.case.imgsz is None or len(engine.inputs) != 1 or engine.inputs[0].shape[1:].count(None) < 2:
        return []
    height, width = (
        max(side * share // 8 // _STEP, 1) * _STEP for side, share in zip(reference.case.imgsz, (6, 7), strict=True)
    )
    try:
        return [ShapeBatch(reference, (1, height, width))]
    except ParityError:
        return []


def trials(reference: Reference, settings: ShapeSettings) -> list[ShapeBatch]:
    """Min, opt, max, and an odd shape between if the reference takes one."""
    found = [ShapeBatch(reference, shape) for shape in dict.fromkeys((settings.min, settings.opt, settings.max))]
    for shape in odd_shapes(settings):
        try:
            return [*found, ShapeBatch(reference, shape)]
        except InputError:  # Its strides do not divide this size.
            continue
    return found


def odd_shapes(settings: ShapeSettings) -> Iterator[Shape]:
    """Shapes that nobody tuned for: an odd batch and unequal sides, in ever coarser steps."""
    corners = settings.min, settings.opt, settings.max
    common = math.gcd(*(side for corner in corners for side in corner[1:]))
    batch = min(settings.min[0] + 1 | 1, settings.max[0])
    for step in dict.fromkeys(math.gcd(common, most) for most in (32, 64, 128, common)):
        height = min(settings.min[1] + step * ((settings.max[1] - settings.min[1]) // step // 3 | 1), settings.max[1])
        width = max(settings.max[2] - step * ((settings.max[2] - settings.min[2]) // step // 3 | 1), settings.min[2])
        if height == width and height > settings.min[1]:
            height -= step
        if (batch, height, width) not in corners:
            yield batch, height, width


@dataclass
class ShapeCheck:
    reference: Reference
    engine: Engine
    usual: dict[str, Stats]
    """The error at the case's own size. Another shape is at fault only if its error is well beyond this one's."""
    adapter: Adapter

    @cached_property
    def _precision(self) -> Precision:
        """On a GPU, other shapes get other kernels, which may use TF32."""
        return self.engine.loosest_precision

    @cached_property
    def _emulation(self) -> Callable[[Tensors], Tensors]:
        return emulation(self.reference, self._precision)

    def add_to(self, target: Target, earlier: list[Finding]) -> list[Finding]:
        """The engine's findings, with one more for each fault, at the first shape that shows it."""
        settings = self.reference.case.shapes
        if not (
            planned := trials(self.reference, settings) if settings else declared_sizes(self.reference, self.engine)
        ):
            return earlier
        found: dict[tuple[str, str | None], Finding] = {}
        for trial in track("checking shapes", planned):
            if finding := self._check(trial):
                finding = found.setdefault((finding.cause, finding.layer), finding)
                finding.target = target.name
                finding.evidence.setdefault("shapes", []).append(list(trial.shape))
        shapes = ", ".join(spell(trial.shape) for trial in planned)
        target.notes.append(f"also run at {shapes} (batch, height, width), each slot against the single image")
        named = {finding.cause for finding in earlier} - {"unknown"}
        if any(cause == "frozen-shape" for cause, _ in found):  # It accounts for the other shapes too.
            named.add("unknown")
        new = [finding for finding in found.values() if finding.cause not in named]
        return sorted([*earlier, *new], key=lambda finding: finding.cause == "unknown" and finding.layer is None)

    def _check(self, trial: ShapeBatch) -> Finding | None:
        try:
            slots = trial.run(self.engine, self.adapter, trial.slots)
            singles = [trial.run(self.engine, self.adapter, [index])[0] for index in range(len(trial.pictures))]
        except InputError as error:
            if self.reference.case.shapes is None:  # An engine's profile may be narrower than its shapes say.
                return None
            raise InputError(f"[shapes] asks for {spell(trial.shape)}, but {error}") from error
        except ParityError as error:
            return self._finding(trial, str(error))
        rounding = self._rounding(trial)
        if problem := self._beyond(trial.measure(trial.right, singles), rounding, self.usual):
            return self._finding(trial, problem)
        alone = [singles[index] for index in trial.slots]
        if problem := self._beyond(trial.measure(alone, slots), rounding):
            # Among copies of itself, a picture that only depends on its mates gets its single result back.
            copies = trial.run(self.engine, self.adapter, [0] * len(slots))
            mates = not self._beyond(trial.measure([singles[0]] * len(slots), copies), rounding)
            what = "depends on the other images in its batch" if mates else "differs from the single-image result"
            return self._finding(trial, f"a slot {what}: {problem}", "train-mode" if mates else "unknown")
        return None

    def _rounding(self, trial: ShapeBatch) -> dict[str, Stats]:
        """What the precision costs on these very pictures."""
        if self._precision == "fp32":
            return {}
        feeds = [self.reference.graph_feeds(picture) for picture in trial.pictures]
        try:
            exact = [self.reference.float_session.run(one) for one in feeds]
        except ParityError:  # The reference's own export is frozen; its usual size must do.
            return ReferenceNetwork(self.reference).sound_error(self.reference.example, self._precision)
        return trial.measure(exact, [self._emulation(one) for one in feeds])

    def _beyond(self, parts: dict[str, Stats], *healthy: dict[str, Stats]) -> str:
        return judge_repeat(parts, healthy, self._precision)

    def _finding(self, trial: ShapeBatch, problem: str, cause: str = "unknown") -> Finding:
        if self.engine.graph is not None:
            frozen = find_frozen_node(self.reference, self.engine.graph, [trial.shape], failed=True)
            if frozen:
                return frozen_finding("", *frozen)
        message = f"at {spell(trial.shape)}, {problem}"
        return Finding(target="", stage="engine", cause=cause, message=message, fix=_FIXES[cause])


def find_frozen_node(
    reference: Reference, graph: Graph, shapes: list[Shape], failed: bool = False
) -> "tuple[Shape, Frozen] | None":
    """The first of `shapes` that `graph` is frozen against. Unless it is known to have `failed`, it must get stuck."""
    from parity.diagnose.frozen import Walk, find_frozen
    from parity.graph.replay import Replay

    replay, last = Replay(graph), reference.case.preprocess.layout == "nhwc"

    def walk(shape: Shape) -> Walk:
        n, h, w = shape
        blank = np.zeros((n, h, w, 3) if last else (n, 3, h, w), np.float32)
        return Walk.of(replay, adapter_by_shape(reference, graph.inputs).inputs([{"": blank}]))

    good = next((found for shape in _likely_exports(reference, graph) if not (found := walk(shape)).stuck), None)
    for shape in shapes:
        bad = walk(shape)
        lost_batch = any(bad.shapes.get(spec.name, shape)[:1] != shape[:1] for spec in graph.outputs)
        if (failed or bad.stuck or lost_batch) and (frozen := find_frozen(graph, good, bad)):
            return shape, frozen
    return None


def _likely_exports(reference: Reference, graph: Graph) -> list[Shape]:
    case = reference.case
    sizes = [case.imgsz, reference.family.graph_settings(graph).get("imgsz"), reference.weights.settings().get("imgsz")]
    sides = [(size, size) if isinstance(size, int) else size for size in sizes if size]
    corners = [case.shapes.opt, case.shapes.min, case.shapes.max] if case.shapes else []
    return list(dict.fromkeys([*((1, h, w) for h, w in sides), *corners]))


def frozen_finding(target: str, shape: Shape, frozen: "Frozen") -> Finding:
    return Finding(
        target=target,
        stage="engine",
        layer=frozen.node,
        cause="frozen-shape",
        message=f"at {spell(shape)}, {frozen.what}",
        fix=_FIXES["frozen-shape"],
    )


def explain_refusal(reference: Reference, target: str) -> Finding | None:
    """A frozen size as the reason why a runtime could not build or run a dynamic graph, if it is the reason."""
    case = reference.case
    artifact = reference.job.artifact
    if case.imgsz is None or not (artifact.graph if artifact else case.shapes):
        return None
    corners = [case.shapes.min, case.shapes.opt, case.shapes.max] if case.shapes else []
    try:
        graph = (artifact and artifact.graph) or reference.graph
        dynamic = len(graph.inputs) == 1 and None in graph.inputs[0].shape
        frozen = find_frozen_node(reference, graph, [(1, *case.imgsz), *corners]) if dynamic else None
    except Exception:  # Whatever else is wrong with the graph, the runtime's own refusal says it better.
        return None
    return frozen_finding(target, *frozen) if frozen else None
