"""The weight of each event type: the `[events]` table, for logs and live events alike."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Mask
from shortlist_models.data.dataset import DEFAULT_TYPE, IMPRESSION, Events

EventWeight = float | Literal["undo", "hide"]

UNDO, HIDE = -1.0, -2.0
PURCHASE = 5.0
RETURN, PARTIAL_RETURN = "return", "partial_return"
_REFUND = re.compile("cancel|return|refund")


def _each(patterns: str, words: str) -> str:
    """The patterns, with each word in turn in place of `*`."""
    return " ".join(patterns.replace("*", word) for word in words.split())


_LISTS = "cart basket bag wishlist favorites favourites"
_TAKEN_BACK = "cancel cancelled canceled cancellation return returned refund refunded"
_USUAL_NAMES: Mapping[EventWeight, str] = {
    3.0: """cart carts like fav favorite favourite wish_list save share star begin_checkout
        add_shipping_info add_payment_info product_added wishlist_product_added_to_cart
        product_shared checkout_started """
    + _each("add_to_* added_to_* product_added_to_* add_* *_add", _LISTS),
    PURCHASE: """purchase purchases purchased buy bought order orders transaction check_out
        checkout_completed order_completed completed_order order_placed placed_order
        ordered_product item_purchased product_purchased""",
    0.0: PARTIAL_RETURN,
    "undo": "unlike unstar unfavorite unfavourite unsave product_removed "
    + _each("remove_from_* removed_from_* product_removed_from_* remove_* *_remove ", _LISTS)
    + _each("* order_* *_order purchase_* *_purchase item_* *_item product_*", _TAKEN_BACK),
    "hide": "dislike disliked thumbs_down hide not_interested block",
}
_BROWSING = "view click read view_item select_item product_viewed product_clicked"


def _spellings(names: str) -> list[str]:
    return [name.replace("_", joiner) for name in names.split() for joiner in ("", "_", "-", " ")]


_SPELLINGS = {name: weight for weight, names in _USUAL_NAMES.items() for name in _spellings(names)}
PRESETS = {name: weight for name, weight in _SPELLINGS.items() if name.isalnum()}
PRESET_TYPES = frozenset({*_SPELLINGS, *_spellings(_BROWSING), IMPRESSION, DEFAULT_TYPE})
"""The usual names of event types, in each of their usual spellings."""
_LISTINGS = ("viewitemlist", "viewpromotion", "productlistviewed", "productlistfiltered")
"""GA4's and Segment's types for a list that was shown. Its items are impressions."""


def event_weight(name: str, table: Mapping[str, EventWeight]) -> EventWeight:
    """The table's, or else a preset's, or else a weight of 1."""
    if name == IMPRESSION:
        return 0.0
    preset = preset_of(name)
    return table.get(name, 1.0 if preset is None else preset)


def preset_of(name: str) -> EventWeight | None:
    return PRESETS.get("".join(filter(str.isalnum, name)))


def is_usual(name: str) -> bool:
    return name != DEFAULT_TYPE and (name in PRESET_TYPES or preset_of(name) is not None)


def is_listing(name: str) -> bool:
    return "".join(filter(str.isalnum, name)) in _LISTINGS


def is_purchase(name: str) -> bool:
    return preset_of(name) == PURCHASE


def buying_types(logged: Sequence[str], table: Mapping[str, EventWeight]) -> frozenset[str]:
    """What counts as buying, beside the purchase presets, in a home whose log has these types.

    That is an event with no type, and the home's heaviest type, unless that is only browsing.
    """
    names = [*logged, *table]
    weights = {
        name: weight
        for name, weight in zip(names, type_weights(names, table).tolist(), strict=True)
        if weight >= PURCHASE or not _is_browsing(name)
        if weight > 1 or (weight > 0 and name in logged and DEFAULT_TYPE not in logged)
    }
    heaviest = max(weights.values(), default=0)
    buying = {name for name, weight in weights.items() if weight == heaviest}
    return frozenset(buying | {DEFAULT_TYPE}.intersection(logged))


def _is_browsing(name: str) -> bool:
    return "view" in name or "click" in name or name == "read" or preset_of(name) == PRESETS["cart"]


def type_weights(names: Sequence[str], table: Mapping[str, EventWeight]) -> Floats:
    """Each type's weight, or UNDO or HIDE."""
    event_weights = [event_weight(name, table) for name in names]
    codes: dict[EventWeight, float] = {"undo": UNDO, "hide": HIDE}
    return np.array([codes.get(weight, weight) for weight in event_weights], np.float32)


def concerns_order(names: Sequence[str], buying: Collection[str]) -> Mask:
    """Mark the types that buy an item, and those that take a purchase back."""
    return np.array(
        [name in buying or is_purchase(name) or bool(_REFUND.search(name)) for name in names],
        np.bool_,
    )


def standing(
    keys: NDArray[np.integer], weight: Floats, type_weight: Floats, is_order: Mask
) -> Mask:
    """Mark the events that are no undo, and that no later undo with their key took back.

    An undo takes the latest positive. One that concerns an order takes the latest purchase first.
    """
    stands = type_weight != UNDO
    is_positive = (type_weight > 0) & (weight > 0)
    involved = np.flatnonzero(~stands | (is_positive & np.isin(keys, keys[~stands])))
    positives: defaultdict[int, list[int]] = defaultdict(list)
    purchases: defaultdict[int, list[int]] = defaultdict(list)
    for event, key in zip(involved.tolist(), keys[involved].tolist(), strict=True):
        if is_positive[event]:
            positives[key].append(event)
            if is_order[event]:
                purchases[key].append(event)
            continue
        for earlier in (purchases[key], positives[key]) if is_order[event] else (positives[key],):
            while earlier and not stands[earlier[-1]]:
                earlier.pop()
            if earlier:
                stands[earlier.pop()] = False
                break
    return stands


def weighed(events: Events, table: Mapping[str, EventWeight]) -> Events:
    """The same events, each weighing its own weight times its type's, or 0 if it is no positive."""
    type_weight = type_weights(events.type_names, table)[events.type]
    weight = np.maximum(events.weight, 0) * np.maximum(type_weight, 0)
    if (type_weight == UNDO).any():
        names = events.type_names
        is_order = concerns_order(names, buying_types(names, table))[events.type]
        weight *= standing(events.pairs(), events.weight, type_weight, is_order)
    return replace(events, weight=weight)
