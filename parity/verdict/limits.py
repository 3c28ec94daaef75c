"""What a precision may cost: run the reference with that rounding and see. docs/limits.md gives the reasons."""

from collections.abc import Callable

from msgspec import Struct, field

from parity.compare.stats import CpuMeter
from parity.core import cache
from parity.core.case import QUANTISED, Precision
from parity.core.devices import best_device
from parity.core.progress import track
from parity.core.results import Agreement
from parity.core.stats import Stats
from parity.core.tensors import Tensors, to_numpy
from parity.graph.session import Session
from parity.models.reference import Reference
from parity.stages.base import Pipeline
from parity.verdict.chance import chance, far_worse

FLOOR: dict[Precision, float] = {"fp32": 1e-4, "tf32": 1e-3, "fp16": 1e-3, "bf16": 8e-3, "int8": 2e-3, "fp8": 2e-3}
"""Relative error that is always allowed: another order of summation, or one more rounding than the emulation has.
Around INT8 and FP8 layers, a runtime may use TF32 or FP16."""

ABSOLUTE_FLOOR = 2e-7
"""Fast sigmoids are accurate to about this, however small their result."""

MARGIN = 4.0
"""How many times the emulated RMS error is still that precision's."""

PEAK_MARGIN = 20.0
"""The same for the single worst element, which varies far more."""

MOST_LOSS = 0.3
"""A target that loses more of the final results fails, even if its precision cannot do better."""

CHAIN_ALLOWANCE = 0.1
"""What a grey level of difference in the input may add to the loss."""


class ExpectedError(Struct):
    """What a healthy deployment at some precision differs by, on the case's own images."""

    parts: dict[str, Stats] = field(default_factory=dict)
    agreement: Agreement = field(default_factory=Agreement)
    distortion: float = 0.0


def relative_limit(stats: Stats, expected: float, precision: Precision) -> float:
    """The largest relative error that is no fault, for a tensor whose emulation is off by `expected`."""
    return MARGIN * expected + FLOOR[precision] + ABSOLUTE_FLOOR / max(stats.reference_rms, 1e-30)


def finite_error(stats: Stats | None) -> float:
    """0 for what was not measured."""
    return stats.finite_error if stats else 0.0


def peak_limit(stats: Stats, expected: Stats | None, precision: Precision) -> float:
    floor = 10 * (FLOOR[precision] * stats.reference_peak + ABSOLUTE_FLOOR)
    return PEAK_MARGIN * (expected.max_error if expected else 0.0) + floor


def most_loss(images: list[Agreement]) -> float:
    """`MOST_LOSS`, with room for chance where there are few results."""
    return MOST_LOSS + 0.8 * chance(images)


def loss_limit(
    healthy: ExpectedError, precision: Precision, images: list[Agreement], distortions: list[float]
) -> float:
    """Float targets are held by their tensors; quantised ones only by their results.

    A few flipped boxes can double a loss, so the healthy loss binds only if distortion, which is smooth, agrees.
    """
    if precision not in QUANTISED:
        return MOST_LOSS
    most = min(most_loss(images), 1.0)
    if distortions and not far_worse(sum(distortions), healthy.distortion, images, alike=False):
        return most
    return min(most, 1.5 * healthy.agreement.loss + 0.03 + 0.3 * chance(images))


def distortion(pipeline: Pipeline, right: Tensors, outputs: Tensors) -> float:
    from parity.graph.replay.numbers import as_tensor

    return float(pipeline.distortion(*([as_tensor(array) for array in side.values()] for side in (right, outputs))))


def emulation(reference: Reference, precision: Precision) -> Callable[[Tensors], Tensors]:
    """The float graph, run as a healthy deployment at `precision` would."""
    if precision in QUANTISED:
        return Session(reference.converted(precision, "minmax"), literal=precision == "fp8").run
    from parity.graph.replay.healthy import HealthyReplay

    replay = HealthyReplay(reference.graph, best_device(), precision)
    return lambda feeds: {name: to_numpy(tensor) for name, tensor in replay.run(feeds).items()}


def expected_error(reference: Reference, precision: Precision) -> ExpectedError:
    if precision == "fp32":
        return ExpectedError()
    quantised = reference.converted(precision, "minmax") if precision in QUANTISED else None

    def measure() -> ExpectedError:
        pipeline, run, meter, total = reference.pipeline, emulation(reference, precision), CpuMeter(), Agreement()
        distorted = 0.0
        for sample in track(f"measuring what {precision} may cost", reference.samples):
            feeds = reference.feeds(sample)
            # Against the float graph, not the module: a faulty export must not widen its own limits.
            exact, rounded = (one(reference.graph_feeds(feeds)) for one in (reference.float_session.run, run))
            pipeline.measure(meter, exact, rounded, sample.name)
            total += pipeline.agreement(pipeline.trace(sample, feeds, exact), pipeline.trace(sample, feeds, rounded))
            distorted += distortion(pipeline, exact, rounded) if quantised else 0.0
        return ExpectedError(meter.totals(), total, distorted)

    code = cache.code(type(reference.pipeline).__module__)
    parts = precision, quantised and quantised.digest, reference.samples_key, code
    return reference.remember("expected-error", ExpectedError, measure, *parts)


def judge_parts(
    parts: dict[str, Stats], healthy: ExpectedError, precision: Precision
) -> tuple[dict[str, float], str | None]:
    """Each part's limit on relative error, and what is wrong with the first part that is outside its limits."""
    limits: dict[str, float] = {}
    problems: list[str] = []
    for name, stats in parts.items():
        if stats.actual_nonfinite or stats.reference_nonfinite:
            problems.insert(
                0, f"{max(stats.actual_nonfinite, stats.reference_nonfinite):,} values of {name} are NaN or infinite"
            )
        if precision in QUANTISED:
            continue
        expected = healthy.parts.get(name)
        limit = limits[name] = relative_limit(stats, finite_error(expected), precision)
        if finite_error(stats) > limit:
            problems.append(
                f"error in {name} is {finite_error(stats):.2g} of the signal; {precision} explains {limit:.2g}"
            )
        elif stats.max_error > (peak := peak_limit(stats, expected, precision)):
            problems.append(f"one value of {name} is off by {stats.max_error:.3g}; {precision} explains {peak:.2g}")
    return limits, next(iter(problems), None)


def export_problem(reference: Reference) -> str | None:
    """How the exported graph differs from the PyTorch model, on the first image."""

    def check() -> str:
        meter, parts = CpuMeter(), reference.pipeline.parts
        exported = reference.float_session.run(reference.graph_feeds(reference.example))
        for (name, wanted), got in zip(
            parts(reference.outputs(reference.example)).items(), parts(exported).values(), strict=True
        ):
            if wanted.shape != got.shape:
                return f"{name} is {list(got.shape)}, not {list(wanted.shape)}"
            meter.add(name, wanted, got)
        return judge_parts(meter.totals(), ExpectedError(), "fp32")[1] or ""

    if reference.weights.graph:
        return None
    return reference.remember("export-check", str, check, *reference.example.values()) or None
