"""The filter parser. It checks a filter against the fields, and returns a tree of clauses."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, NoReturn

import msgspec
import pyarrow as pa

from shortlist_index.errors import InputError
from shortlist_index.times import parse_span, parse_time

MAX_DEPTH = 16
MAX_VALUES = 10_000

FieldKind = Literal["text", "number", "boolean", "time", "list", "vector"]
Operator = Literal["$gt", "$gte", "$lt", "$lte"]


class UnknownFieldError(InputError):
    """A filter names a field that the parser was not given."""


class FromNow(msgspec.Struct, frozen=True):
    """A time relative to the request, such as "now-48h"."""

    microseconds: int


Value = str | int | float | bool | FromNow


class Variable(NamedTuple):
    """A value that each request supplies, such as {"$seed": "brand"}."""

    owner: Literal["$seed", "$user"]
    field: str


LookUp = Callable[[Variable], Any]
"""Gives a variable's value: a scalar, a list, or None. A time is ISO 8601, or microseconds."""


class OneOf(msgspec.Struct, frozen=True):
    """The clause that a field equals one of the values."""

    field: str
    values: frozenset[Value]


class Compare(msgspec.Struct, frozen=True):
    """The clause that a field is above or below a value."""

    field: str
    operator: Operator
    value: Value


class Exists(msgspec.Struct, frozen=True):
    """The clause that a field has a value."""

    field: str


class Not(msgspec.Struct, frozen=True):
    """The negation of a clause."""

    clause: "Clause"


class Combined(msgspec.Struct, frozen=True):
    """The conjunction or disjunction of clauses."""

    operator: Literal["$and", "$or"]
    clauses: frozenset["Clause"]


Clause = OneOf | Compare | Exists | Not | Combined

_OPERATORS = "$eq, $ne, $in, $nin, $gt, $gte, $lt, $lte, $exists and $not"
EXPECTED: dict[FieldKind, str] = {
    "text": "text",
    "list": "text or a number",
    "vector": "only $exists",
    "number": "a number",
    "boolean": "true or false",
    "time": 'a time: ISO 8601, "now" or such as "now-48h"',
}


def field_kind(arrow_type: pa.DataType) -> FieldKind:
    if pa.types.is_list(arrow_type):
        return "list"
    if pa.types.is_fixed_size_list(arrow_type):
        return "vector"
    if pa.types.is_timestamp(arrow_type):
        return "time"
    if pa.types.is_boolean(arrow_type):
        return "boolean"
    is_number = pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)
    return "number" if is_number else "text"


def parse_filter(
    source: Mapping[str, Any], fields: Mapping[str, FieldKind], look_up: LookUp | None = None
) -> Clause:
    """Any variables are replaced by their values, so the clause is cached like any other."""
    return _Parser(fields, look_up).filter(source, depth=1)


