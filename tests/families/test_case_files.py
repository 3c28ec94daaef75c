"""The families' case files, and the manual of their keys."""

import re
from pathlib import Path

import pytest
from msgspec import Struct, structs

from parity.core import case
from parity.families import FAMILIES
from parity.models.job import Job


@pytest.mark.parametrize("name", FAMILIES.names())
def test_a_familys_file_is_a_case_file(name):
    family = Job.of(name).family
    assert family.name == Job.of(family.case_file()).case.family == name


def test_the_manual_has_every_key_and_no_other():
    manual = (Path(__file__).parents[2] / "docs" / "case-file.md").read_text()
    cells = " ".join(re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE))
    documented = {*re.findall(r"`(\w+)`", cells), *re.findall(r"^## `\[(\w+)\]`", manual, re.MULTILINE)}
    tables = [table for table in vars(case).values() if isinstance(table, type) and issubclass(table, Struct)]
    assert documented == {field.name for table in tables if table is not Struct for field in structs.fields(table)}
