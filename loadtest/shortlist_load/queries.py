"""Requests for the users and items of the release that a server is serving."""

import random

import msgspec

from shortlist_load.api import Api

SAMPLE_SIZE = 10_000
HISTORY_LENGTH = 5


class Sample(msgspec.Struct):
    users: list[str]
    items: list[str]


def sample_queries(api: Api, k: int) -> list[dict[str, object]]:
    """One for each sampled user or, if the release knows no users, for made-up histories."""
    sample = api.get(f"/v1/sample?count={SAMPLE_SIZE}", Sample)
    if sample.users:
        return [{"user": user, "k": k} for user in sample.users]
    rng = random.Random(0)
    length = min(HISTORY_LENGTH, len(sample.items))
    return [{"history": rng.sample(sample.items, length), "k": k} for _ in range(SAMPLE_SIZE)]
