"""One node run through ONNX Runtime. No gradient passes through it."""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from parity.core.errors import ParityError
from parity.core.tensors import to_numpy
from parity.graph.model import Graph
from parity.graph.nodes import reads
from parity.graph.replay.numbers import DTYPES, as_tensor
from parity.graph.session import Session


class Fallback:
    """Called with the values of `names`: the node's inputs, then what its bodies read from outside."""

    def __init__(self, node: NodeProto, graph: Graph) -> None:
        self.node, self.graph = node, graph
        self.names = [*node.input, *(name for name in dict.fromkeys(reads(node)) if name not in node.input)]
        self._session: Session | None = None

    def __call__(self, *values: Any) -> list[Any]:
        feeds = {name: self._typed(name, value) for name, value in zip(self.names, values, strict=True) if name}
        try:
            if self._session is None:
                self._session = self._open(feeds)
            results = self._session.run(feeds)
        except ParityError as error:
            raise ParityError(f"cannot replay node {self.node.name} ({self.node.op_type}): {error}") from error
        device = next((value.device for value in values if isinstance(value, Tensor)), "cpu")
        outputs = [results.get(name) for name in self.node.output]
        return [as_tensor(value).to(device) if isinstance(value, np.ndarray) else value for value in outputs]

    def _typed(self, name: str, value: Any) -> Any:
        """Codes and FP16 values, which replay holds as float32, in the type that the graph gives them."""
        kind = self.graph.element_type(name)
        if isinstance(value, list) and not kind and all(isinstance(item, np.ndarray) for item in value):
            return value  # A sequence of arrays, from another such node.
        array = to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)
        if not kind and isinstance(value, list | float) and array.dtype == np.float64:
            kind = TensorProto.FLOAT  # Scales or bounds after an operator that type inference does not know.
        known = kind in DTYPES or kind == TensorProto.FLOAT16
        return np.asarray(array, helper.tensor_dtype_to_np_dtype(kind) if known else None, order="C")

    def _declared(self, name: str, value: Any) -> ValueInfoProto:
        if not isinstance(value, list):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
        if not value:
            return self.graph.values.get(name) or helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)

    def _open(self, feeds: dict[str, Any]) -> Session:
        inputs = [self._declared(name, value) for name, value in feeds.items()]
        outputs = [ValueInfoProto(name=name) for name in self.node.output if name]
        body = helper.make_graph([self.node], "node", inputs, outputs)
        return Session(Graph(self.graph.around(body)), literal=True)
