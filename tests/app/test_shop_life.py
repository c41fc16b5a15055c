"""A shop's life, in random order, against a plain model of the rule in docs/writes.md.

`LIFE_STEPS=10000` runs that many steps on each database.
"""

import copy
import itertools
import os
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shortlist import InputError, NotFoundError, ReadOptions, ReleaseOptions, import_vectors
from shortlist.engine import Engine
from shortlist_index import times
from shortlist_index.store.releases import ReleaseStore
from shortlist_index.times import DAY, SECOND
from tests.conftest import run_cli
from tests.shops import fan

STEPS, STEPS_A_LIFE = int(os.environ.get("LIFE_STEPS", 100)), 50
HOUR = 3600 * SECOND
USERS = ["ana", "bo"]
VISITOR = {user: f"visitor-{user}" for user in USERS}

items = st.sampled_from(["a", "b", "c", "n"])
users = st.sampled_from(USERS)
user_ids = st.sampled_from([*USERS, *VISITOR.values()])
prices = st.sampled_from([1, 2, 2.5, None])
tags = st.sampled_from([["new"], ["new", "recalled"], None])
countries = st.sampled_from(["pt", "es", "fr"])


class Event(NamedTuple):
    id: str
    user: str
    item: str
    type: str
    time: int


class Write(NamedTuple):
    key: tuple[str, str]
    """An item or user, and a field. An item's existence is the field `id`."""
    value: object
    time: int


class Export(NamedTuple):
    time: int
    values: dict
    log: list[Event]


@dataclass
class ModelRelease:
    built: int = 0
    values: dict = field(default_factory=dict)
    events: set[Event] = field(default_factory=set)
    files_read: int = 0
    in_files: dict = field(default_factory=dict)


class Model:
    """What the API was sent, and what each release holds."""

    def __init__(self):
        self.writes: list[Write] = []
        self.journal: set[Event] = set()
        self.erased: dict[str, int] = {}
        self.logged_in: set[str] = set()
        self.releases: dict[str, ModelRelease] = {}
        self.live = ModelRelease()

    def values(self):
        held = {
            key: value
            for key, value in self.live.values.items()
            if self.erased.get(key[0], 0) < self.live.built
        }
        return held | {w.key: w.value for w in self.writes if w.time > self.live.built}

    def events(self):
        newer = {event for event in self.journal if event.time > self.live.built}
        return {e for e in self.live.events | newer if e.time > self.erased.get(e.user, 0)}

    def ids_of(self, user_id):
        user = user_id.removeprefix("visitor-")
        return [user, VISITOR[user]] if user in self.logged_in else [user_id]

    def erase(self, user_id, now):
        ids = self.ids_of(user_id)
        self.erased |= dict.fromkeys(ids, now)
        self.logged_in -= {*ids}
        self.writes = [write for write in self.writes if write.key[0] not in ids]
        self.journal = {event for event in self.journal if event.user not in ids}

    def reindexed(self, now):
        in_files = self.live.in_files
        return ModelRelease(now, self.values(), self.events(), self.live.files_read, in_files)

    def built_from(self, export, times_in_file, is_dated, now):
        in_file = {k: v for k, v in export.values.items() if k[0] not in self.erased}
        written = {write.key for write in self.writes}
        remembered = {
            key: value
            for key, value in self.live.in_files.items()
            if key in written and self.erased.get(key[0], 0) < self.live.built
        }
        left_out = {key: False for key in remembered if key[1] == "id"}
        values = {key: value for key, value in self.values().items() if key in written}
        for key, value in (left_out | in_file).items():
            if key not in written or self._file_wins(key, value, remembered, export, is_dated):
                values[key] = value
            elif is_dated:
                values[key] = [w.value for w in self.writes if w.key == key][-1]
        logged = {
            event
            for event, time in zip(export.log, times_in_file, strict=True)
            if (event.item, "id") in in_file.keys() | written
            and (event.user not in self.erased or self.erased[event.user] + 26 * HOUR < time <= now)
        }
        return ModelRelease(
            now, values, logged | self.journal, now, remembered | left_out | in_file
        )

    def _file_wins(self, key, value, remembered, export, is_dated):
        writes = [write for write in self.writes if write.key == key]
        if is_dated:
            return export.time > writes[-1].time
        echoes = [
            old.value
            for old, new in itertools.pairwise(writes)
            if new.time > self.live.files_read and new.value != old.value
        ]
        is_deleted = key[1] == "id" and not writes[-1].value
        return value != remembered.get(key) and value not in echoes and not is_deleted


