"""Column roles (user, item, time and so on), which are recognised by their names."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from shortlist_index.errors import InputError

UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
"""A row index, or what follows a trailing separator."""
TYPE_SUFFIX = re.compile(r":(token|float)(_seq)?$")
"""RecBole's headers give each column's type."""


@lru_cache(4096)
def plain(name: str) -> str:
    """Make `User ID`, `user_id`, `userId` and `user_id:token` equal."""
    return re.sub(r"[\W_]", "", TYPE_SUFFIX.sub("", name)).casefold()


def option_for(role: str) -> str:
    return f"--{role.replace('_', '-')}-col"


def _ids_of(nouns: str) -> set[str]:
    endings = ("id", "no", "number", "code", "key", "uuid")
    return {noun + ending for noun in nouns.split() for ending in endings}


_PEOPLE = "user customer visitor member client shopper buyer reviewer"
_THINGS = "item product movie article book song track video listing post stock content game"
_TIMES = """timestamp ts datetime eventtime eventtimestamp eventts eventdate occurredat invoicedate
    ordertime orderdate purchasetime purchasedate transactiontime transactiondate unixreviewtime"""

_QUANTITIES = """quantityordered qtyordered orderquantity orderqty quantitysold itemquantity
    productquantity productqty lineitemquantity"""
_BASKETS = """orderid ordernumber orderno invoiceno invoicenumber invoiceid invoice basketid
    transactionid receiptid receiptno"""
BASKETS = _BASKETS.split()
"""A guest's order stands in for a session."""

# A name of a later set counts only in a file with none of an earlier one.
USUAL_NAMES: dict[str, tuple[set[str], ...]] = {
    "user": (_ids_of(_PEOPLE) | {"uid"}, {*_PEOPLE.split(), "username"}),
    "item": (_ids_of(_THINGS) | {"sku", "skuid", "asin", "isbn"}, {*_THINGS.split()} - {"stock"}),
    "time": ({*_TIMES.split()}, {"time", "date", "createdat"}, {"datecreated"}),
    "type": ({"eventtype", "eventname", "actiontype", "interactiontype", "behaviortype",
              "feedbacktype"},
             {"type", "event", "action", "interaction", "behavior", "behaviour"}),
    "session": ({"sessionid", "usersession"}, {"session"}, *({name} for name in BASKETS)),
    "weight": (set(), set()),
    "event_id": (set(), set()),
    "position": ({"position"}, {"slot"}),
    "propensity": ({"propensity"}, {"propensityscore"}),
    "rating": ({"rating", "userrating", "reviewrating", "starrating", "bookrating"},
               {"stars", "reviewscore", "overall"}),
    "quantity": ({"quantity", "qty"}, {*_QUANTITIES.split()}, {"units", "unitssold"}),
    "value": (),
    "status": ({"orderstatus"}, {"financialstatus"}, {"status"}),
}  # fmt: skip


def spelled(title: str, names: Collection[str]) -> str:
    """The one of those names that a column's title stands for, or else the title itself."""
    if title in names:
        return title
    return next((name for name in sorted(names) if plain(name) == plain(title)), title)


@dataclass(frozen=True)
class Role:
    """A column to look for: the one that the user named, or else one with a usual name."""

    name: str
    option: str
    given: str | None
    usual: Sequence[set[str]] = ()
    required: bool = True

    @property
    def is_numbered(self) -> bool:
        return bool(self.given and self.given.isdecimal())

    def beside(self, title: str, first: bool) -> Self:
        """Also look in the objects that hold that nested column, from the innermost out."""
        parts = title.split(".")
        groups = [plain("".join(parts[:end])) for end in range(len(parts) - 1, 0, -1)]
        nested = [{group + name for name in names} for group in groups for names in self.usual]
        return replace(self, usual=[*nested, *self.usual] if first else [*self.usual, *nested])

    def candidates(self, header: Iterable[str]) -> list[str]:
        columns = [column for column in header if column]
        if self.given in columns:
            return [column for column in columns if column == self.given]
        plain_names = [*zip(columns, map(plain, columns), strict=True)]
        for names in self.usual if self.given is None else [{plain(self.given)}]:
            if found := [column for column, name in plain_names if name in names]:
                return [column for column in found if "." not in column] or found
        nested = [column for column in columns if "." in column]
        if nested and self.given is None and self.required:
            names = {name for names in self.usual for name in names if name.endswith(("id", "sku"))}
            names.discard("id")
            return [column for column in nested if plain(column.rpartition(".")[2]) in names]
        return []

    def find(self, header: Sequence[str], file: str) -> str | None:
        found = self.candidates(header)
        if len(found) == 1:
            return found[0]
        if len(set(found)) < len(found):
            raise InputError(f"{file} has two columns named {found[0]!r}. Rename one.")
        if found:
            raise InputError(
                f"{file}: the {self.name} column could be {' or '.join(map(repr, found))}. "
                f"Choose one with {self.option}."
            )
        if not self.given and not self.required:
            return None
        if inner := [column for column in header if column.startswith(f"{self.given}.")]:
            raise InputError(
                f"{file}: {self.given!r} holds objects. Name one of their fields with "
                f"{self.option}: {', '.join(inner[:20])}."
            )
        missing = f"column {self.given!r}" if self.given else f"{self.name} column"
        columns = [repr(column[:40])[1:-1] for column in header if column]
        listed = ", ".join(columns[:20]) + (" and more" if len(columns) > 20 else "")
        advice = f"Name one with {self.option}."
        if header[:2] == ["1", "2"]:
            advice = f"Give its number with {self.option}."
        elif header == ["1"]:
            advice = "Remove any title above the rows, or pass --delimiter."
        elif any(re.fullmatch(r"\S{0,5}\d.*", column) for column in header):
            advice += " If the file has no header, pass --no-header, and name columns by number."
        elif len(header) == 1:
            advice += " If it should have more columns, pass --delimiter."
        elif missing == "user column":
            advice += " Retrieval learns from who did what, so it needs a user, visitor or session."
        raise InputError(f"{file} has no {missing}. Its columns are: {listed}. {advice}")


def day_and_clock(time: Role, header: Sequence[str], file: str) -> dict[str, str | None]:
    """Find a time that is in two columns: `Date` and `Time`, or `order_date` and `order_time`."""
    found = time.candidates(header)
    if not found and "," in (time.given or ""):
        roles = zip(("time", "clock"), str(time.given).split(",", 1), strict=True)
        return {n: Role(n, time.option, given).find(header, file) for n, given in roles}
    for day in header if time.given is None else ():
        stem = plain(day).removesuffix("date")
        for clock in header if stem != plain(day) else ():
            if plain(clock) in (f"{stem}time", "time") and found and {*found} <= {day, clock}:
                return {"time": day, "clock": clock}
    return {}
