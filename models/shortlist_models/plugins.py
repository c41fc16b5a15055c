"""The loader of a class that a user wrote: a candidate source, or a user tower."""

import sys
import traceback
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from xxhash import xxh3_64_hexdigest

from shortlist_index.errors import InputError, ShortlistError

Base = TypeVar("Base")


def load_class(path: str, folder: Path, base: type[Base]) -> type[Base]:
    """`path` is `package.module:Class`, or `file.py:Class` for a file in or below `folder`."""
    place, _, name = path.rpartition(":")
    if not place or not name.isidentifier():
        raise InputError(f"{path!r} must look like file.py:Class or package.module:Class.")
    module = _run_file(folder / place) if place.endswith(".py") else import_module(place)
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{place} has no class {name} that is a subclass of {base.__name__}.")
    return found


def describe(error: BaseException) -> str:
    """One sentence on an error in a user's code, with the last line of that code that ran."""
    if isinstance(error, ShortlistError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not _is_library(frame.filename)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    first_paragraph = " ".join(str(error).partition("\n\n")[0].split())
    return f"{type(error).__name__}: {first_paragraph.removesuffix('.')}{place}."


def _is_library(file: str) -> bool:
    parents = Path(file).parts[:-1]
    packages = {"shortlist", "shortlist_models", "shortlist_index"}
    is_installed = file.startswith(sys.base_prefix + "/lib") or "site-packages" in parents
    is_compiled = not Path(file).is_file()  # Such as pyarrow/table.pxi.
    return is_installed or is_compiled or not packages.isdisjoint(parents[-4:])


def _run_file(file: Path) -> ModuleType:
    """Afresh each time, so that a server takes up an edit with its next release or config."""
    name = f"{file.stem}_{xxh3_64_hexdigest(bytes(file.absolute()))}"
    spec = spec_from_file_location(name, file)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    return module
