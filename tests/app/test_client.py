"""What the clients do when the connection to the server fails."""

import asyncio
import json
import socket

import httpx
import pytest

from shortlist import AsyncClient, Client, InputError, ShortlistError, UnavailableError

DONE = httpx.Response(200, json={"accepted": 2})
EVENTS = [{"user": "u", "item": "a"}, {"user": "u", "item": "a", "id": 0}]


def busy(seconds):
    problem = {"title": "Busy", "status": 503, "detail": "Too busy."}
    return httpx.Response(503, headers={"Retry-After": seconds}, json=problem)


class Line:
    """Replies from a script, and notes what was sent and how long the client paused."""

    def __init__(self, kind):
        self.kind, self.sent, self.pauses = kind, [], []

    def post(self, *replies, **options):
        def reply(request):
            self.sent.append(json.loads(request.content)["events"])
            if isinstance(outcome := replies[len(self.sent) - 1], Exception):
                raise outcome
            return httpx.Response(
                outcome.status_code, headers=outcome.headers, content=outcome.content
            )

        result = self.kind(transport=httpx.MockTransport(reply), **options).add_events(EVENTS)
        return asyncio.run(result) if self.kind is AsyncClient else result


@pytest.fixture(params=[Client, AsyncClient])
def line(request, monkeypatch):
    line = Line(request.param)

    class Waiting:
        sleep = line.pauses.append

    class Awaiting:
        async def sleep(seconds):  # noqa: N805
            line.pauses.append(seconds)

    monkeypatch.setattr("shortlist.client.time", Waiting)
    monkeypatch.setattr("shortlist.client.asyncio", Awaiting)
    return line


def test_a_retry_waits_for_retry_after_and_sends_the_same_event_ids(line):
    assert line.post(busy("3"), httpx.ReadError("The reply was lost."), DONE).accepted == 2
    assert line.sent[0] == line.sent[1] == line.sent[2]
    assert line.sent[0][0]["id"] and line.sent[0][1]["id"] == 0 and "id" not in EVENTS[0]
    assert 3 < line.pauses[0] < 3.1 and line.pauses[1] < 0.2


def test_two_calls_are_two_events(line):
    line.post(DONE), line.post(DONE, DONE)
    assert line.sent[0][0]["id"] != line.sent[1][0]["id"]


def test_retries_end(line):
    with pytest.raises(UnavailableError, match="Too busy") as raised:
        line.post(*[busy("0")] * 9, retries=3)
    assert (len(line.sent), raised.value.status) == (4, 503)


def test_no_pause_outlasts_the_timeout(line):
    with pytest.raises(UnavailableError):
        line.post(busy("1"), DONE, timeout=0.5)
    assert line.pauses == []


@pytest.mark.parametrize(
    ("status", "kind"),
    [(413, InputError), (404, ShortlistError), (500, ShortlistError), (200, ShortlistError)],
)
def test_a_foreign_page_is_an_error_and_is_not_retried(line, status, kind):
    with pytest.raises(ShortlistError, match="Shortlist") as raised:
        line.post(httpx.Response(status, text="<html>"), DONE)
    assert type(raised.value) is kind and len(line.sent) == 1


def test_a_server_that_is_silent_or_absent_is_unavailable():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        client = Client(f"http://me:secret@127.0.0.1:{port.getsockname()[1]}", timeout=0.2)
        with pytest.raises(UnavailableError, match="ConnectError") as raised:
            client.retrieve()
        assert "secret" not in raised.value.detail and raised.value.status is None
        port.listen()
        with pytest.raises(UnavailableError, match="ReadTimeout"):
            client.retrieve()


def test_a_url_needs_its_scheme():
    with pytest.raises(InputError, match="http://"):
        Client("localhost:8080")
