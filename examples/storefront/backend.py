"""A shop's backend. It signs tokens and records orders, and the browser asks Shortlist for rows.

It needs SHORTLIST_TOKEN_SECRET and SHORTLIST_EVENTS_KEY, with the same values as the server.
"""

import csv
import hashlib
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import jwt
from fastapi import BackgroundTasks, Cookie, Depends, FastAPI, HTTPException, Response
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from shortlist import AsyncClient, ShortlistError
from shortlist.arguments import Event

logger = logging.getLogger("storefront")

SITE = Path(__file__).with_name("site")
CLIENT = Path(__file__).parents[2] / "clients" / "typescript" / "dist"
TOKEN_SECONDS = 900
STAFF_PICKS = ["sku-0001", "sku-0002", "sku-0003", "sku-0004", "sku-0005", "sku-0006"]


class Product(BaseModel):
    """A line of the shop's own catalogue."""

    id: str = Field(validation_alias="item_id")
    title: str
    brand: str
    category: str
    price: float
    in_stock: bool


class Session(BaseModel):
    """What a page needs in order to call Shortlist."""

    url: str
    user: str
    token: str


class Order(BaseModel):
    """The items of a cart. One that is bought twice is listed twice."""

    items: list[str] = Field(min_length=1, max_length=100)


class Receipt(BaseModel):
    """The answer to an order."""

    order: str
    total: float


def visitor(response: Response, session: Annotated[str | None, Cookie()] = None) -> str:
    """The user's id. It is a hash of the cookie, so nobody can choose to be another user."""
    if session is None:
        session = secrets.token_urlsafe()
        response.set_cookie("session", session, httponly=True, samesite="strict")
    return f"visitor-{hashlib.sha256(session.encode()).hexdigest()[:32]}"


Visitor = Annotated[str, Depends(visitor)]


def create_shop(shortlist_url: str, catalogue: Path) -> FastAPI:
    secret = os.environ["SHORTLIST_TOKEN_SECRET"]
    shortlist = AsyncClient(shortlist_url, os.environ["SHORTLIST_EVENTS_KEY"])
    with catalogue.open(encoding="utf-8", newline="") as file:
        products = {line["item_id"]: Product.model_validate(line) for line in csv.DictReader(file)}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with shortlist:
            yield

    shop = FastAPI(lifespan=lifespan, openapi_url=None)

    @shop.post("/session")
    def session(user: Visitor) -> Session:
        claims = {"sub": user, "exp": int(time.time()) + TOKEN_SECONDS}
        return Session(url=shortlist_url, user=user, token=jwt.encode(claims, secret, "HS256"))

    @shop.get("/products/{item}")
    def product(item: str) -> Product:
        if item not in products:
            raise HTTPException(404, "There is no such product.")
        return products[item]

    @shop.get("/picks")
    def picks() -> list[Product]:
        """What a page shows when Shortlist does not answer."""
        return [*map(product, STAFF_PICKS)]

    @shop.post("/orders")
    def place(order: Order, user: Visitor, later: BackgroundTasks) -> Receipt:
        """A token cannot record a purchase. The backend does, at its own prices."""
        order_id = secrets.token_hex(6)
        values = {item: count * product(item).price for item, count in Counter(order.items).items()}
        purchases = [
            Event(user=user, item=item, type="purchase", value=value, id=order_id)
            for item, value in values.items()
        ]
        later.add_task(report, purchases)
        return Receipt(order=order_id, total=round(sum(values.values()), 2))

    async def report(events: list[Event]) -> None:
        try:
            await shortlist.add_events(events)
        except ShortlistError as error:
            logger.warning("%d events were not reported: %s", len(events), error)

    shop.mount("/shortlist-client", StaticFiles(directory=CLIENT))
    shop.mount("/", StaticFiles(directory=SITE, html=True))
    return shop
