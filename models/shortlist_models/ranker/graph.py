"""A click model as ONNX, without its position tower."""

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from shortlist_models.ranker.clicks import ClickModel


def ranker_graph(model: ClickModel, user_features: int) -> onnx.ModelProto:
    """The model's last features are the user's. Their share is worked out once for a request."""
    network, node = model.network, helper.make_node
    weights: dict[str, ArrayLike] = {
        "bias": network.bias,
        "output": network.output,
        "base": [model.base],
    }
    nodes = []
    for side, own in (("candidate", slice(-user_features)), ("user", slice(-user_features, None))):
        weights |= {
            f"{side}_lowest": model.lowest[own],
            f"{side}_highest": model.highest[own],
            f"{side}_linear": network.linear[own],
            f"{side}_hidden": np.array(network.hidden).T[own],
        }
        nodes += [
            node("Max", [f"{side}_features", f"{side}_lowest"], [f"{side}_raised"]),
            node("Min", [f"{side}_raised", f"{side}_highest"], [side]),
            node("MatMul", [side, f"{side}_linear"], [f"{side}_score"]),
            node("MatMul", [side, f"{side}_hidden"], [f"{side}_units"]),
        ]
    nodes += [
        node("Add", ["user_units", "bias"], ["shared_units"]),
        node("Add", ["candidate_units", "shared_units"], ["units"]),
        node("Relu", ["units"], ["active"]),
        node("MatMul", ["active", "output"], ["cross_score"]),
        node("Sum", ["user_score", "base", "candidate_score", "cross_score"], ["log_odds"]),
        node("Sigmoid", ["log_odds"], ["probability"]),
    ]

    def floats(name: str, *shape: int | str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, *shape])

    inputs = [
        floats("candidate_features", "candidates", len(network.linear) - user_features),
        floats("user_features", user_features),
    ]
    stored = [
        numpy_helper.from_array(np.array(values, np.float32), name)
        for name, values in weights.items()
    ]
    graph = helper.make_graph(
        nodes, "ranker", inputs, [floats("probability", "candidates")], stored
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
