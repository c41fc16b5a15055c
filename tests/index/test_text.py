"""The parts of text search, each against a plain version."""

import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies
from rapidfuzz.distance import OSA

from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.text.inverted import MAX_COMPLETIONS, InvertedIndex
from shortlist_index.text.match import Match
from shortlist_index.text.words import forms_of, indexed_words, query_words


def index_of(titles):
    return InvertedIndex.of(pa.table({"title": titles}), np.arange(len(titles), dtype=np.int32))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Crème BRÛLÉE, Straße™", ["creme", "brulee", "strasse"]),
        ("Smørrebrød ŁÓDŹ İzmir", ["smorrebrod", "lodz", "izmir"]),
        ("men\u2019s T-shirt 1.5L.", ["mens", "t", "shirt", "1.5l"]),
        ("\uff21\uff22\uff23☕mug", ["abc", "mug"]),
        ("ｶﾞﾗｽ 猫", ["がら", "らす", "猫"]),
        ("हिन्दी किताब", ["हिन्दी", "किताब"]),
        ('title:"a" AND -b*', ["title", "a", "and", "b"]),
    ],
)
def test_a_text_has_these_words(text, words):
    assert query_words(text) == words


@given(strategies.text())
def test_any_text_is_indexed_under_the_words_that_it_would_be_searched_by(text):
    assert {*query_words(text)} <= indexed_words(text)


@pytest.mark.parametrize(
    "pair", ["mug mugs", "box boxes", "glass glasses", "puppy puppies", "knife knives", "man men"]
)
def test_a_singular_and_its_plural_find_each_other(pair):
    singular, plural = pair.split()
    assert plural in forms_of(singular) and singular in forms_of(plural)


@pytest.mark.parametrize("typos", [1, 2])
def test_corrections_are_exactly_the_words_within_so_many_typos(typos):
    rng = random.Random(0)
    words = sorted({"".join(rng.choices("aabcdeжз", k=rng.randint(3, 8))) for _ in range(3000)})
    index = index_of(words)
    for typed in rng.sample(words, 40):
        expected = [word for word in words if OSA.distance(typed, word) <= typos]
        assert sorted(index.corrections(typed, typos)) == expected


def test_of_very_many_completions_the_commonest_are_kept():
    index = index_of(["ab", "ad", *(f"ac{number}" for number in range(999)), "ac500", "ac998"])
    found = index.words.ids(index.completions("ac").tolist())
    assert len(found) == MAX_COMPLETIONS and {"ac500", "ac998"} <= {*found} - {"ab", "ad"}


@pytest.mark.parametrize("seed", range(5))
def test_tiers_follow_the_criteria_in_order(seed):
    rng = np.random.default_rng(seed)
    meets, allowed = rng.random((5, 300)) < 0.3, rng.random(300) < 0.7
    match = Match.of(
        Bitmap.of(allowed), [Bitmap.of(mask).bits for mask in meets], Bitmap.of(allowed)
    )
    eligible = Eligible(match.rows, rng.integers(300, size=30, dtype=np.int32))
    rows = np.flatnonzero(eligible.holds(np.arange(300))).astype(np.int32)
    tiers = np.unique(~meets.T[rows], axis=0, return_inverse=True)[1]
    assert match.tiers(rows).tolist() == tiers.tolist()
    for count in (1, 10, 100, 1000):
        better, last = match.leading(eligible, count)
        boundary = np.sort(tiers)[:count][-1] if count <= len(rows) else None
        if boundary is None:
            assert sorted([*better, *last.rows()]) == rows.tolist()
        else:
            assert better.tolist() == rows[tiers < boundary].tolist()
            assert last.rows().tolist() == rows[tiers == boundary].tolist()
