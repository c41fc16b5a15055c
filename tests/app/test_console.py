"""The console, in a real browser against a real server. One browser and one server serve all."""

import json
import re
import socket
import subprocess
from threading import Thread

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect

from shortlist import create_app
from tests.browsers import chromium, watched_page
from tests.servers import eventually, serving
from tests.shops import fan, import_release

pytestmark = pytest.mark.xdist_group("console")

KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>Bold</b> & 'co'"
ODD_ID = "a/b?c#'$(echo d)"
ITEMS = [{"id": f"i{n}", "title": f"Lamp {n}", "price": n} for n in range(39)]
ITEMS.insert(1, {"id": ODD_ID, "title": MARKUP, "price": 99})
SCENARIO = '[scenarios.cheap]\nfilter = { price = { "$lt" = 5 } }\n'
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
    import_release(home, ITEMS, fan(40), [("ana", "i0")], "--name", "v1")
    for name in ("v2", "broken"):
        import_release(home, ITEMS, fan(40), [("ana", "i0")], "--name", name, "--no-promote")
    (home / "releases" / "broken" / "vectors.npy").write_bytes(b"")
    (home / "shortlist.toml").write_text(SCENARIO)
    return home


@pytest.fixture(scope="module")
def server(home):
    with serving(home, SHORTLIST_ADMIN_KEY=KEY, SHORTLIST_READ_KEY="reader") as server:
        server.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture
def page(browser, server):
    with watched_page(browser, server.url) as page:
        yield page


@pytest.fixture
def visit(page, server):
    def visit(view):
        page.goto(f"{server.url}/#{view}")
        enter(page, "Admin key", KEY)

    return visit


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


def enter(page, label, text):
    page.get_by_label(label).fill(text)
    page.keyboard.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def expect_answers(page, server, **request):
    titles = {item["id"]: item["title"] for item in ITEMS}
    expected = [titles[item_id] for item_id in server.ids(k=12, **request)]
    expect(page.locator(".card .title")).to_have_text(expected)


def test_the_files_need_no_key_and_every_call_needs_the_admin_key(server):
    reader = {"Authorization": "Bearer reader"}
    for path in ("/", "/console/main.js"):
        response = server.get(path, headers={"Authorization": ""})
        assert response.status_code == 200
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert server.get("/console/..%2Fconfig.py").status_code == 404
    for path in ("timeline", "choices", "items?text=a", "releases"):
        assert server.get(f"/v1/console/{path}", headers=reader).status_code == 403
    for path in ("preview", "releases/v2/promote", "releases/v1/rollback"):
        assert server.post(f"/v1/console/{path}", headers=reader).status_code == 403


def test_the_overview_is_empty_until_there_is_traffic(page, visit, server):
    visit("overview")  # First in this file, since later tests leave traffic behind.
    expect(page.get_by_text("No answers in the last minute")).to_be_visible()
    press(page, "Send sample requests")
    chart = page.get_by_role("img", name="against a budget of 60,000 ms")
    expect(chart.locator("path[data-series=P99]")).to_have_attribute("d", re.compile(r"^M[\d.]+ 0"))
    expect(page.get_by_text("Within budget")).to_be_visible()
    expect(page.get_by_role("region", name="Time by stage")).to_contain_text("search")
    expect(page.get_by_text("No answers in the last minute")).to_be_hidden()

    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("These figures are the last")
    page.get_by_role("link", name="Releases").click()
    expect(page.get_by_role("heading", name="This view did not load")).to_be_visible()
    page.context.set_offline(False)
    press(page, "Try again")
    expect(page.get_by_role("row", name="v1")).to_be_visible()

    def charted():
        return sum(second["count"] for second in server.get("/v1/console/timeline").json())

    eventually(lambda: charted() == server.get("/v1/status").json()["latency"]["count"])


