"""A click model as ONNX, without its position tower."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from shortlist_models.ranking.clicks import ClickModel


def ranker_graph(model: ClickModel, user_features: int) -> onnx.ModelProto:
    """The model's last features are the user's. Their share is worked out once for a request."""
    linear, hidden = np.array(model.network.linear), np.array(model.network.hidden).T
    weights = {
        "candidate_linear": linear[:-user_features],
        "candidate_hidden": hidden[:-user_features],
        "user_linear": linear[-user_features:],
        "user_hidden": hidden[-user_features:],
        "bias": model.network.bias,
        "output": model.network.output,
        "base": [model.base],
    }
    node = helper.make_node
    nodes = [
        node("Gemm", ["user_features", "user_hidden", "bias"], ["user_units"]),
        node("MatMul", ["user_features", "user_linear"], ["user_score"]),
        node("MatMul", ["candidate_features", "candidate_hidden"], ["candidate_units"]),
        node("MatMul", ["candidate_features", "candidate_linear"], ["candidate_score"]),
        node("Add", ["candidate_units", "user_units"], ["units"]),
        node("Relu", ["units"], ["active"]),
        node("MatMul", ["active", "output"], ["cross_score"]),
        node("Sum", ["user_score", "base", "candidate_score", "cross_score"], ["log_odds"]),
        node("Sigmoid", ["log_odds"], ["probability"]),
    ]

    def floats(name: str, *shape: int | str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, *shape])

    inputs = [
        floats("candidate_features", "candidates", len(linear) - user_features),
        floats("user_features", user_features),
    ]
    stored = [numpy_helper.from_array(np.array(it, np.float32), n) for n, it in weights.items()]
    graph = helper.make_graph(
        nodes, "ranker", inputs, [floats("probability", "candidates")], stored
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
