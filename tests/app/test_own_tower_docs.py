"""docs/own-tower.md, run as written, and compared with brute force in PyTorch."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from shortlist.engine import Engine
from tests.towers import assert_serves

PAGE = (Path(__file__).parents[2] / "docs" / "own-tower.md").read_text()
BRUTE_FORCE = """
rng = np.random.default_rng(0)
histories = [rng.choice(item_ids, n, replace=False).tolist() for n in (1, 2, 5, 11, 12, 13, 40)]
scores = [(tower.items.weight[1:] @ tower(as_rows(past))[0]).tolist() for past in histories]
Path("truth.json").write_text(json.dumps(list(zip(histories, scores))))
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    script = "\n".join([*blocks("python"), BRUTE_FORCE])
    # PyTorch gets its own process, away from Faiss.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)
    return folder


@pytest.fixture
def run_import(cli, exported, tmp_path, monkeypatch):
    monkeypatch.chdir(exported)
    (command,) = [block for block in blocks("sh") if block.startswith("shortlist import")]
    arguments = shlex.split(command.replace("\\\n", ""))[1:]
    return lambda *more: cli(*arguments, "--home", tmp_path, *more)


@pytest.mark.parametrize("index", ["exact", "ivf-sq"])
def test_transformer_is_served_as_pytorch_ranks(run_import, exported, tmp_path, index):
    assert (exported / "user_tower.onnx.data").stat().st_size
    result = run_import("--index", index, "--recall", 0.999)
    assert result.status == 0, result.err
    engine = Engine.open(tmp_path)
    renumbered = (np.diff(engine.view.release.item_lines) != 1).any()
    assert renumbered == (index == "ivf-sq")
    cases = [
        ({"history": history}, {f"sku-{row}": score for row, score in enumerate(scores)})
        for history, scores in json.loads((exported / "truth.json").read_text())
    ]
    assert_serves(engine, cases)


@pytest.mark.parametrize(
    "mistake", [("--padding-side", "left"), ("--row-offset", 0), ("--padding-row", 5)]
)
def test_check_catches_wrong_padding(run_import, tmp_path, mistake):
    result = run_import(*mistake)
    assert result.status == 2
    assert re.search(r"--check check.jsonl, case \d: .* your model gave", result.err)
    assert not list(tmp_path.glob("releases/*"))


def test_table_too_short_for_the_last_item_is_refused(run_import):
    result = run_import("--row-offset", 2)
    assert result.status == 2
    assert 'fails for {"history":["sku-1999"]' in result.err
