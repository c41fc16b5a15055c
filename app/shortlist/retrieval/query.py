"""Decode: a request's ids become rows. From here until `encode` there are only arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from shortlist.config import Recipe
from shortlist.retrieval.neighbours import Neighbourhood
from shortlist.schema import MAX_ID_BYTES, Flag, Request, Scalar, Source
from shortlist.state.tails import Trail
from shortlist.state.users import NOBODY
from shortlist.state.view import View
from shortlist_index.arrays import LARGEST_VALUE, NO_ROWS, Floats, Rows, is_usable
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.errors import InputError
from shortlist_index.vectors.planner import Found

USUAL_SOURCES: tuple[Source, ...] = ("ann", "related", "popular", "trending")
_SIMILAR_ITEM_SOURCES: tuple[Source, ...] = ("ann", "related")
_RULES_DEPTH = 100


@dataclass(slots=True)
class Query:
    recipe: Recipe
    user_id: str | None
    user_row: int
    written: Mapping[str, Any]
    follows: Sequence[str]
    history: Rows
    """Oldest first."""
    seeds: Rows
    bought: Rows
    """Only for the source `again`."""
    context: Mapping[str, Scalar]
    eligible: Eligible
    sources: tuple[Source, ...]
    """In the order of `Source`, so `ann` is first if it is there."""
    flags: list[Flag]
    vector: Floats | None
    depth: int
    """How long a list the blend gives: k, or more for a later stage to choose from."""
    trail: Trail | None
    is_ranked: bool = False
    is_hurried: bool = False
    """Its budget is at risk, so any ranking that it can do without is skipped."""
    has_probabilities: bool = False
    """Set by the ranker: the scores are no longer log-odds, or a source's own."""
    found: Found | None = None
    neighbourhood: Neighbourhood | None = None
    propensities: Mapping[int, float] | None = None
    """By row, for the items that exploration placed."""

    def flag(self, flag: Flag) -> None:
        if flag not in self.flags:
            self.flags.append(flag)

    def set_ranked(self, is_ranked: bool) -> None:
        """Only a ranker that will run needs `rank` candidates."""
        self.is_ranked, self.depth = (
            is_ranked,
            max(_depth(self.recipe), is_ranked * self.recipe.rank),
        )


def decode(view: View, request: Request | Recipe, stored_history: bool = True) -> Query:
    """Raises InputError if the request does not suit this release."""
    recipe = request if isinstance(request, Recipe) else view.config.recipe_for(request)
    user = NOBODY if recipe.user is None else view.users.find(as_id(recipe.user))
    trail = view.users.standing(user) if stored_history else None
    history, blocked = view.users.past(trail, recipe.exclude_seen)

    bought = seeds = NO_ROWS
    if recipe.sources and "again" in recipe.sources:
        bought = view.users.bought(trail)
        blocked = blocked[~np.isin(blocked, bought)]
    if recipe.history or recipe.exclude or recipe.seed != []:
        added = _rows(view, recipe.history)
        seeds = _rows(view, recipe.seed if isinstance(recipe.seed, list) else [recipe.seed])
        history = np.concatenate([history, added])
        just_seen = added if recipe.exclude_seen is True else NO_ROWS
        blocked = np.concatenate([blocked, just_seen, seeds, _rows(view, recipe.exclude)])

    sources = _SIMILAR_ITEM_SOURCES if len(seeds) and not len(history) else USUAL_SOURCES
    if recipe.sources:
        sources = tuple(name for name in get_args(Source) if name in recipe.sources)
    query = Query(
        recipe,
        user.id,
        user.row,
        user.written,
        user.follows,
        history,
        seeds,
        bought,
        recipe.context,
        Eligible(view.items.filters.allowed(recipe.filter), blocked),
        sources,
        [],
        None if recipe.vector is None else as_vector(recipe.vector, view.items.width),
        recipe.k,
        trail,
    )
    if recipe.has_later_stages:
        query.set_ranked(bool(recipe.rank and view.release.ranker and len(sources) > 1))
    _check_names(view, query)
    return query


def as_id(given: str | int) -> str:
    text = str(given)
    if len(text) > MAX_ID_BYTES // 4 and len(text.encode()) > MAX_ID_BYTES:
        raise InputError(f"The id {text[:20]!r}... is past the limit of {MAX_ID_BYTES} bytes.")
    return text


def as_vector(values: list[float], width: int) -> Floats:
    if len(values) != width:
        raise InputError(f"`vector` has {len(values)} values, but this release's have {width}.")
    vector = np.array(values)
    if not is_usable(vector):
        raise InputError(f"`vector` must hold finite values, of size at most {LARGEST_VALUE:g}.")
    return vector.astype(np.float32)


def _depth(recipe: Recipe) -> int:
    reorders = recipe.cap or recipe.boost or recipe.diversity
    return max(recipe.k, max(2 * recipe.k, _RULES_DEPTH) if reorders else 0)


def _rows(view: View, ids: Sequence[str | int]) -> Rows:
    texts = [*map(str, ids)]
    if max(map(len, texts), default=0) > MAX_ID_BYTES // 4:
        texts = [*map(as_id, texts)]
    return view.items.ids.known_rows(texts)


def _check_names(view: View, query: Query) -> None:
    for name in query.recipe.fields:
        view.items.attributes.check(name)
    if query.recipe.has_later_stages:
        _check_rules(view, query.recipe)
    if query.context:
        view.release.tower.check(query)
        if query.is_ranked and view.release.ranker:
            view.release.ranker.check(query)
    if query.sources is not USUAL_SOURCES:
        if (
            "following" in query.sources
            and query.recipe.following not in view.items.attributes.fields
        ):
            raise InputError(
                f"The source `following` matches the attribute {query.recipe.following!r}, which "
                'no item has. Name another in shortlist.toml, such as following = "brand".'
            )
        view.items.fresh(query.recipe.fresh)


def _check_rules(view: View, recipe: Recipe) -> None:
    """It also readies their tables, so checking a config warms it."""
    key = "cap"
    try:
        for name in recipe.cap:
            view.items.attributes.labels(name)
        key = "boost"
        for boost in recipe.boost:
            view.items.filters.allowed(boost.filter)
    except InputError as error:
        raise InputError(f"In `{key}`: {error}") from None