class _Parser:
    """A recursive-descent parser for one filter, which enforces the limits on depth and size."""

    def __init__(self, fields: Mapping[str, FieldKind], look_up: LookUp | None) -> None:
        self._fields, self._look_up = fields, look_up
        self._values_left = MAX_VALUES

    def filter(self, source: Any, depth: int) -> Clause:
        self._check_depth(depth)
        if not isinstance(source, Mapping):
            self._refuse(f"expected an object, but found {_describe(source)}")
        if not source:
            self._count_value()
        return _combine("$and", [self._entry(key, value, depth) for key, value in source.items()])

    def _entry(self, key: str, value: Any, depth: int) -> Clause:
        if key == "$not":
            return Not(self.filter(value, depth + 1))
        if key == "$and" or key == "$or":
            parts = [self.filter(part, depth + 1) for part in self._list(key, value)]
            return _combine(key, parts)  # type: ignore[arg-type]
        if key not in self._fields:
            self._refuse(f"there is no field {_describe(key)}", UnknownFieldError)
        return self._conditions(key, value, depth)

    def _conditions(self, field: str, source: Any, depth: int) -> Clause:
        self._check_depth(depth)
        if not isinstance(source, Mapping) or _is_variable(source):
            source = {"$eq": source}
        if not source:
            self._refuse(f"{field!r} needs a value or one of {_OPERATORS}")
        clauses = [self._condition(field, name, operand, depth) for name, operand in source.items()]
        return _combine("$and", clauses)

    def _condition(self, field: str, operator: str, operand: Any, depth: int) -> Clause:
        match operator:
            case "$eq" | "$ne" | "$in" | "$nin":
                is_list = "in" in operator and not _is_variable(operand)
                values = self._list(operator, operand) if is_list else [operand]
                clause = OneOf(field, self._values(field, values))
                return Not(clause) if operator.startswith("$n") else clause
            case "$gt" | "$gte" | "$lt" | "$lte" if _is_variable(operand):
                bounds = self._values(field, [operand])
                return _combine("$or", [Compare(field, operator, bound) for bound in bounds])
            case "$gt" | "$gte" | "$lt" | "$lte":
                return Compare(field, operator, self._value(field, operand))
            case "$exists" if isinstance(operand, bool):
                self._count_value()
                return Exists(field) if operand else Not(Exists(field))
            case "$exists":
                self._refuse(f"$exists takes true or false, not {_describe(operand)}")
            case "$not":
                return Not(self._conditions(field, operand, depth + 1))
        self._refuse(f"{_describe(operator)} on {field!r} is not one of {_OPERATORS}")

    def _values(self, field: str, values: list[Any]) -> frozenset[Value]:
        if self._fields[field] in ("text", "list") and {*map(type, values)} == {str}:
            self._count_value(len(values))  # A fast path for long lists of ids.
            return frozenset(values)
        if self._fields[field] == "vector":  # Even with no values, it would be compared.
            self._refuse(f"{field!r} takes {EXPECTED['vector']}")
        parsed = {self._value(field, value) for value in values if not _is_variable(value)}
        for variable in filter(_is_variable, values):
            parsed.update(self._values_of(self._variable(field, variable), field))
        return frozenset(parsed)

    def _variable(self, field: str, source: Mapping[str, Any]) -> Variable:
        """A seed's field is checked even with no seed, so a scenario's mistake shows at once."""
        self._count_value()
        ((owner, name),) = source.items()
        if not isinstance(name, str):
            self._refuse(f"{owner} takes the name of a field, not {_describe(name)}")
        if owner == "$user":
            return Variable("$user", name)
        if name not in self._fields:
            cause = f"$seed names {_describe(name)}, and there is no such field"
            self._refuse(cause, UnknownFieldError)
        kinds = {self._fields[field], self._fields[name]}
        if len(kinds) > 1 and kinds not in ({"list", "text"}, {"list", "number"}):
            self._refuse(f"{field!r} cannot be compared with the seed's {name!r}")
        return Variable("$seed", name)

    def _values_of(self, variable: Variable, field: str) -> Iterator[Value]:
        """None if it is missing, and each entry if it is a list."""
        if self._look_up is None:
            self._refuse(f"{variable.owner} has no meaning here")
        held, kind = self._look_up(variable), self._fields[field]
        if isinstance(held, list) and kind == "number":  # A list holds its numbers as text.
            held = [*map(_number, held)]
        for value in held if isinstance(held, list) else [held]:
            if value is None or (type(value) is float and not math.isfinite(value)):
                continue
            self._count_value()
            parsed = value if kind == "time" and type(value) is int else self._fitted(field, value)
            if parsed is None:  # The caller may have no right to read it, so it is not quoted.
                named = f"{variable.owner} {_describe(variable.field)}"
                self._refuse(f"{field!r} takes {EXPECTED[kind]}, which {named} is not")
            yield parsed

    def _value(self, field: str, value: Any) -> Value:
        self._count_value()
        if (parsed := self._fitted(field, value)) is None:
            hint = {type(None): " (use $exists)", list: " (use $in)"}.get(type(value), "")
            expected = EXPECTED[self._fields[field]]
            self._refuse(f"{field!r} takes {expected}, not {_describe(value)}{hint}")
        return parsed

    def _fitted(self, field: str, value: Any) -> Value | None:
        """The value as the field holds it, or None if it is of another kind."""
        match self._fields[field], value:
            case "boolean", bool():
                return value
            case _, bool():
                pass
            case "text", int() if field == "id":
                return str(value)
            case "list", int() | float():  # A list's entries are text, also where they are numbers.
                return str(value)
            case ("text" | "list", str()) | ("number", int()):
                return value
            case "number", float() if math.isfinite(value):
                return value
            case "time", str():
                with suppress(ValueError):
                    return _time(value)
        return None

    def _list(self, operator: str, operand: Any) -> list[Any]:
        if not isinstance(operand, list):
            self._refuse(f"{operator} takes a list, not {_describe(operand)}")
        if not operand:
            self._count_value()
        return operand

    def _count_value(self, count: int = 1) -> None:
        self._values_left -= count
        if self._values_left < 0:
            raise InputError(f"`filter` is past the limit of {MAX_VALUES:,} values.")

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"`filter` is nested past the limit of depth {MAX_DEPTH}.")

    def _refuse(self, cause: str, error: type[InputError] = InputError) -> NoReturn:
        fields = ", ".join(f"{name} ({kind})" for name, kind in self._fields.items())
        raise error(f"In `filter`, {cause}. The fields are: {fields}.")


def _combine(operator: Literal["$and", "$or"], clauses: list[Clause]) -> Clause:
    """Join clauses. Alternatives on one field are merged, so that its column is read only once."""
    alternatives: dict[str, set[Value]] = defaultdict(set)
    combined: set[Clause] = set()
    for clause in clauses:
        match operator, clause:
            case ("$or", OneOf(field, values)) | ("$and", Not(OneOf(field, values))):
                alternatives[field] |= values
            case _:
                combined.add(clause)
    for field, merged in alternatives.items():
        one_of = OneOf(field, frozenset(merged))
        combined.add(one_of if operator == "$or" else Not(one_of))
    return combined.pop() if len(combined) == 1 else Combined(operator, frozenset(combined))


def _is_variable(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and ("$seed" in value or "$user" in value)


def _number(text: str | None) -> int | float | None:
    for kind in (int, float):
        with suppress(ValueError, TypeError):
            return kind(text)  # type: ignore[arg-type]
    return None


def _time(text: str) -> Value:
    if text == "now":
        return FromNow(0)
    if text.startswith(("now-", "now+")):
        return FromNow(parse_span(text[4:]) * (-1 if text[3] == "-" else 1))
    return parse_time(text)


def _describe(value: Any) -> str:
    names = {type(None): "null", list: "a list", dict: "an object"}
    text = names.get(type(value)) or (str(value).lower() if type(value) is bool else repr(value))
    return text if len(text) <= 60 else f"{text[:57]}..."
