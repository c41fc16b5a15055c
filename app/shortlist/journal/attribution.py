"""Attribution: the click that each purchase is credited to, and what refunds took back of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shortlist.journal.records import fingerprint
from shortlist_index.times import DAY
from shortlist_models.data.event_weights import (
    PARTIAL_RETURN,
    PRESET_TYPES,
    EventWeight,
    buying_types,
    event_weight,
    is_purchase,
)

WINDOW = 7 * DAY
"""How long after a click a purchase is still credited to it."""
MICROS = 1_000_000
"""Money is added up in whole millionths, so that a sum does not depend on its order."""

Role = Literal["click", "purchase", "refund"]
_CLICKS = frozenset({"click", "productclicked", "selectitem"})


class Roles:
    """Which event types are clicks, purchases and refunds, given the `[events]` table."""

    def __init__(self, event_weights: Mapping[str, EventWeight]) -> None:
        self.event_weights = event_weights
        self._buying_types = buying_types(["purchase"], event_weights)
        named = sorted({*PRESET_TYPES, *event_weights})
        self.signature = str(
            fingerprint([(name, role) for name in named if (role := self.of(name))])
        )
        """Equal for two tables that give every type the same role."""

    def of(self, name: str) -> Role | None:
        if is_click(name):
            return "click"
        if name == PARTIAL_RETURN or event_weight(name, self.event_weights) == "undo":
            # Taking an item out of a cart, or an `unlike`, gives no money back.
            return None if name.startswith("un") or "remove" in name else "refund"
        return "purchase" if is_purchase(name) or name in self._buying_types else None


def is_click(name: str) -> bool:
    """In Shortlist's, Segment's or Google Analytics' words."""
    return "".join(filter(str.isalnum, name)) in _CLICKS


class Touchpoint(NamedTuple):
    """A click in an answer, a purchase or a refund."""

    position: int
    time: int
    role: Role
    scenario: str | None
    """For a click: that of its answer."""
    value: float | None


@dataclass(slots=True)
class Sale:
    """A purchase, with the scenario that it is credited to, if any. Its money is in millionths."""

    time: int
    scenario: str | None
    value: int
    """What is left after refunds."""
    refunded: int = 0


def sales(touchpoints: Iterable[Touchpoint]) -> list[Sale]:
    """The purchases among the touchpoints of one user and one item."""
    found, refundable = list[Sale](), list[Sale]()
    click = None
    for point in sorted(touchpoints, key=_order):
        amount = round((point.value or 0) * MICROS)
        if point.role == "click":
            click = point
        elif point.role == "purchase" and amount >= 0:
            scenario = click.scenario if click and point.time - click.time <= WINDOW else None
            found.append(Sale(point.time, scenario, amount))
            refundable.append(found[-1])
        elif refundable:
            _refund(refundable, refundable[-1].value if point.value is None else abs(amount))
    return found


def gives_back(point: Touchpoint) -> bool:
    """Many shops log a refund as a purchase with a negative value."""
    return point.role == "refund" or (point.role == "purchase" and (point.value or 0) < 0)


def _order(point: Touchpoint) -> tuple[int, bool, int]:
    """A click with the same time as a purchase came first, whichever was written first."""
    return point.time, point.role != "click", point.position


def _refund(refundable: list[Sale], amount: int) -> None:
    """Take an amount back from the latest purchases, and drop those that have nothing left."""
    while refundable:
        sale = refundable[-1]
        taken = min(amount, sale.value)
        sale.value, sale.refunded, amount = (
            sale.value - taken,
            sale.refunded + taken,
            amount - taken,
        )
        if not sale.value:
            refundable.pop()
        if not amount:
            return
