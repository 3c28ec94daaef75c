"""What `--weights` names."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from onnx import helper

from parity.core import cache
from parity.core.case import QUANTISED, Case
from parity.core.errors import InputError
from parity.core.paths import PACKAGE, resource
from parity.core.progress import announce
from parity.families.base import Settings
from parity.families.model_inputs import ModelInputs
from parity.graph.convert import HALVES, widen
from parity.graph.model import Graph
from parity.io.code import names_code
from parity.models.job import Job, merge
from parity.models.loading import load_module

if TYPE_CHECKING:
    from torch import nn


class Weights:
    """The reference model. Nothing is loaded that the cache can answer for."""

    rounded_to: int | None = None
    """The half type that an ONNX reference was written in."""

    def __init__(self, job: Job, case: Case | None = None) -> None:
        self._job, self._case, self._family = job, case or job.case, job.family
        given = self._case.weights
        self.bundled = given is None
        self._hub = ModelInputs(self._case).hub_model if job.module is None else None
        is_file = given is not None and job.module is None and not names_code(given) and not self._hub
        self.path = Path(str(given)).expanduser() if is_file else None
        if self.path is not None and not self.path.exists():
            self._family.fetch(self.path)
        if self.path is not None and not self.path.is_file():
            raise InputError(f"{self.path}: --weights must be a file, or a Hugging Face folder with its config.json")
        self._suffix = self.path.suffix.lower() if self.path else ""

    @cached_property
    def content(self) -> str | None:
        """A hash of the stored weights."""
        if self.bundled:
            demo = sorted((PACKAGE / "demo").glob("*.py"))
            return cache.digest(*sorted((resource("fixtures") / "weights").glob("*.npz")), *demo)
        if self.graph:
            return self.graph.digest
        if self._hub:
            return self._hub.content
        return cache.digest(self.path) if self.path else None

    @cached_property
    def key(self) -> str | None:
        """Changes whenever the model's outputs could. `None` where the user's code runs, which may change unseen."""
        if self.content is None or self._case.trust:
            return None
        family = [base.__module__ for base in type(self._family).__mro__[:-2]]
        versions = [cache.version(name) for name in ("torch", "ultralytics", "onnxruntime")]
        return cache.digest(
            self.content,
            (self._case.decode.raw, self._case.decode.nms_free is False),
            self._family.name,
            cache.code(*family),
            versions,
        )

    @cached_property
    def graph(self) -> Graph | None:
        """The reference, if it is an ONNX file."""
        if self.path is None or self._suffix != ".onnx":
            return None
        graph = Graph.load(self.path)
        # A file with no float model can still be measured against labels, or on another runtime.
        if graph.precision in QUANTISED and not (self._job.artifact and self._job.artifact.digest == graph.digest):
            raise InputError(f"{self.path} is quantised; the reference must be float. To check it, give it as --onnx")
        self.rounded_to = HALVES.get(graph.precision)
        return widen(graph)

    def require_as_fine_as(self, deployed: Graph | None) -> None:
        """A right FP32 file differs from its own FP16 copy in every weight, and its layers would be blamed for that."""
        if deployed is None or deployed.precision != "fp32" or self.graph is None or self.rounded_to is None:
            return
        half = helper.tensor_dtype_to_np_dtype(self.rounded_to)
        samples = [array.ravel()[:64] for array in deployed.weights.values() if array.dtype == np.float32]
        with np.errstate(over="ignore"):
            finer = sum(not np.array_equal(values, values.astype(half).astype(np.float32)) for values in samples)
        if finer > max(1, len(samples) / 2):
            raise InputError(f"{self.path} has half-precision weights, and --onnx has finer ones; swap the two files")

    @cached_property
    def module(self) -> "nn.Module | None":
        """The reference in eval mode and FP32 on the CPU, if it is a PyTorch model."""
        if self._suffix == ".onnx":
            return None
        announce("loading the model")
        return self._family.adapt(self._load().cpu().float().eval().requires_grad_(False), self._case)

    def settings(self) -> Settings:
        """What the model tells of itself."""
        if self.graph:
            return self._family.graph_settings(self.graph)

        def read() -> Settings:
            assert self.module is not None
            return merge(self._family.module_settings(self.module), self._hub.settings() if self._hub else {})

        return cache.value("settings", self.key, dict, read) if self.key else read()

    def _load(self) -> "nn.Module":
        if self.bundled:
            return self._family.demo_module(self._case)
        if self._hub:
            return self._hub.load(self._case.trust)
        return load_module(self._case, self._family, self._job.module)
