"""Shortlist: low-latency candidate retrieval.

Each name is imported on first use, so a program that needs only `Client` loads no search library.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from shortlist.api.errors import AccessError, NotFoundError
from shortlist_index.errors import InputError, ReleaseError, ShortlistError, UnavailableError

if TYPE_CHECKING:
    from shortlist.api.page import PageAnswer
    from shortlist.api.schema import Answer, Item
    from shortlist.build.context import Progress
    from shortlist.build.pipeline import Built, ReleaseOptions, import_vectors, train
    from shortlist.build.towers import TowerOptions
    from shortlist.client import AsyncClient, Client
    from shortlist.engine import Engine
    from shortlist.retrieval.query import Proposal, Query
    from shortlist.retrieval.sources.protocol import Interactions, Source
    from shortlist.server.mount import create_app
    from shortlist_models.data.options import ReadOptions
    from shortlist_models.two_tower.options import TrainOptions

__all__ = [
    "AccessError",
    "Answer",
    "AsyncClient",
    "Built",
    "Client",
    "Engine",
    "InputError",
    "Interactions",
    "Item",
    "NotFoundError",
    "PageAnswer",
    "Progress",
    "Proposal",
    "Query",
    "ReadOptions",
    "ReleaseError",
    "ReleaseOptions",
    "ShortlistError",
    "Source",
    "TowerOptions",
    "TrainOptions",
    "UnavailableError",
    "create_app",
    "import_vectors",
    "train",
]

_NAMES_BY_MODULE = {
    "shortlist.build.context": ("Progress",),
    "shortlist.build.pipeline": ("Built", "ReleaseOptions", "import_vectors", "train"),
    "shortlist.build.towers": ("TowerOptions",),
    "shortlist.client": ("AsyncClient", "Client"),
    "shortlist.engine": ("Engine",),
    "shortlist.retrieval.query": ("Proposal", "Query"),
    "shortlist.retrieval.sources.protocol": ("Interactions", "Source"),
    "shortlist.server.mount": ("create_app",),
    "shortlist.api.page": ("PageAnswer",),
    "shortlist.api.schema": ("Answer", "Item"),
    "shortlist_models.data.options": ("ReadOptions",),
    "shortlist_models.two_tower.options": ("TrainOptions",),
}

if not TYPE_CHECKING:  # Or a type checker would take any misspelt name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
