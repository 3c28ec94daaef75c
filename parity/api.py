"""The Python API. Each function takes the commands' options, and any key of a case file, as keywords."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.core.errors import InputError, ParityError
from parity.core.results import Results

if TYPE_CHECKING:
    from parity.commands.rebuild import Builds
    from parity.commands.reduce import Reduced
    from parity.commands.session import Run
    from parity.compare.diff_results import Diff
    from parity.models.job import Job

__all__ = [
    "InputError",
    "ParityError",
    "Results",
    "diff",
    "doctor",
    "gate",
    "init",
    "inputs",
    "layers",
    "load_results",
    "probes",
    "rebuild",
    "reduce",
    "repair",
    "report",
    "run",
    "study",
]


def run(model: str | Path | None = None, *, guarded: bool = False, **options: Any) -> Results:
    """Check every stage of every target, and write the report and dumps to `out`.

    `weights` may be a `torch.nn.Module`. With `guarded`, the work is done in a child process, so that a runtime that
    crashes takes down only its own target; the calling script then needs an `if __name__ == "__main__"` guard.
    Bad input raises `InputError`; a failed check does not raise, so look at the verdict.
    """
    from parity.commands.gate_run import plain_run

    return _publish(_job("run", model, options), partial(plain_run, guarded=guarded))


def layers(model: str | Path | None = None, *, isolate: bool = True, guarded: bool = False, **options: Any) -> Results:
    """The layer table alone; by default, of ONNX Runtime's targets."""
    from parity.commands.layers import LayersRun

    return _publish(_job("layers", model, options, isolate=isolate), lambda job: LayersRun(job, isolate, guarded))


def gate(
    model: str | Path | None = None,
    *,
    update_baseline: bool = False,
    junit: str | Path | None = None,
    markdown: str | Path | None = None,
    guarded: bool = False,
    **options: Any,
) -> Results:
    """Measure each target's accuracy against the reference's; see each target's `accuracy`.

    `out` gets junit.xml and summary.md beside the report. `junit` and `markdown` name further copies.
    """
    from parity.commands.gate_run import GateRun
    from parity.report.publish_gate import summarising

    job = _job("gate", model, options, update_baseline=update_baseline or None)
    with summarising(job.out, junit, markdown) as summarise:
        return summarise(_publish(job, partial(GateRun, guarded=guarded, update_baseline=update_baseline)))


def diff(
    reference: str | Path,
    actual: str | Path,
    *,
    map: Mapping[str, str] | None = None,
    only: Sequence[str] = (),
    out: str | Path | None = None,
    **options: Any,
) -> "Diff":
    """Compare two dump files or folders, with no model. `options` are the fields of `DiffOptions`."""
    from parity.commands.diff import DiffOptions, diff_dumps

    patterns = [only] if isinstance(only, str) else only
    compare = partial(diff_dumps, _path(reference), _path(actual), DiffOptions(**options), map or {}, patterns)
    if out is None:
        return compare()
    from parity.report.diff_html import publish_diff

    return publish_diff(compare, _path(out))


def repair(
    model: str | Path | None = None, *, ort_defaults: bool = False, guarded: bool = False, **options: Any
) -> Results:
    """Write `out`/repaired.onnx, the cheapest fix of `onnx` (or of Parity's own INT8) within `max_drop`.

    `ort_defaults` starts from ONNX Runtime's default INT8 instead. The verdict is `fail` if the goal was missed.
    """
    from parity.commands.repair.check import check_repair
    from parity.commands.repair.run import RepairRun

    start = partial(RepairRun, check=check_repair, guarded=guarded, ort_defaults=ort_defaults)
    return _publish(_job("repair", model, options, ort_defaults=ort_defaults or None), start)


