"""The console, in a real browser against a real server. One browser and one server serve all."""

import json
import re
import socket
import subprocess
from datetime import UTC, datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlencode

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect

from shortlist import create_app
from shortlist_index.store.location import open_store
from shortlist_index.store.manifest import seal
from tests.browsers import alert, chromium, confirm, enter, go_to, press, watched_page
from tests.conftest import run_cli
from tests.servers import eventually, running, serving
from tests.shops import fan, import_release

pytestmark = pytest.mark.xdist_group("console")

KEY = "open-sesame"
VIEWS = ("Overview", "Try it", "Insights", "Experiments", "Releases")
MARKUP = "<img src=x onerror=alert(1)><b>Bold</b> & 'co'"
ODD_ID = "a/b?c#'$(echo d)"
ITEMS = [
    {
        "id": f"i{n}",
        "title": f"Lamp {n}",
        "room": ("hall", "study", "attic")[n % 3],
        "maker": "Glowmere",
        "finish": "brass",
        "plug": "round",
        "price": n,
        "tags": ["old", "tall"][: 1 + n % 2],
        "in_stock": n % 4 > 0,
        "added": datetime(2020, 1, 1, 12, tzinfo=UTC).replace(year=1980 + n),
    }
    for n in range(39)
]
ITEMS.insert(1, {"id": ODD_ID, "title": MARKUP, "price": 99})
EVENTS = [("ana", "i0"), ("bo", "i3"), ("bo", "i4")]
SCENARIO = """
[scenarios.cheap]
filter = { price = { "$lt" = 5 } }

[scenarios.three]
k = 3
pin = [{ id = "i30", position = 1 }]
"""
OWN_SOURCE = """
import shortlist


class Backwards(shortlist.Source):
    def propose(self, queries):
        return [query.best(range(40)) for query in queries]
"""
EXPERIMENT = """
[experiments.{}]
scenario = "cheap"
goal = "purchase"
variants.control = {{ share = 50 }}
variants.bold = {{ share = 50, diversity = 0.1 }}
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("console") / "home"
    for name, ndcg in (("v1", 0.232), ("v2", 0.235), ("broken", 0.1)):
        import_release(home, ITEMS, fan(40), EVENTS, "--name", name, "--no-promote")
        give_quality(home / "releases" / name, ndcg)
    (home / "releases" / "broken" / "vectors.npy").write_bytes(b"")
    (home / "shortlist.toml").write_text(SCENARIO)
    assert run_cli("releases", "promote", "v1", "--home", home).status == 0
    return home


def give_quality(folder, ndcg):
    about = json.loads((folder / "about.json").read_text())
    scores = {"recall_at_100": 0.5, "ndcg_at_10": ndcg, "popular_ndcg_at_10": 0.05}
    about["quality"] = {"split": "time", "cases": 1000, **scores}
    (folder / "about.json").write_text(json.dumps(about))
    (folder / "manifest.json").unlink()
    seal(folder, folder.name)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """The origin of a site that has /lamp.svg."""
    folder = tmp_path_factory.mktemp("pictures")
    (folder / "lamp.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7"/>'
    )
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        Thread(target=site.serve_forever).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def server(home, pictures):
    keys = {"SHORTLIST_ADMIN_KEY": KEY, "SHORTLIST_READ_KEY": "reader"}
    with serving(home, "--image-origin", pictures, **keys) as server:
        server.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def unlocked_page(browser, server, pictures):
    """Shared, since opening a page takes longer than most of these tests."""
    with watched_page(browser, server.url, pictures) as page:
        page.goto(f"{server.url}/#releases")
        enter(page, "Admin key", KEY)
        expect(page.get_by_role("heading", name="Releases")).to_be_visible()
        yield page


@pytest.fixture
def page(unlocked_page):
    size = unlocked_page.viewport_size
    yield unlocked_page
    unlocked_page.unroute_all(behavior="ignoreErrors")
    unlocked_page.set_viewport_size(size)


@pytest.fixture
def visit(page, server):
    def visit(view):
        """By way of another view, so that it is drawn anew and keeps nothing of the last test."""
        for address in ("releases" if view == "overview" else "overview", view):
            page.goto(f"{server.url}/#{address}")
            link = page.locator(f"nav [data-view={address.partition('?')[0]}]")
            expect(link).to_have_attribute("aria-current", "page")

    return visit


@pytest.fixture(scope="module")
def demo():
    with running("demo") as server:
        yield server


@pytest.fixture
def experiment(home, server, request):
    """A running experiment, named after the test."""
    path = home / "shortlist.toml"
    path.write_text(SCENARIO + EXPERIMENT.format(request.node.name[:64]))
    eventually(lambda: reports(server))
    yield
    path.write_text(SCENARIO)
    eventually(lambda: not reports(server))


@pytest.fixture
def own(home, server):
    """The names of some sources of the user's own, which are served and counted in the status."""
    names = ["ab", "ba", "p50", "a_source_with_a_longish_name"]  # The first two hash alike.
    tables = [f'[sources.{name}]\nclass = "backwards.py:Backwards"\n' for name in names]

    def proposing():
        return {*server.post("/v1/retrieve", json={"user": "ana"}).json()["items"][0]["sources"]}

    def counted():
        return {*server.get("/v1/status").json()["latency"]["sources"]}

    (home / "backwards.py").write_text(OWN_SOURCE)
    (home / "shortlist.toml").write_text(SCENARIO + "".join(tables))
    eventually(lambda: {*names} <= proposing() & counted())
    yield names
    (home / "shortlist.toml").write_text(SCENARIO)
    eventually(lambda: proposing().isdisjoint(names))


