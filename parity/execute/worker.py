"""Where the checks run: in this process, or in a child so that a crashing runtime takes down only its target."""

import os
import signal
from collections.abc import Callable
from functools import cached_property
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from parity.core import processes
from parity.core.errors import ParityError, one_line
from parity.core.progress import announce, listening
from parity.models.job import Job

if TYPE_CHECKING:
    from parity.models.reference import Reference

S = TypeVar("S")
T = TypeVar("T")

Task: TypeAlias = Callable[["Reference"], T]
"""Must pickle: a module's function, or a `partial` of one."""


class _OnState(NamedTuple):
    kind: Callable[["Reference"], Any]
    task: Callable[[Any], Any]


class Worker:
    """Runs tasks here, on one reference."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._states: dict[object, Any] = {}
        # PyTorch's threads spin while they wait. Beside ONNX Runtime or a busy core, that made runs ten times slower.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    @cached_property
    def _reference(self) -> "Reference":
        from parity.models.reference import Reference

        return Reference(self.job)

    def run(self, task: Task[T] | _OnState) -> T:
        """Raises only `ParityError`, unless `$PARITY_DEBUG` asks for the traceback."""
        try:
            if not isinstance(task, _OnState):
                return task(self._reference)
            if task.kind not in self._states:
                self._states[task.kind] = task.kind(self._reference)
            return task.task(self._states[task.kind])
        except Exception as error:  # A runtime, the user's code or the disk; none may take the other targets down.
            if os.environ.get("PARITY_DEBUG") or isinstance(error, ParityError):
                raise
            raise ParityError(one_line(error)) from error

    def run_on(self, kind: Callable[["Reference"], S], task: Callable[[S], T]) -> T:
        """A task on the worker's one `kind(reference)`, which keeps what earlier tasks left in it."""
        return self.run(_OnState(kind, task))

    def close(self) -> None:
        vars(self).pop("_reference", None)
        self._states.clear()


class ChildWorker(Worker):
    """Runs tasks in one child process, and starts another if that dies."""

    _child: tuple[BaseProcess, Connection] | None = None

    def run(self, task: Task[T] | _OnState) -> T:
        process, pipe = self._child = self._child or self._start()
        try:
            pipe.send(task)
            while (message := pipe.recv())[0] == "progress":
                announce(*message[1])
        except (EOFError, ConnectionError):
            process.join()
            self._child, code = None, process.exitcode or 0
            how = signal.Signals(-code).name if code < 0 else f"status {code}"
            hint = "; it may have run out of memory" if how == "SIGKILL" else ""
            raise ParityError(f"the process that ran it crashed ({how}){hint}") from None
        if message[0] == "error":
            raise message[1]
        return message[1]

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = processes.context()
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self.job, theirs))
        process.start()
        theirs.close()
        return process, ours

    def close(self) -> None:
        if self._child:
            process, pipe = self._child
            pipe.close()
            process.kill()  # It holds nothing unsaved, and unloading the runtimes takes a second.
            process.join()
            self._child = None


def _serve(job: Job, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    worker = Worker(job)
    with listening(lambda *progress: pipe.send(("progress", progress))):
        while True:
            try:
                message: tuple[str, Any] = ("done", worker.run(pipe.recv()))
            except EOFError:
                return
            except ParityError as error:
                message = ("error", error)
            pipe.send(message)
