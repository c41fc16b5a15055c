"""Where tables come from: paths, fsspec URLs and database queries. No name holds a password."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from shortlist_index.errors import InputError

_URL = re.compile(r"([a-z0-9]+::)*([a-z][a-z0-9+]+)://", re.IGNORECASE)
_SHEET = re.compile(r"(.*\.(?:xls[xmb]?|ods))#(.+)", re.IGNORECASE)
_PASSWORD = re.compile(r"(:/+[^:/@]*:).*(?=@)|((?:password|pwd) ?=).*", re.IGNORECASE)
_SECRET = re.compile(
    r"://[^:/@]*:(.*)@|[?&][^=&]*(?:pass|pwd|secret|token|sig|key)[^=&]*=([^&]+)", re.I
)


@dataclass(frozen=True)
class Source:
    """One file, or one query."""

    place: str = field(repr=False)
    """A path or a URL."""
    sql: str | None = None
    sheet: str | None = None

    @property
    def scheme(self) -> str | None:
        return url[2].lower() if (url := _URL.match(self.place)) else None

    @property
    def name(self) -> str:
        """What reports and errors call it."""
        if not self.scheme:  # It may still be a mistyped URL, or a connection string.
            return _PASSWORD.sub(r"\1\2***", self.place)
        return re.sub(r"://.*@", "://", re.sub(r"\?[^@]*=.*", "", self.place))

    def open(self) -> AbstractContextManager[IO[bytes]]:
        if not self.scheme:
            return Path(self.place).open("rb")
        import fsspec

        file: AbstractContextManager[IO[bytes]] = fsspec.open(self.place, expand=False)
        return file

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Drivers and stores raise errors of their own, which may quote the URL."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split()).replace(self.place, self.name)
            cause = re.sub(r"(://\S*?)\?\S+", r"\1", cause)
            for secret in filter(None, map("".join, _SECRET.findall(self.place))):
                cause = cause.replace(secret, "***").replace(unquote(secret), "***")
            if isinstance(error, FileNotFoundError):
                cause = "there is no such file"
            raise InputError(f"Cannot read {self.name}: {cause.rstrip('.')}.") from None


def is_database(place: str) -> bool:
    """Whether it is a URL that fsspec does not know."""
    if not (scheme := Source(place).scheme):
        return False
    import fsspec

    return scheme not in fsspec.available_protocols()


def log_sources(places: Sequence[str], sql: str | None) -> list[Source]:
    """List each file once: patterns in the order given, and part-2 before part-10."""
    if sql and not any(map(is_database, places)):
        raise InputError("--sql needs a database URL, such as postgresql://host/shop, as the log.")
    sources: dict[tuple[object, ...], Source] = {}
    for place in places:
        given = table_source(place, sql if is_database(place) else None, "--sql")
        for name in sorted(_matches(given), key=_naturally):
            key = name if given.scheme else Path(name).resolve()
            sources.setdefault((key, given.sheet), Source(name, given.sql, given.sheet))
    return list(sources.values())


def table_source(place: str, sql: str | None, option: str) -> Source:
    """`option` is the one that gives `sql`."""
    source = Source(place, sql)
    if is_database(place) and not sql:
        raise InputError(f'{source.name} is no file. For a database, pass {option} "SELECT ...".')
    if sql and not is_database(place):
        raise InputError(f"{option} needs a database URL, but {source.name} is a file.")
    if not sql and (with_sheet := _SHEET.fullmatch(place)):
        place, source = with_sheet[1], Source(with_sheet[1], sheet=with_sheet[2])
    return source if source.scheme else Source(str(Path(place).expanduser()), sheet=source.sheet)


def _matches(source: Source) -> list[str]:
    place = source.place
    if not source.scheme:
        found = [place] if Path(place).exists() else glob.glob(place, recursive=True)  # noqa: PTH207
    elif source.sql or "*" not in source.name:
        found = [place]
    else:
        import fsspec

        with source.reaching():
            store, pattern = fsspec.url_to_fs(place)
            paths = [
                path for path, info in store.glob(pattern, detail=True).items() if info["size"]
            ]
        # The URL's start may hold a host and a login, which the store's paths leave out.
        fixed = len(pattern.partition("*")[0])
        start, _, rest = place.partition("*")
        outer = "".join(rest.partition("::")[1:])  # As in zip://*.csv::s3://shop/logs.zip.
        found = [start + path[fixed:] + outer for path in paths]
    if not found:
        raise InputError(f"There is no file {source.name}. Check the path.")
    return found


def _naturally(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
