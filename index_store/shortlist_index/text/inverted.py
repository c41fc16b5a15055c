"""An inverted index: for each word, the rows that hold it in each field."""

import re
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz import process
from rapidfuzz.distance import OSA

from shortlist_index.arrays import NO_ROWS, Bits, Offsets, Rows
from shortlist_index.catalogue.ids import IdMap
from shortlist_index.kernels.compiler import kernel
from shortlist_index.store.files import load_arrays, load_json, save_arrays, save_json
from shortlist_index.text.words import indexed_words

Bitmaps = np.ndarray[tuple[int, int], np.dtype[np.uint64]]
"""Several bitmaps of one length."""

MAX_CHARACTERS = 4000
"""Of one value. The rest of it is not searched."""
MAX_COMPLETIONS = 256

_VALUES_AT_ONCE = 65_536
_LINK = re.compile(r"(https?://|//|data:)\S+|\S+\.(avif|gif|jpe?g|png|svg|webp)", re.IGNORECASE)
_LAST_CHARACTER = chr(0x10FFFF)


class _Postings(NamedTuple):
    """A word has a list of rows for each field that holds it."""

    first_list: Offsets
    """Word w has the lists from first_list[w] up to first_list[w + 1]."""
    field: Rows
    first_row: Offsets
    """List n has the `rows` from first_row[n] up to first_row[n + 1]."""
    rows: Rows
    letters: Bits
    """For each word, as `_letters` gives them."""


@dataclass(frozen=True)
class InvertedIndex:
    """An immutable index in a few arrays, which workers map and share.

    Words are numbered in sorted order, so those with a common start are a range.
    """

    fields: tuple[str, ...]
    words: IdMap
    postings: _Postings

    @classmethod
    def of(cls, table: pa.Table, rows: Rows) -> Self:
        """Index every column of a table, whose lines stand for those rows."""
        number_of: dict[str, int] = defaultdict(count().__next__)
        found = [_words_in(column.combine_chunks(), number_of) for column in table.columns]
        words = sorted(number_of)
        rank = np.empty(len(words), np.int32)
        rank[[number_of[word] for word in words]] = np.arange(len(words))
        word = rank[np.concatenate([NO_ROWS, *(numbers for numbers, _ in found)])]
        line = np.concatenate([NO_ROWS, *(lines for _, lines in found)])
        field = np.repeat(np.arange(len(found), dtype=np.int32), [len(own) for own, _ in found])
        order = np.argsort(word, kind="stable")
        word, field = word[order], field[order]
        starts = np.flatnonzero(np.diff(word, prepend=-1) | np.diff(field, prepend=-1))
        postings = _Postings(
            np.searchsorted(word[starts], np.arange(len(words) + 1)),
            field[starts],
            np.append(starts, len(word)),
            rows[line[order]],
            np.fromiter(map(_letters, words), np.uint64, len(words)),
        )
        vocabulary = IdMap.of(pa.chunked_array([pa.array(words, pa.large_string())]))
        return cls(tuple(table.column_names), vocabulary, postings)

    def save(self, stem: Path) -> None:
        save_json(stem.with_suffix(".json"), self.fields)
        save_arrays(stem, self.words)
        save_arrays(stem, self.postings)

    @classmethod
    def load(cls, stem: Path) -> Self | None:
        """None if there is no such index."""
        if not stem.with_suffix(".json").exists():
            return None
        fields = load_json(stem.with_suffix(".json"), tuple[str, ...])
        return cls(fields, load_arrays(stem, IdMap), load_arrays(stem, _Postings))

    def completions(self, start: str) -> Rows:
        """The longer words that start so. Of very many, the commonest."""
        numbers = np.arange(*self._range(start), dtype=np.int32)
        numbers = numbers[len(self.words.known_rows([start])) :]
        if len(numbers) <= MAX_COMPLETIONS:
            return numbers
        first_list = self.postings.first_list[numbers[0] : numbers[-1] + 2]
        counts = np.diff(self.postings.first_row[first_list])
        return numbers[np.argpartition(-counts, MAX_COMPLETIONS)[:MAX_COMPLETIONS]]

    def corrections(self, word: str, typos: int) -> list[str]:
        """The words within so many typos: a letter added, dropped or changed, or two swapped."""
        near = _with_like_letters(self.postings.letters, _letters(word), typos, typos)
        spelled = self.words.ids(near.tolist())
        found = process.extract(word, spelled, scorer=OSA.distance, score_cutoff=typos, limit=None)
        return [correction for correction, *_ in found]

    def corrected_completions(self, start: str) -> Rows:
        """The words that start so but for one typo, which is not in the first two letters."""
        first, end = self._range(start[:2])
        letters = self.postings.letters[first:end]
        near = first + _with_like_letters(letters, _letters(start), 1, 64)
        lengths = range(len(start) - 1, len(start) + 2)
        is_near = [
            any(OSA.distance(start, word[:length], score_cutoff=1) <= 1 for length in lengths)
            for word in self.words.ids(near.tolist())
        ]
        return near[np.array(is_near, np.bool_)]

    def mark(self, words: Rows, fields: Sequence[Sequence[str]], out: Bitmaps) -> None:
        """In each bitmap, set the rows that hold any of the words in any of its `fields`."""
        if len(words):
            bitmap_of = {name: number for number, names in enumerate(fields) for name in names}
            bitmaps = np.array([bitmap_of.get(name, -1) for name in self.fields], np.int32)
            _mark(words, *self.postings[:4], bitmaps, out)

    def _range(self, start: str) -> tuple[int, int]:
        text, offsets = self.words.text.data, self.words.offsets.data

        def spelling(number: int) -> bytes:
            return bytes(text[offsets[number] : offsets[number + 1]])

        numbers = range(len(self.words))
        first = bisect_left(numbers, start.encode(), key=spelling)
        return first, bisect_left(numbers, (start + _LAST_CHARACTER).encode(), first, key=spelling)


