"""Turning `pytest parity --model ...` into a run."""

import re
import shlex
import sys
from typing import Any

import pytest

from parity.core.errors import ParityError, one_line
from parity.core.libraries import clashes
from parity.core.options import GATE_OPTIONS, OPTIONS
from parity.core.processes import preload

_OPTIONS = (*OPTIONS, *GATE_OPTIONS)


def activate(config: pytest.Config, parser: pytest.Parser, args: list[str], targets: list[str]) -> None:
    """Our options are registered under a prefix, because the user's conftest may have a `--model` of its own."""
    command = shlex.join(["pytest", *config.invocation_params.args])
    starter = _Starter(command, targets, list(args))
    config.add_cleanup(starter.withdraw_if_refused)
    group = parser.getgroup("parity", "parity (after `pytest parity`, the `parity-` prefix may be left out)")
    for option in _OPTIONS:
        kind = {"action": "store_true"} if option.kind is bool else {"type": option.kind, "metavar": option.metavar}
        group.addoption(f"--parity-{option.flag[2:]}", default=None, help=option.help, **kind)
    flags = {option.flag for option in _OPTIONS}
    args[:] = [f"--parity-{arg[2:]}" if arg.partition("=")[0] in flags else arg for arg in args]
    config.known_args_namespace.file_or_dir = parser.parse_known_args(args).file_or_dir
    config.pluginmanager.register(starter, "parity-starter")


class _Starter:
    def __init__(self, command: str, targets: list[str], args: list[str]) -> None:
        self._command, self._targets = command, targets
        self._words = [re.sub("^--parity-", "--", arg) for arg in args if arg not in targets]
        self._started, self._refusal = False, ""

    def withdraw_if_refused(self) -> None:
        """pytest has no hook for a command line or a conftest that it refuses, but cleans up while it raises."""
        if self._refusal or (not self._started and sys.exc_info()[1]):
            from parity.report.withdraw import UNPARSED, withdraw

            withdraw("run", self._words, self._refusal or UNPARSED)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for clash in clashes():
            terminalreporter.write_line(f"warning: {clash}", yellow=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._started = True
        if config.getoption("help") or set(self._targets).isdisjoint(config.args):
            return
        preload()
        from parity.models.job import Job
        from parity.report.withdraw import withdraw_elsewhere
        from parity.testing.suite import Suite

        config.args[:] = [arg for arg in config.args if arg not in self._targets]
        options = {option.name: config.getoption(f"parity_{option.name}") for option in _OPTIONS}
        updating = bool(options.pop("update_baseline"))
        reports = not hasattr(config, "workerinput") and not config.getoption("collectonly")
        try:
            job = Job.of(command=self._command, **options)
            if reports:
                withdraw_elsewhere(job, f"a later run of these weights is in {job.out}")
            config.pluginmanager.register(Suite(config, job, updating), "parity-suite")
        except ParityError as error:
            self._refusal = one_line(error) if reports else ""
            raise pytest.UsageError(one_line(error)) from None
