"""`make storefront`: starts the demo with new secrets, and the shop's backend beside it."""

import argparse
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn

from examples.storefront.backend import create_shop
from shortlist.demo.shop import write_shop


@contextmanager
def demo(*options: str) -> Iterator[str]:
    """Run `shortlist demo` on a free port, and give its URL."""
    command = [sys.executable, "-m", "shortlist", "demo", "--port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            urls = [word for word in process.stdout.readline().split() if "://" in word]
            if not urls:
                sys.exit("The demo did not start. Its own message is above.")
            yield urls[0].removesuffix("/")
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the demo.")
    parser.add_argument("--port", type=int, default=8000, help="Of the shop. 0 takes any.")
    arguments, demo_options = parser.parse_known_args()
    for name in ("SHORTLIST_TOKEN_SECRET", "SHORTLIST_EVENTS_KEY", "SHORTLIST_ADMIN_KEY"):
        os.environ[name] = secrets.token_hex(32)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the demo is stopped too.

    listener = socket.create_server(("127.0.0.1", arguments.port))
    shop_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with demo("--allow-origin", shop_url, *demo_options) as url, TemporaryDirectory() as folder:
        write_shop(Path(folder))
        shop = create_shop(url, Path(folder, "items.csv"))
        print(f"Shop at {shop_url}. Ctrl-C stops it.")
        print(f"See what you bought under Insights, in the console at {url}/")
        print(f"The console's key is {os.environ['SHORTLIST_ADMIN_KEY']}", flush=True)
        uvicorn.Server(uvicorn.Config(shop, log_level="warning")).run([listener])


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
