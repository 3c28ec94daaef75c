"""The user's code is checked as it is now, however often one process loads it."""

import os
import sys

import pytest

from parity.io import code
from parity.io.code import load_object


@pytest.fixture(autouse=True)
def own_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(code, "_OWN", code._OwnCode())
    yield
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def write(path, text):
    """Always with one time, as an edit within a second has, or a copy that keeps its original's."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(path, (1e9, 1e9))


def edit(path, text):
    start = code._OWN._entered
    write(path, text)
    while path.stat().st_ctime_ns < start:  # Files get a coarser clock's time.
        write(path, text)


@pytest.mark.parametrize("name", ["my_port:stage", "my_port.py:stage"])
@pytest.mark.parametrize(
    "source",
    [
        "from my_tools import limit\ndef stage(): return limit.VALUE",
        "def stage():\n from my_tools.limit import VALUE\n return VALUE",
    ],
    ids=["at once", "when called"],
)
def test_an_edit_to_what_it_imports_is_seen(tmp_path, name, source):
    write(tmp_path / "my_port.py", source)
    write(tmp_path / "my_tools" / "limit.py", "VALUE = 1")
    assert load_object(name)() == 1
    edit(tmp_path / "my_tools" / "limit.py", "VALUE = 2")
    assert load_object(name)() == 2


def test_an_edit_to_a_module_on_the_path_is_seen(tmp_path):
    write(tmp_path / "src" / "my_net.py", "build = 1")
    sys.path.append(str(tmp_path / "src"))
    assert load_object("my_net:build") == 1
    edit(tmp_path / "src" / "my_net.py", "build = 2")
    assert load_object("my_net:build") == 2


def test_each_file_gets_its_own_neighbours(tmp_path):
    for version in "ab":
        write(tmp_path / version / "port.py", "from my_tools import stage")
        write(tmp_path / version / "my_tools.py", f"stage = {version!r}")
    assert [load_object(f"{version}/port.py:stage") for version in "aba"] == ["a", "b", "a"]


def test_unchanged_modules_and_installed_libraries_are_imported_once(tmp_path):
    write(tmp_path / "my_net.py", "state = []")
    library, state = load_object("numpy:ndarray"), load_object("my_net:state")
    assert load_object("my_net:state") is state
    edit(tmp_path / "my_net.py", "state = [1]")
    assert load_object("my_net:state") == [1]
    assert sys.modules["numpy"].ndarray is library
