"""How an ONNX operator is described to the executor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from onnx import NodeProto
from torch import Tensor

from parity.graph.model import Graph
from parity.graph.nodes import attributes
from parity.graph.quantisers import Quantiser, quantiser_behind

Function: TypeAlias = Callable[..., Any]
"""Takes a node's inputs in order (`None` for one left out) and returns its output, or a sequence of them."""


@dataclass(frozen=True)
class Node:
    """What is known of a node before it runs."""

    proto: NodeProto
    graph: Graph
    constants: Mapping[str, Tensor]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return attributes(self.proto)

    @property
    def opset(self) -> int:
        return self.graph.opset

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def input(self, index: int) -> str:
        return self.proto.input[index] if index < len(self.proto.input) else ""

    def constant(self, index: int) -> Tensor | None:
        """An input's value on the host, if it never changes. Quantised weights come dequantised."""
        return self.constants.get(self.input(index))

    def quantiser(self, index: int) -> Quantiser | None:
        """The quantiser that an input comes out of."""
        return quantiser_behind(self.graph, self.input(index))


Builder: TypeAlias = Callable[[Node], Function]
"""Runs once for each node. It, or its function, raises `NotImplementedError` to pass the node on."""

BUILDERS: dict[str, Builder] = {}
HOST_INPUTS: dict[str, tuple[int, ...]] = {}
"""Inputs such as shapes and axes, which a function receives as Python numbers or lists."""


def operator(*ops: str, host: tuple[int, ...] = ()) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        for op in ops:
            BUILDERS[op], HOST_INPUTS[op] = builder, host
        return builder

    return register


def plain(functions: Mapping[str, Function]) -> None:
    """Register operators that have no attributes in the opsets that PyTorch exports."""
    for op, function in functions.items():
        operator(op)(_without_attributes(function))


def _without_attributes(function: Function) -> Builder:
    def build(node: Node) -> Function:
        require(not node.attributes)
        return function

    return build


def scalar(value: Any) -> Any:
    """A host input that ONNX calls a scalar. Runtimes take a list of one too, and exporters write it."""
    return next(iter(value), None) if isinstance(value, list) else value


def require(supported: object) -> None:
    """Leave the node to ONNX Runtime otherwise. That is also for where it departs from ONNX: it is what is deployed."""
    if not supported:
        raise NotImplementedError
