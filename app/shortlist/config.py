"""shortlist.toml, and how it combines with a request."""

import math
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_hexdigest

from shortlist.api.access import FULL_ACCESS, Access
from shortlist.api.schema import (
    BUILT_IN_SOURCES,
    MAX_LIST,
    PLACEMENTS,
    SCORE_PARTS,
    Body,
    ExcludeSeen,
    Id,
    IntentName,
    Request,
    Scalar,
    invalid,
)
from shortlist.api.writes import Text
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import IMPRESSION
from shortlist_models.data.event_weights import EventWeight, buying_types

CONFIG_FILE = "shortlist.toml"
MAX_SOURCES = 16
PUBLIC_EVENTS = frozenset({IMPRESSION, "view", "click", "cart", "add_to_cart"})

_Count = Annotated[int, Meta(ge=1, le=MAX_LIST)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class Boost(Struct, frozen=True, forbid_unknown_fields=True):
    """A rule that multiplies the scores of the items that match a filter."""

    filter: dict[str, Any]
    by: Annotated[float, Meta(ge=1e-6, le=1e6)]


class Pin(Struct, frozen=True, forbid_unknown_fields=True):
    """A rule that puts one item at a fixed position."""

    id: Id
    position: _Count


class Scenario(Request, kw_only=True, forbid_unknown_fields=True):
    """A table of shortlist.toml: any field of a request, and these."""

    search_fields: Annotated[list[str], Meta(min_length=1, max_length=100)] | None = None
    fresh: str | None = None
    following: str | None = None
    cap: dict[str, _Count] | None = None
    boost: list[Boost] | None = None
    pin: list[Pin] | None = None
    diversity: _Share | None = None
    explore: _Share | None = None
    rank: Annotated[int, Meta(ge=0, le=MAX_LIST)] | None = None


class ResolvedRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request, with every default filled in."""

    user: Id | None = None
    history: list[Id] = []
    seed: Id | list[Id] = []
    intent: IntentName | None = None
    query: str = ""
    vector: list[float] | None = None
    context: dict[str, Scalar] = {}
    k: int = 10
    filter: dict[str, Any] = {}
    exclude: list[Id] = []
    cursor: str | None = None
    exclude_seen: ExcludeSeen | None = None
    """None leaves it to the intent."""
    sources: list[str] | None = None
    fields: list[str] = []
    budget_ms: float | None = None
    explain: bool = False
    scenario: str | None = None
    search_fields: list[str] | None = None
    fresh: str | None = None
    following: str = "author"
    cap: dict[str, int] = {}
    boost: list[Boost] = []
    pin: list[Pin] = []
    diversity: float = 0
    explore: float = 0
    rank: int = 0
    access: Access = FULL_ACCESS
    has_later_stages: bool = False
    """Whether anything follows the blend. It is worked out once, as the file is read."""

    def under(self, table: Scenario) -> "ResolvedRequest":
        """Overlay a table of the file, ignoring the keys that only a variant has."""
        resolved = self.overlaid(
            Scenario(**{n: getattr(table, n) for n in Scenario.__struct_fields__})
        )
        is_on = any(
            (
                resolved.cap,
                resolved.boost,
                resolved.pin,
                resolved.diversity,
                resolved.explore,
                resolved.rank,
            )
        )
        pins = sorted(resolved.pin, key=lambda pin: pin.position)
        return msgspec.structs.replace(resolved, pin=pins, has_later_stages=is_on)

    def overlaid(self, layer: Request) -> "ResolvedRequest":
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


class Variant(Struct, frozen=True):
    """One arm of an experiment."""

    name: str
    share: float
    """The shares of an experiment add up to 1."""
    release: str | None
    request: ResolvedRequest


class Experiment(Struct, frozen=True):
    """An A/B test of variants of one scenario."""

    name: str
    scenario: str | None
    goal: str
    click: str
    users: int
    running: bool
    variants: list[Variant]
    design: str
    """Changes with the shares or the variants, since users from before and after do not compare."""

    @property
    def control(self) -> Variant:
        return next(
            (variant for variant in self.variants if variant.name == "control"), self.variants[0]
        )


class SourceConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """A table under `[sources]`, which names a user's own source."""

    class_path: str | None = msgspec.field(default=None, name="class")
    """By default, that of the entry point with the table's name."""
    options: dict[str, Any] = {}
    """The arguments of the class."""
    default: bool = True
    """Whether it joins the default sources, so that the blend learns its weight."""
    home: str = ""
    """Where a file that `class_path` names is found."""


class Config(Struct, frozen=True):
    """All of shortlist.toml, with each scenario laid over the defaults."""

    events: dict[str, EventWeight] = {}
    defaults: ResolvedRequest = msgspec.field(default_factory=ResolvedRequest)
    scenarios: dict[str, ResolvedRequest] = {}
    experiments: dict[str, Experiment] = {}
    running: dict[str | None, Experiment] = {}
    """By scenario."""
    sources: dict[str, SourceConfig] = {}
    tower: str | None = None
    """The class of the user tower that `train` uses by default, with an absolute file path."""
    public: dict[str, frozenset[str]] = {}
    """The scenarios that a browser token may ask for, each with the attributes that it may read."""
    public_events: frozenset[str] = PUBLIC_EVENTS
    """The types of event that a browser token may record."""

    def resolve(self, request: Request, variant: Variant | None = None) -> ResolvedRequest:
        """The request over its variant, over its scenario, over the defaults."""
        if variant:
            return variant.request.overlaid(request)
        if request.scenario is None:
            return self.defaults.overlaid(request)
        if request.scenario not in self.scenarios:
            raise InputError(_no_scenario("scenario", request.scenario, self.scenarios))
        return self.scenarios[request.scenario].overlaid(request)

    def variants(self) -> dict[str, Variant]:
        """Those that are being served, by their key in the file."""
        return {
            f"experiments.{experiment.name}.variants.{variant.name}": variant
            for experiment in self.running.values()
            for variant in experiment.variants
            if variant.share
        }

    def explores(self) -> bool:
        tried = (variant.request for variant in self.variants().values())
        return any(request.explore for request in (self.defaults, *self.scenarios.values(), *tried))

    def for_variants(self) -> "Config":
        """What the View of a variant's release needs. Requests are resolved by this one."""
        return Config(self.events, ResolvedRequest(explore=self.explores()), sources=self.sources)

    def mentions(self, field: str) -> bool:
        """Whether a filter, a rule or anything else in the file may name that field."""
        return msgspec.json.encode(field) in msgspec.json.encode(self)

    def releases(self) -> set[str]:
        """Those that any experiment names, running or not."""
        variants = (
            variant for experiment in self.experiments.values() for variant in experiment.variants
        )
        return {variant.release for variant in variants if variant.release}


class _DefaultsTable(Scenario, kw_only=True, forbid_unknown_fields=True):
    """`[defaults]`, as the file gives it."""

    public_events: list[Text] | None = None


class _ScenarioTable(Scenario, kw_only=True, forbid_unknown_fields=True):
    """A scenario, as the file gives it. `public` is not inherited, so each opts in."""

    public: bool = False


class _VariantTable(Scenario, kw_only=True, forbid_unknown_fields=True):
    """A variant, as the file gives it."""

    share: Annotated[float, Meta(ge=0, le=1e9)]
    release: str | None = None


class _ExperimentTable(Struct, forbid_unknown_fields=True):
    """An experiment, as the file gives it."""

    goal: Text
    variants: Annotated[dict[str, Any], Meta(min_length=2, max_length=20)]
    scenario: str | None = None
    click: Text = "click"
    users: Annotated[int, Meta(ge=0)] = 0
    running: bool = True


class _File(Struct, forbid_unknown_fields=True):
    """The top level of shortlist.toml."""

    events: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    scenarios: dict[str, Any] = {}
    experiments: dict[str, Any] = {}
    sources: dict[str, Any] = {}
    tower: Text | None = None


def read_config(home: Path) -> Config:
    path = home / CONFIG_FILE
    if not path.exists():
        return Config()
    try:
        # Through JSON's types, so that a TOML date in a filter is the text that a request sends.
        tables = msgspec.to_builtins(tomllib.loads(path.read_text("utf-8-sig")))
        return _config(_converted(tables, _File, ""), home)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {str(error).removesuffix('.')}.") from None


def absolute_class_path(class_path: str, folder: Path) -> str:
    """Resolve the file of `file.py:Class` against `folder`. A module's path stays as it is."""
    is_file = class_path.rpartition(":")[0].endswith(".py")
    return str(folder.absolute() / class_path) if is_file else class_path


def _config(file: _File, home: Path) -> Config:
    events = {name.lower(): _event_weight(name, given) for name, given in file.events.items()}
    defaults_table = _converted(file.defaults, _DefaultsTable, "defaults")
    defaults = ResolvedRequest().under(defaults_table)
    tables = _named(file.scenarios, _ScenarioTable, "scenarios")
    scenarios = {name: defaults.under(table) for name, table in tables}
    public = (name for name, table in tables if table.public)
    config = Config(
        events,
        defaults,
        scenarios,
        sources=_sources(file.sources, home),
        tower=file.tower and absolute_class_path(file.tower, home),
        public={name: frozenset({"id", *scenarios[name].fields}) for name in public},
        public_events=_public_events(defaults_table.public_events, events),
    )
    for name, table in _named(file.experiments, _ExperimentTable, "experiments"):
        experiment = config.experiments[name] = _experiment(name, table, config)
        if table.running and config.running.setdefault(table.scenario, experiment).name != name:
            raise ValueError(
                f"`experiments.{name}` and `experiments.{config.running[table.scenario].name}` "
                "share a scenario. Set `running = false` on one, or make them variants of one."
            )
    return config


def _public_events(given: list[str] | None, events: dict[str, EventWeight]) -> frozenset[str]:
    if given is None:  # `[events]` can weigh a cart so much that it counts as a conversion.
        return PUBLIC_EVENTS - buying_types(["purchase"], events)
    return frozenset(name.strip().lower() for name in given)


def _sources(tables: dict[str, Any], home: Path) -> dict[str, SourceConfig]:
    if len(tables) > MAX_SOURCES:
        raise ValueError(f"`sources` is past the limit of {MAX_SOURCES} sources.")
    for name in tables:
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,27}", name):
            raise ValueError(
                f"The name {name!r:.80} in `sources` must be up to 28 small letters, digits or "
                "underscores, and start with a letter."
            )
        if name in (*BUILT_IN_SOURCES, *PLACEMENTS, *SCORE_PARTS, "blend", "any"):
            raise ValueError(f"Answers and reports use the name `sources.{name}`. Choose another.")
    return {
        name: msgspec.structs.replace(table, home=str(home.absolute()))
        for name, table in _named(tables, SourceConfig, "sources")
    }


