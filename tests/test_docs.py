"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import Listener

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
STARTS = [page for page in PAGES if page.name.startswith("start-")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_of([page for page in PAGES if page not in STARTS and blocks(page, "python")])
def test_examples_run(page, server, tmp_path):
    """A page's examples run in order, as one program, against a real Redis."""
    program = tmp_path / "example.py"
    examples = "\n".join(blocks(page, "python"))
    program.write_text(examples.replace("127.0.0.1:6379", f"127.0.0.1:{server.port}"))
    environment = {**os.environ, "CACHELAYER_URL": server.url}
    command = [sys.executable, "-W", "ignore:This process", program]  # Newer Pythons warn of the fork.
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


@each_of(STARTS)
def test_a_start_works_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    _install, *set_up, serve = blocks(page, "sh")
    for commands in set_up:
        subprocess.run(["sh", "-ec", commands], check=True)
    for code in blocks(page, "python"):
        file = Path(code.splitlines()[0].removeprefix("# "))
        file.write_text(file.read_text() + code if file.name == "settings.py" else code)
    steps = re.findall(r"^\$ (.*)\n((?:.+\n)+)", "\n".join(blocks(page, "console")), re.M)
    assert len(steps) == 4

    # Django's reloader serves from a child process, which would outlive the test.
    serve = serve.replace("runserver", "runserver --noreload")
    with Listener(*serve.replace("8000", "{port}").split()) as app:
        for command, shown in steps:
            command = shlex.split(command.replace("8000", str(app.port)))
            printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            assert set(shown.lower().splitlines()) <= set(printed.lower().splitlines()), printed


@each_of(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
