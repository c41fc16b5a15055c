"""A backend that mounts Shortlist, in a fresh process. It prints what it saw, as JSON."""

import gc
import json
import logging
import os
import resource
import signal
import sys

from fastapi import FastAPI
from fastapi.testclient import TestClient


def settings():
    return {
        "environment": dict(os.environ),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "logging": (logging.root.level, [*logging.root.handlers], logging.root.manager.disable),
        "signals": {number: signal.getsignal(number) for number in signal.Signals},
        "switching": sys.getswitchinterval(),
        "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "openmp": faiss.omp_get_max_threads(),
    }


def retrieve_status():
    return TestClient(backend).get("/recs/v1/retrieve?seed=7&k=2").status_code


def in_a_fork(check):
    if not (child := os.fork()):
        os._exit(not check())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def refuses_clearly():
    try:
        recs.engine.retrieve()
    except shortlist.ShortlistError as error:
        return "forked" in str(error) and retrieve_status() == 503


if __name__ == "__main__":
    import faiss

    before = settings()
    import shortlist
    from shortlist.api.request_ids import new_request_id

    backend, recs = FastAPI(), shortlist.create_app(sys.argv[1])
    backend.mount("/recs", recs)
    prefix = new_request_id().partition(".")[0]
    serves = in_a_fork(lambda: retrieve_status() == 200 and not new_request_id().startswith(prefix))
    seen = {"serves_in_a_fork": serves, "status": retrieve_status()}
    seen["search"] = recs.engine.retrieve(seed="7", explain=True).explain.search.name
    seen["changed"] = [name for name, value in settings().items() if value != before[name]]
    seen["refuses_a_late_fork"] = in_a_fork(refuses_clearly)
    print(json.dumps(seen))