def _experiment(name: str, table: _ExperimentTable, config: Config) -> Experiment:
    key = f"experiments.{name}"
    if table.scenario is not None and table.scenario not in config.scenarios:
        raise ValueError(_no_scenario(f"{key}.scenario", table.scenario, config.scenarios))
    base = config.defaults if table.scenario is None else config.scenarios[table.scenario]
    tables = _named(table.variants, _VariantTable, f"{key}.variants")
    if not (total := sum(given.share for _, given in tables)):
        raise ValueError(f"`{key}.variants` all have a `share` of 0. Give one of them more.")
    variants = [
        Variant(variant, given.share / total, given.release, base.under(given))
        for variant, given in tables
    ]
    design = msgspec.json.encode([name, table.scenario, tables], order="deterministic")
    kinds = table.goal.lower(), table.click.lower()
    return Experiment(
        name,
        table.scenario,
        *kinds,
        table.users,
        table.running,
        variants,
        xxh3_64_hexdigest(design),
    )


def _named(tables: dict[str, Any], kind: type[Body], key: str) -> list[tuple[str, Body]]:
    for name in tables:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
            raise ValueError(
                f"The name {name!r:.80} in `{key}` must be 1 to 64 letters, digits, dots, dashes "
                "or underscores."
            )
    return [(name, _converted(table, kind, f"{key}.{name}")) for name, table in tables.items()]