def study(model: str | Path | None = None, *, guarded: bool = False, **options: Any) -> Results:
    """Compare the calibrators, at several numbers of images. The figures are in the results' `study`."""
    from parity.commands.repair.run import RepairRun
    from parity.commands.repair.setup import check_study

    return _publish(_job("study", model, options), partial(RepairRun, check=check_study, guarded=guarded))


def init(weights: str | Path, out: str | Path | None = None, **options: Any) -> Path:
    """Write a commented case file for a model, at `out` or as `<weights>.toml`. Never replaces a file."""
    from parity.commands.init import write_case

    return write_case(str(weights), _path(out) if out else None, **options)


def inputs(model: str | Path | None = None, **options: Any) -> tuple[Path, str]:
    """Write the reference's tensors under `out`. Returns their folder, and trtexec's argument for the first image."""
    from parity.commands.handouts import write_inputs
    from parity.execute.worker import Worker
    from parity.models.job import Job

    return Worker(Job.of(model, **options)).run(write_inputs)


def probes(model: str | Path | None = None, **options: Any) -> list[Path]:
    """Write images under `out` that bring out the faults which plain photos hide."""
    from parity.commands.handouts import write_probes
    from parity.execute.worker import Worker
    from parity.models.job import Job

    return Worker(Job.of(model, **options)).run(write_probes)


def reduce(model: str | Path | None = None, **options: Any) -> "Reduced":
    """Write `out`/reduced: the smallest graph that the runtime gets wrong, with its inputs, outputs and a script."""
    from parity.commands.reduce import reduce
    from parity.execute.worker import Worker
    from parity.models.job import Job

    return Worker(Job.of(model, **options)).run(reduce)


def rebuild(model: str | Path | None = None, *, times: int = 3, **options: Any) -> "Builds":
    """Build one TensorRT engine `times` times, and compare the builds' results and kernels in `out`/builds.json."""
    from parity.commands.rebuild import rebuild
    from parity.execute.worker import Worker
    from parity.models.job import Job

    return Worker(Job.of(model, **{"backend": "tensorrt"} | options)).run(partial(rebuild, times=times))


def load_results(path: str | Path) -> Results:
    """Read a results.json, or the one in a folder."""
    from parity.io.results import read_results

    path = _path(path)
    return read_results(path / "results.json" if path.is_dir() else path)


def report(path: str | Path, out: str | Path | None = None) -> Path:
    """Draw index.html from saved results, beside them or in the folder `out`."""
    from parity.io.out import OutFolder
    from parity.report.html import write_html

    results, path = load_results(path), _path(path)
    page = OutFolder(_path(out) if out else path if path.is_dir() else path.parent).claim("index.html")
    write_html(results, page)
    return page


def doctor() -> list[tuple[str, bool, str]]:
    """What can run here: each part, whether it can, and its version or the reason."""
    from parity.commands.doctor import examine_machine

    return examine_machine()


def _path(given: str | Path) -> Path:
    return Path(given).expanduser()


def _job(function: str, model: str | Path | None, options: dict[str, Any], **switches: bool | None) -> "Job":
    """Unless a front gives its command line, the results record this call."""
    from parity.models.job import Job

    keywords = [f"{key}={_literal(value)}" for key, value in (options | switches).items() if value is not None]
    arguments = ", ".join(keywords if model is None else [_literal(model), *keywords])
    return Job.of(model, **{"command": f"from parity import api; api.{function}({arguments})"} | options)


def _literal(value: Any) -> str:
    """As Python source. A live module or function has none, and goes by its name."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_literal(entry)}" for key, entry in value.items()) + "}"
    if callable(value):
        return f"<{getattr(value, '__name__', type(value).__name__)}>"
    return repr(str(value) if isinstance(value, Path) else value)


def _publish(job: "Job", start: "Callable[[Job], Run]") -> Results:
    """The last result is withdrawn before anything can be refused."""
    from parity.report.publish import publish, publishing

    with publishing(job.out, job.name):
        results = start(job).everything()
        publish(results, job.out)
    return results
