"""The `serve` and `demo` commands."""

import os
import shutil
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import Annotated, Literal

from typer import Option

from shortlist.api.schema import DEFAULT_BUDGET_MS
from shortlist.cli.groups import span_option
from shortlist.cli.options import DEFAULT_HOME, Home, UnusedHome
from shortlist_index.times import SECOND, now

Port = Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")]

Budget = Annotated[float, Option(min=0.01, help="What p99 is held to.")]

AllowOrigin = Annotated[
    list[str] | None, Option(metavar="URL", help="A site whose pages may call the API (CORS).")
]

_DEMO_HOME = Path(__file__).parents[1] / "demo" / "home"
_DEMO_ADVICE = """\
The demo shop's console is at {url}/ for your browser.
The shop is generated, and so is the traffic behind its insights and its experiment.

Or ask what u1, a runner, would like:

  curl '{url}/v1/retrieve?user=u1&k=5&fields=title,price'

u2 bakes. {url}/docs describes every call. Ctrl-C stops the server."""


def serve(
    host: Annotated[str, Option(help="Beyond loopback, set SHORTLIST_ADMIN_KEY.")] = "127.0.0.1",
    port: Port = 8080,
    workers: Annotated[int | None, Option(min=1, help="By default, one for each core.")] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="`auto` takes a GPU if it can use one.")
    ] = "auto",
    budget_ms: Budget = DEFAULT_BUDGET_MS,
    log_requests: Annotated[
        bool, Option("--log-requests", help="Log a line for each request, and not only faults.")
    ] = False,
    retrain_every: Annotated[
        str | None, Option(metavar="SPAN", help="Rebuild from what was written, such as every 6h.")
    ] = None,
    empty: Annotated[
        bool, Option("--empty", help="If there is no release yet, start with nothing, for writes.")
    ] = False,
    allow_origin: AllowOrigin = None,
    image_origin: Annotated[
        list[str] | None,
        Option(metavar="URL", help="A site that the console may load items' pictures from."),
    ] = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Serve the live release over HTTP, and follow it as it changes."""
    from shortlist.server import supervisor
    from shortlist.server.origins import ALLOWED_ORIGINS, IMAGE_ORIGINS, set_origins
    from shortlist.server.supervisor import usable_cores
    from shortlist.server.worker import Settings
    from shortlist_index.search.gpu import may_have_gpu, open_gpu
    from shortlist_index.store.location import open_store

    set_origins(ALLOWED_ORIGINS, allow_origin)
    set_origins(IMAGE_ORIGINS, image_origin)
    settings = Settings(
        home, host, port, workers or usable_cores(), budget_ms, logs_requests=log_requests
    )
    if period := span_option("--retrain-every", retrain_every):
        settings = replace(settings, retrain_seconds=period / SECOND)
    if (empty or period) and not open_store(home).promoted():
        from shortlist.build.pipeline import publish_empty

        publish_empty(home)
    if device == "cuda" or (device == "auto" and may_have_gpu()):
        settings = replace(settings, open_gpu=open_gpu, needs_gpu=device == "cuda")
    supervisor.serve(settings, lambda url: print(f"Serving {home} at {url}", flush=True))


def demo(
    port: Port = 8080,
    budget_ms: Budget = DEFAULT_BUDGET_MS,
    write_data: Annotated[
        Path | None, Option(metavar="DIR", help="Write the shop's CSV files, to try `train` on.")
    ] = None,
    allow_origin: AllowOrigin = None,
    _: UnusedHome = None,
) -> None:
    """Serve a small built-in shop, and print a request to try."""
    if write_data:
        from shortlist.demo.shop import write_shop

        write_shop(write_data)
        print(f"Try: shortlist train {write_data}/events.csv --items {write_data}/items.csv")
        return

    from shortlist.server import console_settings, supervisor
    from shortlist.server.origins import ALLOWED_ORIGINS, set_origins
    from shortlist.server.worker import Settings

    set_origins(ALLOWED_ORIGINS, allow_origin)
    for name in ("SHORTLIST_JOURNAL", "SHORTLIST_RELEASES"):  # The shop is no part of a cluster.
        os.environ.pop(name, None)
    os.environ[console_settings.LABEL] = "Generated data"
    # Its libraries load while the worker starts, so the traffic adds little to the wait.
    Thread(target=import_module, args=["shortlist.demo.traffic"], daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        home = shutil.copytree(_DEMO_HOME, Path(scratch, "home"))
        shutil.copy(_DEMO_HOME.with_name("shortlist.toml"), home)

        def on_ready(url: str) -> None:
            from shortlist.demo.traffic import write_traffic

            write_traffic(home, now())
            print(_DEMO_ADVICE.format(url=url), flush=True)

        supervisor.serve(Settings(home, "127.0.0.1", port, 1, budget_ms), on_ready)
