"""The demo's generated traffic fills its reports, and changes none of its answers."""

import shutil
from pathlib import Path

from shortlist import Engine, demo
from shortlist.demo.traffic import HABITS, SHOWN_ITEMS, VISITS, write_traffic
from shortlist_index.times import now
from tests.servers import demo_home


def test_it_fills_the_reports_and_changes_no_answer(tmp_path):
    home = demo_home(tmp_path)
    shutil.copy(Path(demo.__file__).with_name("shortlist.toml"), home)
    with Engine.open(home) as engine:
        requests = [{"sources": ["trending"]}, {"seed": "sku-0148"}]
        requests += [{"user": "u1", "scenario": name} for name in HABITS]
        before = [answer.items for answer in engine.retrieve_batch(requests)]
        write_traffic(home, now())
        assert [answer.items for answer in engine.retrieve_batch(requests)] == before

        scenarios = engine.insights().scenarios
        assert {own.scenario for own in scenarios if own.value and len(own.days) > 20} == {*HABITS}
        assert sum(own.impressions for own in scenarios) == VISITS * SHOWN_ITEMS
        (report,) = engine.experiments().experiments
        assert "generated" in report.name and report.sample_ratio_ok
        assert all(own.click_rate and own.value and own.conversion for own in report.variants)
