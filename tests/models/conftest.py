"""The reader, on texts."""

import pytest

from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset


@pytest.fixture
def read(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    def read(events=None, items=None, users=None, **options):
        return read_dataset(
            [] if events is None else [str(write("events.csv", events))],
            items and write("items.csv", items),
            users and write("users.csv", users),
            ReadOptions(**options),
        )

    return read