class ShopLife(RuleBasedStateMachine):
    """The shop's own database has every write, and some changes that only its exports carry."""

    steps = 0

    def __init__(self, folder, new_url):
        super().__init__()
        self.folder, self.new_url = Path(mkdtemp(dir=folder)), new_url
        self.home, self.engine = self.folder / "home", None
        self.now = times.parse_time("2026-01-05T10:00:00.5")
        self.patches = [
            mock.patch.object(times, "now", lambda: self.now),
            mock.patch.dict(os.environ),
        ]
        for patch in self.patches:
            patch.start()
        os.environ["SHORTLIST_JOURNAL"] = new_url()
        self.model, self.exports = Model(), []
        self.log, self.sent = [Event("0", "old", "kept", "sale", self.now - 9 * DAY)], []
        self.database = {("ana", "country"): "pt", ("bo", "country"): "pt"}
        for item in ("kept", "a", "b"):
            self.database |= {(item, "id"): True, (item, "price"): 1, (item, "tags"): ["x", "y"]}

    def teardown(self):
        if self.engine:
            self.engine.close()
        for patch in self.patches:
            patch.stop()
        shutil.rmtree(self.folder)

    def tick(self):
        self.now += 1_100_001
        return self.now

    def cli(self, *arguments):
        self.tick()
        return run_cli(*arguments, "--home", self.home)

    def write(self, subject, **fields):
        for name, value in fields.items():
            self.model.writes.append(Write((subject, name), value, self.now))
            self.database[subject, name] = value

    def exists(self, item):
        return self.model.values().get((item, "id"))

    @initialize(sends_ids=st.booleans())
    def open_the_shop(self, sends_ids):
        self.sends_ids = sends_ids
        self.export()
        self.build(0, SECOND, 0, is_dated=False, is_promoted=True)
        self.engine = Engine.open(self.home)

    @rule()
    def three_days_pass(self):
        self.now += 3 * DAY

    @rule(user=user_ids, item=items, type=st.sampled_from(["view", "purchase"]))
    def post(self, user, item, type):
        event = Event(str(len(self.log)), user, item, type, self.tick())
        body = {
            "user": user,
            "item": item,
            "type": type,
            "id": event.id if self.sends_ids else None,
        }
        assert self.engine.add_events([body]).accepted == 1
        self.log.append(event)
        self.sent.append(body)
        self.model.journal.add(event)

    @precondition(lambda self: self.sent and self.sends_ids)
    @rule(which=st.integers(0, 99))
    def retry(self, which):
        self.tick()
        assert self.engine.add_events([self.sent[which % len(self.sent)]]).duplicates == 1

    @rule(user=users, item=items)
    def sell_in_the_store(self, user, item):
        self.log.append(Event(str(len(self.log)), user, item, "sale", self.tick()))

    @rule(item=items, price=prices, tags=tags)
    def put(self, item, price, tags):
        self.tick()
        self.engine.put_items([{"id": item, "fields": {"price": price, "tags": tags}}])
        self.write(item, id=True, price=price, tags=tags)

    @rule(item=items, price=prices)
    def update(self, item, price):
        self.tick()
        try:
            self.engine.put_items([{"id": item, "fields": {"price": price}}], create=False)
        except InputError:
            assert not self.exists(item)
        else:
            assert self.exists(item)
            self.write(item, price=price)

    @rule(item=items)
    def delete(self, item):
        self.tick()
        self.engine.delete_item(item)
        self.write(item, id=False, price=None, tags=None)

    @rule(item=items, price=prices, is_listed=st.booleans())
    def edit_the_database_alone(self, item, price, is_listed):
        self.database |= {(item, "id"): is_listed, (item, "price"): price}
        self.database.setdefault((item, "tags"), None)

    @rule(user=users, country=countries, is_sent=st.booleans())
    def move(self, user, country, is_sent):
        self.tick()
        self.database[user, "country"] = country
        if is_sent:
            self.engine.put_users([{"id": user, "fields": {"country": country}}])
            self.write(user, country=country)

    @rule(user=users)
    def log_in(self, user):
        self.tick()
        self.engine.put_users([{"id": user, "aliases": [VISITOR[user]]}])
        self.model.logged_in.add(user)

    @rule(user=user_ids)
    def erase(self, user):
        """The shop's database forgets nothing, so every later export still holds the user."""
        self.model.erase(user, self.tick())
        self.engine.erase_user(user)

    @rule()
    def export(self):
        listed = {
            key: value
            for key, value in self.database.items()
            if key[0] in USERS or self.database.get((key[0], "id"))
        }
        self.exports.append(Export(self.tick(), copy.deepcopy(listed), [*self.log]))

    @rule(
        age=st.integers(0, 3),
        precision=st.sampled_from([1, SECOND, 60 * SECOND, DAY]),
        shift=st.sampled_from([0, -3 * SECOND, 3 * SECOND, 9 * HOUR, -8 * HOUR]),
        is_dated=st.booleans(),
        is_promoted=st.sampled_from([True, True, False]),
    )
    def build(self, age, precision, shift, is_dated, is_promoted):
        export, name = self.exports[-1 - age % len(self.exports)], f"r{self.tick()}"
        by_id = abs(shift) > HOUR and self.sends_ids  # Two users are too few to show a zone.
        shift = shift if by_id or abs(shift) < HOUR else 0
        exported_times = [(event.time + shift) // precision * precision for event in export.log]
        log = [
            {"user": e.user, "item": e.item, "type": e.type, "time": time, "order": e.id}
            for e, time in zip(export.log, map(times.to_datetime, exported_times), strict=True)
        ]
        catalogue, people = table(export.values, "price"), table(export.values, "country")
        as_of = times.to_datetime(export.time) if is_dated else None
        import_vectors(
            catalogue,
            fan(len(catalogue)),
            events=pa.Table.from_pylist(log),
            users=people,
            home=self.home,
            reading=ReadOptions(event_id_col="order" if by_id else None),
            release=ReleaseOptions(name=name, promote=False, as_of=as_of),
        )
        built = self.model.built_from(export, exported_times, is_dated, self.now)
        self.model.releases[name] = built
        if is_promoted:
            assert self.cli("releases", "promote", name).status == 0

    @rule()
    def reindex(self):
        assert self.cli("releases", "reindex").status == 0
        self.model.releases[ReleaseStore(self.home).promoted()[0]] = self.model.reindexed(self.now)

    @rule(which=st.integers(0, 9))
    def promote(self, which):
        kept = ReleaseStore(self.home).ids()
        assert self.cli("releases", "promote", kept[which % len(kept)]).status == 0

    @rule()
    def roll_back(self):
        result = self.cli("releases", "rollback")
        assert result.status == 0 or "no earlier" in result.err

    @rule()
    def prune(self):
        assert self.cli("releases", "prune", "--events-older-than", "36h").status == 0
        held_by_all = min(
            self.model.releases[release_id].built for release_id in ReleaseStore(self.home).ids()
        )
        before = min(held_by_all, self.now - 36 * HOUR)
        self.model.journal = {event for event in self.model.journal if event.time > before}

    @rule()
    def restart(self):
        self.engine.close()
        self.engine = Engine.open(self.home)

    @rule()
    def restore_from_a_backup(self):
        backup = self.folder / f"backup-{self.tick()}"
        assert self.cli("backup", backup).status == 0
        self.engine.close()
        self.home, os.environ["SHORTLIST_JOURNAL"] = backup, ""
        if url := self.new_url():
            assert self.cli("journal", "copy", url).status == 0
            os.environ["SHORTLIST_JOURNAL"] = url
        self.engine = Engine.open(self.home)

    @invariant()
    def answers_are_the_models(self):
        type(self).steps += 1
        self.engine.refresh()
        model, answer = self.model, self.engine.retrieve(fields=["price", "tags"])
        model.live = model.releases[answer.release]
        values, events = model.values(), model.events()
        assert {item.id: item.fields for item in answer.items} == {
            item: {name: values.get((item, name)) for name in ("price", "tags")}
            for (item, name), value in values.items()
            if name == "id" and value
        }
        for user_id in [*USERS, *VISITOR.values()]:
            ids = model.ids_of(user_id)
            try:
                user = self.engine.get_user(user_id)
                found = (
                    Counter((event.item, event.type) for event in user.history),
                    user.fields.get("country"),
                )
            except NotFoundError:
                found = Counter(), None
            history = Counter((event.item, event.type) for event in events if event.user in ids)
            assert found == (history, values.get((ids[0], "country"))), user_id


def table(values, having):
    """The rows that have that field, as a CSV export would spell them."""
    rows = {id: {"id": id} for id, name in values if name == having}
    for (id, name), value in values.items():
        if id in rows and name != "id":
            rows[id][name] = "|".join(value) if isinstance(value, list) else value
    return pa.Table.from_pylist([*rows.values()])


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_shops_life_follows_the_model(database, request, tmp_path):
    new_url = request.getfixturevalue("postgres").new_url if database == "postgres" else str
    lives = max(STEPS // STEPS_A_LIFE, 1)
    limits = settings(
        max_examples=lives, stateful_step_count=STEPS_A_LIFE, suppress_health_check=[*HealthCheck]
    )
    ShopLife.steps = 0
    run_state_machine_as_test(lambda: ShopLife(tmp_path, new_url), settings=limits)
    print(f"{ShopLife.steps:,} steps")
