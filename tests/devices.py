"""The backends that GPU code is tested on: a real GPU where there is one, and NumPy in fp16."""

import functools
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from shortlist_index.errors import DeviceError
from shortlist_index.search.backend import HOST, open_gpu


def pretend_gpu():
    return replace(HOST, name="numpy-fp16", precision=np.float16, scores_at_once=1 << 14)


@functools.cache
def real_gpu():
    try:
        return open_gpu()
    except DeviceError as error:
        pytest.skip(f"No GPU: {error}")


BACKENDS = [
    pytest.param(pretend_gpu, id="numpy"),
    pytest.param(real_gpu, id="cuda", marks=pytest.mark.gpu),
]


def with_room_for(backend, vectors, bytes_a_value):
    room = 24 * backend.scores_at_once + bytes_a_value * vectors.size
    return replace(backend, free_bytes=lambda: room)


if __name__ == "__main__":  # `serve`, with the pretend GPU.
    from shortlist.server.supervisor import serve
    from shortlist.server.worker import Settings

    settings = Settings(Path(sys.argv[1]), "127.0.0.1", 0, 2, 1000, pretend_gpu, needs_gpu=True)
    serve(settings, functools.partial(print, flush=True))
