"""schemathesis sends a real server what the OpenAPI document describes, and near misses of it."""

import os
import subprocess
import sys
from pathlib import Path

from tests.servers import demo_home, serving

EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "15")
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"


def test_no_generated_request_gets_a_5xx_or_an_undocumented_answer(tmp_path):
    with serving(demo_home(tmp_path)) as server:
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
            *("--seed=0", f"--max-examples={EXAMPLES}", "--phases=examples,coverage,fuzzing"),
            *(f"--checks={CHECKS},response_schema_conformance", "--generation-database=none"),
            "--suppress-health-check=all",
        ]
        environment = os.environ | {"NO_PROXY": "127.0.0.1"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout
        assert server.get("/v1/status").json()["latency"]["count"] > 0
