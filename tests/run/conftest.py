"""The bundled detector, for tests that edit its graph."""

import copy

import pytest

from parity.models.job import Job
from parity.models.reference import Reference


@pytest.fixture(scope="module")
def reference():
    return Reference(Job.of(limit=4))


@pytest.fixture
def model(reference):
    return copy.deepcopy(reference.graph.model)
