"""A graph compiled to a list of calls, with its constants folded and placed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from onnx import NodeProto
from torch import Tensor

from parity.core.case import Precision
from parity.core.errors import ParityError, one_line
from parity.graph.model import QUANTISERS, STANDARD_DOMAINS, WEIGHTED, Graph
from parity.graph.nodes import reads
from parity.graph.replay import arithmetic, layers, movement, quantisation, resize  # noqa: F401 (they register)
from parity.graph.replay.fallback import Fallback
from parity.graph.replay.numbers import HALVES, as_tensor, round_to, round_to_tf32
from parity.graph.replay.operators import BUILDERS, HOST_INPUTS, Builder, Function, Node

ROUNDINGS = {"fp16": torch.float16, "bf16": torch.bfloat16}
_RANDOM = ("Random", "Bernoulli", "Multinomial")


@dataclass(slots=True)
class Step:
    name: str
    function: Function
    arguments: list[Any]
    """The constant arguments, in place."""
    inputs: list[tuple[int, str, Callable[[Any], Any] | None]]
    """The position, tensor and conversion of each other argument."""
    outputs: list[str]
    rounding: list[torch.dtype | None]
    active: bool
    """It works on activations, on the device. Other steps do shape arithmetic on the host."""
    fallback: Fallback
    native: bool
    """False once it has had to run through ONNX Runtime."""

    def call(self, values: Mapping[str, Any], function: Function | None = None) -> Any:
        arguments = self.arguments.copy()
        for position, name, convert in self.inputs:
            arguments[position] = values[name] if convert is None else convert(values[name])
        try:
            results = (function or self.function)(*arguments)
        except NotImplementedError:  # Also how torch refuses a type.
            self.native = False
            results = self.fallback(*arguments)
        except (RuntimeError, IndexError) as error:
            raise ParityError(f"cannot replay node {self.name}: {one_line(error)}") from error
        return (results,) if isinstance(results, Tensor) else results


class Compiler:
    def __init__(self, graph: Graph, device: torch.device, rounding: Precision, swaps: Mapping[str, Builder]) -> None:
        self.graph, self.device, self.rounding, self.swaps = graph, device, rounding, swaps
        self.constants = {name: as_tensor(graph.weights.get(name, graph.constant(name))) for name in graph.initializers}
        self._placed: dict[tuple[str, bool], Any] = {}
        types = {tensor.data_type for tensor in graph.initializers.values()}
        self._typed = graph.precision in ROUNDINGS or not types.isdisjoint(HALVES)

    def compile(self) -> list[Step]:
        steps = []
        for node in self.graph.nodes:
            step = self._step(node)
            if step.inputs or node.op_type.startswith(_RANDOM):
                steps.append(step)
                continue
            for name, dtype, value in zip(step.outputs, step.rounding, step.call({}), strict=False):
                self.constants[name] = value if dtype is None else round_to(value, dtype)
        return steps

    def _step(self, node: NodeProto) -> Step:
        op, fallback = node.op_type, Fallback(node, self.graph)
        # A Shape node reads an activation where it lies, and answers on the host.
        active = not self.graph.activations.isdisjoint(reads(node)) and op not in ("Shape", "Size")
        function = self._function(node, active)
        host = HOST_INPUTS.get(op, ()) if function else ()
        rounded = op not in QUANTISERS and function is not None
        arguments: list[Any] = [None] * len(fallback.names)
        inputs: list[tuple[int, str, Callable[[Any], Any] | None]] = []
        for position, name in enumerate(fallback.names):
            if name in self.constants:
                value = self.constants[name]
                placed = self._constant(name, rounded) if active and position not in host else value
                arguments[position] = value.tolist() if position in host else placed
            elif position in host and name:
                inputs.append((position, name, Tensor.tolist))
            elif name:
                inputs.append((position, name, self._upload if active and name not in self.graph.activations else None))
        if function and active and self.rounding == "tf32" and op in WEIGHTED:
            function = _with_tf32(function)
        rounding = [self._rounding(node, name, active) for name in node.output]
        outputs = list(node.output)
        return Step(
            node.name, function or fallback, arguments, inputs, outputs, rounding, active, fallback, bool(function)
        )

    def _function(self, node: NodeProto, active: bool) -> Function | None:
        if node.domain not in STANDARD_DOMAINS and node.op_type not in QUANTISERS:
            return None
        for builder in (self.swaps.get(node.op_type) if active else None, BUILDERS.get(node.op_type)):
            try:
                if builder is not None:
                    return builder(Node(node, self.graph, self.constants))
            except NotImplementedError:
                continue
        return None

    def _rounding(self, node: NodeProto, output: str, active: bool) -> torch.dtype | None:
        if self._typed and (dtype := HALVES.get(self.graph.element_type(output))):
            return dtype
        return ROUNDINGS.get(self.rounding) if active and node.op_type not in QUANTISERS else None

    def _constant(self, name: str, rounded: bool) -> Any:
        if (name, rounded) not in self._placed:
            value = self.constants[name]
            if rounded and (dtype := ROUNDINGS.get(self.rounding)) and value.dtype == torch.float32:
                # Converters saturate constants, such as an attention mask's -3e38, where arithmetic would overflow.
                largest = torch.finfo(dtype).max
                value = round_to(torch.where(value.isinf(), value, value.clamp(-largest, largest)), dtype)
            self._placed[name, rounded] = self._upload(value)
        return self._placed[name, rounded]

    def _upload(self, value: Any) -> Any:
        return value.to(self.device, non_blocking=True) if isinstance(value, Tensor) else value


def _with_tf32(function: Function) -> Function:
    return lambda a, b, *rest: function(round_to_tf32(a), round_to_tf32(b), *rest)
