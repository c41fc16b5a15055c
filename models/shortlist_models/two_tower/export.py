"""ONNX export of the towers, and the checks that the exported user tower agrees with PyTorch.

PyTorch exports the user tower. The parts that look tokens up are written directly in ONNX.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper, parser
from onnx.external_data_helper import set_external_data
from torch import Tensor, nn

from shortlist_index.arrays import Floats
from shortlist_index.errors import ShortlistError
from shortlist_index.store.files import save_json
from shortlist_models.onnx.feeds import TOWER_FILE
from shortlist_models.onnx.item_tower import ITEM_TOWER_FILE, VOCABULARY_FILE
from shortlist_models.onnx.session import Inputs, open_session
from shortlist_models.plugins import describe
from shortlist_models.tokens import Column, Vocabulary
from shortlist_models.two_tower.context import MISSING_NUMBER
from shortlist_models.two_tower.model import TwoTowers
from shortlist_models.two_tower.towers import CustomTower, UserTower, as_query, unit

CHECKED_BATCH_SIZES = (1, 2, 33)
TOLERANCE = 1e-4
_ML = "ai.onnx.ml"


class ServedTower(nn.Module):
    """The user tower as it is exported: it gives unit queries, shifted by the newest trend."""

    def __init__(self, tower: UserTower, trend: Tensor) -> None:
        super().__init__()
        self.tower, self.trend = tower, nn.Buffer(trend)
        self.cpu().eval()

    @classmethod
    def of(cls, model: TwoTowers) -> "ServedTower":
        return cls(model.users, model.trend.cpu()(torch.tensor(0)).detach())

    def forward(
        self,
        history_vectors: Tensor,
        history_mask: Tensor,
        history_gaps: Tensor | None = None,
        context: Tensor | None = None,
    ) -> Tensor:
        more = [] if history_gaps is None else [history_gaps]
        return as_query(self.tower(history_vectors, history_mask, context, *more), self.trend)

    @torch.no_grad()
    def queries(self, inputs: Inputs) -> Floats:
        queries: Floats = self(**_tensors(inputs)).numpy()
        return queries


def export_towers(model: TwoTowers, item_vectors: Floats, folder: Path) -> None:
    """Write both towers into `folder`. This moves the model to the CPU, and so ends training."""
    model.context_table.weights = model.context_table.weights.cpu()
    context = model.layout.context
    example = _random_inputs(
        model.users, item_vectors, 2, model.history_length, bool(context.columns)
    )
    graph = _user_tower_graph(ServedTower.of(model), example)
    if context.columns:
        _add_context_inputs(graph, context, model.context_table.weights.numpy())
    onnx.save(graph, folder / TOWER_FILE)
    check_export(model, item_vectors, folder / TOWER_FILE)
    if model.layout.items.columns:
        save_json(folder / VOCABULARY_FILE, model.layout.items)
        graph = _item_tower_graph(model.items.tokens.weights.cpu().numpy())
        weights = folder / f"{ITEM_TOWER_FILE}.data"  # Apart, so that workers map and share them.
        set_external_data(graph.graph.initializer[0], weights.name)
        weights.write_bytes(b"")  # ONNX appends.
        onnx.save(graph, folder / ITEM_TOWER_FILE)


def check_export(model: TwoTowers, item_vectors: Floats, path: Path) -> None:
    """Compare the file with the trained model, on random histories and the log's own context."""
    served = ServedTower.of(model)
    for batch_size in CHECKED_BATCH_SIZES:
        inputs = _random_inputs(model.users, item_vectors, batch_size, model.history_length, False)
        events = np.random.default_rng(0).choice(model.examples.event, batch_size)
        feeds = inputs | model.context.feeds(events)
        if model.layout.context.columns:
            with torch.no_grad():
                inputs["context"] = model.context_table.embed(model.context.bags(events)).numpy()
        _compare(served.tower, served.queries(inputs), path, feeds)


