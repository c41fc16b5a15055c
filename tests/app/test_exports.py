"""The commands in docs/files.md for well-known exports, on the rows in examples/exports."""

import json
import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMANDS = dict(
    re.findall(r"^\| (.+?) \| `shortlist (train .*?)`", (ROOT / "docs/files.md").read_text(), re.M)
)
EXPECTED = {
    "GA4": (
        {"impression": [2, 0], "view_item": [1, 1], "purchase": [2, 5], "refund": [1, "undo"]},
        {"no item": 1},
        {"items.item_name": "text"},
    ),
    "Segment": (
        {"product viewed": [1, 1], "product added": [1, 3], "order completed": [2, 5]},
        {"no item": 1},
        {},
    ),
    "Shopify": ({"event": [3, 1]}, {"cancelled order": 2}, {"Title": "text", "Tags": "list"}),
    "WooCommerce": ({"event": [3, 1]}, {"cancelled order": 1}, {"Categories": "list"}),
    "Amazon Personalize": (
        {"view": [2, 1], "purchase": [1, 5]},
        {},
        {"CATEGORY_L1": "list", "CREATION_TIMESTAMP": "time"},
    ),
    "Gorse": ({"read": [1, 1], "star": [1, 3], "dislike": [1, "hide"]}, {}, {}),
    "RecBole": ({"event": [3, 1]}, {}, {"movie_title": "text", "class": "list"}),
    "MovieLens 1M": ({"event": [3, 1]}, {}, {}),
}


@pytest.mark.parametrize("product", sorted({*COMMANDS, *EXPECTED}))
def test_an_export_is_understood(cli, tmp_path, monkeypatch, product):
    monkeypatch.chdir(ROOT / "examples/exports")
    result = cli(*shlex.split(COMMANDS[product]), "--home", tmp_path, "--dry-run", "--json")
    assert result.status == 0, result.err
    report, (types, skipped, attributes) = json.loads(result.out)["read"], EXPECTED[product]
    counts = report["event_types"].items()
    assert {name: [count, report["meanings"][name]] for name, count in counts} == types
    assert (report["skipped"], report["advice"]) == (skipped, [])
    assert attributes.items() <= report["items"]["attributes"].items()
    assert report["time_span"][0].startswith("2024-01-25")
    assert report["users"]["count"] + report["anonymous_sessions"] == 2
