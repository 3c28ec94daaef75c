"""A run as pytest items: one for each target and stage."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pytest
from filelock import FileLock
from rich.console import Console

from parity.commands.gate_run import GateRun, plain_run
from parity.commands.target import Outcome
from parity.core.accuracy import STAGE as GATE_STAGE
from parity.core.errors import ParityError, one_line
from parity.core.paths import write_atomically
from parity.core.results import Results
from parity.execute.plan import TargetPlan
from parity.models.inputs import weights_label
from parity.models.job import Job
from parity.report.gate import show_gate
from parity.report.publish import publish, publishing
from parity.report.terminal import finding_line, plain, show_results, showing_progress

T = TypeVar("T")

_SHARED_FOLDER = "PARITY_SHARED_FOLDER"
"""Where the controller and xdist's workers leave each other what they have done."""


class Suite:
    """The plugin for one run. Each target is checked once, by whichever process first needs it."""

    def __init__(self, config: pytest.Config, job: Job, update_baseline: bool = False) -> None:
        self._config = config
        self._results: Results | None = None
        self._controls = not hasattr(config, "workerinput") and not config.getoption("collectonly")
        self._outcomes: dict[str, Outcome | str] = {}
        self._held = ExitStack()
        config.add_cleanup(self._held.close)
        if self._controls:  # The last result is withdrawn before anything can be refused.
            self._held.enter_context(publishing(job.out, job.name))
        self._run = plain_run(job, True, update_baseline)
        self.plans = self._run.plans
        self.stages_of = self._run.stages_of
        self._selected: set[str] = set()
        config.addinivalue_line("markers", "xdist_group(name): items that pytest-xdist runs on one worker")
        if hasattr(config, "workerinput"):
            config.option.loadgroup = config.option.loadgroup or config.workerinput["parity_groups"]
        elif getattr(config.option, "dist", "no") == "load":
            config.option.dist = "loadgroup"
        if self._controls:
            self._run.clear()
            os.environ[_SHARED_FOLDER] = self._held.enter_context(tempfile.TemporaryDirectory(prefix="parity-"))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["parity_groups"] = self._config.option.dist == "loadgroup"

    def pytest_report_header(self) -> str:
        return plain(f"parity: {weights_label(self._run.job.case)}").plain

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if isinstance(collector, pytest.Session):
            report.result.append(Checks.from_parent(collector, name="parity", nodeid="parity", suite=self))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected = {item.plan.name for item in session.items if isinstance(item, StageItem)}

    def outcome(self, plan: TargetPlan) -> Outcome | str:
        """The target's outcome, or why the reference could not be opened. Selecting a stage checks them all."""

        def describe() -> Results:
            try:
                results = self._run.describe()
                if not hasattr(self._config, "workerinput"):
                    self._run.survey([plan for plan in self.plans if plan.name in self._selected])
                elif isinstance(self._run, GateRun):
                    self._run.share_reference()
                return results
            except ParityError as error:
                return Results(verdict="error", case=self._run.job.case.name, reason=one_line(error))

        if plan.name not in self._outcomes:
            with self._progress():
                reason = self._once("reference", Results, describe).reason
                check = partial(self._run.check, plan)
                self._outcomes[plan.name] = reason or self._once(f"target-{plan.name}", Outcome, check)
        return self._outcomes[plan.name]

    def _progress(self) -> ExitStack:
        """Drawn on the real terminal, below pytest's own line."""
        stack = ExitStack()
        capture = self._config.pluginmanager.getplugin("capturemanager")
        if capture and self._controls:
            stack.enter_context(capture.global_and_fixture_disabled())
            if (console := Console()).is_terminal:
                # The bar erases its line when it ends, so it gets one of its own, and the cursor is put back after.
                console.file.write("\x1bD\x1bD\x1bM\x1bM\x1b7\r\n")
                stack.callback(print, "\x1b8", end="", flush=True)
                stack.enter_context(showing_progress(console))
        return stack

    def _once(self, name: str, shape: type[T], make: Callable[[], T]) -> T:
        path = Path(os.environ[_SHARED_FOLDER], name)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                write_atomically(path, msgspec.msgpack.encode(make()))
        return msgspec.msgpack.decode(path.read_bytes(), type=shape)

    def _saved(self, name: str, shape: type[T]) -> T | None:
        path = Path(os.environ[_SHARED_FOLDER], name)
        return msgspec.msgpack.decode(path.read_bytes(), type=shape) if path.exists() else None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._run.close()
        # pytest-xdist ends a run that `-x` stops as an interrupted one.
        stopped = exitstatus == pytest.ExitCode.INTERRUPTED and session.testsfailed
        if not self._controls or not (stopped or exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)):
            return
        results = self._saved("reference", Results) or Results(verdict="error", reason="no check was selected")
        if not results.reason:
            outcomes = {plan.name: self._saved(f"target-{plan.name}", Outcome) for plan in self.plans}
            if left_out := [name for name, outcome in outcomes.items() if outcome is None]:
                gated = ", and so not gated" if isinstance(self._run, GateRun) else ""
                results.notes.append(f"not run{gated}: {', '.join(left_out)}")
            obstacles = ["the run stopped before it had checked every target"] if exitstatus and left_out else []
            results = self._run.finish(results, filter(None, outcomes.values()), obstacles)
        try:
            publish(results, self._run.job.out)
        except ParityError as error:
            results = Results(verdict="error", case=results.case, reason=one_line(error))
        self._results = results
        if results.verdict != "pass" and not exitstatus:  # Everything was skipped, or the failing item deselected.
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._results:
            terminalreporter.section("parity")
            colour = terminalreporter.hasmarkup
            console = Console(force_terminal=colour, no_color=not colour, highlight=False)
            with console.capture() as screen:
                show_results(console, self._results, self._run.job.out, partial(show_gate, results=self._results))
            terminalreporter.write(screen.get())


class Checks(pytest.Collector):
    def __init__(self, *, suite: Suite, **node: Any) -> None:
        super().__init__(**node)
        self._suite = suite

    def collect(self) -> Iterator["StageItem"]:
        for plan in self._suite.plans:
            for stage in self._suite.stages_of(plan):
                item = StageItem.from_parent(
                    self, name=f"{stage}[{plan.name}]", suite=self._suite, plan=plan, stage=stage
                )
                item.add_marker(pytest.mark.xdist_group(plan.name))
                yield item


class StageItem(pytest.Item):
    def __init__(self, *, suite: Suite, plan: TargetPlan, stage: str, **node: Any) -> None:
        super().__init__(**node)
        self._suite, self.plan, self._stage = suite, plan, stage

    def runtest(self) -> None:
        outcome = self._suite.outcome(self.plan)
        if isinstance(outcome, str):
            self.session.shouldfail = "the reference could not be run"
            pytest.fail(plain(outcome).plain, pytrace=False)
        if (result := next((stage for stage in outcome.target.stages if stage.name == self._stage), None)) is None:
            pytest.skip("its engine could not run")
        self.user_properties += [("summary", plain(result.summary).plain), ("emulated", outcome.target.emulated)]
        if result.status == "skip":
            pytest.skip(result.summary)
        if result.status != "pass":
            findings = [finding for finding in outcome.findings if self._stage in (finding.stage, GATE_STAGE)]
            lines = [finding_line(finding) for finding in findings]
            pytest.fail("\n".join(plain(line).plain for line in lines or [result.summary]), pytrace=False)

    def reportinfo(self) -> tuple[str, int, str]:
        return "parity", 0, self.name
