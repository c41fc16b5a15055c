"""The words of a text, in one spelling whatever their case, accents or width.

Releases store these words, so a change here needs a new name for the index's files.
"""

import re
import unicodedata

_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer.
    "\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"  # Japanese and Chinese.
    "\uac00-\ud7af"  # Korean has spaces, but its particles are attached to the words.
)
_PIECE = re.compile(rf"([{_UNSPACED}]+)|((?:[^-'. {_UNSPACED}]|(?<=\d)\.(?=\d))+)")
_COMPOUND = re.compile(rf"(?<![^ ])[^-' {_UNSPACED}]+(?:[-'][^-' {_UNSPACED}]+)+")
_POSSESSIVE = re.compile(r"'(?=s\b)")
_ACCENT = re.compile("[\u0300-\u036f\u0591-\u05c7\u0640\u064b-\u065f\u0670\ufe00-\ufe0f]")
_PUNCTUATION = {
    **dict.fromkeys("-_/\u2010\u2011\uff0d", "-"),
    **dict.fromkeys("'`\u00b4\u02bc\u2018\u2019", "'"),
    **dict.fromkeys(".\uff0e", "."),
    **dict.fromkeys("\u00ad\u200c\u200d", ""),  # A soft hyphen, and the invisible joiners.
}
_PLAIN_LETTERS = {
    # Unicode does not count these as letters with accents.
    **str.maketrans({"æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "\u0131": "i"}),
    **{katakana: chr(katakana - 0x60) for katakana in range(0x30A1, 0x30F7)},
}
_MOST_REMEMBERED = 1 << 16

_PLURALS = (
    *(("", "s"), ("y", "ies"), ("f", "ves"), ("fe", "ves"), ("man", "men"), ("au", "aux")),
    *((ending, f"{ending}es") for ending in ("s", "x", "z", "ch", "sh", "o")),
)
_SHORTEST_SINGULAR = 3


class _Folding(dict[int, str]):
    """A table for `str.translate`, which works out each character when it is first met."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if character in _PUNCTUATION:
            folded = _PUNCTUATION[character]
        elif _is_in_words(character):
            parts = unicodedata.normalize(
                "NFKD", unicodedata.normalize("NFKD", character).casefold()
            )
            kept = _ACCENT.sub("", parts).translate(_PLAIN_LETTERS)
            folded = "".join(part if _is_in_words(part) else " " for part in kept)
        else:
            folded = " "
        if len(self) < _MOST_REMEMBERED:
            self[code] = folded
        return folded


_FOLDING = _Folding()


def query_words(text: str) -> list[str]:
    """The words in order. Text without spaces gives each pair of adjacent characters."""
    words = []
    for unspaced, word in _PIECE.findall(_folded(text)):
        words += _pairs(unspaced) or [unspaced or word]
    return words


def indexed_words(text: str) -> set[str]:
    """All that a query may look for: also single unspaced characters, and "t-shirt" as one word."""
    folded = _folded(text)
    if folded.isascii() and folded.replace(" ", "").isalnum():
        return {*folded.split()}
    words = {*compounds(text)}
    for unspaced, word in _PIECE.findall(folded):
        words.update([word], unspaced, _pairs(unspaced))
    return words - {""}


def compounds(text: str) -> list[str]:
    """The words that a hyphen or an apostrophe joins, each as one: "tshirt" for "t-shirt"."""
    return [re.sub("[-']", "", found).strip(".") for found in _COMPOUND.findall(_folded(text))]


def forms_of(word: str) -> list[str]:
    """The word, and what its regular plural or singular could be."""
    forms = [word]
    for singular, plural in _PLURALS:
        if word.endswith(singular) and len(word) >= _SHORTEST_SINGULAR:
            forms.append(word.removesuffix(singular) + plural)
        if word.endswith(plural) and len(word) - len(plural) + len(singular) >= _SHORTEST_SINGULAR:
            forms.append(word.removesuffix(plural) + singular)
    return forms


def _is_in_words(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def _folded(text: str) -> str:
    folded = unicodedata.normalize("NFC", text.translate(_FOLDING))
    return _POSSESSIVE.sub("", folded) if "'" in folded else folded


def _pairs(characters: str) -> list[str]:
    return [characters[start : start + 2] for start in range(len(characters) - 1)]
