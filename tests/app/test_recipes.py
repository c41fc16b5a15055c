"""docs/recipes.md, run as written on the demo shop."""

import re
import shlex
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from shortlist.engine import Engine
from shortlist.server.app import App
from tests.servers import demo_home

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
SECTIONS = {section.partition("\n")[0]: section for section in PAGE.split("\n## ")}


def blocks(section, language):
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    home = demo_home(tmp_path_factory.mktemp("recipes"))
    (home / "shortlist.toml").write_text("".join(blocks(PAGE, "toml")[:-1]))
    return Engine.open(home, budget_ms=60_000)


@pytest.fixture(scope="module")
def pages_of(engine, tmp_path_factory):
    """Make a section's calls, and return the answers to those that retrieve."""
    client = TestClient(App(engine, tmp_path_factory.mktemp("shared")), "http://127.0.0.1")

    def run(title):
        (calls,) = blocks(SECTIONS[title], "http")
        for call in calls.replace("NOW", datetime.now(UTC).isoformat()).split("\n\n"):
            method, path, *body = call.split(maxsplit=2)
            response = client.request(method, path, content="".join(body))
            assert response.status_code == 200, response.text
            if "items" in response.json():
                yield response.json()

    return run


def column(page, name):
    return [item["id"] if name == "id" else item["fields"][name] for item in page["items"]]


def test_home_page(pages_of):
    (page,) = pages_of("Home page")
    assert (len(page["items"]), column(page, "id")[0]) == (12, "sku-0001")
    assert max(Counter(column(page, "category")).values()) == 3


def test_product_page(pages_of):
    (page,) = pages_of("Product page")
    assert column(page, "category") == ["shoes"] * 8 and "sku-0148" not in column(page, "id")
    assert max(Counter(column(page, "brand")).values()) <= 4


def test_cart(pages_of):
    (page,) = pages_of("Cart")
    assert column(page, "category") == ["clothing"] * 4
    assert max(column(page, "price")) <= 40


def test_buy_again(pages_of):
    (page,) = pages_of("Buy again")
    assert len(page["items"]) == 3 and column(page, "title")[0].endswith("socks")


def test_a_feed_scrolls_to_its_end(pages_of):
    first, second = pages_of("A feed")
    assert (column(first, "id"), first["flags"]) == (["p3", "p1"], [])
    assert "following" in first["items"][0]["sources"]
    assert (column(second, "id"), second["flags"]) == (["p2"], ["exhausted"])


def test_a_safe_rollout(engine, cli):
    def run(command):
        result = cli(*shlex.split(command)[1:], "--home", engine.home)
        assert result.status == 0, result.err
        engine.refresh()
        return result.out

    def served(config):
        (engine.home / "shortlist.toml").write_text(config)
        engine.refresh()
        return Counter(engine.retrieve(user=f"u{n}", scenario="home").release for n in range(200))

    build, report, promote, rollback = "".join(
        blocks(SECTIONS["A safe rollout"], "sh")
    ).splitlines()
    *before, experiment = blocks(PAGE, "toml")
    run(build)
    assert 3 < served("".join(before) + experiment)["v2"] < 20
    stopped = "".join(before) + experiment.replace("goal", "running = false\ngoal")
    assert served(stopped) == {"demo": 200}
    engine.experiments()  # So that the last exposures are written by now.
    assert "not yet known: 200 of 20,000" in run(report)
    run(promote)
    assert served("".join(before)) == {"v2": 200}
    run(rollback)
    assert served("".join(before)) == {"demo": 200}
