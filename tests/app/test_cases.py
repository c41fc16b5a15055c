"""Whatever the log, no case gives its answer away, and none asks for what has been learned."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from shortlist.build.cases import CASES, Log, Sampling
from shortlist_models.data.timeline import hold_out
from tests.models.logs import make_dataset, make_events


def random_log(seed):
    rng = np.random.default_rng(seed)
    user, item, hour, minute = rng.integers([40, 30, 6, 3], size=(1500, 4)).T
    events = make_events(user, item, (60 * hour + 10 * minute) * 60_000_000)
    types = "view", "purchase", "impression", "return"
    kinds = rng.choice(4, len(user), p=[0.45, 0.45, 0.05, 0.05]).astype(np.uint8)
    titles = [f"Big thing{row}" if row else None for row in range(30)]
    return Log(make_dataset(replace(events, type=kinds, type_names=types), 30, title=titles), {})


@pytest.mark.parametrize("intent", ["next", "repeats", "similar", "together", "again", "search"])
@pytest.mark.parametrize("split", ["time", "last"])
@pytest.mark.parametrize("seed", range(2))
def test_targets_are_held_out_and_come_after_the_past(intent, split, seed):
    events = (log := random_log(seed)).events
    held = hold_out(events, 30, split)
    cases = [*CASES[intent](log, Sampling(held, split, per_user=2))]
    assert cases and max(Counter(case.user for case in cases).values()) <= 2
    for request, user, past, targets in cases:
        is_later = (events.user == user) & (events.time > events.time[past].max(initial=-1))
        assert {*targets} <= {*events.item[is_later & held & log.is_positive]}
        assert (events.user[past] == user).all()
        assert not {*log.item_ids(targets)} & {*(request.seed or [])}
        had = {*events.item[past][log.is_positive[past]]}
        assert intent != "next" or not {*targets} & had
        assert intent != "again" or {*targets} <= had
        assert intent != "search" or {*request.query.split()} <= {"big", f"thing{targets[0]}"}
