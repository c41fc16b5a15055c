"""A log's rating column: whether it holds users' ratings, and on what scale."""

from shortlist_models.data.options import RatingScale, ReadOptions
from shortlist_models.data.ratings import usual_top
from shortlist_models.data.sheet import Sheet
from shortlist_models.data.sql import mentions

_MIN_REPEATS = 10
_MOST_VARIANCE_WITHIN_ITEMS = 0.05
"""Users disagree so much that three quarters of real ratings' variance lies within items."""


def holds_ratings(sheet: Sheet, rating: str) -> bool:
    """False for words such as PG-13, for a column of ones, and for one that follows the item."""
    ((numbers, cells, are_ones, variance, has_averages),) = sheet.db.sql(f"""SELECT count(x),
        count(*) FILTER (NOT means_missing(rating)), bool_and(x IS NOT DISTINCT FROM 1),
        var_pop(x), bool_or(x % 0.5 != 0) FROM (SELECT rating, {rating} AS x FROM kept)
        """).fetchall()
    if 2 * numbers <= cells or are_ones:
        return False
    ((repeats, within),) = sheet.db.sql(f"""SELECT sum(n - 1), sum(n * spread) FROM (
        SELECT count(*) AS n, var_pop(x) AS spread FROM (SELECT item, {rating} AS x FROM kept)
        WHERE x NOT NULL GROUP BY item)""").fetchall()
    has_evidence = repeats >= (1 if has_averages else _MIN_REPEATS)
    return not (has_evidence and within / repeats < _MOST_VARIANCE_WITHIN_ITEMS * variance)


def scale_of(sheet: Sheet, rating: str, options: ReadOptions) -> RatingScale | None:
    """Work the scale out from the SQL `rating`, and refuse a rating that is off it."""
    query = f"SELECT {rating} AS x, count(*) FROM kept WHERE x NOT NULL GROUP BY x"
    counts: dict[float, int] = dict(sheet.db.sql(query).fetchall())
    if not counts:
        return None
    zeros = counts.pop(0, 0)
    top = options.max_rating or usual_top(counts)
    sql = "" if "rating" in sheet.titles else str(options.rating_col)
    mentioned = (column for column, title in sheet.titles.items() if mentions(sql, title))
    column = next(mentioned, "item" if sql else "rating")

    def refuse(condition: str, problem: str) -> None:
        sheet.refuse(column, f"rowid IN (SELECT place FROM kept WHERE {condition})", problem)

    if counts and not 0 <= min(counts) <= max(counts) <= top:
        refuse(
            f"{rating} NOT BETWEEN 0 AND {top}",
            f"is off the rating scale, which runs from 0 to {top:g}. Fix or empty the cell, set "
            "the top with --max-rating, or ignore ratings with --rating-col ''.",
        )
    has_options = options.max_rating or options.min_rating is not None
    if counts and max(counts) <= 1 and (zeros or len(counts) > 1) and not has_options:
        refuse(
            f"{rating} = {max(counts)}",
            "is the highest rating. If that is the top of the scale, pass --max-rating 1. "
            "To ignore ratings, pass --rating-col ''.",
        )
    zero_is_unrated = not counts or (zeros > max(counts.values()) and max(counts) > 1)
    return RatingScale.of(top, options.min_rating, zero_is_unrated)
