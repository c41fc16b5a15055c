"""A shop's backend that recommends with Shortlist, and goes on selling without it.

shortlist demo                                      # in one terminal
uvicorn examples.shop:create_shop --factory         # in another
curl 'http://127.0.0.1:8000/home?user=u1'
"""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import BackgroundTasks, FastAPI
from pydantic import BaseModel

from shortlist import AsyncClient, ShortlistError
from shortlist.arguments import Event

logger = logging.getLogger("shop")

STAFF_PICKS = ["sku-0001", "sku-0002", "sku-0003", "sku-0004", "sku-0005"]
SHELF_SIZE = 4


class Shelf(BaseModel):
    """The items that a page shows."""

    items: list[str]
    request_id: str | None = None
    """The page sends it back with a click, which ties the click to what was shown."""


class Click(BaseModel):
    """What a page reports when one of a shelf's items is clicked."""

    user: str  # A real shop takes this from its session, here and in the routes.
    item: str
    position: int | None = None
    request_id: str | None = None


def create_shop(url: str = "http://127.0.0.1:8080", patience_seconds: float = 0.15) -> FastAPI:
    # A page cannot wait, so it asks once. Reports go out after the page has, and can be retried.
    asking = AsyncClient(url, os.getenv("SHORTLIST_READ_KEY"), timeout=patience_seconds, retries=0)
    reporting = AsyncClient(url, os.getenv("SHORTLIST_EVENTS_KEY"))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with asking, reporting:
            yield

    shop = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)

    async def report(events: list[Event]) -> None:
        try:
            await reporting.add_events(events)
        except ShortlistError as error:
            logger.warning("%d events were not reported: %s", len(events), error)

    async def shelf(user: str, on_screen: str | None, later: BackgroundTasks) -> Shelf:
        try:
            answer = await asking.retrieve(
                user=user, seed=on_screen, k=SHELF_SIZE, filter={"in_stock": True}
            )
        except ShortlistError as error:
            logger.warning("Showing the staff's picks: %s", error)
            return Shelf(
                items=[item_id for item_id in STAFF_PICKS if item_id != on_screen][:SHELF_SIZE]
            )
        impressions = [
            Event(
                user=user,
                item=item.id,
                type="impression",
                position=position,
                request_id=answer.request_id,
                propensity=item.propensity,
            )
            for position, item in enumerate(answer.items, 1)
        ]
        later.add_task(report, impressions)
        return Shelf(items=[item.id for item in answer.items], request_id=answer.request_id)

    @shop.get("/home")
    async def home(user: str, later: BackgroundTasks) -> Shelf:
        return await shelf(user, None, later)

    @shop.get("/products/{item}/related")
    async def related(item: str, user: str, later: BackgroundTasks) -> Shelf:
        return await shelf(user, item, later)

    @shop.post("/clicks", status_code=204)
    async def clicked(click: Click, later: BackgroundTasks) -> None:
        event = Event(
            user=click.user,
            item=click.item,
            type="click",
            position=click.position,
            request_id=click.request_id,
        )
        later.add_task(report, [event])

    return shop