def test_only_the_admin_key_unlocks_it_and_that_is_not_stored(page, server):
    page.goto(server.url)
    expect(page.get_by_label("Admin key")).to_be_focused()
    enter(page, "Admin key", "wrong ключ")
    expect(page.get_by_role("alert")).to_have_text("The server does not know that key.")
    enter(page, "Admin key", "reader")
    expect(page.get_by_role("alert")).to_contain_text("that key is SHORTLIST_READ_KEY")
    enter(page, "Admin key", KEY)
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    page.reload()
    expect(page.get_by_label("Admin key")).to_be_visible()


def test_a_title_that_is_markup_stays_text(page, visit):
    visit("try?user=ana")
    expect(page.locator(".card .title").first).to_have_text(MARKUP)
    page.get_by_label("Similar to").fill("<IMG bold")
    page.locator(".results").get_by_text(MARKUP).click()
    expect(page.locator(".history .title")).to_have_text([MARKUP])
    expect(page.locator("main img, .title b")).to_have_count(0)
    assert page.evaluate("() => { try { document.body.innerHTML = 'x' } catch { return true } }")


def test_trying_things_shows_what_retrieve_gives(page, visit, server):
    visit("try")
    expect(page.get_by_label("User")).to_have_value("ana")
    expect(page.locator(".history .title")).to_have_text(["Lamp 0"])
    press(page, "Lamp 9")
    expect_answers(page, server, user="ana", history=["i9"])
    expect(page.locator(".card .badge").first).to_be_visible()
    press(page, "Remove Lamp 9")
    page.get_by_label("Scenario").select_option("cheap")
    enter(page, "Filter", '{"price": {"$gt": 2}}')
    expect_answers(page, server, user="ana", scenario="cheap", filter={"price": {"$gt": 2}})
    page.reload()
    enter(page, "Admin key", KEY)
    expect(page.locator(".card")).to_have_count(2)


def test_a_request_that_gives_nothing_says_why(page, visit):
    visit("try?user=nobody")
    expect(page.get_by_text("An unknown user")).to_be_visible()
    for text, message in (("{", "not valid JSON"), ('{"<i>": 1}', "no field '<i>'")):
        enter(page, "Filter", text)
        expect(page.get_by_role("alert")).to_contain_text(message)
    enter(page, "Filter", '{"price": -1}')
    expect(page.get_by_text("No item is eligible")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_label("Similar to").fill("lamp 1")
    press(page, "More…")
    expect(page.locator(".results")).to_contain_text("Lamp 31")
    page.get_by_label("Similar to").fill("sofa")
    expect(page.get_by_text("No item matches.")).to_be_visible()


def test_trying_a_user_writes_nothing_and_enrols_nobody(page, visit, server, experiment):
    before = server.get("/v1/status").json()["journal"]
    visit("try?user=ana&scenario=cheap")
    press(page, "Lamp 2")
    expect(page.get_by_text("tried, not saved")).to_be_visible()
    expect(page.locator(".facts")).to_contain_text(re.compile("control|bold"))
    assert server.get("/v1/status").json()["journal"] == before
    assert reports(server)[0]["users"] == 0


def test_the_keyboard_is_enough(page, visit, server):
    visit("overview")
    page.get_by_role("link", name="Overview").focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_label("User")).to_be_visible()
    for _ in range(6):
        page.keyboard.press("Tab")
    page.keyboard.type("lamp 20")
    expect(page.locator(".results button")).to_have_count(1)
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect_answers(page, server, seed="i20")
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect_answers(page, server, seed="i20", history=server.ids(seed="i20", k=1))
    expect(page.locator(".card button").first).to_be_focused()


