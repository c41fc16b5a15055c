"""What Shortlist reports of itself: its status, its releases and its experiments."""

from datetime import datetime
from typing import Annotated, Literal

from shortlist.api.schema import Returned, described


class JournalStatus(Returned):
    """How far the journal has got, and how much of it the release holds."""

    position: int
    absorbed: int
    """How much of it the release was built from."""
    changed_items: int


class Percentiles(Returned):
    """A count of answers, and their times since arrival, rounded up by at most 4.5%."""

    count: int
    p50_ms: float | None
    p99_ms: float | None


class Latency(Percentiles):
    """Latency and load over the last minute, for all workers."""

    budget_ms: Annotated[float, described("For a request that names no budget and no scenario.")]
    within_budget: Annotated[bool, described("Whether 99% of answers kept their own budgets.")]
    share_inside_budget: Annotated[float | None, described("Of answers, each by its own budget.")]
    degraded: int
    shed: Annotated[int, described("Requests refused with 503. They are not in `count`.")]
    live_recall: Annotated[float | None, described("Of sampled searches, against exact ones.")]
    sources: Annotated[
        dict[str, float], described("The share of returned items that each proposed.")
    ]
    stages: dict[str, Percentiles]
    scenarios: dict[str, Percentiles]


class IndexStatus(Returned):
    """The release's vector index, and its measured recall."""

    kind: str
    recall_target: float
    recall: dict[int, float]
    """What the build measured, by k."""


class Quality(Returned):
    """A release's scores through the serving path, on events that it had not learned from."""

    split: str
    cases: int
    recall_at_100: float
    ndcg_at_10: float
    popular_ndcg_at_10: float


class ReleaseSummary(Returned):
    """One line of the list of releases."""

    id: str
    state: Annotated[str, described("live, previous, or empty.")]
    created: datetime | None = None
    origin: str = ""
    index: str = ""
    recall: float | None = None
    quality: Quality | None = None


class Placement(Returned, omit_defaults=True):
    """Where the tower and the search really run."""

    tower: str
    search: str
    search_method: str | None = None
    tower_reason: str | None = None
    fallback_reason: Annotated[str | None, described("Why the CPU stands in for the GPU.")] = None


class Status(Returned):
    """What is being served, and how fast."""

    release: str
    created: datetime
    age_seconds: int
    load_error: Annotated[str | None, described("Why a newer release or config is not in use.")]
    device: str
    placement: Placement
    index: IndexStatus
    quality: Quality | None
    items: int
    items_without_vector: int
    users: int
    journal: JournalStatus
    latency: Latency


class Estimate(Returned):
    """A measured value, with its 95% confidence interval."""

    value: float
    low: float
    high: float


Finding = Literal["better", "worse", "not yet known", "invalid"]
Guardrail = Literal["held", "breached", "not yet known"]


class VariantReport(Returned):
    """One variant's results. The fields from `finding` on compare it with the control."""

    name: str
    share: float
    release: str | None
    users: int
    conversion: Annotated[Estimate | None, described("The share of users who reached the goal.")]
    click_rate: Annotated[
        Estimate | None,
        described(
            "Clicks for each impression, without those whose `request_id` is another scenario's. "
            "Null until five users have each."
        ),
    ]
    value: Annotated[
        Estimate | None, described("Spent per user, after refunds. Null until anyone has spent.")
    ]
    slow: Annotated[Estimate | None, described("The share of first answers, late or degraded.")]
    p50_ms: Annotated[float | None, described("Of each user's first answer, as is `p99_ms`.")]
    p99_ms: float | None
    items_shown: Annotated[
        int, described("Distinct, in the first ten of `coverage_users` answers.")
    ]
    finding: Annotated[
        Finding | None, described("Not yet known until each side expects five conversions.")
    ] = None
    conversion_change: Annotated[Estimate | None, described("Its rate less the control's.")] = None
    click_rate_change: Estimate | None = None
    value_change: Estimate | None = None
    latency: Annotated[
        Guardrail | None, described("Breached if `slow` is significantly above the control's.")
    ] = None
    coverage: Annotated[
        Guardrail | None, described("Breached if `items_shown` is under 80% of the control's.")
    ] = None


class ExperimentReport(Returned):
    """The results of one A/B test so far."""

    name: str
    scenario: str | None
    goal: str
    running: bool
    started: datetime | None
    users: int
    planned_users: int
    crossed_users: Annotated[int, described("Who met two variants, under ids that a login joined.")]
    coverage_users: int
    sample_ratio_p: Annotated[float, described("Of a chi-squared test of the split by shares.")]
    sample_ratio_ok: bool
    control: str
    variants: list[VariantReport]
    summary: str


class ExperimentReports(Returned):
    """The results of every A/B test in shortlist.toml."""

    experiments: list[ExperimentReport]
