import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from shortlist.engine import Engine
from shortlist.release import read_metadata
from shortlist_index.store.releases import ReleaseStore
from shortlist_models.blend.model import BlendModel
from tests.shops import fan, import_release


def day(number):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=number)


def write_log(path, events):
    lines = [f"{user},{item},{time.isoformat()}" for user, item, _, time in events]
    path.write_text("\n".join(["user_id,item_id,timestamp", *lines]))
    return path


def test_a_seen_item_takes_no_place_in_the_ranking(cli, tmp_path):
    past = [("u", "a", "view", day(0))]
    home = import_release(tmp_path / "home", "abc", fan(3), past, "--name", "v1")
    log = write_log(tmp_path / "log.csv", [*past, ("u", "b", "view", day(1))])
    result = cli("evaluate", log, "--release", "v1", "--split", "last", "--home", home, "--json")
    assert json.loads(result.out)[0]["scores"]["ann"]["recall_curve"][0] == 1


def test_a_release_is_not_tested_on_its_own_events(cli, tmp_path):
    events = [("u", "a", "view", day(0)), ("u", "b", "view", day(1))]
    home = import_release(tmp_path / "home", "abc", fan(3), events, "--name", "v1")
    log = write_log(tmp_path / "log.csv", events)
    result = cli("evaluate", log, "--release", "v1", "--split", "last", "--home", home)
    assert result.status == 2
    assert "was built from all the events" in result.err


@pytest.mark.parametrize("with_the_past", [False, True])
def test_a_release_is_tested_on_every_event_that_it_has_not_learned(cli, tmp_path, with_the_past):
    past = [(f"u{user}", "c", "view", day(0)) for user in range(30)]
    home = import_release(tmp_path / "home", "abcd", fan(5)[[0, 1, 3, 4]], past, "--name", "v1")
    later = [(f"u{user}", "d", "view", day(1 + user)) for user in range(31)]
    log = write_log(tmp_path / "log.csv", past * with_the_past + later + [("u0", "c", "", day(9))])
    (result,) = json.loads(cli("evaluate", log, "--release", "v1", "--home", home, "--json").out)
    assert (result["cases"], result["targets"]) == (31, 31)
    # Only the histories in the release lead to d, and the last user has none.
    assert result["scores"]["ann"]["recall_curve"][0] == pytest.approx(30 / 31, abs=1e-4)


def test_nothing_after_the_cut_off_reaches_the_model(cli, tmp_path):
    items = np.random.default_rng(0).integers(300, size=(100, 12))
    events = [
        (user, f"i{item}", "view", day(step))
        for user, own in enumerate(items)
        for step, item in enumerate(own)
    ]
    log = write_log(
        tmp_path / "log.csv", events + [(user, "z", "view", day(99)) for user in range(100)]
    )
    result = cli("evaluate", log, "--epochs", 1, "--json", "--report", tmp_path / "report.html")
    (evaluation,) = json.loads(result.out)
    assert (evaluation["cases"], evaluation["targets"]) == (100, 100)
    for source in ("popular", "trending", "related"):
        assert evaluation["scores"][source]["recall_at_100"]["mean"] == 0
    assert (tmp_path / "report.html").read_text().count("<svg") == 2


@pytest.mark.parametrize("cut_off", [[], ["--trained-until", day(5).isoformat()]])
def test_an_imported_model_learns_a_blend_only_given_its_cut_off(tmp_path, cut_off):
    """Its vectors are noise, and every user walks through the items in order."""
    random = np.random.default_rng(0)
    events = [
        (f"u{user}", f"i{(start + step) % 300}", "view", day(step))
        for user, start in enumerate(random.integers(300, size=600))
        for step in range(7)
    ]
    items, vectors = [f"i{row}" for row in range(300)], random.normal(size=(300, 8))
    engine = Engine.open(import_release(tmp_path / "home", items, vectors, events, *cut_off))
    answers = [
        engine.retrieve(history=items[start : start + 6], k=1, explain=True) for start in range(200)
    ]
    right = np.mean(
        [answer.items[0].id == items[start + 6] for start, answer in enumerate(answers)]
    )
    assert (right > 0.9) == bool(cut_off)
    best = answers[0].items[0]
    assert sum(best.parts.values()) == pytest.approx(best.score, abs=1e-4)


def test_day_by_day_each_test_knows_the_day_before_but_not_its_own(cli, tmp_path):
    """Item z is taken up by half of the users on day 2, and by the others on day 3."""
    events = [(user, f"i{user % 7}", "view", day(1)) for user in range(20)]
    events += [(user, "z", "view", day(2 + user % 2)) for user in range(20)]
    log = write_log(tmp_path / "log.csv", events)
    days = json.loads(cli("evaluate", log, "--split", "daily", "--dim", 8, "--json").out)
    found = {result["period"]: result["scores"]["trending"]["recall_curve"][0] for result in days}
    assert found == {"2024-01-03": 0, "2024-01-04": 1}


def test_fixed_weights_stay_if_the_learned_blend_is_worse(tmp_path, monkeypatch):
    """Every user walks through the items in order, and fitting ranks neighbours last."""
    backwards = BlendModel.linear_only({"related.lead": -1.0})
    monkeypatch.setattr("shortlist.build.blend._fitted", lambda *_: backwards)
    items = [f"i{row}" for row in range(300)]
    events = [
        (f"u{n}", items[(n + step) % 300], "view", day(step))
        for n in range(300)
        for step in range(4)
    ]
    cut_off = "--trained-until", day(2).isoformat()
    home = import_release(tmp_path / "home", items, np.eye(300), events, *cut_off)
    metadata = read_metadata(ReleaseStore(home).live_folder())
    assert "next" not in metadata.blends
    assert metadata.quality.cases == 300
