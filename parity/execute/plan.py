"""Which targets a job checks."""

from dataclasses import dataclass

from parity.backends import BACKENDS
from parity.backends.base import Backend
from parity.core.case import QUANTISED, Case, Precision
from parity.core.errors import InputError, unknown
from parity.io.calibration_cache import is_cache
from parity.models.artifact import ONNX, Artifact
from parity.models.job import Job

DUMPS, CANDIDATES = "dumps", "candidates"
"""The targets, and their `backend`, that are the user's own program."""


@dataclass(frozen=True)
class TargetPlan:
    name: str
    backend: str
    precision: Precision = "fp32"
    stages: tuple[str, ...] = ()
    required: bool = False
    """It was asked for, so being unable to run it is an error."""
    unavailable: str | None = None


def plan_targets(job: Job) -> list[TargetPlan]:
    case = job.case
    if job.artifact or is_cache(case.calibration):
        return _own_file(case, job.artifact)
    asked = [name.lower() for name in case.backend]
    usual = (name for name in BACKENDS.names() if BACKENDS.load(name).by_default)
    backends = [BACKENDS.load(name)(case) for name in dict.fromkeys(asked or usual)]
    plans = [plan for backend in backends for plan in _built(backend, job, bool(asked))]
    for precision in case.precision:
        if not any(plan.precision == precision and not plan.unavailable for plan in plans):
            reasons = "; ".join(f"{plan.backend}: {plan.unavailable}" for plan in plans if plan.unavailable)
            raise InputError(f"no backend here can run {precision}" + (f" ({reasons})" if reasons else ""))
    return plans


def plan_with_own_code(job: Job) -> list[TargetPlan]:
    """The user's dumps and code stand in for the targets that Parity would build, unless those are asked for too."""
    case, stages = job.case, job.family.stages
    if wrong := [name for name in case.candidates if name not in stages]:
        raise unknown("stage under [candidates]", wrong[0], stages)
    own = {DUMPS: stages if case.dumps else (), CANDIDATES: tuple(name for name in stages if name in case.candidates)}
    precision: Precision = case.precision[0] if case.precision else "fp32"
    plans = [TargetPlan(name, name, precision, judged, True) for name, judged in own.items() if judged]
    asked = case.backend or job.artifact or is_cache(case.calibration)
    return plans + (plan_targets(job) if asked or not plans else [])


def _built(backend: Backend, job: Job, asked: bool) -> list[TargetPlan]:
    stages, wanted = job.family.stages, job.case.precision
    reason = backend.missing()
    if not reason and wanted and not set(wanted) & set(backend.precisions):
        reason = f"it runs {', '.join(backend.precisions)} only"
    if reason:
        return [TargetPlan(backend.name, backend.name, stages=stages, required=asked, unavailable=reason)]
    precisions = [p for p in dict.fromkeys(wanted or backend.default_precisions()) if p in backend.precisions]
    if not wanted and job.generates_inputs:  # They cannot judge a quantised model.
        precisions = [p for p in precisions if p not in QUANTISED]
    return [TargetPlan(f"{backend.name}-{p}", backend.name, p, stages, asked) for p in precisions]


def _own_file(case: Case, artifact: Artifact | None) -> list[TargetPlan]:
    """The user's file is the engine stage alone. It is judged at the precision that it is written in."""
    native = artifact.format if artifact and artifact.format != ONNX else None
    if artifact and native and (others := [name for name in case.backend if name.lower() != native]):
        raise InputError(f"{artifact.path}: only {native} runs this file, and {others[0]} was asked for")
    precisions, written = case.precision, artifact.precision if artifact else None
    if is_cache(case.calibration):
        if (not native and written in QUANTISED) or set(precisions) - {"int8"}:
            raise InputError(
                f"{case.calibration}: a calibration cache goes with a float ONNX model or its engine, at int8 alone"
            )
        precisions = ("int8",)
    elif artifact and written:
        if precisions and set(precisions) - {written, "tf32" if written == "fp32" else written}:
            advice = "" if native else ", or give the file as --weights to convert it"
            raise InputError(f"{artifact.path} is {written}; leave out --precision{advice}")
        precisions = precisions or (written,)
    elif len(precisions) > 1:
        raise InputError("an engine has one precision")

    plans = []
    for name in (native,) if native else case.backend or ("onnxruntime",):
        backend = BACKENDS.load(name.lower())(case)
        reason = backend.missing() if native or backend.runs_onnx else "it cannot run an ONNX file"
        for precision in precisions or ("fp32",):
            label = f"{backend.name}-{precision if precisions else 'engine'}"
            plans.append(TargetPlan(label, backend.name, precision, ("engine",), True, reason))
    return plans