def test_a_copied_request_runs_and_gives_the_same_answers(page, visit, server, monkeypatch):
    def copied(language):
        press(page, f"Copy as {language}")
        expect(page.get_by_text("Copied")).to_be_visible()
        text = page.evaluate("() => navigator.clipboard.readText()")
        assert KEY not in text
        return text

    request = {"user": "ana", "history": [ODD_ID], "filter": {"price": {"$exists": True}}}
    visit("try?user=ana")
    press(page, MARKUP)
    enter(page, "Filter", json.dumps(request["filter"]))
    expect(page.locator("pre")).to_contain_text("$exists")
    expected, variables = server.ids(k=12, **request), {}
    monkeypatch.setenv("SHORTLIST_ADMIN_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    printed = subprocess.run(["sh", "-c", copied("curl")], capture_output=True).stdout
    assert [item["id"] for item in json.loads(printed)["items"]] == expected
    exec(copied("Python"), variables)
    assert [item.id for item in variables["answer"].items] == expected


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

    page.get_by_role("link", name="Try it").click()
    card = page.locator(".card", has_text=own[-1]).first
    expect(card.locator(".legend li")).to_contain_text(own)
    expect(card.locator(".sources")).to_contain_text(", ".join(own))
    in_card = colours(card.locator("rect[data-series]"))
    assert [in_card[name] for name in own] == [in_shares[name] for name in own]


def test_promote_and_rollback_change_what_is_served(page, visit, server):
    def confirm(button, action):
        press(page, button)
        page.get_by_role("dialog").get_by_role("button", name=action).click()

    visit("releases")
    confirm("Promote v2", "Cancel")
    confirm("Promote broken", "Promote")
    expect(page.get_by_role("alert")).to_contain_text("Release broken is damaged")
    assert server.get("/v1/status").json()["release"] == "v1"
    confirm("Promote v2", "Promote")
    expect(page.get_by_role("status")).to_have_text("This server is serving v2.")
    expect(page.get_by_role("row", name="v2")).to_contain_text("live")
    assert server.post("/v1/console/releases/v0/rollback").status_code == 409
    confirm("Roll back to v1", "Roll back")
    expect(page.get_by_role("row", name="v1")).to_contain_text("live")
    assert server.get("/v1/status").json()["release"] == "v1"


def test_a_release_that_the_config_does_not_suit_is_refused(server, home):
    import_release(
        home, [item["id"] for item in ITEMS], fan(40), (), "--name", "bare", "--no-promote"
    )
    response = server.post("/v1/console/releases/bare/promote")
    assert (response.status_code, "does not suit release bare" in response.text) == (409, True)


def test_with_no_experiment_it_shows_one_that_works(page, visit, server, home):
    visit("experiments")
    expect(page.get_by_text("No experiments yet")).to_be_visible()
    (home / "shortlist.toml").write_text(SCENARIO + page.locator("pre").inner_text())
    eventually(lambda: reports(server))
    (home / "shortlist.toml").write_text(SCENARIO)
    eventually(lambda: not reports(server))


def test_a_better_variant_is_drawn_clear_of_zero(page, visit, server, experiment):
    def variant(user):
        return server.post("/v1/retrieve", json={"user": user, "scenario": "cheap"}).json()[
            "variant"
        ]

    buyers = [user for user in map(str, range(60)) if variant(user) == "bold"]
    events = [{"user": user, "item": "i30", "type": "purchase"} for user in buyers[1:]]
    server.post("/v1/events", json={"events": events})
    visit("experiments")
    row = page.get_by_role("row", name="bold")
    expect(row.locator(".badge")).to_have_text("better")
    expect(row).to_contain_text(f"{1 - 1 / len(buyers):.2%}")
    change = row.locator("[data-title^=Change]")
    zero, low = (change.locator(selector).get_attribute("x1") for selector in (".mark", ".range"))
    assert float(zero.rstrip("%")) < float(low.rstrip("%"))


def test_every_view_fits_a_phone_and_follows_the_scheme(page, visit, experiment):
    page.set_viewport_size({"width": 340, "height": 700})
    visit("overview")
    for name in ("Overview", "Try it", "Releases", "Experiments"):
        page.get_by_role("link", name=name).click()
        expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 340, name
    for scheme, colour in (("dark", "rgb(17, 19, 20)"), ("light", "rgb(246, 246, 243)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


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
        expect(page.locator(".card")).to_have_count(12)
        expect(page.locator("pre")).to_contain_text(f"{url}/v1/retrieve")
