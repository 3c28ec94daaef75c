"""`parity repair` and `parity study`, as runs with one target."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from parity.commands.session import CALIBRATION, Run
from parity.commands.target import Outcome
from parity.core.case import QUANTISED, Precision
from parity.core.errors import InputError
from parity.core.repair import Repair, Study
from parity.core.results import Results, Target
from parity.execute.plan import TargetPlan, plan_targets
from parity.io.calibration_cache import is_cache
from parity.io.out import OutFolder
from parity.models.artifact import ONNX
from parity.models.job import Job

DEMO_SCENES = 128
MODELS = ("repaired.onnx", "float.onnx", "original.onnx")


@dataclass
class RepairOutcome(Outcome):
    repair: Repair | None = None
    study: Study | None = None


class RepairRun(Run):
    """`check` returns a `RepairOutcome`."""

    _written: Precision | None
    """The precision of the user's file, once the plans are made."""

    def __init__(self, job: Job, check: Callable[..., Outcome], guarded: bool = False, **settings: Any) -> None:
        case = job.case
        if case.weights is None and case.images is None and case.limit is None:
            job = replace(job, options=job.options | {"limit": DEMO_SCENES})
        if not case.backend:
            job = replace(job, options=job.options | {"backend": "onnxruntime"})
        self._settings = settings
        super().__init__(job, partial(check, **settings), guarded)

    @cached_property
    def plans(self) -> list[TargetPlan]:
        case = self.job.case
        artifact = self.job.artifact
        if case.dumps or (artifact and artifact.format != ONNX):
            raise InputError("this works on an ONNX graph; give the file that the engine was built from with --onnx")
        if len(case.backend) > 1 or len(case.precision) > 1 or case.backend[0].lower() == "torch":
            raise InputError("give one --precision, and one --backend that runs ONNX")
        if self._settings.get("ort_defaults") and (is_cache(case.calibration) or case.precision not in ((), ("int8",))):
            raise InputError("--ort-defaults makes INT8 from images; leave out --precision and the calibration cache")
        # What the file is written in, unless that is float: then it is the model to quantise.
        options = {key: value for key, value in self.job.options.items() if key != "precision"}
        own = plan_targets(replace(self.job, options=options | {"precision": []}))[0]
        self._written = own.precision if artifact else None
        written: Precision = own.precision if artifact and own.precision != "fp32" else "int8"
        precision = case.precision[0] if case.precision else written
        if precision not in (*QUANTISED, "fp16", "bf16"):
            raise InputError(f"there is nothing to repair at {precision}; choose int8, fp8, fp16 or bf16")
        # An engine is built on the machine that runs it, so its model is often repaired on another, in emulation.
        unavailable = None if own.backend == "tensorrt" else own.unavailable
        return [TargetPlan(f"{own.backend}-{precision}", own.backend, precision, ("engine",), True, unavailable)]

    def clear(self) -> None:
        """An earlier repair must not be taken for this one's. A study writes no model, and so removes none."""
        if "ort_defaults" not in self._settings:
            return super().clear()
        out, case = OutFolder(self.job.out), self.job.case
        for name in MODELS:
            for given in filter(None, (case.deployed, case.onnx, case.weights)):
                if out.holds(name, Path(given)):
                    raise InputError(f"this run would replace {given}; choose another --out")
        super().clear()
        for prefix in (*MODELS, "keep_float."):
            out.clear(prefix)
        return None

    def calibration_used(self, targets: list[Target]) -> set[str]:
        """A repair chooses its own calibrator. The user's serves only the model before it, if Parity quantises that."""
        case, (plan,) = self.job.case, self.plans
        repairing_own = self._settings.get("ort_defaults") is False and not is_cache(case.calibration)
        made = repairing_own and plan.precision in QUANTISED and self._written != plan.precision
        return set(CALIBRATION) if made else {"calibration"}

    def finish(self, results: Results, outcomes: Iterable[Outcome], obstacles: Sequence[str] = ()) -> Results:
        (outcome,) = outcomes
        if isinstance(outcome, RepairOutcome):
            results.repair, results.study = outcome.repair, outcome.study
        return super().finish(results, [outcome], obstacles)