def reports(server):
    return server.get("/v1/experiments").json()["experiments"]


def expect_answers(page, server, **request):
    titles = {item["id"]: item["title"] for item in ITEMS}
    expected = [titles[item_id] for item_id in server.ids(**request)]
    expect(page.locator(".card .title")).to_have_text(expected)


def add_condition(page, field, operator):
    page.get_by_role("button", name="+ Add a").click()
    page.get_by_label("Field").last.select_option(field)
    page.get_by_label("Operator").last.select_option(label=operator)
    return page.get_by_label("Value").last


def post_events(server, user, items, kind):
    events = [{"user": user, "item": item, "type": kind} for item in items]
    assert server.post("/v1/events", json={"events": events}).is_success


def test_the_files_need_no_key_and_every_call_needs_the_admin_key(server):
    reader = {"Authorization": "Bearer reader"}
    for path in ("/", "/console/main.js"):
        response = server.get(path, headers={"Authorization": ""})
        assert response.status_code == 200
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert server.get("/console/..%2Fconfig.py").status_code == 404
    for path in ("server", "timeline", "choices", "items", "values", "history", "releases"):
        assert server.get(f"/v1/console/{path}", headers=reader).status_code == 403
    for path in ("preview", "releases/v2/promote", "releases/v1/rollback"):
        assert server.post(f"/v1/console/{path}", headers=reader).status_code == 403


def test_sample_traffic_outlasts_a_refusal_fills_the_overview_and_stops(page, visit, server):
    visit("overview")  # First in this file, since later tests leave traffic behind.
    expect(page.get_by_text("No answers in the last minute")).to_be_visible()
    page.route("**/v1/retrieve", lambda route: route.fulfill(status=503), times=1)
    press(page, "Send sample requests")
    expect(page.get_by_text(re.compile(r"^\d\d+ of 600 sent, 1 failed"))).to_be_visible()
    expect(page.get_by_role("progressbar")).to_be_visible()
    press(page, "Stop sending")
    expect(page.get_by_role("button", name="Send sample requests")).to_be_visible()
    expect(page.get_by_text("600 of 600")).to_have_count(0)

    chart = page.get_by_role("img", name="against a budget of 60,000 ms")
    expect(chart.locator("path[data-series=P99]")).to_have_attribute("d", re.compile(r"^M[\d.]+ 0"))
    expect(page.get_by_text("Within budget")).to_be_visible()
    expect(page.get_by_role("region", name="Time by stage")).to_contain_text("search")
    expect(page.get_by_text("No answers in the last minute")).to_be_hidden()

    def charted():
        return sum(second["count"] for second in server.get("/v1/console/timeline").json())

    eventually(lambda: charted() == server.get("/v1/status").json()["latency"]["count"])


