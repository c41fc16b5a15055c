"""shortlist.toml, and how it combines with a request."""

import math
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from shortlist.schema import MAX_LIST, ExcludeSeen, Id, Request, Scalar, Source
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import IMPRESSION
from shortlist_models.meanings import Meaning

CONFIG_FILE = "shortlist.toml"

Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}\Z")]
_Count = Annotated[int, Meta(ge=1, le=MAX_LIST)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class Boost(Struct, frozen=True, forbid_unknown_fields=True):
    filter: dict[str, Any]
    by: Annotated[float, Meta(ge=1e-6, le=1e6)]


class Pin(Struct, frozen=True, forbid_unknown_fields=True):
    id: Id
    position: _Count


class Scenario(Request, kw_only=True, forbid_unknown_fields=True):
    """A table of shortlist.toml: any field of a request, and these."""

    fresh: str | None = None
    following: str | None = None
    cap: dict[str, _Count] | None = None
    boost: list[Boost] | None = None
    pin: list[Pin] | None = None
    diversity: _Share | None = None
    explore: _Share | None = None
    rank: Annotated[int, Meta(ge=0, le=MAX_LIST)] | None = None


class Recipe(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request, with every default filled in."""

    user: Id | None = None
    history: list[Id] = []
    seed: Id | list[Id] = []
    vector: list[float] | None = None
    context: dict[str, Scalar] = {}
    k: int = 10
    filter: dict[str, Any] = {}
    exclude: list[Id] = []
    exclude_seen: ExcludeSeen = True
    sources: list[Source] | None = None
    fields: list[str] = []
    budget_ms: float | None = None
    explain: bool = False
    scenario: str | None = None
    fresh: str | None = None
    following: str = "author"
    cap: dict[str, int] = {}
    boost: list[Boost] = []
    pin: list[Pin] = []
    diversity: float = 0
    explore: float = 0
    rank: int = 0
    has_later_stages: bool = False
    """Whether anything follows the blend. It is worked out once, as the file is read."""

    def under(self, table: Scenario) -> "Recipe":
        """With a table of the file on top."""
        it = self.overlaid(table)
        is_on = any((it.cap, it.boost, it.pin, it.diversity, it.explore, it.rank))
        pins = sorted(it.pin, key=lambda pin: pin.position)
        return msgspec.structs.replace(it, pin=pins, has_later_stages=is_on)

    def overlaid(self, layer: Request) -> "Recipe":
        """What the layer gives wins, but filters and exclusions add up, and contexts merge."""
        values = zip(layer.__struct_fields__, msgspec.structs.astuple(layer), strict=True)
        given = {name: value for name, value in values if value is not None}
        if self.filter:
            given["filter"] = {"$and": [self.filter, layer.filter]} if layer.filter else self.filter
        if self.exclude and layer.exclude is not None:
            given["exclude"] = self.exclude + layer.exclude
        if self.context and layer.context is not None:
            given["context"] = self.context | layer.context
        return msgspec.structs.replace(self, **given)


class _File(Struct, forbid_unknown_fields=True):
    events: dict[str, Any] = {}
    defaults: Scenario = msgspec.field(default_factory=Scenario)
    scenarios: dict[Name, Scenario] = {}


class Config(Struct, frozen=True):
    events: dict[str, Meaning] = {}
    defaults: Recipe = msgspec.field(default_factory=Recipe)
    scenarios: dict[str, Recipe] = {}

    def recipe_for(self, request: Request) -> Recipe:
        if request.scenario is None:
            return self.defaults.overlaid(request)
        if request.scenario not in self.scenarios:
            raise InputError(
                f"`scenario` is {request.scenario!r:.80}, but those in {CONFIG_FILE} are: "
                f"{', '.join(self.scenarios) or 'none'}."
            )
        return self.scenarios[request.scenario].overlaid(request)


def read_config(home: Path) -> Config:
    path = home / CONFIG_FILE
    if not path.exists():
        return Config()
    try:
        # Through JSON's types, so that a TOML date in a filter is the text that a request sends.
        file = msgspec.convert(
            msgspec.to_builtins(tomllib.loads(path.read_text("utf-8-sig"))), _File
        )
        events = {name.lower(): _meaning(name, it) for name, it in file.events.items()}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {str(error).replace('`$.', '`')}.") from None
    defaults = Recipe().under(file.defaults)
    return Config(events, defaults, {n: defaults.under(it) for n, it in file.scenarios.items()})


def _meaning(name: str, given: Any) -> Meaning:
    if name.lower() == IMPRESSION:
        raise ValueError(f'`events.{name}` always means "shown", and takes no weight')
    if given in ("undo", "hide"):
        return given
    if type(given) not in (int, float) or not (math.isfinite(given) and 0 <= given <= 1e6):
        raise ValueError(f'`events.{name}` must be a weight from 0 to 1e6, "undo" or "hide"')
    return float(given)
