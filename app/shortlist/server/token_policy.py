"""What a browser token allows. Whatever is not named here is refused.

A refusal is the same whether or not the scenario or the attribute that it names exists.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NoReturn

from starlette.exceptions import HTTPException

from shortlist.api.access import Access
from shortlist.api.errors import AliasedTokenError
from shortlist.api.page import PageRequest
from shortlist.api.request_ids import scenario_of
from shortlist.api.schema import Request, encode_json
from shortlist.api.writes import Event
from shortlist.engine import Engine
from shortlist.server.rate_limit import RateLimit
from shortlist_index.catalogue.filters import UnknownFieldError, Variable, parse_filter
from shortlist_index.errors import InputError

MAX_TOKEN_BYTES = 128 << 10
MAX_K = 100
MAX_FILTER_KEYS = 48
"""Each may be a pass over the catalogue."""
ROWS_PER_SECOND, ROWS_AT_ONCE = 50, 500
EVENTS_PER_SECOND, EVENTS_AT_ONCE = 5, 1000

_ALLOWED = {
    "scenario",
    "user",
    "k",
    "seed",
    "history",
    "exclude",
    "cursor",
    "query",
    "fields",
    "filter",
}
_REFUSED = [name for name in Request.__struct_fields__ if name not in _ALLOWED]
_refused_values = attrgetter(*_REFUSED)
_NONE_GIVEN = _refused_values(Request())


class _TokenAccess(Access, frozen=True):
    """The limits of a token that depend on the View."""

    readable: frozenset[str] = frozenset()

    def check_user(self, asked: str | int, found: str | None) -> None:
        if found != asked:
            raise AliasedTokenError

    def search_fields(
        self, chosen: list[str] | None, searched: Callable[[list[str] | None], Sequence[str]]
    ) -> list[str]:
        return [name for name in searched(chosen) if name in self.readable]

    def filter_error(self, error: InputError) -> InputError:
        """The token's own filter has been checked already, and the error lists every attribute."""
        return InputError(
            "The scenario's filter cannot be applied. Send this request with a key to see why."
        )


class _TokenRequest(Request, kw_only=True):
    """A request that has passed."""

    access: Access


class TokenPolicy:
    """The limits on tokens, in one worker. Each method raises HTTPException to refuse."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rows = RateLimit("requests or rows", ROWS_PER_SECOND, ROWS_AT_ONCE)
        self._events = RateLimit("events", EVENTS_PER_SECOND, EVENTS_AT_ONCE)

    def admit(self, user: str, size: int, is_preview: bool = False) -> None:
        """Count a call before it is parsed, so that a refused one counts too."""
        self._rows.spend(user)
        if size > MAX_TOKEN_BYTES:
            _refuse(f"a body of over {MAX_TOKEN_BYTES >> 10} KiB")
        if is_preview:  # It would show a variant without counting the user in its experiment.
            _refuse("the header `Shortlist-Preview`")

    def parse_request(self, parse: Callable[[bytes], Request], user: str, text: bytes) -> Request:
        """The request to run for the token's user."""
        request = parse(text)
        if not isinstance(request, PageRequest):
            return self._restricted_row(request, request, user)
        self._rows.spend(user, len(request.rows) - 1)
        _check_own(request, user)
        if request.scenario is not None:
            self._readable(request.scenario)
        request.rows = [self._restricted_row(row, request, user) for row in request.rows]
        return request

    def check_events(self, events: Sequence[Event], user: str) -> None:
        config = self._engine.view.config
        if len(events) > EVENTS_AT_ONCE:
            _refuse(f"over {EVENTS_AT_ONCE:,} events in a batch")
        for index, event in enumerate(events):
            if str(event.user) != user:
                _refuse(f"another user's event, as `events[{index}]` is")
            if event.value is not None or event.time is not None or event.weight != 1:
                _refuse(f"a `value`, `weight` or `time`, as `events[{index}]` has")
            if event.type.lower() not in config.public_events:
                types = ", ".join(sorted(config.public_events)) or "none"
                _refuse(f"the type of `events[{index}]`. The `public_events` are: {types}")
            # Or a browser could fill the insights with scenarios that it has made up.
            scenario = scenario_of(event.request_id, None)
            if scenario and scenario not in config.scenarios:
                _refuse(f"the `request_id` of `events[{index}]`, which is of no scenario")
        self._events.spend(user, len(events))
        if not self._engine.view.release.metadata.lineage.listed_items:
            self._check_items_exist(events)

    def _check_items_exist(self, events: Sequence[Event]) -> None:
        """With no items file, the next build would offer a made-up item to every user."""
        with self._engine.current() as view:
            is_unknown = view.items.ids.rows([str(event.item) for event in events]) < 0
        if is_unknown.any():
            _refuse(f"the unknown item of `events[{is_unknown.argmax()}]`. Put the item first")

    def _restricted_row(self, row: Request, page: Request, user: str) -> Request:
        """A request on its own is given as its own page."""
        _check_own(row, user)
        readable = self._readable(page.scenario if row.scenario is None else row.scenario)
        if not readable.issuperset((page.fields if row.fields is None else row.fields) or ()):
            _refuse_attribute("fields", readable)
        if row.filter:
            self._check_filter(row.filter, readable)
        if page.filter and page is not row:
            self._check_filter(page.filter, readable)
        return _TokenRequest(
            access=_TokenAccess(readable),
            user=user,
            scenario=row.scenario,
            k=row.k,
            seed=row.seed,
            history=row.history,
            exclude=row.exclude,
            cursor=row.cursor,
            query=row.query,
            fields=row.fields,
            filter=row.filter,
        )

    def _readable(self, scenario: str | None) -> frozenset[str]:
        readable = self._engine.view.config.public.get(scenario or "")
        if readable is None:
            _refuse("a request with no `scenario` that says `public = true` in shortlist.toml")
        return readable

    def _check_filter(self, filter: dict[str, Any], readable: frozenset[str]) -> None:
        """The parser is shown only the readable attributes, so its errors list no other."""
        kinds = self._engine.view.items.attributes.fields
        try:
            shown = {name: kinds[name] for name in sorted(readable) if name in kinds}
            parse_filter(filter, shown, _seed_only)
        except UnknownFieldError:
            _refuse_attribute("filter", readable)
        if encode_json(filter).count(b'":') > MAX_FILTER_KEYS:
            _refuse(f"a `filter` of over {MAX_FILTER_KEYS} keys")


def _check_own(request: Request, user: str) -> None:
    if _refused_values(request) != _NONE_GIVEN:
        name = next(name for name in _REFUSED if getattr(request, name) is not None)
        _refuse(f"`{name}` in a request. Set it in the scenario")
    if request.user is not None and str(request.user) != user:
        _refuse("a request for another `user`")
    if request.k and request.k > MAX_K:
        _refuse(f"a `k` of over {MAX_K}")


def _seed_only(variable: Variable) -> None:
    if variable.owner != "$seed":
        _refuse(f"`{variable.owner}` in a request's `filter`. Set it in the scenario")


def _refuse_attribute(key: str, readable: frozenset[str]) -> NoReturn:
    _refuse(f"any attribute in `{key}` but those of the scenario: {', '.join(sorted(readable))}")


def _refuse(what: str) -> NoReturn:
    raise HTTPException(403, f"A token does not allow {what}.")