def check_custom_tower(path: str, dim: int, length: int, has_context: bool) -> None:
    """Take an untrained tower through a backward pass and an export, to find its faults early."""
    tower = CustomTower(path, dim, length)
    vectors = unit(torch.randn(256, dim)).numpy()
    batches = [
        _random_inputs(tower, vectors, size, length, has_context) for size in CHECKED_BATCH_SIZES
    ]
    history, mask, *context = _tensors(batches[-1]).values()
    output = tower(history.requires_grad_().clone(), mask, context[0] if context else None)
    with tower.blamed("failed in the backward pass"):
        output.sum().backward()

    served = ServedTower(tower, torch.zeros(dim))
    together = served.queries(batches[-1])
    if not np.isfinite(together).all():
        raise tower.error("returned NaN or infinity. Note that a history may be all padding.")
    rows = (
        {name: values[[row]] for name, values in batches[-1].items()}
        for row in range(len(together))
    )
    if not np.allclose(np.vstack([*map(served.queries, rows)]), together, atol=TOLERANCE):
        raise tower.error(
            "gives a user another vector alone than in a batch. In eval mode, it must not draw "
            "random numbers or mix the rows of a batch. Is `batch_first=True` missing?"
        )
    with TemporaryDirectory() as folder:
        onnx.save(_user_tower_graph(served, batches[1]), file := Path(folder, TOWER_FILE))
        for inputs in batches:
            _compare(tower, served.queries(inputs), file, inputs)


def _compare(tower: UserTower, expected: Floats, path: Path, feeds: Inputs) -> None:
    failure = (
        f"was exported, but fails on a batch of {len(expected)}. Write `history.shape[0]` for the "
        "batch size, since `len(history)` is exported as a constant. ONNX Runtime's error is"
    )
    with _blaming(tower, failure):
        difference = np.abs(open_session(path).run(None, feeds)[0] - expected).max()
    if difference <= TOLERANCE:  # NaN fails too.
        return
    problem = (
        f"differs from PyTorch's by {difference:.2g} on a batch of {len(expected)}, "
        f"where {TOLERANCE} is allowed."
    )
    if isinstance(tower, CustomTower):
        raise tower.error(
            f"was exported, but its output {problem} An export records one path through the "
            "Python code, so `forward` must not branch on sizes or keep state between calls."
        )
    raise ShortlistError(
        f"The exported user tower {problem} Install the versions of torch and onnxruntime that "
        "Shortlist's constraints file names, and train again."
    )


@contextmanager
def _blaming(tower: UserTower, problem: str) -> Iterator[None]:
    """Report a failure as the fault of a user's own tower. The built-in one's is a bug."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        if not isinstance(tower, CustomTower):
            raise
        cause: BaseException = error
        while cause.__cause__:  # The exporter wraps the cause in pages of general advice.
            cause = cause.__cause__
        raise tower.error(f"{problem}: {describe(cause)}") from None


def _user_tower_graph(served: ServedTower, example: Inputs) -> onnx.ModelProto:
    """`example` has two rows or more, since a batch of 1 could be taken for a fixed size."""
    for logger in ("torch.onnx", "torch.fx.experimental.symbolic_shapes"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    with (
        warnings.catch_warnings(action="ignore"),  # They concern PyTorch's own internals.
        redirect_stderr(StringIO()),  # A failed trace prints its whole graph.
        _blaming(served.tower, "cannot be exported to ONNX"),
    ):
        program = torch.onnx.export(
            served,
            kwargs=_tensors(example),
            input_names=[*example],
            output_names=["query"],
            dynamic_shapes={key: {0: torch.export.Dim("batch")} for key in example},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with paths of the machine that trained.
    graph: onnx.ModelProto = program.model_proto
    return graph


def _random_inputs(
    tower: UserTower, vectors: Floats, count: int, length: int, has_context: bool
) -> Inputs:
    """The arguments of its ServedTower, with histories that range from full to empty."""
    random = np.random.default_rng(0)
    rows = random.integers(len(vectors), size=(count, length))
    mask = (np.arange(length) >= np.linspace(0, length, count)[:, None]).astype(np.float32)
    inputs = {"history_vectors": vectors[rows] * mask[:, :, None], "history_mask": mask}
    if tower.reads_gaps:
        inputs["history_gaps"] = random.lognormal(5, 4, mask.shape).astype(np.float32) * mask
    return inputs | ({"context": vectors[rows[:, 0]]} if has_context else {})


def _tensors(inputs: Inputs) -> dict[str, Tensor]:
    return {name: torch.tensor(values) for name, values in inputs.items()}


def _item_tower_graph(embeddings: Floats) -> onnx.ModelProto:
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


def _add_context_inputs(model: onnx.ModelProto, vocabulary: Vocabulary, embeddings: Floats) -> None:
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
    """A builder of ONNX nodes, for the lookups that go in front of the exported tower."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Returns the name of its output. Arrays become constants."""
        output = f"context_{len(self.nodes)}"
        names = [
            given if isinstance(given, str) else f"{output}_{index}"
            for index, given in enumerate(inputs)
        ]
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
