"""Runs the `bash` blocks of the manual against the demo. Blocks marked `sh` install or serve."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import running

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(script, folder):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "capture_output": True}
    result = subprocess.run(["bash", "-ec", script], text=True, **options)
    assert result.returncode == 0, (script, result.stdout, result.stderr)
    return result.stdout


def requests_of(page):
    return [block for block in blocks(page, "bash") if block.startswith("curl")]


@pytest.mark.parametrize("page", [*[*filter(requests_of, PAGES)]], ids=lambda page: page.name)
def test_the_requests_in_a_page_succeed(page, tmp_path):
    with running("demo") as server:
        for block in requests_of(page):
            script = block.replace("http://127.0.0.1:8080", server.url)
            script = script.replace("curl ", "curl --noproxy '*' --fail-with-body ")
            run(script, tmp_path)


@pytest.mark.long
def test_the_quick_start_goes_from_files_to_answers(tmp_path):
    page = ROOT / "docs" / "quickstart.md"
    commands = [block for block in blocks(page, "bash") if block not in requests_of(page)]
    assert "running" in run("".join(commands), tmp_path).rpartition("score")[2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_in_a_page_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors_of(linked)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
