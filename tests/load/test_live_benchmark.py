from benchmarks.live.journal import HEAVY_USER, JOURNAL, fill
from shortlist.engine import Engine
from tests.shops import fan, import_release, post


def test_a_filled_journal_is_one_that_shortlist_reads_and_adds_to(tmp_path):
    empty, home = (import_release(tmp_path / name, ["item-0", "item-1"], fan(2)) for name in "ab")
    Engine.open(empty)
    fill(empty / JOURNAL, home, count=2000, items=2)
    engine = Engine.open(home)
    post(engine, (HEAVY_USER, "item-0"))
    assert len(engine.get_user(HEAVY_USER).history) == 101
    assert engine.retrieve(user=HEAVY_USER).items == []
