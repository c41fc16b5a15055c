"""The console tells the truth while its server hangs, restarts, or swaps one worker at a time."""

import signal
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.browsers import alert, chromium, confirm, enter, go_to, watched_page
from tests.servers import serving
from tests.services import nginx
from tests.shops import fan, import_release

pytestmark = pytest.mark.xdist_group("console")

# Once v2 is live, a worker cannot finish loading it while there is a file with its process id.
SLOW_SOURCE = """
import os, pathlib, time
import shortlist


class Slow(shortlist.Source):
    def __init__(self, home):
        hold, pointer = pathlib.Path(home, str(os.getpid())), pathlib.Path(home, "releases/_live")
        while hold.exists() and pointer.read_text().startswith("v2"):
            time.sleep(0.02)

    def propose(self, queries):
        return [query.best([1]) for query in queries]
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "home"
    for options in (["--name", "v1"], ["--name", "v2", "--no-promote"]):
        import_release(home, [*"abc"], fan(3), (), *options)
    return home


def test_it_warns_while_the_server_hangs_or_is_gone_and_then_recovers(browser, home):
    with ExitStack() as stack:
        first = stack.enter_context(serving(home, SHORTLIST_ADMIN_KEY="old"))
        page = stack.enter_context(watched_page(browser, first.url))
        first.post("/v1/retrieve", json={}, headers={"Authorization": "Bearer old"})
        page.goto(first.url)
        enter(page, "Admin key", "old")
        expect(page.get_by_text("Within budget")).to_be_visible()

        (worker,) = first.workers()
        worker.send_signal(signal.SIGSTOP)
        try:
            expect(alert(page, "The server is not answering.")).to_be_visible()
            expect(page.get_by_text("Within budget")).to_be_hidden()
        finally:
            worker.send_signal(signal.SIGCONT)
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.locator(".stale")).to_have_count(0)

        first.process.terminate()
        first.process.wait()
        for view in ("Try it", "Experiments", "Releases"):
            go_to(page, view)
            expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
        port = first.url.rpartition(":")[2]
        stack.enter_context(serving(home, "--port", port, SHORTLIST_ADMIN_KEY="new"))
        expect(alert(page, "no longer accepts your key")).to_be_visible()
        enter(page, "Admin key", "new")
        expect(page.get_by_text("This server is serving v1.")).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)


def test_behind_nginx_a_promotion_is_confirmed_once_both_workers_serve_it(browser, home, tmp_path):
    (home / "slow.py").write_text(SLOW_SOURCE)
    source = f'[sources.slow]\nclass = "slow.py:Slow"\noptions.home = "{home}"\n'
    (home / "shortlist.toml").write_text(source)
    with ExitStack() as stack:
        server = stack.enter_context(serving(home, workers=2, SHORTLIST_ADMIN_KEY="key"))
        proxy = stack.enter_context(nginx(tmp_path, [server.url.rpartition(":")[2]] * 3))
        page = stack.enter_context(watched_page(browser, str(proxy.base_url)))
        page.goto(f"{proxy.base_url}/#releases")
        enter(page, "Admin key", "key")
        expect(page.get_by_text("All 2 workers of this server are serving v1.")).to_be_visible()

        (hold := home / str(server.workers()[0].pid)).touch()
        stack.callback(hold.unlink, missing_ok=True)
        confirm(page, "Promote v2", "Promote")
        for release in ("v1", "v2"):
            expect(page.locator(".banner")).to_contain_text(f"1 of 2 workers is serving {release}")
        expect(page.get_by_text("All 2 workers")).to_have_count(0)
        hold.unlink()
        expect(page.get_by_text("All 2 workers of this server are serving v2.")).to_be_visible()
        for worker in server.connections():
            status = worker.get("/v1/status", headers={"Authorization": "Bearer key"})
            assert status.json()["release"] == "v2"
        expect(page.locator(".banner")).to_be_empty()
