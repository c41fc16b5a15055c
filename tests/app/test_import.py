"""What `import` refuses, by name, with the live release left as it was."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.shops import fan, import_release
from tests.towers import node, save_tower, summing_tower

TABLE = fan(4)
TOWER = ("--tower", "t.onnx")
ROWS = (*TOWER, "--row-offset", 1)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return import_release(tmp_path_factory.mktemp("live") / "home", "abc", fan(3))


@pytest.fixture
def refusal(cli, home, tmp_path, monkeypatch):
    """Import the working folder's files, and give the error."""
    monkeypatch.chdir(tmp_path)
    Path("items.csv").write_text("id\n1\n2\n3\n")
    Path("users.csv").write_text("id,plan,member\nana,gold,yes\nbo,free,no\n")
    np.save("vectors.npy", fan(3))
    summing_tower("t.onnx", TABLE)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in home.rglob("*")}

    def run(*options):
        before = contents()
        files = "--items", "items.csv", "--vectors", "vectors.npy"
        result = cli("import", "--home", home, *files, *options)
        assert (result.status, result.out) == (2, ""), result.err
        assert contents() == before
        return result.err.partition("Error: ")[2]

    return run


def constant_tower(name, dtype, *axes):
    """Takes the given input beside a history, and ignores it."""
    inputs = {"history_vectors": (np.float32, 3, 2), name: (dtype, *axes)}
    nodes = [node("ReduceSum", "history_vectors one", "query", keepdims=0)]
    save_tower("t.onnx", inputs, nodes, one=[1])


@pytest.mark.parametrize(
    ("dtype", "value"), [("f4", np.nan), ("f4", -np.inf), ("f2", np.inf), ("f8", 1e39)]
)
def test_unusable_vector_is_named(refusal, dtype, value):
    np.save("vectors.npy", np.array([[1, 0], [0, value], [1, 1]], dtype))
    assert "row 1 (item '2') holds NaN, infinity" in refusal()


@pytest.mark.parametrize(
    ("vectors", "cause"),
    [
        (fan(4), "has 4 rows, but the items file has 3"),
        (np.ones(3), "shape (3,)"),
        (np.array([[{}]] * 3), "not a whole array"),
    ],
)
def test_wrong_array(refusal, vectors, cause):
    np.save("vectors.npy", vectors)
    assert cause in refusal()


def test_archive_of_vectors(refusal):
    np.savez("vectors.npz", fan(3))
    assert "is an archive, such as .npz" in refusal("--vectors", "vectors.npz")


def test_duplicate_ids(refusal):
    Path("items.csv").write_text("id\ntwin\nb\ntwin\n")
    error = refusal()
    assert "twin" in error
    assert "also the id of an earlier row" in error


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--vectors", "none.npy"), "none.npy cannot be read"),
        (("--tower", "items.csv"), "cannot be loaded as an ONNX model"),
        (("--row-offset", 0), "no --tower"),
        (("--check", "items.csv"), "no --tower"),
        (TOWER, "both padding and the first item"),
        ((*ROWS, "--feed", "rows"), "--feed takes NAME=VALUE"),
        ((*ROWS, "--feed", "x=user_id"), "the tower's inputs are: history_rows"),
        ((*ROWS, "--default", "history_rows=0"), "take a default are: none"),
        ((*ROWS, "--history-length", 5), "the tower takes 3"),
        ((*ROWS, "--check", "items.csv"), "Each line must be"),
    ],
)
def test_wrong_options(refusal, options, cause):
    assert cause in refusal(*options)


@pytest.mark.parametrize(
    ("name", "dtype", "options", "cause"),
    [
        ("age", "f4", (), "'age' has no feed. Pass --feed age=FEED"),
        ("context.hour", "i4", ("--default", "context.hour=noon"), "context.hour is 'noon'"),
        ("context.hour", "i1", ("--default", "context.hour=300"), "takes int8"),
        ("context.hour", "f4", ("--default", "context.hour=nan"), "takes float32"),
        ("context.hour", "i4", ("--default", "hour=1"), "take a default are: context.hour"),
        ("user.age", "f4", (), "columns of --users are: id, plan, member"),
        ("user.plan", "f4", (), "'plan' of --users holds 'gold'"),
        ("user.member", "O", (), "--text-cols member"),
        ("user_id", "i8", (), "the user 'ana' is no plain integer"),
        ("user_row", "i8", (), "--unknown-user-row"),
    ],
)
def test_input_that_cannot_be_fed(refusal, name, dtype, options, cause):
    constant_tower(name, dtype)
    assert cause in refusal(*TOWER, "--users", "users.csv", *options)


@pytest.mark.parametrize(
    ("dtype", "id"), [("i8", "sku"), ("i8", "007"), ("i8", "1E2"), ("i4", 2**31), ("f4", 2**24 + 1)]
)
def test_id_that_a_numeric_input_cannot_take(refusal, dtype, id):
    Path("items.csv").write_text(f"id\n1\n{id}\n3\n")
    constant_tower("history_ids", dtype, 3)
    assert f"the item '{id}' is no plain integer" in refusal(*TOWER)


def test_id_past_the_end_of_the_towers_table(refusal):
    Path("items.csv").write_text("\n".join(map(str, ["id", 5000, *range(4999)])))
    np.save("vectors.npy", fan(5000))
    summing_tower("t.onnx", fan(5000), "history_ids")
    assert 'fails for {"history":["5000"]' in refusal(*TOWER)


def test_wrong_width(refusal):
    np.save("vectors.npy", np.ones((3, 5)))
    assert "shape (1, 2), but the item vectors have width 5" in refusal(*ROWS)
    constant_tower("history_mask", bool, 3)
    assert "takes vectors of width 2, but the item vectors have width 5" in refusal(*TOWER)


def test_tower_that_gives_nan(refusal):
    summing_tower("t.onnx", TABLE * np.nan)
    assert "gives NaN or infinity for {" in refusal(*ROWS)


def test_batch_fixed_at_two(refusal):
    summing_tower("t.onnx", TABLE, batch=2)
    assert "`dynamic_shapes`" in refusal(*ROWS)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (node("Softmax", "sums", "query", axis=0), "depends on the others in its batch"),
        (node("Reshape", "sums single", "query"), "fails for a batch"),
    ],
)
def test_tower_that_is_wrong_in_a_batch(refusal, last, cause):
    nodes = [node("ReduceSum", "history_vectors one", "sums", keepdims=0), last]
    save_tower("t.onnx", {"history_vectors": (np.float32, 3, 2)}, nodes, one=[1], single=[1, 2])
    assert cause in refusal(*TOWER)


def test_missing_weights(refusal):
    model = onnx.load(summing_tower("t.onnx", fan(500)))
    onnx.save(model, "t.onnx", save_as_external_data=True, location="t.onnx.data")
    Path("t.onnx.data").unlink()
    assert "t.onnx.data" in refusal(*ROWS)
