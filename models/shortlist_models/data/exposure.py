"""Reading where impressions were shown, and by what chance."""

from shortlist_models.data.options import ReadOptions
from shortlist_models.data.sheet import Sheet
from shortlist_models.data.values import number

_RANGES = {
    "position": ("{0} BETWEEN 0 AND 1000000 AND {0} = floor({0})", "a whole number from 0"),
    "propensity": ("{0} > 0 AND {0} <= 1", "a chance above 0 and up to 1"),
}


def exposure_columns(sheet: Sheet, is_impression: str, options: ReadOptions) -> dict[str, str]:
    """SQL for each column of EXPOSURE. A cell may be empty, and only impressions' are read."""
    columns = dict.fromkeys(_RANGES, "NULL::DOUBLE")
    for name, (condition, expected) in _RANGES.items():
        if name in sheet.titles:
            value = number(sheet, name, options)
            is_wrong = f"NOT means_missing({name}) AND ({condition.format(value)}) IS NOT TRUE"
            sheet.refuse(
                name,
                f"rowid IN (SELECT place FROM kept WHERE {is_impression} AND {is_wrong})",
                f"is not {expected}. Fix it, or ignore the column with --{name}-col ''.",
            )
            columns[name] = (
                f"CASE WHEN {is_impression} AND NOT means_missing({name}) THEN {value} END"
            )
    return columns