def test_only_the_admin_key_unlocks_it_and_that_is_not_stored(page, visit):
    visit("overview")
    page.reload()
    expect(page.get_by_label("Admin key")).to_be_focused()
    enter(page, "Admin key", "wrong ключ")
    expect(page.get_by_role("alert")).to_have_text("The server does not know that key.")
    enter(page, "Admin key", "reader")
    expect(page.get_by_role("alert")).to_contain_text("that key is SHORTLIST_READ_KEY")
    enter(page, "Admin key", KEY)
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()


def test_a_title_that_is_markup_stays_text(page, visit):
    visit("try?user=ana")
    expect(page.locator(".card .title", has_text=MARKUP)).to_have_text(MARKUP)
    page.get_by_label("Item", exact=True).fill("<IMG bold")
    page.get_by_role("listbox").get_by_text(MARKUP).click()
    expect(page.locator(".tried .title")).to_have_text([MARKUP])
    expect(page.get_by_label("Item", exact=True)).to_have_value(MARKUP)
    expect(page.locator("main img, .title b")).to_have_count(0)
    assert page.evaluate("() => { try { document.body.innerHTML = 'x' } catch { return true } }")


def test_back_steps_through_requests_and_another_view_keeps_the_request(page, visit, server):
    visit("try")
    expect(page.get_by_label("User", exact=True)).to_have_value(re.compile("ana|bo"))
    enter(page, "User", "ana")
    expect_answers(page, server, user="ana")
    press(page, "Lamp 9")
    expect_answers(page, server, user="ana", history=["i9"])
    page.get_by_label("Scenario").select_option("cheap")
    expect_answers(page, server, user="ana", history=["i9"], scenario="cheap")
    go_to(page, "Releases")
    go_to(page, "Try it")
    expect_answers(page, server, user="ana", history=["i9"], scenario="cheap")
    for _ in range(3):
        page.go_back()
    expect(page.get_by_label("Scenario")).to_have_value("")
    expect_answers(page, server, user="ana", history=["i9"])
    page.reload()
    enter(page, "Admin key", KEY)
    press(page, "Remove Lamp 9")
    expect_answers(page, server, user="ana")


def test_a_card_gives_its_cause_in_words_and_parts_that_make_up_its_score(page, visit, server):
    request = {"history": ["i3"], "explain": True, "fields": ["title"]}
    items = server.post("/v1/retrieve", json=request).json()["items"]
    (parts,) = [item["parts"] for item in items if item["id"] == "i4"]
    visit("try?user=&history=i3")
    card = page.locator(".card[data-id=i4]")
    expect(card.locator(".reasons li", has_text="Lamp 3")).to_have_text(
        re.compile("^(Often chosen with|For those who like) Lamp 3$")
    )
    base, glossary = parts.pop("base"), page.get_by_role("region", name="What the scores mean")
    expect(card.locator(".legend li")).to_contain_text(
        [f"{abs(own):.2f}" for own in (*parts.values(), base)]
    )
    expect(glossary).to_contain_text(f"{abs(base):.2f}, the score of an average candidate")
    for name in parts:
        expect(glossary).to_contain_text(re.compile(rf"\({name}\): How"))


def test_each_intent_can_be_tried_and_a_click_follows_it(page, visit, server):
    post_events(server, "di", ["i7"], "purchase")
    visit("try?user=di")
    page.get_by_label("Intent").select_option("again")
    expect(page.locator(".card .title")).to_have_text(["Lamp 7"])
    expect(page.locator(".reasons")).to_have_text("The user has had it before")
    page.get_by_label("Intent").select_option("together")
    expect(page.get_by_text("This intent needs an item.")).to_be_visible()
    enter(page, "Item", "i20")
    expect_answers(page, server, user="di", intent="together", seed="i20")
    page.locator(".card .title").first.click()
    seeds = ["i20", *server.ids(user="di", intent="together", seed="i20", k=1)]
    expect_answers(page, server, user="di", intent="together", seed=seeds)
    expect(page.get_by_label("Item", exact=True)).to_have_value(re.compile("^Lamp 20, ."))


