"""The TypeScript client, as a user gets it: packed, installed, compiled strictly, and run."""

import json
import os
import shutil

import httpx
import jwt
import pytest

from tests.servers import running
from tests.test_docs import ROOT, blocks
from tests.typescript import CLIENT, TYPES, installed, run, types_of

SECRET, KEY = "s" * 32, "admin-key"
pytestmark = pytest.mark.xdist_group("typescript")


@pytest.fixture(scope="module")
def server():
    with running("demo", SHORTLIST_TOKEN_SECRET=SECRET, SHORTLIST_ADMIN_KEY=KEY) as server:
        yield server


def test_the_types_are_those_of_the_openapi_document(server):
    types = types_of(httpx.get(f"{server.url}/openapi.json", trust_env=False).json())
    assert types == TYPES.read_text(), "The API has changed. Run `make client-types`."
    bodies = types.partition("export interface components")[2].partition("export type $defs")[0]
    assert "filter?:" in bodies and "Record<string, never>" not in bodies


def test_the_package_installs_and_its_tests_and_its_manual_compile_and_pass(server, tmp_path):
    source, project = tmp_path / "source", tmp_path / "project"
    shutil.copytree(CLIENT, source, ignore=shutil.ignore_patterns("node_modules", "dist", "*.tgz"))
    (source / "node_modules").symlink_to(installed("node_modules"))
    package = run("npm", "pack", "--silent", folder=source).strip()

    shutil.copytree(CLIENT / "test", project)
    (project / "package.json").write_text('{"type": "module"}')
    run("npm", "install", "--offline", "--no-audit", source / package, folder=project)
    assert [*json.loads((project / "package-lock.json").read_text())["packages"]] == [
        "",
        "node_modules/shortlist-client",
    ]
    pages = {"manual": ROOT / "docs/typescript.md", "readme": CLIENT / "README.md"}
    scripts = {name: "".join(blocks(page, "ts")) for name, page in pages.items()}
    scripts["manual"] += 'await showShelf("ana", async () => process.env.ANAS_TOKEN ?? "");'
    for name, script in scripts.items():
        (project / f"{name}.ts").write_text(script.replace("http://127.0.0.1:8080", server.url))
    options = "--strict --module nodenext --target es2022 --skipDefaultLibCheck --types node"
    compiler = installed("node_modules/.bin/tsc"), "--typeRoots", installed("node_modules/@types")
    run(*compiler, *options.split(), *project.glob("*.ts"), folder=project)

    environment = os.environ | {
        "SHORTLIST_URL": server.url,
        "SHORTLIST_ADMIN_KEY": KEY,
        "ANAS_TOKEN": jwt.encode({"sub": "ana", "exp": 4_000_000_000}, SECRET),
        "EXPIRED_TOKEN": jwt.encode({"sub": "ana", "exp": 1}, SECRET),
    }
    for script in ("retries.test.js", "server.test.js", "readme.js"):
        run("node", script, folder=project, env=environment)
    assert "422 In `filter`" in run("node", "manual.js", folder=project, env=environment)
