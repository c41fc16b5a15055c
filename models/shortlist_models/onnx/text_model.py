"""The text model: a pretrained sentence encoder, which gives a text a vector of its meaning."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Matrix, unit_length
from shortlist_index.errors import InputError
from shortlist_index.store.files import load_json
from shortlist_index.text.inverted import is_link
from shortlist_models.onnx.session import numpy_type, open_session

TEXT_MODEL_FILE = "text_model.onnx"
TOKENIZER_FILE = "text_model.tokenizer.json"
SETTINGS_FILE = "text_model.json"
TEXT_COLUMN = "$text"
"""The vector attribute under which the item tower is given the text. No user's name has a `$`."""

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
MAX_TOKENS = 128

_MAX_CHARACTERS = 8 * MAX_TOKENS
_POOLED_OUTPUT = "sentence_embedding"
_ITEMS_AT_ONCE = 65_536

Hashes = NDArray[np.uint64]


class TextModelSettings(msgspec.Struct, frozen=True):
    """How a sentence encoder is run."""

    digest: str
    """Of its files. Vectors of two models cannot be compared."""
    pooling: Literal["mean", "first"] = "mean"
    query_prompt: str = ""
    item_prompt: str = ""
    unrelated: float = 0
    """The usual cosine of two texts that have nothing in common. It is 0.7 in some models."""


class TextModel:
    """A sentence encoder and its tokenizer. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        check_installed("tokenizers")
        from tokenizers import Tokenizer, Truncation

        self.settings = load_json(folder / SETTINGS_FILE, TextModelSettings)
        tokenizer = Tokenizer.from_file(folder / TOKENIZER_FILE)
        tokenizer.padding, tokenizer.truncation = None, Truncation(MAX_TOKENS)
        self._tokenizer = tokenizer.compile()
        self._session = open_session(folder / TEXT_MODEL_FILE)
        self._inputs = {spec.name: numpy_type(spec) for spec in self._session.get_inputs()}
        if not {INPUTS[0]} <= {*self._inputs} <= {*INPUTS}:
            raise InputError(f"It takes {', '.join(self._inputs)}, and not {', '.join(INPUTS)}.")
        outputs = [spec.name for spec in self._session.get_outputs()]
        self._output = [_POOLED_OUTPUT if _POOLED_OUTPUT in outputs else outputs[0]]
        self.width = len(self._embed("width"))

    @classmethod
    def of(cls, folder: Path) -> "TextModel | None":
        """That of a release, if it has one."""
        return cls(folder) if (folder / TEXT_MODEL_FILE).exists() else None

    def is_word(self, word: str) -> bool:
        """Whether the model knows it as a whole word, which a typo seldom is."""
        return len(self._tokenizer.encode(word, add_special_tokens=False).ids) == 1

    def embed_query(self, text: str) -> Floats:
        return self._embed(self.settings.query_prompt + text)

    def embed_items(self, texts: Sequence[str]) -> Matrix:
        """Unit vectors, and zeros for an empty text.

        Texts run one by one, since in a quantised model each changes the others of its batch.
        """
        vectors = np.zeros((len(texts), self.width), np.float32)
        for line, text in enumerate(texts):
            if text:
                vectors[line] = self._embed(self.settings.item_prompt + text)
        return vectors

    def _embed(self, text: str) -> Floats:
        # A shopper's "[SEP]" is five characters, and no special token.
        tokens = np.array([self._tokenizer.encode(text, encode_special_tokens=True).ids])
        if not tokens.size:
            return np.zeros(self.width, np.float32)
        values = dict(zip(INPUTS, (tokens, np.ones_like(tokens), tokens * 0), strict=True))
        inputs = {name: values[name].astype(dtype) for name, dtype in self._inputs.items()}
        output = self._session.run(self._output, inputs)[0][0].astype(np.float32)
        if output.ndim == 2:
            output = output[0] if self.settings.pooling == "first" else output.mean(axis=0)
        return unit_length(output)


def check_installed(package: str) -> None:
    if find_spec(package) is None:
        raise InputError(
            f"A text model needs the package {package}, which is not installed. "
            "Install Shortlist with its `text` extra: pip install '.[text]'"
        )


def texts_of(items: pa.Table, count: int) -> list[str]:
    """What the model reads of each item: the values of the columns, if there are any."""
    texts: list[str] = []
    for batch in items.to_batches(_ITEMS_AT_ONCE):
        lines = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        texts += (". ".join(_readable(values))[:_MAX_CHARACTERS] for values in lines)
    return texts or [""] * count


def hashes_of(texts: Sequence[str]) -> Hashes:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, texts)), np.uint64, len(texts))


def with_text(items: pa.Table, vectors: Matrix) -> pa.Table:
    """The items as the item tower reads them, with their texts' vectors."""
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return items.append_column(TEXT_COLUMN, column)


def _readable(values: Sequence[Any]) -> Iterator[str]:
    for value in values:
        entries = value if isinstance(value, list) else [value]
        texts = (str(entry).strip() for entry in entries if entry is not None)
        if text := ", ".join(text for text in texts if text and not is_link(text)):
            yield text
