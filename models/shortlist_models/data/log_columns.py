"""Choosing a log's columns, and loading them into a Sheet under the names of their roles."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shortlist_index.errors import InputError
from shortlist_models.data.dataset import EXPOSURE
from shortlist_models.data.files import File
from shortlist_models.data.layouts import LOGS, Layout, layout_of
from shortlist_models.data.names import UNNAMED, USUAL_NAMES, Role, day_and_clock, option_for, plain
from shortlist_models.data.sample import Sample
from shortlist_models.data.sheet import Sheet
from shortlist_models.data.sources import Source
from shortlist_models.data.sql import mentions, with_dotted_names_quoted

ID_ROLES = ("user", "item", "session", "event_id")
AMOUNTS = {"rating": "FLOAT", "value": "DOUBLE", "quantity": "FLOAT"}
"""The numbers that an event may have or lack, and their types in SQL."""
_OF_THE_ITEM = ("quantity", "rating", "position", "propensity")
"""Where the item is nested, these are looked for beside it."""
_OF_THE_ORDER = ("status", "cancelled")
"""So are these, if the row itself has none."""
_HELPERS = (
    Role("visitor", "--user-col", None, required=False),
    Role("cancelled", "--status-col", None, [{"cancelledat"}, {"canceledat"}], required=False),
)
_SQL = r"""[-+*/("]|::|(?i:^case )"""


class LogColumns:
    """A log's files, loaded with just the columns in use. The first file decides which."""

    def __init__(self, sheet: Sheet, sources: Sequence[Source]) -> None:
        self._sheet, self._options = sheet, sheet.options
        options = sheet.options
        self.expressions = {"chosen": options.where} if options.where else {}
        """The user's SQL, by the column that it gives."""
        self.notes: list[str] = []
        self.layout = Layout("")
        self._roles = [
            Role(
                name, option_for(name), getattr(options, f"{name}_col"), usual, name in ID_ROLES[:2]
            )
            for name, usual in USUAL_NAMES.items()
        ]
        self._roles += [
            helper
            for helper in _HELPERS
            if getattr(options, helper.option[2:].replace("-", "_")) is None
        ]
        self._roles += _named("field", "--item-fields", options.item_fields or ())
        self._roles += _named("context", "--context-cols", options.context_cols)
        sheet.optional = {*EXPOSURE.names, *AMOUNTS, "session", "status", "visitor", "cancelled"}
        for source in sources:
            self._load(sheet.open(source, self._roles))

    def _load(self, file: File) -> None:
        sheet = self._sheet
        if not sheet.titles:
            self.layout = layout_of(file.header, LOGS)
            self._find_expressions(file)
        titles = self._titles(file)
        file = file.with_entries_of(titles["item"])
        for role in ID_ROLES:
            if role in titles and file.is_list(titles[role]):
                raise InputError(
                    f"{file.name}: {titles[role]!r} is a list, so it cannot be the {role}. "
                    f"Name another column with {option_for(role)}."
                )
        if not sheet.titles:
            self._study_other_columns(file, titles)
            self._note_listed_items(file, titles["item"])
            titles = self._titles(file)
        odd = sorted((titles.keys() ^ sheet.titles.keys()) - {*sheet.optional})
        if sheet.titles and odd:
            option = option_for("time" if odd[0] == "clock" else odd[0])
            raise InputError(
                f"Only one of {sheet.files[0].name} and {file.name} has a {odd[0]} column. "
                f"Add it to the other, or ignore it with {option} ''."
            )
        sheet.append(file, titles)

    def _note_listed_items(self, file: File, item: str) -> None:
        group, _, name = item.rpartition(".")
        for title in file.header if group else ():
            if re.fullmatch(rf"{re.escape(group)}\.\w+\.{re.escape(name)}", title) and file.is_list(
                title
            ):
                self.notes.append(
                    f"Items are also listed in {title}. To read both, pass --item-col {title}."
                )

    def _find_expressions(self, file: File) -> None:
        """A rating or a value that names no column is SQL. Load the columns that SQL mentions."""
        for role in self._roles:
            given = role.given if role.name in ("rating", "value") else None
            is_column = role.candidates(file.header) and not str(given).startswith("-")
            if given and re.search(_SQL, given) and not is_column:
                self.expressions[role.name] = given
        titles = [*file.header, *file.groups]
        for name, sql in self.expressions.items():
            self.expressions[name] = with_dotted_names_quoted(sql, titles)
        sql = " ".join(self.expressions.values())
        self._roles = [role for role in self._roles if role.name not in self.expressions]
        self._roles += _named(
            "where", "--where", [title for title in titles if mentions(sql, title)]
        )

    def _titles(self, file: File) -> dict[str, str]:
        """The file's column for each role that it has."""
        layout = layout_of(file.header, LOGS)
        roles = {role.name: layout.applied_to(role) for role in self._roles}
        found = day_and_clock(roles["time"], file.header, file.name)
        for name, role in roles.items():
            if name in _OF_THE_ITEM + _OF_THE_ORDER:
                role = role.beside(str(found["item"]), first=name in _OF_THE_ITEM)
            if name not in found:
                groups = file.groups if name.startswith("where") else ()
                found[name] = role.find([*file.header, *groups], file.name)
        if found["user"] == found["item"]:
            raise InputError(
                f"{file.name}: {found['user']!r} cannot be both the user and the item. "
                "Check --user-col and --item-col."
            )
        return {name: title for name, title in found.items() if title}

    def _study_other_columns(self, file: File, titles: Mapping[str, str]) -> None:
        """Look among the unused columns for event types, and for the fields of items."""
        options, header = self._options, file.header
        # A column that is named like a rating may turn out to be the item's average.
        taken = {
            title for role, title in titles.items() if not role.startswith(("where", "rating"))
        }
        names = [*map(plain, header)]
        others = [
            title
            for title in header
            if title not in taken
            and not UNNAMED.fullmatch(title)
            and names.count(plain(title)) == 1
        ]
        item_group = titles["item"].rpartition(".")[0] if file.groups else ""
        fields = [title for title in others if title.startswith(item_group)]
        fields = fields if options.item_fields is None else []
        types = [title for title in [titles.get("type"), titles.get("status"), *others] if title]
        types = [title for title in types if options.type_col is None and not file.is_list(title)]
        if not fields and not {*types} - {titles.get("type")}:
            return
        sample = Sample(self._sheet, file, titles["user"], titles["item"], [*{*fields, *types}])
        type_title = self._find_types(
            sample.preset_shares(types, titles.get("status")), titles.get("type"), file
        )
        following = sample.following_the_item([title for title in fields if title != type_title])
        roles = [
            Role(f"field{index}", "--item-fields", None, [{plain(title)}], required=False)
            for index, title in enumerate(following)
        ]
        self._roles += roles
        self._sheet.optional = {*self._sheet.optional, *(role.name for role in roles)}

    def _find_types(self, shares: Mapping[str, float], named: str | None, file: File) -> str | None:
        """A column that mostly holds usual event types is the type column, whatever its name."""
        if named and shares.get(named):
            return named
        mostly = [title for title, share in shares.items() if share > 0.5]
        if len(mostly) > 1:
            raise InputError(
                f"{file.name}: the type column could be {' or '.join(map(repr, mostly))}. "
                "Choose one with --type-col, or none with --type-col ''."
            )
        if mostly:
            self._roles = [
                replace(role, usual=[{plain(mostly[0])}, *role.usual])
                if role.name == "type"
                else role
                for role in self._roles
            ]
            return mostly[0]
        self.notes += [
            f"{title} holds event types, but is not read as them. If it should be, pass "
            f"--type-col {title!r}."
            for title, share in shares.items()
            if share
        ]
        return named


def _named(prefix: str, option: str, titles: Sequence[str]) -> list[Role]:
    return [Role(f"{prefix}{index}", option, title) for index, title in enumerate(titles)]
