"""The parts of the exported towers that look tokens up, which are written directly in ONNX."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper, parser

from shortlist_index.arrays import Floats
from shortlist_models.tokens import Column, Vocabulary
from shortlist_models.two_tower.context import MISSING_NUMBER

_ML = "ai.onnx.ml"


def item_tower_graph(embeddings: Floats) -> onnx.ModelProto:
    """The weighted sum of each row's tokens, at unit length."""
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        item_tower (int32[B, T] tokens, float[B, T] weights)
            => (float[B, {embeddings.shape[1]}] vector) {{
            one = Constant <value_ints = [1]> ()
            rows = Gather (embeddings, tokens)
            mix = Unsqueeze (weights, one)
            sums = MatMul (mix, rows)
            content = Squeeze (sums, one)
            vector = LpNormalization (content)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(embeddings, "embeddings"))
    return model


def feed_circumstances(model: onnx.ModelProto, vocabulary: Vocabulary, embeddings: Floats) -> None:
    """Replace the tower's last input with one for each column, whose embeddings sum to it."""
    graph, terms = model.graph, []
    total, front = graph.input.pop().name, _Nodes(graph)
    for column, start in zip(vocabulary.columns, vocabulary.starts(), strict=False):
        is_number = column.kind == "number"
        kind = TensorProto.DOUBLE if is_number else TensorProto.STRING
        graph.input.append(helper.make_tensor_value_info(column.name, kind, ["batch"]))
        embed = _between_knots if is_number else _looked_up
        terms.append(embed(front, column, embeddings[start : start + column.size]))
    for node in [helper.make_node("Sum", terms, [total]), *reversed(front.nodes)]:
        graph.node.insert(0, node)
    model.opset_import.append(helper.make_opsetid(_ML, 2))


class _Nodes:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Returns the name of its output. Arrays become constants."""
        output = f"circumstance_{len(self.nodes)}"
        names = [it if isinstance(it, str) else f"{output}_{at}" for at, it in enumerate(inputs)]
        for name, given in zip(names, inputs, strict=True):
            if not isinstance(given, str):
                self._graph.initializer.append(numpy_helper.from_array(given, name))
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output


def _looked_up(nodes: _Nodes, column: Column, embeddings: Floats) -> str:
    """An unknown value adds nothing."""
    count = len(column.values)
    token = nodes.add(
        "LabelEncoder",
        column.name,
        domain=_ML,
        keys_strings=column.values,
        values_int64s=range(count),
        default_int64=count,
    )
    return nodes.add("Gather", np.pad(embeddings, [(0, 1), (0, 0)]), token)


def _between_knots(nodes: _Nodes, column: Column, embeddings: Floats) -> str:
    """Interpolate, by summing the steps from knot to knot as far as the number has climbed them.

    The first step leads from a missing number to the first knot.
    """
    feet = np.array([MISSING_NUMBER, *column.knots[:-1]])
    widths = np.array([1, *np.diff(column.knots)], np.float64)
    past_foot = nodes.add("Sub", nodes.add("Unsqueeze", column.name, np.array([1])), feet)
    climbed = nodes.add("Clip", nodes.add("Div", past_foot, widths), np.array(0.0), np.array(1.0))
    steps = np.diff(embeddings, axis=0, prepend=np.float32(0))
    return nodes.add("MatMul", nodes.add("Cast", climbed, to=TensorProto.FLOAT), steps)