def is_link(text: str) -> bool:
    """Whether a value is the address of a page or an image, which no shopper reads."""
    return " " not in text and _LINK.fullmatch(text) is not None


def _words_in(column: pa.Array, number_of: dict[str, int]) -> tuple[Rows, Rows]:
    """The number of each word in a column, and its line. Each distinct value is split once."""
    lines = np.arange(len(column), dtype=np.int32)
    if pa.types.is_list(column.type):
        lines, column = lines[pc.list_parent_indices(column)], pc.list_flatten(column)
    coded = pc.dictionary_encode(column.cast(pa.large_string()))
    numbers, offsets = array("i"), array("q", [0])
    for text in _each(coded.dictionary):
        if not is_link(text):
            numbers.extend(map(number_of.__getitem__, indexed_words(text[:MAX_CHARACTERS])))
        offsets.append(len(numbers))
    by_value = pa.LargeListArray.from_arrays(
        np.frombuffer(offsets, np.int64), np.frombuffer(numbers, np.int32)
    )
    by_line = by_value.take(coded.indices)
    return pc.list_flatten(by_line).to_numpy(), lines[pc.list_parent_indices(by_line)]


def _each(texts: pa.Array) -> Iterator[str]:
    for start in range(0, len(texts), _VALUES_AT_ONCE):
        yield from texts.slice(start, _VALUES_AT_ONCE).to_pylist()


def _letters(word: str) -> int:
    """A bit for each letter, and another if it occurs again. A typo sets or clears one at most.

    A word with a digit has none: in a code or a size, one character makes another product.
    """
    once = twice = 0
    if not any(map(str.isdigit, word)):
        for letter in word:
            bit = 1 << ord(letter) % 31
            once, twice = once | bit, twice | once & bit
    return once | twice << 31


@kernel
def _with_like_letters(letters: Bits, wanted: int, most_missing: int, most_extra: int) -> Rows:
    """RapidFuzz takes 3 ms to compare 100,000 words, so it is given only these few."""
    is_like = np.empty(len(letters), np.bool_)
    for number in range(len(letters)):
        missing, extra = np.uint64(wanted) & ~letters[number], letters[number] & ~np.uint64(wanted)
        missing_count = extra_count = 0
        while missing:  # LLVM turns each of these loops into one instruction.
            missing, missing_count = missing & (missing - np.uint64(1)), missing_count + 1
        while extra:
            extra, extra_count = extra & (extra - np.uint64(1)), extra_count + 1
        is_near = (missing_count <= most_missing) & (extra_count <= most_extra)
        is_like[number] = is_near & (letters[number] != 0)
    return np.flatnonzero(is_like).astype(np.int32)


@kernel
def _mark(
    words: Rows,
    first_list: Offsets,
    field: Rows,
    first_row: Offsets,
    rows: Rows,
    bitmap_of_field: Rows,
    out: Bitmaps,
) -> None:
    for word in words:
        for number in range(first_list[word], first_list[word + 1]):
            if bitmap_of_field[field[number]] >= 0:
                bits = out[bitmap_of_field[field[number]]]
                for row in rows[first_row[number] : first_row[number + 1]]:
                    bits[np.uint64(row >> 6)] |= np.uint64(1) << np.uint64(row & 63)
