"""Fetching a sentence encoder from Hugging Face or a folder, for a release to store."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from shortlist.build.context import BuildContext
from shortlist.build.towers import copy_onnx
from shortlist.release import Release
from shortlist_index.errors import InputError
from shortlist_index.store.files import load_json, save_json
from shortlist_models.onnx.text_model import (
    SETTINGS_FILE,
    TEXT_MODEL_FILE,
    TOKENIZER_FILE,
    TextModel,
    TextModelSettings,
    check_installed,
)

NO_TEXT_MODEL = "none"
"""Given as the text model, it drops the live release's."""

_EXAMPLE = "Xenova/all-MiniLM-L6-v2"
_ONNX_FILES = [
    f"{folder}{name}.onnx"
    for name in ("model_quantized", "model_quint8_avx2", "model")
    for folder in ("onnx/", "")
]
"""Where exporters put the model, in order of preference. A quantised one is five times as fast."""
_TOKENIZER, _POOLING = "tokenizer.json", "1_Pooling/config.json"
_PROMPTS = "config_sentence_transformers.json"
_UNRELATED = (
    *("oak dining table", "election results", "wireless mouse", "chocolate ice cream"),
    *("jazz piano concert", "hiking boots", "tax return form", "tropical fish tank"),
)


def choose_text_model(
    name: str | None, live: Release | None, context: BuildContext, is_incremental: bool = False
) -> None:
    """Put the named model in the model folder. With no name, the live release's is kept."""
    folder = context.model_folder
    if name is None:
        for file in _files_in(live.folder) if live else []:
            shutil.copy(file, folder)
        return
    if name != NO_TEXT_MODEL:
        context.progress.announce("Fetching the text model")
        _fetch(name, folder)
    if is_incremental and live and _digest_in(folder) != _digest_in(live.folder):
        raise InputError(
            "--incremental goes on with the live release's text model, and --text-model would "
            "change it. Train once without --incremental."
        )


def _fetch(name: str, folder: Path) -> None:
    """Copy the model into `folder`, and try it. Raises InputError if it cannot be had or run."""
    check_installed("tokenizers")
    source = Path(name).expanduser()
    if not source.is_dir():
        source = _downloaded(name)
    model = _model_file(
        name, [file for file in [*_ONNX_FILES, _TOKENIZER] if (source / file).exists()]
    )
    try:
        copy_onnx(source / model, folder / TEXT_MODEL_FILE)
        shutil.copyfile(source / _TOKENIZER, folder / TOKENIZER_FILE)
        save_json(folder / SETTINGS_FILE, settings := _settings(source, folder))
        vectors = TextModel(folder).embed_items(_UNRELATED)
    except Exception as error:  # The tokenizer raises a bare Exception.
        raise InputError(f"--text-model {name} is no usable sentence encoder: {error}") from None
    if not np.isfinite(vectors).all():
        raise InputError(f"--text-model {name} gives vectors that hold NaN or infinity.")
    cosines = (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]
    save_json(folder / SETTINGS_FILE, replace(settings, unrelated=float(np.median(cosines))))


def _digest_in(folder: Path) -> str | None:
    file = folder / SETTINGS_FILE
    return load_json(file, TextModelSettings).digest if file.exists() else None


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{Path(TEXT_MODEL_FILE).stem}.*"))


def _downloaded(name: str) -> Path:
    check_installed("huggingface_hub")
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        model = _model_file(name, list_repo_files(name))
        wanted = [model, f"{model}?data", _TOKENIZER, _POOLING, _PROMPTS]
        return Path(snapshot_download(name, allow_patterns=wanted))
    except InputError:
        raise
    except Exception as error:  # Its own errors and its HTTP client's share no narrower base.
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        raise InputError(
            f"--text-model {name} is no folder, and cannot be downloaded from Hugging Face: "
            f"{cause}. Check the name, as in {_EXAMPLE}, or copy the model to a folder."
        ) from None


def _model_file(name: str, files: list[str]) -> str:
    model = next((file for file in _ONNX_FILES if file in files), None)
    if model is None or _TOKENIZER not in files:
        missing = _TOKENIZER if model else "model.onnx or onnx/model.onnx"
        raise InputError(
            f"--text-model {name} has no {missing}. It takes a sentence encoder that was exported "
            f"to ONNX, such as {_EXAMPLE}."
        )
    return model


def _settings(source: Path, folder: Path) -> TextModelSettings:
    """The pooling and the prompts are read from where sentence-transformers saves them."""

    def read(file: str) -> dict[str, Any]:
        return json.loads((source / file).read_bytes()) if (source / file).exists() else {}

    pooling, prompts = read(_POOLING), read(_PROMPTS).get("prompts") or {}
    is_first = pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls"
    settings = TextModelSettings(
        digest="",
        pooling="first" if is_first else "mean",
        query_prompt=prompts.get("query", ""),
        item_prompt=prompts.get("document") or prompts.get("passage", ""),
    )
    digest = xxhash.xxh3_64(repr(settings).encode())
    for file in _files_in(folder):
        digest.update(file.read_bytes())
    return replace(settings, digest=digest.hexdigest())
