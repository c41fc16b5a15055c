"""The example storefront, started as `make storefront` starts it, in Chromium."""

import re

import psutil
import pytest
from playwright.sync_api import expect

from shortlist import Client
from tests.browsers import chromium, enter, press, watched_page
from tests.servers import eventually, has_ended, running
from tests.typescript import installed


@pytest.fixture
def shop():
    installed("dist/index.js")
    with running(module="examples.storefront") as shop:
        yield shop


def cards(page, heading):
    return page.get_by_role("region", name=heading).get_by_role("link")


def test_a_purchase_in_the_shop_is_attributed_to_the_search_that_led_to_it(shop):
    url, key = (shop.process.stdout.readline().split()[-1] for _ in range(2))
    with (
        Client(url, key) as admin,
        chromium() as browser,
        watched_page(browser, shop.url, url) as page,
    ):

        def figures(name):
            return next((one for one in admin.insights(2).scenarios if one.scenario == name), None)

        page.goto(shop.url)
        for heading in ("For you", "Small gifts", "New in"):
            expect(cards(page, heading)).to_have_count(6)
        assert len({*page.locator(".card .title").all_inner_texts()}) == 18
        eventually(lambda: figures("small-gifts"))  # Its impressions, which no click has sent.

        enter(page, "Search", "<qqq>")
        expect(page.get_by_role("region", name="<qqq>")).to_contain_text("Nothing matches")
        enter(page, "Search", "runing shoes")
        expect(cards(page, "Results")).to_have_count(12)
        press(page, "Show more")
        expect(cards(page, "Results")).to_have_count(24)
        links = [card.get_attribute("href") for card in cards(page, "Results").all()]
        product = shop.get(f"/products/{links[0].rpartition('=')[2]}").json()
        assert len({*links}) == 24 and "running shoes" in product["title"]

        cards(page, "Results").first.click()
        expect(page.get_by_role("heading", level=1)).to_have_text(product["title"])
        expect(cards(page, "More from")).to_contain_text([product["brand"]] * 6)
        for _ in range(2):
            press(page, "Add to cart")
        page.get_by_role("link", name="Cart (2)").click()
        expect(cards(page, "Goes well with")).to_have_count(6)
        press(page, "Check out")
        expect(page.get_by_role("main")).to_contain_text(f"${2 * product['price']:,.2f}")

        eventually(lambda: figures("search") and figures("search").conversions)
        search = figures("search")
        assert (search.clicks, search.conversions) == (1, 1) and 1 <= search.impressions <= 24
        assert search.value == pytest.approx(2 * product["price"])

        # With Shortlist away, the shop goes on selling.
        (demo,) = psutil.Process(shop.process.pid).children()
        demo.terminate()
        eventually(lambda: has_ended(demo))
        page.goto(shop.url)
        cards(page, "Staff picks").first.click()
        expect(page).to_have_url(re.compile("product=sku-0001"))
        assert shop.post("/orders", json={"items": ["sku-0001"]}).status_code == 200
