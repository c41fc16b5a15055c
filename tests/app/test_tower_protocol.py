"""A user's own `nn.Module` as the user tower, from training to serving."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shortlist import Engine, TrainOptions, train
from shortlist_index.errors import InputError
from tests.shops import ids

EXAMPLE = Path(__file__).parents[2] / "examples" / "gru_tower.py"

SERVE = """
import sys
from shortlist import Engine

engine = Engine.open(sys.argv[1])
for user in range(4):
    print(engine.retrieve(user=f"u{user}", k=1, sources=["ann"]).items[0].id[:2])
assert "torch" not in sys.modules
"""


def write_log(folder, *more):
    """Each user keeps to one of four tastes."""
    rows = [f"u{n},t{n % 4}-{(n // 4 + step) % 10}" for n in range(40) for step in range(5)]
    (folder / "log.csv").write_text("\n".join(["user_id,item_id", *rows, *more]))
    return folder / "log.csv"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Trained with a copy of the example, which is then deleted."""
    home = tmp_path_factory.mktemp("home")
    code = Path(shutil.copy(EXAMPLE, home / "private_code.py"))
    train(write_log(home), home=home, training=TrainOptions(dim=16, tower=f"{code}:GruTower"))
    code.unlink()
    return home


def test_the_example_is_served_without_pytorch_or_its_code(home):
    served = subprocess.check_output([sys.executable, "-c", SERVE, home], text=True)
    assert served.split() == ["t0", "t1", "t2", "t3"]


def test_a_release_does_not_name_the_code(home):
    files = [path for path in (home / "releases").rglob("*") if path.is_file()]
    assert files
    assert [path.name for path in files if b"private_code" in path.read_bytes()] == []


def test_an_increment_needs_the_tower_again(home):
    with pytest.raises(InputError, match="GruTower"):
        train(write_log(home, "u1,novel"), home=home, incremental=True)
    options = TrainOptions(tower=f"{EXAMPLE}:GruTower")
    train(write_log(home, "u1,novel"), home=home, incremental=True, training=options)
    answer = Engine.open(home).retrieve(user="u2", k=100, sources=["ann"])
    assert "novel" in ids(answer)
    assert ids(answer)[0].startswith("t2")


def test_a_faulty_tower_is_refused_with_its_line(tmp_path):
    code = tmp_path / "faulty.py"
    code.write_text(EXAMPLE.read_text().replace("states, _ =", "states ="))
    with pytest.raises(InputError, match=r"GruTower failed in forward.*faulty\.py, line \d+"):
        train(write_log(tmp_path), home=tmp_path, training=TrainOptions(tower=f"{code}:GruTower"))


def test_the_attention_tower_is_served_with_the_gaps_between_live_events(tmp_path):
    """After `start` and `cue`, those who took a day go on to `slow`, and the others to `quick`."""
    lines = ["user_id,item_id,timestamp"]
    for user in range(400):
        gap, last = (86_400, "slow") if user % 2 else (5, "quick")
        steps = zip(("start", "cue", last), (0, gap, gap + 60), strict=True)
        lines += [f"u{user},{item},{1_700_000_000 + 1000 * user + time}" for item, time in steps]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    options = TrainOptions(dim=16, epochs=6, batch_size=64, tower="attention")
    train(tmp_path / "log.csv", home=tmp_path, training=options)
    with Engine.open(tmp_path, budget_ms=60_000) as engine:
        assert engine.view.release.metadata.training.tower == "attention"
        for user, time in (("slow", "2024-01-02T00:00:00Z"), ("quick", "2024-01-01T00:00:05Z")):
            engine.add_events(
                {"user": user, "item": item, "time": own}
                for item, own in (("start", "2024-01-01T00:00:00Z"), ("cue", time))
            )
            assert ids(engine.retrieve(user=user, k=1, sources=["ann"])) == [user]
