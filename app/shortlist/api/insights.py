"""The answer of `GET /v1/insights`: what each scenario showed and sold, day by day."""

from datetime import date
from typing import Annotated

from shortlist.api.schema import Returned, described

DEFAULT_DAYS, MAX_DAYS = 30, 3660


class Totals(Returned):
    """What happened over some time."""

    impressions: int
    clicks: int
    conversions: Annotated[int, described("Purchase events. Each line of an order is one.")]
    value: Annotated[float, described("Of those purchases, after their refunds.")]
    refunded: Annotated[float, described("What refunds took off `value`.")]


class DayInsights(Totals):
    """One day, in UTC. A refund counts on the day of its purchase."""

    day: date


class ScenarioInsights(Totals):
    """One scenario's totals over the period, and over each day."""

    scenario: Annotated[str | None, described("Null for the requests that named none.")]
    days: Annotated[list[DayInsights], described("Oldest first. A day with nothing is left out.")]


class Insights(Returned):
    """A purchase is credited to the answer that its item was last clicked in, within seven days."""

    start: date
    end: Annotated[date, described("Today, in UTC. Both ends are included.")]
    scenarios: Annotated[list[ScenarioInsights], described("The highest value first.")]
    unattributed: Annotated[
        ScenarioInsights,
        described("The other purchases, and the impressions and clicks with no `request_id`."),
    ]
