"""The public logs that quality is measured on: how each is read, split, and what is published."""

from dataclasses import dataclass
from pathlib import Path

from shortlist_models.data.dataset import Dataset
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset
from shortlist_models.data.timeline import Split


@dataclass(frozen=True)
class Published:
    model: str
    hit_rate_at_10: float
    ndcg_at_10: float


@dataclass(frozen=True)
class Log:
    events: str
    split: Split | None
    """None leaves the choice to `evaluate`."""
    items: str | None = None
    where: str | None = None
    item_fields: tuple[str, ...] = ()
    published: Published | None = None

    def arguments(self, folder: Path, features: bool = True) -> list[str]:
        """Those of `shortlist evaluate`."""
        arguments = [str(folder / self.events)]
        if self.split:
            arguments += ["--split", self.split]
        if self.where:
            arguments += ["--where", self.where]
        if features and self.items:
            arguments += ["--items", str(folder / self.items)]
        if features and self.item_fields:
            arguments += ["--item-fields", ",".join(self.item_fields)]
        return arguments

    def read(self, folder: Path) -> Dataset:
        items = folder / self.items if self.items else None
        options = ReadOptions(where=self.where)
        return read_dataset([str(folder / self.events)], items, None, options)[0]


LOGS = {
    "beauty": Log(
        "events.csv.gz", "last", "items.csv", published=Published("WEARec", 0.1041, 0.0614)
    ),
    "toys": Log(
        "events.csv.gz", "last", "items.csv", published=Published("BSARec", 0.1078, 0.0663)
    ),
    "online-retail": Log(
        "online_retail.csv.gz",
        "time",
        where="Quantity > 0",
        item_fields=("Description", "UnitPrice"),
    ),
    "ml-latest-small": Log("ratings.csv.gz", "last", "movies.csv", where="rating >= 4"),
}
"""By the name of the folder that holds the files."""


def log_in(folder: Path) -> Log:
    """A folder of any other name holds `events.*`, and perhaps `items.*`."""
    items = min((it.name for it in folder.glob("items.*")), default=None)
    return LOGS.get(folder.name) or Log("events.*", None, items)