def test_a_search_shows_what_a_shopper_would_get(page, visit, server):
    visit("try?user=ana")
    enter(page, "Search", "lamps 12")
    expect_answers(page, server, user="ana", query="lamps 12")
    expect(page.locator(".card").first).to_contain_text(re.compile("^Lamp 12.*Matches the search"))
    enter(page, "Search", "sofa")
    expect(page.get_by_text("Try other words")).to_be_visible()


def test_a_double_click_adds_one_item_and_ranks_compare_within_one_user(page, visit, server):
    visit("try?user=ana")
    page.get_by_role("button", name="Lamp 9").hover()
    for count in (1, 2):  # The second click of a double one lands on the next answer's card.
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect_answers(page, server, user="ana", history=["i9"])
    assert page.url.endswith("#try?user=ana&history=i9")
    expect(page.locator(".card .badge").first).to_be_visible()
    enter(page, "User", "bo")
    expect_answers(page, server, user="bo")
    expect(page.locator(".card .badge")).to_have_count(0)


def test_a_slow_request_says_so_and_a_failed_one_offers_a_retry_in_sight(page, visit, server):
    page.set_viewport_size({"width": 800, "height": 500})
    visit("try?user=ana")
    expect_answers(page, server, user="ana")
    held, is_failing = [], True
    page.route("**/preview", lambda route: held.append(route) if is_failing else route.continue_())
    press(page, "Lamp 9")
    answers = page.get_by_role("region", name="Answers")
    expect(answers.get_by_text("Loading…")).to_be_in_viewport()

    def has_failed():
        while held:  # The page may have asked again.
            held.pop().fulfill(status=503, json={"detail": "Too busy."})
        return answers.get_by_role("alert").is_visible()

    eventually(has_failed)
    expect(answers.get_by_role("button", name="Try again")).to_be_in_viewport()
    is_failing = False
    press(page, "Try again")
    expect_answers(page, server, user="ana", history=["i9"])
    expect(answers.get_by_role("alert")).to_have_count(0)


def test_the_builder_offers_values_and_cards_show_what_was_filtered_on(page, visit, server):
    visit("try?user=ana")
    add_condition(page, "room", "is").focus()
    page.get_by_role("option", name="study 13 items").click()
    add_condition(page, "room", "is").fill("hall")
    add_condition(page, "price", "is at least").fill("20")
    add_condition(page, "tags", "has").fill("tall")
    add_condition(page, "added", "is before").fill("2018-01-01")
    add_condition(page, "in_stock", "is")
    built = {"room": {"$in": ["study", "hall"]}, "price": {"$gte": 20}, "tags": "tall"}
    built |= {"added": {"$lt": "2018-01-01"}, "in_stock": True}
    expect_answers(page, server, user="ana", filter=built)
    shown = ["room hall", "price 21", "tags old, tall", "added Jan", "in_stock true"]
    expect(page.locator(".card").first.locator(".decisive")).to_contain_text(shown)
    expect(page.locator(".rules")).to_contain_text("room is study or hall and price is at least 20")
    press(page, "Edit as JSON")
    assert json.loads(page.get_by_label("Filter as JSON").input_value()) == built


