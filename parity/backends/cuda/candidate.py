"""The user's own kernel as a stage: a `.cu` file, or a PyCUDA callable."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.backends import cuda
from parity.backends.cuda.entries import entry
from parity.core.errors import InputError, ParityError, UnsupportedError, one_line
from parity.core.results import Finding
from parity.core.tensors import Sample, Tensors, Trace
from parity.io.code import load_object
from parity.stages.base import Stage

if TYPE_CHECKING:
    from parity.backends.cuda.guards import Check, Launch

PYCUDA = "pycuda:"

_ADVICE: "dict[Check, tuple[str, str]]" = {
    "out-of-bounds": ("unknown", "Return early from each thread whose index is outside the output."),
    "out-of-bounds-read": ("nondeterminism", "Clamp each index to its buffer before reading."),
    "input-overwritten": ("unknown", "Write only to the output; the caller may use the input again."),
    "unwritten": ("nondeterminism", "Write every element, padding too: a reused buffer still holds the last image."),
    "stale": ("nondeterminism", "Set each element before adding to it or reading it."),
    "race": ("nondeterminism", "Give each element one writer, and put a barrier between a write and its readers."),
}
"""The cause and the fix."""

_SIGNATURE_CHECK = """
namespace parity_check {
template <class T> struct Bare { using type = T; };
template <class T> struct Bare<const T*> { using type = T*; };
template <class... A> struct Bare<void(A...)> { using type = void(typename Bare<A>::type...); };
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
static_assert(same<Bare<decltype(::NAME)>::type, Bare<void(PARAMETERS)>::type>, "parity_check");
}
"""
"""A kernel with other parameters would read its arguments as rubbish, and take the GPU's context down with it."""


def is_kernel(spec: str) -> bool:
    return spec.startswith(PYCUDA) or spec.lower().endswith(".cu")


class KernelCandidate:
    """A `StageFunction` that also gathers what the kernel does wrong with memory."""

    def __init__(self, spec: str, stage: Stage) -> None:
        self.spec, self.stage = spec, stage
        self._parameters, self._call = entry(stage)
        if reason := cuda.missing():
            raise UnsupportedError(f"{spec} cannot run: {reason}")
        self._launch = (
            _from_pycuda(spec) if spec.startswith(PYCUDA) else _from_file(Path(spec), stage.name, self._parameters)
        )
        self._faults: dict[Check, dict[str, str]] = {}

    def __call__(self, sample: Sample, trace: Trace) -> Tensors:
        from parity.backends.cuda.guards import Trial

        trial = Trial(self._watched, self._call(sample, trace), self._parameters)
        output = trial.run()
        for check, what in trial.faults.items():
            self._faults.setdefault(check, {}).setdefault(sample.name, what)
        return {self.stage.name: output}

    def findings(self, target: str) -> list[Finding]:
        """One for each kind of fault that the calls so far have shown."""
        found = []
        for check, (cause, fix) in _ADVICE.items():
            if by_image := self._faults.get(check):
                image, what = next(iter(by_image.items()))
                message = f"the kernel {what} ({image}{f' and {len(by_image) - 1} more' if len(by_image) > 1 else ''})"
                evidence = {"check": check, "kernel": self.spec, "images": list(by_image)}
                found.append(
                    Finding(
                        target=target, stage=self.stage.name, cause=cause, message=message, fix=fix, evidence=evidence
                    )
                )
        return found

    def _watched(self, *arguments: Any) -> None:
        from parity.backends.cuda import runtime

        try:
            self._launch(*arguments)
            runtime.synchronize()
        except ParityError:
            raise
        except Exception as error:  # The user's callable, or a fault on the GPU such as an illegal address.
            raise ParityError(f"{self.spec} crashed: {one_line(error).partition(' Search for ')[0]}") from error


def compile_candidate(path: Path, name: str, parameters: str, arch: str) -> bytes:
    """The cubin of a file whose kernel `name` takes these parameters, `const` aside."""
    from parity.backends.cuda import runtime

    if not path.is_file():
        raise InputError(f"{path}: no such file")
    wrong = InputError(f'{path}: it must define extern "C" __global__ void {name}({parameters})')
    try:
        cubin = runtime.compile_file(
            path, arch, _SIGNATURE_CHECK.replace("NAME", name).replace("PARAMETERS", parameters)
        )
    except InputError:
        runtime.compile_file(path, arch)  # An error in the file itself comes first.
        raise wrong from None
    if f".nv.constant0.{name}\0".encode() not in cubin:  # The section that holds a kernel's parameters.
        raise wrong
    return cubin


def _from_file(path: Path, name: str, parameters: str) -> "Launch":
    from parity.backends.cuda import runtime

    return runtime.Kernel(runtime.Module(path, compile_candidate(path, name, parameters, runtime.architecture())), name)


def _from_pycuda(spec: str) -> "Launch":
    with _in_torchs_context(spec):
        function = load_object(spec.removeprefix(PYCUDA))

    def launch(grid: tuple[int, ...], block: tuple[int, ...], *arguments: Any) -> None:
        typed = [np.int32(a) if isinstance(a, int) else np.float32(a) if isinstance(a, float) else a for a in arguments]
        with _in_torchs_context(spec):
            function(*typed, block=block, grid=grid)

    return launch


@contextmanager
def _in_torchs_context(spec: str) -> Iterator[None]:
    """PyCUDA has no way to use torch's stream, so the device is idle on entry."""
    import torch

    try:
        from pycuda import driver
    except ImportError as error:
        raise UnsupportedError(f"{spec} needs PyCUDA; python -m parity.install pycuda ({one_line(error)})") from error
    torch.cuda.synchronize()
    driver.init()
    context = driver.Device(torch.cuda.current_device()).retain_primary_context()
    context.push()
    try:
        yield
        if driver.Context.get_current() != context:
            driver.Context.pop()
            raise InputError(f"{spec} makes a CUDA context of its own; remove `import pycuda.autoinit`")
    finally:
        driver.Context.pop()
