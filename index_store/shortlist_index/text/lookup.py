"""Looking a query's words up, with their plurals, completions and corrections."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from shortlist_index.arrays import Bits, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.text.inverted import Bitmaps, InvertedIndex
from shortlist_index.text.words import compounds, forms_of, query_words

ONE_TYPO_FROM, TWO_TYPOS_FROM = 4, 8
"""The length of a word, in letters."""

_MOST_CORRECTED = 8
"""Correcting is the slow part, so a query of many unknown words has only its first ones tried."""
_MOST_COMPOUNDS = 4
_SHORTEST_PART = 2


class Segment(NamedTuple):
    """The index of some rows. What it says of them replaces what earlier segments say."""

    words: InvertedIndex
    rows: Bitmap | None
    """None for the first segment."""


class WordMatch(NamedTuple):
    """The rows that a query's words find."""

    rows: Bits
    with_every_word: Bits
    with_whole_last_word: Bits
    criteria: list[Bits]
    as_typed: Bits
    """Both as in a `Match`."""


class _Found(NamedTuple):
    """The rows that hold one word of a query."""

    anywhere: Bits
    in_title: Bits

    def union(self, other: "_Found") -> "_Found":
        return _Found(*map(np.bitwise_or, self, other))


class Lookup:
    """A search of the present rows, in some fields. The first of those is the title."""

    def __init__(self, segments: Sequence[Segment], present: Bitmap, fields: Sequence[str]) -> None:
        self._segments, self._present = segments, present.bits
        self._fields = fields[:1], [name for name in fields[1:] if name != fields[0]]
        self._nothing = np.zeros_like(present.bits)

    def match(self, text: str, is_word: Callable[[str], bool]) -> WordMatch:
        """A row matches if it holds at least half as many of the words as the best row does.

        More words rank first; then rarer ones; then words that are hyphenated as they were typed;
        then words in the title; then a whole last word.
        No row is said to hold every word if one was corrected although it `is_word`.
        """
        spellings = _spellings(typed := query_words(text))
        found, whole_last, corrected = list[_Found](), self._nothing, list[str]()
        as_typed = self._present
        for word, forms in spellings.items():
            exact = self._holding([word])
            as_typed = as_typed & exact.anywhere if _has_any(exact.anywhere) else as_typed
            own = exact.union(self._holding(forms[1:]))
            if word == typed[-1]:
                whole_last, completed = (
                    own.anywhere,
                    self._marked(methodcaller("completions", word)),
                )
                own = own.union(completed)
            if _has_any(own.anywhere) or len(corrected) == _MOST_CORRECTED:
                found.append(own)
            else:
                corrected.append(word)
                guesses = self._guesses(word, is_last=word == typed[-1])
                found.append(next((guess for guess in guesses if _has_any(guess.anywhere)), own))

        at_least = _by_count([own.anywhere for own in found])
        if not at_least:
            return WordMatch(self._nothing, self._nothing, self._nothing, [], self._nothing)
        fewest = (len(at_least) - 1) // 2
        criteria = at_least[:fewest:-1]
        if len(found) > 1:
            criteria += sorted((own.anywhere for own in found), key=_count)
        joined = compounds(text)[:_MOST_COMPOUNDS]
        criteria += (self._holding(forms_of(word)).anywhere for word in joined)
        criteria += reversed(_by_count([own.in_title for own in found]))
        is_complete = len(at_least) == len(found) and not any(map(is_word, corrected))
        with_every_word = at_least[-1] if is_complete else self._nothing
        criteria.append(whole_last)
        return WordMatch(at_least[fewest], with_every_word, whole_last, criteria, as_typed)

    def _guesses(self, word: str, is_last: bool) -> Iterator[_Found]:
        """What a word that no row holds may stand for, likeliest first."""
        is_spelled = not any(map(str.isdigit, word))
        if is_spelled and len(word) == ONE_TYPO_FROM - 1:
            yield self._holding([word[1::-1] + word[2], word[0] + word[:0:-1]])  # Swaps alone.
        if is_spelled and len(word) >= ONE_TYPO_FROM:
            yield self._holding(self._corrections(word, 1))
        if is_spelled and len(word) >= TWO_TYPOS_FROM:
            yield self._holding(self._corrections(word, 2))
        if is_spelled and is_last and len(word) > ONE_TYPO_FROM:
            yield self._marked(lambda index: index.corrected_completions(word))
        for cut in range(_SHORTEST_PART, len(word) - _SHORTEST_PART + 1):
            parts = word[:cut], word[cut:]
            if all(map(self._is_indexed, parts)):
                halves = [self._holding(forms_of(part)) for part in parts]
                yield _Found(*map(np.bitwise_and, *halves))

    def _corrections(self, word: str, typos: int) -> list[str]:
        found = (index.corrections(word, typos) for index, _ in self._segments)
        return [form for words in found for correction in words for form in forms_of(correction)]

    def _is_indexed(self, word: str) -> bool:
        return any(len(index.words.known_rows(forms_of(word))) for index, _ in self._segments)

    def _holding(self, words: Sequence[str]) -> _Found:
        return self._marked(lambda index: index.words.known_rows(words))

    def _marked(self, choose_words: Callable[[InvertedIndex], Rows]) -> _Found:
        chosen = [choose_words(index) for index, _ in self._segments]
        if not any(map(len, chosen)):
            return _Found(self._nothing, self._nothing)
        marks: Bitmaps = np.zeros((2, len(self._present)), np.uint64)
        for (index, replaced), words in zip(self._segments, chosen, strict=True):
            if replaced is not None:
                marks[:, : len(replaced.bits)] &= ~replaced.bits
            index.mark(words, self._fields, marks)
        marks &= self._present
        in_title, elsewhere = marks
        return _Found(np.bitwise_or(in_title, elsewhere, out=elsewhere), in_title)


def _spellings(words: Sequence[str]) -> dict[str, list[str]]:
    """Each distinct word's forms, and those of it joined to a neighbour, as in "tea cup"."""
    spellings = {word: forms_of(word) for word in words}
    for first, second in pairwise(words):
        if not (first[-1].isdigit() and second[0].isdigit()):
            for word in (first, second):
                spellings[word] += forms_of(first + second)
    return spellings


def _has_any(bits: Bits) -> bool:
    return bool(bits.max(initial=0))  # `any` would first convert each word to a boolean.


def _count(bits: Bits) -> int:
    return int(np.bitwise_count(bits).sum())


def _by_count(bitmaps: Sequence[Bits]) -> list[Bits]:
    """The rows that are in at least one of the bitmaps, at least two, and so on while any are."""
    at_least: list[Bits] = []
    for bits in bitmaps:
        raised = [bits, *(rows & bits for rows in at_least)]
        at_least = [*map(np.bitwise_or, at_least, raised)]
        if _has_any(raised[-1]):
            at_least.append(raised[-1])
    return at_least
