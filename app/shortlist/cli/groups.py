"""The groups of options that describe files, towers and releases."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from shortlist.cli.output import stderr
from shortlist.cli.read_report import print_understood
from shortlist_index import times
from shortlist_index.errors import InputError
from shortlist_models.data.options import ReadOptions
from shortlist_models.two_tower.options import TrainOptions

if TYPE_CHECKING:
    from shortlist.build.pipeline import ReleaseOptions
    from shortlist.build.towers import TowerOptions
    from shortlist_models.data.dataset import Dataset
    from shortlist_models.data.report import ReadReport

Items = Annotated[str | None, Option(metavar="FILE", help="Items and their attributes.")]


def _in(panel: str, help: str, metavar: str | None = None, **more: Any) -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel=panel, **more)


def _column(help: str) -> Any:
    return _in("Reading files", help, "NAME")


def _query(help: str) -> Any:
    return _in("Reading databases", help, "SQL")


@dataclass
class Reading:
    """The options for reading files."""

    users: Annotated[str | None, Option(metavar="FILE", help="Users and their attributes.")] = None
    user_col: Annotated[str | None, _column("Who acted. Usual names are recognised.")] = None
    item_col: Annotated[str | None, _column("On which item.")] = None
    time_col: Annotated[str | None, _column("When. Two columns go as Date,Time.")] = None
    type_col: Annotated[str | None, _column("How: view, purchase, impression ...")] = None
    weight_col: Annotated[str | None, _column("How much it counts. Never guessed.")] = None
    session_col: Annotated[str | None, _column("Stands in for a missing user.")] = None
    position_col: Annotated[str | None, _column("Where on its page an impression was.")] = None
    propensity_col: Annotated[str | None, _column("The chance that it had of being shown.")] = None
    event_id_col: Annotated[str | None, _column("The `id` that live events were sent with.")] = None
    quantity_col: Annotated[str | None, _column("How many. Below 0 is a return.")] = None
    status_col: Annotated[str | None, _column("An order's status, such as cancelled.")] = None
    value_col: Annotated[
        str | None, _in("Reading files", 'The money of a line: "Quantity * Price".', "NAME|SQL")
    ] = None
    rating_col: Annotated[
        str | None, _in("Reading files", "The user's rating; '' for none.", "NAME|SQL")
    ] = None
    min_rating: Annotated[
        float | None, _in("Reading files", "The lowest that shows interest; 70% of the top.", "N")
    ] = None
    max_rating: Annotated[
        float | None, _in("Reading files", "The top of the scale; 5, 10 or 100.", "N")
    ] = None
    where: Annotated[
        str | None, _in("Reading files", "The rows to learn from: \"Country = 'UK'\".", "SQL")
    ] = None
    item_fields: Annotated[
        str | None, _in("Reading files", "Columns of the log that describe its item.", "A,B")
    ] = None
    context_cols: Annotated[
        str, _in("Reading files", "Columns of the log that requests give as `context`.", "A,B")
    ] = ""
    item_id_col: Annotated[str | None, _column("The id column of the items file.")] = None
    user_id_col: Annotated[str | None, _column("The id column of the users file.")] = None
    time_format: Annotated[
        str | None, _in("Reading files", "Such as %d/%m/%Y, or s, ms, us, ns, excel.", "FORMAT")
    ] = None
    no_header: Annotated[
        bool,
        Option("--no-header", help="Number the columns from 1.", rich_help_panel="Reading files"),
    ] = False
    delimiter: Annotated[str | None, _in("Reading files", "Between cells.", "TEXT")] = None
    quote: Annotated[str | None, _in("Reading files", "Around a cell; '' for none.", "CHAR")] = None
    escape: Annotated[str | None, _in("Reading files", "Before a quote in a cell.", "CHAR")] = None
    sql: Annotated[str | None, _query("The query for a log that is a database URL.")] = None
    items_sql: Annotated[str | None, _query("For the items, from --items or the log's URL.")] = None
    users_sql: Annotated[str | None, _query("For the users, likewise.")] = None
    decimal: Annotated[Literal[".", ","] | None, _in("Reading files", "The decimal mark.")] = None
    text_cols: Annotated[
        str, _in("Reading files", "Columns that are text, whatever they look like.", "A,B")
    ] = ""
    vector_cols: Annotated[
        str, _in("Reading files", "Columns of embeddings. Long ones are recognised.", "A,B")
    ] = ""
    field_type: Annotated[
        list[str] | None,
        _in("Reading files", "Make it text, number, boolean, time, list or vector.", "NAME=TYPE"),
    ] = None

    def read(
        self, events: list[str], items: str | None, home: Path
    ) -> "tuple[Dataset, ReadReport]":
        from shortlist.build.inputs import Tables, read

        with stderr.status("Reading"):
            dataset, report = read(Tables(events, items, self.users, self.options()), home)
        print_understood(report, stderr)
        return dataset, report

    def options(self) -> ReadOptions:
        given = asdict(self)
        del given["users"]
        given["field_types"] = _pairs("--field-type", given.pop("field_type"))
        for name in ("item_fields", "context_cols", "text_cols", "vector_cols"):
            if given[name] is not None:
                given[name] = tuple(filter(None, map(str.strip, given[name].split(","))))
        return ReadOptions(**given)


@dataclass
class Learning:
    """The options for training."""

    epochs: Annotated[int | None, _in("The model", "Passes; chosen to suit the log.", min=1)] = None
    dim: Annotated[int, _in("The model", "The vectors' width.", min=2, max=1024)] = TrainOptions.dim
    seed: Annotated[int, _in("The model", "The same seed gives the same model.", min=0)] = 0
    layers: Annotated[
        str, _in("The model", "The pooled tower's hidden layers, such as 1024,512.", "A,B")
    ] = ",".join(map(str, TrainOptions.layers))
    uniform_negatives: Annotated[
        int, _in("The model", "Items drawn at random for each step.", min=0, max=65_536)
    ] = TrainOptions.uniform_negatives
    batch_size: Annotated[
        int | None, _in("The model", "Examples in a step, over all ranks.", min=1, max=65_536)
    ] = None
    logq: Annotated[bool, _in("The model", "Correct for how often an item is sampled.")] = True
    device: Annotated[
        Literal["cpu", "cuda"], _in("The model", "Where to train; cuda in mixed precision.")
    ] = "cpu"
    tower: Annotated[
        str | None,
        _in(
            "The model", "The user tower: pooled, attention, or your own as file.py:Class.", "TOWER"
        ),
    ] = None
    text_model: Annotated[
        str | None,
        _in("The model", "A sentence encoder on Hugging Face or in a folder, or none.", "NAME"),
    ] = None

    def options(self) -> TrainOptions:
        sizes = [size.strip() for size in self.layers.split(",")]
        if len(sizes) > 4 or not all(size.isdecimal() and 0 < int(size) <= 4096 for size in sizes):
            raise InputError(
                f"--layers takes one to four sizes up to 4096, as in 1024,512, not {self.layers!r}."
            )
        given: dict[str, Any] = {**asdict(self), "layers": tuple(map(int, sizes))}
        return TrainOptions(**given)


@dataclass
class Publishing:
    """The options for a release."""

    index: Annotated[
        Literal["auto", "exact", "ivf-sq", "ivf-sq4", "ivf-pq", "hnsw"],
        _in("The release", "`auto` is exact when small, and else the fastest as measured."),
    ] = "auto"
    recall: Annotated[
        float, _in("The release", "The recall that search is tuned to.", min=0.5, max=0.999)
    ] = 0.95
    name: Annotated[str | None, _in("The release", "Its id. By default, the time.", "ID")] = None
    no_promote: Annotated[
        bool,
        Option(
            "--no-promote", help="Keep it for `releases promote`.", rich_help_panel="The release"
        ),
    ] = False
    as_of: Annotated[
        str | None,
        _in("The release", "When the files were exported. They win over earlier writes.", "TIME"),
    ] = None

    def options(self) -> "ReleaseOptions":
        from shortlist.build.pipeline import ReleaseOptions

        as_of = time_option("--as-of", self.as_of)
        return ReleaseOptions(self.index, self.recall, self.name, not self.no_promote, as_of)


@dataclass
class Feeding:
    """The options for the inputs of an ONNX tower or ranker."""

    feed: Annotated[
        list[str] | None, _in("ONNX inputs", "What an input is fed. Repeatable.", "INPUT=FEED")
    ] = None
    default: Annotated[
        list[str] | None, _in("ONNX inputs", "For a missing value. Repeatable.", "FEED=VALUE")
    ] = None
    history_length: Annotated[
        int | None, _in("ONNX inputs", "If the model leaves it open; 50.", min=1, max=10_000)
    ] = None
    padding_side: Annotated[
        Literal["left", "right"] | None,
        _in("ONNX inputs", "Where a short history is padded; usually left."),
    ] = None
    row_offset: Annotated[int | None, _in("ONNX inputs", "Its row for the first item; 0.")] = None
    padding_row: Annotated[int | None, _in("ONNX inputs", "Its row for padding; 0.")] = None
    unknown_row: Annotated[int | None, _in("ONNX inputs", "Its row for a new item; padding.")] = (
        None
    )
    user_row_offset: Annotated[int | None, _in("ONNX inputs", "Its first user row; 0.")] = None
    unknown_user_row: Annotated[int | None, _in("ONNX inputs", "Its row for other users; 0.")] = (
        None
    )

    def options(self) -> "TowerOptions":
        from shortlist.build.towers import TowerOptions

        return TowerOptions(
            _pairs("--feed", self.feed),
            _pairs("--default", self.default),
            self.history_length,
            self.padding_side,
            self.row_offset,
            self.padding_row,
            self.unknown_row,
            self.user_row_offset,
            self.unknown_user_row,
        )


def time_option(option: str, given: str | None) -> datetime | None:
    if given is None:
        return None
    try:
        return datetime.now(UTC) if given == "now" else datetime.fromisoformat(given)
    except ValueError:
        raise InputError(f"{option} takes ISO 8601 or now, not {given!r}.") from None


def span_option(option: str, given: str | None) -> int | None:
    try:
        return None if given is None else times.parse_span(given)
    except ValueError as error:
        raise InputError(f"{option}: {error}.") from None


def _pairs(option: str, given: list[str] | None) -> dict[str, str]:
    for text in given or []:
        if "=" not in text:
            raise InputError(f"{option} takes NAME=VALUE, not {text!r}.")
    return dict(text.split("=", 1) for text in given or [])
