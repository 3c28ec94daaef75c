"""The pytest entry point. It does nothing, and imports nothing, unless the command is `pytest parity ...`.

It is installed outside the `parity` package, so that a project with its own package of that name keeps working.
"""

from pathlib import Path

import pytest

TARGET = "parity"


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    targets = [arg for arg in parser.parse_known_args(args).file_or_dir if Path(arg) == Path(TARGET)]
    if targets and (_is_ours(Path(TARGET)) or any(arg.partition("=")[0] == "--model" for arg in args)):
        from parity.testing.plugin import activate

        activate(early_config, parser, args, targets)


def _is_ours(folder: Path) -> bool:
    """False where `parity` is a folder with the user's own code, whose tests they mean to run."""
    return (folder / "testing" / "entry" / "pytest_parity.py").exists() or not any(folder.rglob("*.py"))
