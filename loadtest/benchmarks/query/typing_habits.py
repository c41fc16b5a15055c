"""How shoppers type: a few words of a title, at times unfinished or with a slip."""

import re

from numpy.random import Generator

CUT_TO_LETTERS = 5
_SHORTEST_SLIPPED = 4


def words_from(title: str, count: int, random: Generator) -> list[str]:
    """Some of the title's words of three letters or more, in any order."""
    words = sorted({*re.findall(r"[a-z]{3,}", title.lower())})
    return [words[index] for index in random.permutation(len(words))[:count]]


def cut(words: list[str]) -> list[str]:
    return [*words[:-1], words[-1][:CUT_TO_LETTERS]]


def swapped(words: list[str], random: Generator) -> list[str]:
    """With two adjacent letters of the longest word in the wrong order."""
    word = max(words, key=len)
    places = [place for place in range(len(word) - 1) if word[place] != word[place + 1]]
    if len(word) < _SHORTEST_SLIPPED or not places:
        return words
    place = random.choice(places)
    slip = word[:place] + word[place + 1] + word[place] + word[place + 2 :]
    return [slip if own == word else own for own in words]
