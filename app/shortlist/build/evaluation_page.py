"""An evaluation as a table, and as a page of plots."""

from collections.abc import Iterator, Sequence

from msgspec.structs import astuple

from shortlist.build.evaluation import Evaluation
from shortlist_models import html_report
from shortlist_models.metrics import Estimate

COLUMNS = ("", "Recall@10", "Recall@100", "Hit rate@10", "NDCG@10", "Coverage@10", "New-item R@100")


def tables(result: Evaluation) -> Iterator[tuple[str, Sequence[str], list[list[str]]]]:
    """Each one's title, columns and rows."""
    yield _title(result), COLUMNS, _rows(result)
    if ranker := result.ranker:
        yield (
            f"Clicks: {ranker.clicks:,} on {ranker.impressions:,} impressions",
            ("", "AUC", "GAUC", "LogLoss", "Normalised entropy"),
            [[name, *map(_shown, astuple(it))] for name, it in ranker.scores.items()],
        )


def _title(result: Evaluation) -> str:
    return f"Tested on {result.period}: {result.cases:,} users, with 95% intervals"


def _rows(result: Evaluation) -> list[list[str]]:
    return [
        [
            name,
            *map(_shown, (it.recall_at_10, it.recall_at_100, it.hit_rate_at_10, it.ndcg_at_10)),
            f"{it.coverage_at_10:.1%}",
            _shown(it.new_item_recall_at_100),
        ]
        for name, it in result.scores.items()
    ]


def page(results: Sequence[Evaluation]) -> str:
    sections = []
    for result in results:
        scores = result.scores.items()
        curves = {name: [*enumerate(it.recall_curve, 1)] for name, it in scores}
        bars = {name: (it.ndcg_at_10.mean, it.ndcg_at_10.margin) for name, it in scores}
        for title, columns, rows in tables(result):
            sections += [html_report.heading(title), html_report.table(columns, rows)]
        sections += [
            html_report.lines("Recall, by the length of the list", "k", curves),
            html_report.bars("NDCG@10", bars),
        ]
    return html_report.page("Shortlist evaluation", sections)


def _shown(estimate: Estimate | None) -> str:
    return f"{estimate.mean:.4f} ±{estimate.margin:.4f}" if estimate else "-"
