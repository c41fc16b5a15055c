"""Small ONNX towers, and the comparison of what is served with brute force."""

import json

import msgspec
import numpy as np
import onnx
from onnx import helper, numpy_helper

from shortlist.api.schema import Request
from shortlist.engine import Job
from shortlist.retrieval.pipeline import Stopwatch


def node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), [output], **attributes)


def save_tower(path, inputs, nodes, batch="batch", **weights):
    """`inputs` gives each one's NumPy type, then its axes after the batch."""
    described = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [batch, *axes]
        )
        for name, (dtype, *axes) in inputs.items()
    ]
    output = helper.make_tensor_value_info("query", onnx.TensorProto.FLOAT, None)
    tensors = [
        numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()
    ]
    graph = helper.make_graph(nodes, "tower", described, [output], tensors)
    versions = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx.save(helper.make_model(graph, opset_imports=versions, ir_version=9), path)
    return path


def summing_tower(path, table, name="history_rows", dtype=np.int64, batch="batch"):
    """Adds up the rows of `table` that a history of 3 names."""
    nodes = [
        node("Gather", f"table {name}", "found"),
        node("ReduceSum", "found one", "query", keepdims=0),
    ]
    return save_tower(path, {name: (dtype, 3)}, nodes, batch, table=np.float32(table), one=[1])


def answer_together(engine, requests):
    jobs = [Job(Request(**request), 0.0) for request in requests]
    return [json.loads(answer.body) for answer in engine.answer(jobs, Stopwatch())]


def assert_serves(engine, cases):
    """Each case is a request and every item's true score. Ask singly, and as one batch."""
    is_exact = engine.view.release.index.kind == "exact"
    everything = len(engine.view.items.ids)
    for k in (10, everything):
        requests = [
            request | {"k": k, "sources": ["ann"], "exclude_seen": False} for request, _ in cases
        ]
        alone = [msgspec.to_builtins(engine.retrieve(**request)) for request in requests]
        for answers in (alone, answer_together(engine, requests)):
            recalls = [
                _recall(answer, *case, k) for answer, case in zip(answers, cases, strict=True)
            ]
            assert np.mean(recalls) >= (1 if is_exact or k == everything else 0.9)


def _recall(answer, request, scores, k):
    """Also check that the items come best first, with their true scores."""
    assert set(answer["flags"]) <= {"exhausted"}
    served = {item["id"]: item["score"] for item in answer["items"]}
    best = sorted(scores.keys() - set(request.get("seed", [])), key=scores.get, reverse=True)[:k]
    found, expected = [*served.values()], [scores[id] for id in served]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, err_msg=str(request))
    assert found == sorted(found, reverse=True)
    return len(served.keys() & best) / len(best)
