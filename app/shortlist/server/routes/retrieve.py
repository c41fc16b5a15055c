"""The routes /v1/retrieve and /v1/page. They bypass FastAPI, whose routing outlasts the search.

The fast path calls `submit` directly. A mounted app, and any unusual request, use plain ASGI.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter

from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from shortlist.api.errors import OverloadError
from shortlist.api.page import PageRequest
from shortlist.api.schema import Request
from shortlist.engine import Engine, Job
from shortlist.engine.executor import Done
from shortlist.retrieval.pipeline import Stopwatch
from shortlist.server.batcher import COSTLY_PAGE_WORK, COSTLY_WORK, Batcher, Reply, work_of
from shortlist.server.bodies import (
    NO_STORE,
    check_no_body,
    read_body,
    request_from_body,
    request_from_query,
)
from shortlist.server.metrics import Telemetry
from shortlist.server.token_policy import TokenPolicy
from shortlist.server.tokens import TOKEN_USER
from shortlist_index.errors import InputError

PATH, PAGE_PATH = PATHS = "/v1/retrieve", "/v1/page"
ARRIVED = "shortlist.arrived"
"""The key of the ASGI scope under which our protocol records when a request arrived."""
PREVIEW = (b"shortlist-preview", b"true")
"""The header of a request whose answer no user will see, such as a load test's."""

_JSON = (b"content-type", b"application/json")
CHEAP_BYTES = 32_000
_CHEAP_KEYS, _CHEAP_PAGE_KEYS = 48, 128
_MAX_COSTLY_WAITING = 16
_page_from_body = partial(request_from_body, kind=PageRequest)


class Retriever:
    """The handler of retrieve and page requests.

    Cheap requests go to the batcher. Costly ones take the slow path, one at a time, on a thread.
    """

    def __init__(self, engine: Engine, telemetry: Telemetry, policy: TokenPolicy) -> None:
        self._engine, self._telemetry, self._policy = engine, telemetry, policy
        self.batcher = Batcher(engine, telemetry)
        self._thread = ThreadPoolExecutor(1)
        self._costly_waiting = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = scope.get(ARRIVED) or perf_counter()
        is_page = scope["path"].endswith(PAGE_PATH)
        methods = ("POST",) if is_page else ("GET", "POST")
        if scope["method"] not in methods:
            detail = f"Use {' or '.join(reversed(methods))}."
            raise HTTPException(405, detail, {"Allow": ", ".join(methods)})
        is_post = scope["method"] == "POST"
        if is_post and scope["query_string"]:
            raise InputError("A POST takes its fields in the body, not in the query string.")
        if not is_post:
            await check_no_body(scope, receive)
        text = await read_body(scope, receive) if is_post else scope["query_string"]
        if self.batcher.sheds(arrived):
            raise OverloadError
        is_preview = PREVIEW in scope["headers"]
        replies = asyncio.Queue[bytes | Exception]()
        self.submit(
            replies.put_nowait, text, is_post, arrived, is_preview, is_page, scope[TOKEN_USER]
        )
        if isinstance(body := await replies.get(), Exception):
            raise body
        headers = [_JSON, NO_STORE, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def submit(
        self,
        reply: Reply,
        text: bytes,
        is_body: bool,
        arrived: float,
        is_preview: bool,
        is_page: bool = False,
        token_user: str | None = None,
    ) -> None:
        """Start on a request, given as a JSON body or else as a query string.

        It raises if the request is refused at once, and then `reply` is not called.
        """
        parse: Callable[[bytes], Request]
        parse = _page_from_body if is_page else request_from_body if is_body else request_from_query
        if token_user is not None:
            self._policy.admit(token_user, len(text), is_preview)
            parse = partial(self._policy.parse_request, parse, token_user)
        # Each key of a filter may be a pass over the catalogue.
        keys = text.count(b":") + (0 if is_body else text.upper().count(b"%3A"))
        if len(text) > CHEAP_BYTES or keys > (_CHEAP_PAGE_KEYS if is_page else _CHEAP_KEYS):
            self._submit_slowly(lambda: Job(parse(text), arrived, is_preview=is_preview), reply)
            return
        work = work_of(request := parse(text), self._engine.view.config)
        if work > (COSTLY_PAGE_WORK if is_page else COSTLY_WORK):
            self._submit_slowly(partial(Job, request, arrived, is_preview=is_preview), reply)
        else:
            job = Job(request, arrived, may_degrade=True, is_preview=is_preview)
            self.batcher.submit(job, work, reply)

    def _submit_slowly(self, make_job: Callable[[], Job], reply: Reply) -> None:
        if self._costly_waiting >= _MAX_COSTLY_WAITING:
            self._telemetry.count("shed")
            raise OverloadError

        def run() -> tuple[Done, Stopwatch]:
            job, stopwatch = make_job(), Stopwatch()
            return self._engine.answer_slowly(job, stopwatch), stopwatch

        def finish(future: asyncio.Future[tuple[Done, Stopwatch]]) -> None:
            self._costly_waiting -= 1
            try:
                answered, stopwatch = future.result()
            except Exception as error:
                reply(error)
            else:
                reply(answered.body)
                self._telemetry.record(answered.answers, stopwatch.seconds)

        asyncio.wrap_future(self._thread.submit(run)).add_done_callback(finish)
        self._costly_waiting += 1