def _converted(given: Any, kind: type[Body], key: str) -> Body:
    """A table at a time, since msgspec leaves the keys of a mapping out of its messages."""
    try:
        table = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        cause = str(invalid(error, kind))
        if key and " - at `" in cause:
            raise ValueError(cause.replace(" - at `", f" - at `{key}.")) from None
        raise ValueError(f"In `{key}`: {cause}" if key else cause) from None
    if isinstance(table, Scenario):
        for name in ("scenario", "user") if isinstance(table, _VariantTable) else ("scenario",):
            if getattr(table, name) is not None:
                raise ValueError(f"`{key}.{name}` is for a request to give. Remove it.")
        if table.cursor:
            raise ValueError(f'`{key}.cursor` can only be "", which gives each answer a cursor.')
        pins = table.pin or []
        if min(len({str(pin.id) for pin in pins}), len({pin.position for pin in pins})) < len(pins):
            raise ValueError(f"`{key}.pin` repeats an id or a position. Give each once.")
    return table


def _no_scenario(key: str, name: str, scenarios: dict[str, ResolvedRequest]) -> str:
    choices = ", ".join(scenarios) or "none"
    return f"`{key}` is {name!r:.80}, but the scenarios in {CONFIG_FILE} are: {choices}."


def _event_weight(name: str, given: Any) -> EventWeight:
    if name.lower() == IMPRESSION:
        raise ValueError(f'`events.{name}` always means "shown", and takes no weight')
    if given in ("undo", "hide"):
        return given
    if type(given) not in (int, float) or not (math.isfinite(given) and 0 <= given <= 1e6):
        raise ValueError(f'`events.{name}` must be a weight from 0 to 1e6, "undo" or "hide"')
    return float(given)