def test_the_builder_never_changes_what_a_filter_means(page, visit, server):
    plain = [
        {"room": {"$nin": ["hall", "attic"]}, "price": {"$gt": 3, "$lte": 30}},
        {"$and": [{"tags": "old"}, {"tags": {"$ne": "tall"}}, {"in_stock": False}]},
        {"room": {"$exists": False}},
        {"room": {"$in": ["hall", "attic"], "$ne": "hall"}, "price": {"$nin": [2, 5]}},
    ]
    beyond_it = [
        {"$and": [{"room": "hall"}, {"room": "attic"}]},
        {"$or": [{"price": 1}, {"room": "hall"}]},
        {"tags": {"$in": ["old", "tall"]}},
        {"room": {"$in": []}},
        {"price": {"$not": {"$lt": 4}}},
    ]
    visit("try")
    rebuilt = page.evaluate(
        """async ([filters, kinds]) => {
            const { toConditions, toFilter } = await import("./console/filters.js");
            const conditions = filters.map(filter => toConditions(filter, kinds));
            return conditions.map(lines => lines && toFilter(lines, kinds));
        }""",
        [plain + beyond_it, server.get("/v1/console/choices").json()["fields"]],
    )
    assert rebuilt[len(plain) :] == [None] * len(beyond_it)
    for given, built in zip(plain, rebuilt, strict=False):
        assert server.ids(k=40, filter=built) == server.ids(k=40, filter=given) != []


def test_a_request_that_gives_nothing_says_why(page, visit, server):
    visit("try?user=nobody")
    expect(page.get_by_text("An unknown user")).to_be_visible()
    press(page, "Edit as JSON")
    for text in ("room=hall", '{room: "hall"}', '"Hall"'):
        enter(page, "Filter as JSON", text)
        expect(alert(page, 'such as {"category": "shoes"}')).to_be_visible()
        expect(page.locator("pre")).to_be_empty()
    enter(page, "Filter as JSON", '{"<i>": 1}')
    expect(alert(page, "no field '<i>'")).to_be_visible()
    enter(page, "Filter as JSON", '{"price": -1}')
    expect(page.get_by_text("No item is eligible")).to_be_visible()
    expect(page.locator("main").get_by_role("alert")).to_have_count(0)
    enter(page, "Filter as JSON", '{"room": "Hall"}')
    expect(page.get_by_text("No item has the value “Hall” in room")).to_be_visible()
    press(page, "hall")
    expect_answers(page, server, user="nobody", filter={"room": "hall"})
    page.get_by_label("Item", exact=True).fill("sofa")
    expect(page.get_by_text("Nothing matches.")).to_be_visible()


def test_impressions_leave_the_history_in_view_and_all_of_it_can_be_opened(page, visit, server):
    post_events(server, "cy", [f"i{n}" for n in range(20)], "view")
    post_events(server, "cy", [f"i{n}" for n in range(27, 39)], "impression")
    visit("try?user=cy")
    titles = page.locator(".history .title")
    expect(titles).to_have_text([f"Lamp {n}" for n in range(19, 4, -1)])
    press(page, "Show earlier (5)")
    expect(titles).to_have_count(20)
    expect(
        page.get_by_text(re.compile("Not taken as an interest: 12 . impression"))
    ).to_be_visible()
    press(page, "Show these")
    expect(titles).to_have_count(32)


def test_pictures_load_only_from_the_origins_that_are_allowed(page, visit, server, pictures):
    elsewhere = pictures.replace("127.0.0.1", "localhost")
    origins = {"i2": pictures, "i3": elsewhere}
    items = [{"id": id, "fields": {"photo": f"{url}/lamp.svg"}} for id, url in origins.items()]
    assert server.put("/v1/items", json={"items": items}).is_success
    visit("try?user=ana")
    expect(page.locator(".card img")).to_have_js_property("naturalWidth", 7)
    expect(page.get_by_text(f"--image-origin {elsewhere}")).to_be_visible()
    assert f"img-src 'self' {pictures};" in server.get("/").headers["Content-Security-Policy"]
    server.put(
        "/v1/items", json={"items": [{"id": id, "fields": {"photo": None}} for id in origins]}
    )


@pytest.mark.parametrize("origin", ["*", "cdn.test", "https://a.test/x", "https://a.test; a *"])
def test_an_image_origin_that_is_no_origin_is_refused(cli, origin):
    result = cli("serve", "--image-origin", origin)
    assert (result.status, "must be a scheme and a host" in result.err) == (2, True)


def test_trying_a_user_writes_nothing_and_enrols_nobody(page, visit, server, experiment):
    before = server.get("/v1/status").json()["journal"]
    visit("try?user=ana&scenario=cheap")
    press(page, "Lamp 2")
    expect(page.get_by_text("tried, not saved")).to_be_visible()
    expect(page.locator(".facts")).to_contain_text(re.compile("control|bold"))
    assert server.get("/v1/status").json()["journal"] == before
    assert reports(server)[0]["users"] == 0


