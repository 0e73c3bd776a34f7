"""A small builder for ONNX graphs over a model's weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fpharness.translation.export.writers.portable import PortableModel

OPSET = 17  # the first opset that has LayerNormalization
FLOAT, INT32, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64
_MASKED = np.finfo(np.float32).min  # finite, so that the softmax of a row that is all padding is not NaN


class Port(NamedTuple):
    """An input or output of a graph. A string in ``shape`` names a dynamic dimension."""

    name: str
    shape: Sequence[int | str]
    type: int = FLOAT


SOURCE = Port("source", ["batch", "source_length"], INT64)
TOKENS = Port("tokens", ["batch"], INT64)


class Graph:
    """``graph("Add", a, b)`` appends an operator, and returns the name of its output.

    An operand is the name of an earlier value, or else an array or a number, which becomes a constant.
    """

    def __init__(self, model: PortableModel, inputs: Sequence[Port]) -> None:
        self._model, self._inputs = model, inputs
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._outputs: list[Port] = []

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.with_outputs(1, operator, *operands, **attributes)[0]

    def with_outputs(self, count: int, operator: str, *operands: Any, **attributes: Any) -> list[str]:
        """Append an operator that has ``count`` outputs, and return their names."""
        results = [f"{operator}_{len(self._nodes)}_{number}" for number in range(count)]
        self._nodes.append(helper.make_node(operator, [*map(self._name_of, operands)], results, **attributes))
        return results

    def _name_of(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array, name = np.asarray(operand), f"constant_{len(self._constants)}"
        self._constants[name] = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        return name

    def weight(self, name: str, transposed: bool = False) -> str:
        array = self._model.weights[name]
        self._constants[name] = array.T if transposed else array
        return name

    def output(self, port: Port, value: str) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [port.name]))
        self._outputs.append(port)

    def linear(self, values: str, name: str) -> str:
        result = self("MatMul", values, self.weight(f"{name}.weight", transposed=True))
        return self("Add", result, self.weight(f"{name}.bias")) if f"{name}.bias" in self._model.weights else result

    def norm(self, values: str, name: str) -> str:
        return self("LayerNormalization", values, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"))

    def embed(self, ids: str, scale: float) -> str:
        return self("Mul", self("Gather", self.weight("embedding.weight"), ids), float(scale))

    def padding(self, source: str) -> str:
        return self("Equal", source, self._model.vocabulary.pad)

    def mask(self, source: str) -> str:
        """Return an additive attention mask [B, S] that hides the padding."""
        return self("Where", self.padding(source), _MASKED, 0.0)

    def output_log_probs(self, states: str, tied: bool) -> None:
        """Add the output ``log_probs`` for ``states`` [B, H], with -inf for the padding and start tokens."""
        ids = self._model.vocabulary
        weight = self.weight("embedding.weight" if tied else "classifier.weight")
        bias = [self.weight("classifier.bias")] if "classifier.bias" in self._model.weights else []
        banned = np.where(np.isin(np.arange(ids.size), [ids.pad, ids.start]), -np.inf, 0)
        log_probs = self("LogSoftmax", self("Gemm", states, weight, *bias, transB=1))
        self.output(Port("log_probs", ["batch", ids.size]), self("Add", log_probs, banned))

    def finish(self, name: str) -> onnx.ModelProto:
        inputs, outputs = (
            [helper.make_tensor_value_info(port.name, port.type, port.shape) for port in ports]
            for ports in (self._inputs, self._outputs)
        )
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(
            helper.make_graph(self._nodes, name, inputs, outputs),
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="fpharness",
        )
        for key, array in self._constants.items():  # one at a time, since protobuf copies no more than 2 GB at once
            model.graph.initializer.append(numpy_helper.from_array(array, key))
        return model
