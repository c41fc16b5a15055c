"""Filters in plain Python, as an oracle for the compiled ones."""

import operator
from datetime import UTC, datetime

COMPARISONS = {
    "$eq": operator.eq,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


def matches(item, filter):
    return all(_entry(item, key, operand) for key, operand in filter.items())


def _entry(item, key, operand):
    if key in ("$and", "$or"):
        return (all if key == "$and" else any)(matches(item, part) for part in operand)
    if key == "$not":
        return not matches(item, operand)
    return _conditions(item.get(key), operand)


def _conditions(value, conditions):
    conditions = conditions if isinstance(conditions, dict) else {"$eq": conditions}
    return all(_condition(value, name, operand) for name, operand in conditions.items())


def _condition(value, name, operand):
    if name == "$exists":
        return (value is not None) == operand
    if name == "$not":
        return not _conditions(value, operand)
    if name in ("$ne", "$nin"):
        return not _condition(value, {"$ne": "$eq", "$nin": "$in"}[name], operand)
    if name == "$in":
        return any(_condition(value, "$eq", choice) for choice in operand)
    if isinstance(value, list):
        return any(_condition(element, name, operand) for element in value)
    if isinstance(value, datetime):
        operand = datetime.fromisoformat(operand)
        operand = operand if operand.tzinfo else operand.replace(tzinfo=UTC)
    return value is not None and COMPARISONS[name](value, operand)
