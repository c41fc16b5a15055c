"""The tests of writes and of experiments again, with the journal on PostgreSQL."""

import os
from unittest import mock

import pytest

from tests.app import test_experiments, test_writes
from tests.app.test_experiments import home  # noqa: F401
from tests.app.test_writes import changing, engine  # noqa: F401

# These copy or search SQLite's files, or hardly touch the journal.
_LEFT_OUT = ("restored_from_an_older_backup", "no_file_holds", "simulated", "scipy", "bad_edit")
_LEFT_OUT += ("later_layers", "another_release", "item_tower", "each_spelling")

globals().update(
    (name, test)
    for module in (test_writes, test_experiments)
    for name, test in vars(module).items()
    if name.startswith("test_") and not any(it in name for it in _LEFT_OUT)
)


@pytest.fixture(scope="module", autouse=True)
def journal_of_module_fixtures(postgres):
    with mock.patch.dict(os.environ, SHORTLIST_JOURNAL=postgres.new_url()):
        yield


@pytest.fixture(autouse=True)
def own_journal(postgres, monkeypatch, tmp_path):
    monkeypatch.setenv("SHORTLIST_JOURNAL", postgres.new_url())
    yield
    assert not [*tmp_path.rglob("journal.sqlite")]