def test_the_keyboard_is_enough(page, visit, server):
    visit("try?user=")
    expect_answers(page, server)
    page.get_by_label("User", exact=True).focus()
    for key in ("Tab", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("lamp 20")
    expect(page.get_by_role("listbox").get_by_role("option").first).to_contain_text("Lamp 20")
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect_answers(page, server, seed="i20")
    page.get_by_role("button", name="Edit as JSON").focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect_answers(page, server, seed=server.ids(seed="i20", k=1))
    expect(page.locator(".card button").first).to_be_focused()


def test_a_copied_call_returns_the_items_of_the_preview(page, visit, server, monkeypatch):
    def copied(language):
        press(page, f"Copy as {language}")
        expect(page.get_by_text("Copied")).to_be_visible()
        text = page.evaluate("() => navigator.clipboard.readText()")
        assert KEY not in text
        return text

    monkeypatch.setenv("SHORTLIST_ADMIN_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    visit(f"try?{urlencode({'user': 'ana', 'history': ODD_ID, 'scenario': 'three'})}")
    expect(page.locator(".card")).to_have_count(3)
    expect(page.locator(".reasons").first).to_have_text("Pinned by the scenario")
    add_condition(page, "price", "is above").fill("20")  # With no Enter.
    curl, python, variables = copied("curl"), copied("Python"), {}
    expect(page.locator(".card .decisive")).to_have_count(3)
    shown = page.locator(".card .id").all_inner_texts()
    assert min(shown) > "i20"
    printed = subprocess.run(["sh", "-c", curl], capture_output=True).stdout
    assert [item["id"] for item in json.loads(printed)["items"]] == shown
    exec(python, variables)
    assert [item.id for item in variables["answer"].items] == shown


def test_each_own_source_has_a_label_and_a_colour_of_its_own(page, visit, own):
    def colours(marks):
        return marks.evaluate_all(
            """marks => Object.fromEntries(marks.map(mark => [mark.dataset.series,
                getComputedStyle(mark).fill]))"""
        )

    visit("overview")
    shares = page.get_by_role("region", name="Sources")
    expect(shares.locator("dt")).to_contain_text(sorted(own))
    in_shares = colours(shares.locator("rect[data-series]"))
    assert len({*in_shares.values()}) == len(in_shares) > len(own)

    visit("try?user=ana")
    card = page.locator(".card", has_text=own[-1]).first
    expect(card.locator(".legend li")).to_contain_text(own)
    expect(page.locator(".glossary")).to_contain_text(f"({own[-1]}): A source of your own.")
    in_card = colours(card.locator("rect[data-series]"))
    assert [in_card[name] for name in own] == [in_shares[name] for name in own]


def test_releases_show_their_margins_and_call_no_small_gap_a_difference(page, visit):
    visit("releases")
    ndcg = "[data-title^=NDCG]"
    close, far = (page.get_by_role("row", name=name).locator(ndcg) for name in ("v2", "broken"))
    expect(close).to_contain_text("0.2350.209 to 0.261No clear difference from live")
    expect(far).to_contain_text("Lower than live")


def test_promote_and_rollback_change_what_is_served_from_any_side(page, visit, server, home):
    visit("releases")
    confirm(page, "Promote v2", "Cancel")
    confirm(page, "Promote broken", "Promote")
    expect(alert(page, "Release broken is damaged")).to_be_visible()
    assert server.get("/v1/status").json()["release"] == "v1"
    assert run_cli("releases", "promote", "v2", "--home", home).status == 0
    expect(page.get_by_text("This server is serving v2.")).to_be_visible()
    expect(page.get_by_role("row", name="v2").locator(".badge")).to_have_text("live")
    assert server.post("/v1/console/releases/v0/rollback").status_code == 409
    confirm(page, "Roll back to v1", "Roll back")
    expect(page.get_by_text("This server is serving v1.")).to_be_visible()
    assert server.get("/v1/status").json()["release"] == "v1"


def test_an_open_answer_follows_the_live_release(page, visit, home):
    visit("try?user=ana")
    expect(page.locator(".facts")).to_contain_text("release v1")
    for release in ("v2", "v1"):
        open_store(home).promote(release)
        expect(page.locator(".facts")).to_contain_text(f"release {release}")


def test_every_view_says_why_a_release_or_the_settings_are_not_in_use(page, visit, home):
    visit("experiments")
    config, store = home / "shortlist.toml", open_store(home)
    config.write_text(
        SCENARIO + EXPERIMENT.format("a").replace("diversity = 0.1", 'release = "v9"')
    )
    expect(page.get_by_text("The settings in use have no experiment")).to_be_visible()
    for view in VIEWS:
        go_to(page, view)
        expect(alert(page, "There is no release named 'v9'")).to_be_visible()
    config.write_text(SCENARIO)
    store.promote("broken")
    expect(alert(page, "Release broken is live, but this server is serving v1.")).to_be_visible()
    store.rollback()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_release_that_the_config_does_not_suit_is_refused(server, home):
    import_release(
        home, [item["id"] for item in ITEMS], fan(40), (), "--name", "bare", "--no-promote"
    )
    response = server.post("/v1/console/releases/bare/promote")
    assert (response.status_code, "does not suit release bare" in response.text) == (409, True)


def test_with_no_experiment_it_shows_one_that_works(page, visit, server, home):
    visit("experiments")
    expect(page.get_by_text("No experiments yet")).to_be_visible()
    expect(page.locator(".empty")).to_contain_text(str(home / "shortlist.toml"))
    (home / "shortlist.toml").write_text(SCENARIO + page.locator("pre").inner_text())
    expect(page.get_by_role("heading", name="variety")).to_be_visible()
    expect(page.get_by_text("A click rate needs impressions.")).to_be_visible()
    (home / "shortlist.toml").write_text(SCENARIO)
    eventually(lambda: not reports(server))


def test_an_open_experiment_follows_its_users_to_a_finding(page, visit, server, experiment):
    def variant(user):
        answer = server.post("/v1/retrieve", json={"user": user, "scenario": "cheap"})
        return answer.json()["variant"]

    visit("experiments")
    row = page.get_by_role("row", name="bold")
    expect(row).to_contain_text("0 users")
    users = [*map(str, range(60))]
    buyers = [user for user in users if variant(user) == "bold"]
    doers = {"impression": users * 2, "click": users + buyers[2:], "purchase": buyers[1:]}
    events = [{"user": user, "item": "i30", "type": kind} for kind in doers for user in doers[kind]]
    server.post("/v1/events", json={"events": events})
    expect(row.locator(".badge")).to_have_text("better")
    expect(row).to_contain_text(f"{1 - 1 / len(buyers):.2%}")
    expect(row.locator("[data-title^=Click]")).to_contain_text(f"+{50 - 100 / len(buyers):.2f}")
    expect(page.get_by_text("A click rate needs impressions.")).to_have_count(0)
    change = row.locator("[data-title^=Conversion]")
    zero, low = (change.locator(selector).get_attribute("x1") for selector in (".mark", ".range"))
    assert float(zero.rstrip("%")) < float(low.rstrip("%"))


def test_insights_show_each_scenario_by_day(page, visit, server):
    visit("insights?days=7")
    for scenario, user, value in (
        ("cheap", "dee", 4.5),
        ("three", "eve", 1200),
        ("three", "fay", 30),
    ):
        answer = server.post("/v1/retrieve", json={"user": user, "scenario": scenario}).json()
        event = {"user": user, "item": "i2", "request_id": answer["request_id"]}
        kinds = [{"type": "impression"}] * 4 + [{"type": "click"}]
        kinds.append({"type": "purchase", "value": value})
        server.post("/v1/events", json={"events": [event | kind for kind in kinds]})
    page.get_by_label("Period").select_option("30")
    row = page.get_by_role("region", name="By scenario").get_by_role("row", name="three")
    expect(row.get_by_role("cell")).to_have_text(
        ["three", "8", "2", "25%", "2", "0.00", "1,230.00"]
    )
    expect(page.locator(".daily text")).to_contain_text(["0", "500", "1K", "1.5K", "Today"])
    page.get_by_label("Measure").select_option("clicks")
    page.get_by_text("Each day's figures").click()
    days = page.get_by_role("region", name="Clicks by day").locator("[data-title=three]")
    expect(days).to_have_count(30)
    assert sum(map(int, days.all_inner_texts())) == 2
    page.go_back()
    expect(page.get_by_role("region", name="Attributed value by day")).to_be_visible()


def test_every_view_fits_a_phone_and_follows_the_scheme(page, visit, experiment):
    page.set_viewport_size({"width": 340, "height": 640})
    visit("try?user=ana")
    page.evaluate("() => scrollTo(0, 0)")
    expect(page.locator(".card .title").first).to_be_in_viewport(ratio=1)
    for view in VIEWS:
        go_to(page, view)
        expect(page.locator(".live").first).to_have_attribute("aria-busy", "false")
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 340, view
    for scheme, colour in (("dark", "rgb(17, 19, 20)"), ("light", "rgb(246, 246, 243)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_the_demo_has_labelled_figures_and_its_examples_can_be_edited(browser, demo):
    with watched_page(browser, demo.url, "data:") as page:
        page.goto(f"{demo.url}/#insights")
        expect(page.get_by_text("Generated data")).to_be_visible()
        expect(page.get_by_role("region", name="By scenario")).to_contain_text("product-page")
        go_to(page, "Experiments")
        expect(page.get_by_role("region", name="generated-traffic")).to_contain_text("Value per")

        page.get_by_role("link", name="API reference").click()
        call = page.locator(".opblock-post:has([data-path='/v1/events'])")
        call.locator(".opblock-summary-control").dispatch_event("click")
        box = call.locator("textarea.body-param__text")
        expect(box).to_have_value(re.compile('"u1"'))
        with page.expect_response("**/v1/events") as sent:
            call.locator(".execute").dispatch_event("click")
        edited = demo.post("/v1/events", json=json.loads(box.input_value().replace("u1", "u2")))
        assert sent.value.json() == edited.json() == {"accepted": 1, "duplicates": 0}


def test_the_examples_of_the_api_reference_work_on_the_demo_in_any_order(demo):
    def examples(operation, place):
        """Swagger UI would make up a value for a required parameter that has no example."""
        return {
            parameter["name"]: parameter.get("example")
            or next(iter(parameter["examples"].values()))["value"]
            for parameter in operation.get("parameters", [])
            if parameter["in"] == place and (parameter.get("required") or "example" in parameter)
        }

    paths = demo.get("/openapi.json").json()["paths"]
    calls = [(method, path) for path in paths for method in paths[path]]
    for method, path in [*reversed(calls), *calls]:
        operation = paths[path][method]
        body = operation.get("requestBody")
        response = demo.request(
            method,
            path.format(**examples(operation, "path")),
            params=examples(operation, "query"),
            json=body and body["content"]["application/json"]["example"],
        )
        assert response.is_success, (method, path, response.text)


def test_it_works_under_the_prefix_of_a_mounted_app(browser, home, monkeypatch, request):
    monkeypatch.setenv("SHORTLIST_ADMIN_KEY", KEY)
    backend, recs = FastAPI(), create_app(home)
    backend.mount("/recs", recs)
    host = uvicorn.Server(uvicorn.Config(backend, log_config=None))
    listener = socket.create_server(("127.0.0.1", 0))
    thread = Thread(target=host.run, args=([listener],))
    thread.start()

    @request.addfinalizer
    def stop():
        host.should_exit = True
        thread.join()
        recs.close()

    url = f"http://127.0.0.1:{listener.getsockname()[1]}/recs"
    with watched_page(browser, url) as page:
        page.goto(f"{url}#try")
        enter(page, "Admin key", KEY)
        expect(page.locator(".card")).to_have_count(10)
        expect(page.locator("pre")).to_contain_text(f"{url}/v1/retrieve")
