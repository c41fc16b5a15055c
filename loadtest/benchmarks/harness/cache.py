"""Folders that are slow to make, and are kept between runs."""

import shutil
from collections.abc import Callable
from pathlib import Path


def cached_folder(folder: Path, fill: Callable[[Path], object]) -> Path:
    """Fill the folder unless it exists. An interrupted run leaves none that looks finished."""
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        fill(unfinished)
        unfinished.rename(folder)
    return folder
