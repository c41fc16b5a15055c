"""Writing what a query searches: the index of the items' words, and their texts' vectors."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from shortlist.build.context import BuildContext
from shortlist.config import Config
from shortlist.release import TEXT_FOLDER, WORDS_STEM
from shortlist_index.arrays import Matrix
from shortlist_index.errors import InputError
from shortlist_index.search.fixed_effort import FixedEffortSearch
from shortlist_index.store.files import save_json
from shortlist_index.text.fields import kinds_of, searchable, text_fields
from shortlist_index.text.inverted import InvertedIndex
from shortlist_models.onnx.text_model import TextModel, hashes_of, texts_of, with_text


def for_item_tower(items: pa.Table, context: BuildContext) -> pa.Table:
    """The items, with their texts' vectors if the model folder has a text model."""
    if not (model := TextModel.of(context.model_folder)):
        return items
    return with_text(items, _vectors(_texts(items, context.config), model, context))


def write_text(folder: Path, items: pa.Table, context: BuildContext) -> pa.Table:
    """Index the items, which are in the release's order. Return them as `for_item_tower` does."""
    context.progress.announce("Indexing the text")
    config, kinds = context.config, kinds_of(items)
    variants = (variant.request for variant in config.variants().values())
    requests = (config.defaults, *config.scenarios.values(), *variants)
    named = [name for request in requests for name in request.search_fields or ()]
    indexed = items.select(searchable([*text_fields(kinds), *named], kinds))
    InvertedIndex.of(indexed, np.arange(len(items), dtype=np.int32)).save(folder / WORDS_STEM)
    if not (model := TextModel.of(context.model_folder)):
        return items

    texts, own = _texts(items, config), folder / TEXT_FOLDER
    vectors = _vectors(texts, model, context)
    context.progress.announce("Indexing the texts' vectors")
    own.mkdir()
    rows = FixedEffortSearch.build(own, vectors)
    np.save(own / "rows.npy", rows)
    np.save(own / "positions.npy", np.argsort(rows).astype(np.int32))
    np.save(own / "hashes.npy", hashes_of(texts)[rows])
    np.save(
        own / "vectorless.npy", np.flatnonzero(np.take(~vectors.any(axis=1), rows)).astype(np.int32)
    )
    save_json(own / "fields.json", _encoded_fields(items, config))
    return with_text(items, vectors)


def _encoded_fields(items: pa.Table, config: Config) -> list[str]:
    kinds = kinds_of(items)
    fields = searchable(config.defaults.search_fields or text_fields(kinds), kinds)
    if not fields:
        raise InputError(
            "The text model has no text to read. Give the items a title, with --items or "
            "--item-fields, or pass --text-model none."
        )
    return fields


def _texts(items: pa.Table, config: Config) -> list[str]:
    return texts_of(items.select(_encoded_fields(items, config)), len(items))


def _vectors(texts: Sequence[str], model: TextModel, context: BuildContext) -> Matrix:
    progress = context.progress
    return context.encoded.vectors(
        texts, model, lambda count: progress.announce(f"Encoding {count:,} texts"), progress.advance
    )
