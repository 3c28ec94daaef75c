"""Running a compiled graph, whole or from the middle."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from parity.core.case import Precision
from parity.core.errors import InputError
from parity.core.tensors import DeviceArray
from parity.graph.model import Graph
from parity.graph.replay.numbers import DTYPES, as_tensor, round_to
from parity.graph.replay.operators import Builder, Function
from parity.graph.replay.steps import ROUNDINGS, Compiler, Step

Visit: TypeAlias = Callable[[str, Tensor], Tensor | None]
"""Sees an activation by name, and may return a replacement. It must not change the tensor in place."""

Patches: TypeAlias = Mapping[str, Function]
"""Functions that stand in for nodes, by node name, for one run."""

_switching = threading.Lock()
_replaced: list[list[object]] = []
"""PyTorch's settings are the whole process's, so the last thread to leave puts back what the first one found."""

# PyTorch 2.9 replaced `allow_tf32`, and refuses to read it once the new setting has been used.
_LIBRARIES = getattr(torch.backends.cudnn, "conv", torch.backends.cudnn), torch.backends.cuda.matmul
_SETTING = "fp32_precision" if hasattr(torch.backends.cudnn, "conv") else "allow_tf32"


def use_tf32(on: bool) -> None:
    """Call it inside `strict_fp32`, which puts the setting back."""
    for library in _LIBRARIES:
        setattr(library, _SETTING, on if _SETTING == "allow_tf32" else "tf32" if on else "ieee")


@contextmanager
def strict_fp32() -> Iterator[None]:
    """Keep cuDNN and cuBLAS from using TF32."""
    with _switching:
        _replaced.append([getattr(library, _SETTING) for library in _LIBRARIES])
        use_tf32(False)
    try:
        yield
    finally:
        with _switching:
            for library, value in zip(_LIBRARIES, _replaced.pop(), strict=True):
                setattr(library, _SETTING, value)


@dataclass(frozen=True)
class Plan:
    """Steps to run, each with the tensors that are dead after it."""

    steps: list[tuple[Step, list[str]]]
    needs: frozenset[str]
    """The tensors that must be given."""


class Replay:
    """Runs `graph` in PyTorch.

    Tensors typed FP16, BF16 or FP8, and the codes of quantisers, are held as float32. `rounding` makes a float graph
    round as a runtime at that precision would. `operators` swaps in other builders, by operator type.
    """

    def __init__(
        self,
        graph: Graph,
        device: str | torch.device = "cpu",
        rounding: Precision = "fp32",
        operators: Mapping[str, Builder] | None = None,
    ) -> None:
        self.graph, self.device, self.rounding = graph, torch.device(device), rounding
        compiler = Compiler(graph, self.device, rounding, operators or {})
        with torch.inference_mode(False):  # Constants made in inference mode could never join a backward pass.
            self.steps = {step.name: step for step in compiler.compile()}
        self.constants = compiler.constants
        self._outputs = [spec.name for spec in graph.outputs]
        self._whole = self.plan()

    @property
    def fallbacks(self) -> list[str]:
        """The nodes on activations that run through ONNX Runtime, as far as the runs so far have shown."""
        return [name for name, step in self.steps.items() if step.active and not step.native]

    def run(
        self, feeds: Mapping[str, DeviceArray], visit: Visit | None = None, patches: Patches | None = None
    ) -> dict[str, Tensor]:
        return self.outputs(self.execute(self._whole, self.inputs(feeds), visit, patches))

    def inputs(self, feeds: Mapping[str, DeviceArray]) -> dict[str, Tensor]:
        values = {}
        for spec in self.graph.inputs:
            if spec.name not in feeds:
                raise InputError(f"the graph's input {spec.name!r} was not given")
            value = as_tensor(feeds[spec.name]).to(self.device)
            dtype = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(spec.dtype, ROUNDINGS.get(self.rounding))
            values[spec.name] = value if dtype is None else round_to(value, dtype)
        return values

    def outputs(self, values: Mapping[str, Any]) -> dict[str, Tensor]:
        found = {}
        for name, declared in zip(self._outputs, self.graph.outline.graph.output, strict=True):
            value = values[name] if name in values else self.constants[name]
            dtype = DTYPES.get(declared.type.tensor_type.elem_type)
            found[name] = value.to(self.device, dtype) if isinstance(value, Tensor) else value
        return found

    def plan(self, changed: Collection[str] | None = None, keep: Iterable[str] = ()) -> Plan:
        """The `changed` nodes and all that depends on them; by default, everything. `keep` outlives the run."""
        steps: list[Step] = []
        made: set[str] = set()
        for step in self.steps.values():
            if changed is None or step.name in changed or any(name in made for _, name, _ in step.inputs):
                steps.append(step)
                made.update(step.outputs)
        used = {*keep, *self._outputs} - self.constants.keys()
        scheduled = []
        for step in reversed(steps):
            names = {*step.outputs, *(name for _, name, _ in step.inputs)}
            scheduled.append((step, list(names - used)))
            used |= names
        return Plan(scheduled[::-1], frozenset(used - made))

    def execute(
        self, plan: Plan, given: Mapping[str, Any], visit: Visit | None = None, patches: Patches | None = None
    ) -> dict[str, Any]:
        """Run `plan` on the tensors that it needs; returns those still alive."""
        values = {name: given[name] for name in plan.needs}
        with strict_fp32():
            deque(self._advance(plan, values, visit, patches or {}), maxlen=0)
        return values

    def stream(self, feeds: Mapping[str, DeviceArray], names: Set[str]) -> Iterator[dict[str, Any]]:
        """These tensors, each as soon as it is made. The run goes only as far as it is read."""
        values = self.inputs(feeds)
        yield {name: value for name, value in (self.constants | values).items() if name in names}
        steps = (step for step in self._advance(self._whole, values, None, {}) if not names.isdisjoint(step.outputs))
        while True:
            with strict_fp32():  # Never across a `yield`: the reader may not come back.
                if (step := next(steps, None)) is None:
                    return
            yield {name: values[name] for name in step.outputs if name in names and name in values}

    def _advance(self, plan: Plan, values: dict[str, Any], visit: Visit | None, patches: Patches) -> Iterator[Step]:
        """Yields each step while its outputs are in `values`."""
        for step, dead in plan.steps:
            results = step.call(values, patches.get(step.name))
            for name, dtype, value in zip(step.outputs, step.rounding, results, strict=False):
                if isinstance(value, Tensor):
                    if dtype is not None:
                        value = round_to(value, dtype)
                    if visit is not None and step.active and name and (other := visit(name, value)) is not None:
                        value = other
                values[name] = value
            yield step
            for name in dead:
                values.pop(name, None)
