"""`GraphBuilder`: adds ONNX nodes with array attributes, within protobuf's size limit."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

ML_DOMAIN = "ai.onnx.ml"
MAX_MODEL_BYTES = 2**31 - 2**24  # protobuf's limit, less a margin for names and nodes
_ML_OPERATORS = ("TreeEnsemble", "LabelEncoder")
_STRING_OVERHEAD_BYTES = 4

type Value = str  # the name of a tensor in the graph
type Shape = Sequence[int | str]


def make_tensor_info(name: Value, dtype: Any, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


class GraphBuilder:
    """Builds `graph` in place. Generated names never equal one of `reserved_names`."""

    def __init__(self, graph: onnx.GraphProto, reserved_names: Collection[str]) -> None:
        self.graph = self._current_graph = graph
        self._reserved_names = set(reserved_names)
        self._counter = count()
        self._byte_count = 0

    @contextmanager
    def use_subgraph(self, subgraph: onnx.GraphProto) -> Iterator[None]:
        """Add nodes to `subgraph` within the block. Their constants stay in the main graph."""
        self._current_graph = subgraph
        yield
        self._current_graph = self.graph

    def create_name(self, prefix: str) -> Value:
        names = (f"{prefix}_{index}" for index in self._counter)
        return next(name for name in names if name not in self._reserved_names)

    def check_capacity(self, byte_count: int) -> None:
        """Raise ValueError unless the model can grow by `byte_count`."""
        if self._byte_count + byte_count > MAX_MODEL_BYTES:
            raise ValueError(
                f"The ONNX model needs at least {self._byte_count + byte_count:,} bytes, and "
                "protobuf limits a model to 2 GB. Reduce n_estimators or max_depth, increase "
                "min_samples_leaf, or use to_treelite."
            )

    def add_constant(self, value: Any) -> Value:
        tensor = self._make_tensor(np.asarray(value))
        tensor.name = self.create_name("constant")
        self.graph.initializer.append(tensor)
        return tensor.name

    def add_node(
        self,
        operator: str,
        *inputs: Any,
        name: str | None = None,
        output_count: int = 1,
        **attributes: Any,
    ) -> Value:
        """Add a node, and return its first output.

        An input that is not a `Value` becomes a constant. An int64 array becomes an attribute of
        integers unless its name ends in `_tensor`, and any other array becomes a tensor.
        """
        node = self._current_graph.node.add(op_type=operator)
        node.input.extend(
            item if isinstance(item, str) else self.add_constant(item) for item in inputs
        )
        node.output.extend(self.create_name(operator) for _ in range(output_count))
        node.name = node.output[0] if name is None else self.create_name(name)
        if operator in _ML_OPERATORS:
            node.domain = ML_DOMAIN
        for key, value in attributes.items():
            if not isinstance(value, np.ndarray):
                node.attribute.append(helper.make_attribute(key, value))
            elif value.dtype == np.int64 and not key.endswith("_tensor"):
                # Each integer takes a tag byte and a varint of 7 bits per byte.
                self._reserve(len(value) * (2 + int(value.max(initial=0)).bit_length() // 7))
                node.attribute.add(name=key, type=onnx.AttributeProto.INTS, ints=value.tolist())
            else:
                node.attribute.add(
                    name=key, type=onnx.AttributeProto.TENSOR, t=self._make_tensor(value)
                )
        return node.output[0]

    def add_output(self, name: str, value: Value, dtype: Any, shape: Shape) -> None:
        """Declare `value` as the next output. Underscores are appended if an input has `name`."""
        while name in self._reserved_names:
            name += "_"
        self._reserved_names.add(name)
        self.graph.node.add(op_type="Identity", input=[value], output=[name])
        self.graph.output.append(make_tensor_info(name, dtype, shape))

    def _make_tensor(self, array: np.ndarray) -> onnx.TensorProto:
        if array.dtype.kind in "OU":
            array = array.astype(object)
            self._reserve(sum(len(text.encode()) + _STRING_OVERHEAD_BYTES for text in array.flat))
        else:
            self._reserve(array.nbytes)
        return numpy_helper.from_array(array)

    def _reserve(self, byte_count: int) -> None:
        self.check_capacity(byte_count)
        self._byte_count += byte_count
