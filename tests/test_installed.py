"""The package as users get it: from a wheel, outside the checkout."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.servers import free_port

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Builds the source distribution, and the wheel from that, and installs it in a new environment."""
    home = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "build", "--outdir", home, ROOT], check=True, capture_output=True)
    (wheel,) = home.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "env/bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", wheel], check=True, capture_output=True)
    return home


def demo(installed, *arguments):
    command = [installed / "env/bin/cachelayer", "demo", *arguments]
    return subprocess.run(command, cwd=installed, capture_output=True, text=True, check=False)


def test_the_wheel_holds_the_packages_and_nothing_else(installed):
    with zipfile.ZipFile(next(installed.glob("*.whl"))) as wheel:
        names = wheel.namelist()
    packages = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert packages == {"cachelayer", "cachelayer_memory", "cachelayer_redis"}
    assert all(f"{package}/py.typed" in names for package in packages)


def test_the_demo(installed, url):
    done = demo(installed, *([] if url.startswith("memory") else ["--url", url]))
    assert (done.returncode, done.stderr) == (0, "")
    loads_and_versions = re.findall(r"(\d+) +[\d.]+ +[\d.]+ +(\d+)$", done.stdout, re.MULTILINE)
    assert loads_and_versions == [("200", "1"), ("1", "1"), ("0", "1"), ("1", "2")]


def test_the_demo_says_when_its_server_is_missing(installed):
    done = demo(installed, "--url", f"redis://:s3cr@127.0.0.1:{(port := free_port())}")
    assert done.returncode == 1
    assert f"redis://127.0.0.1:{port}" in done.stderr
    assert "s3cr" not in done.stderr and "Traceback" not in done.stderr
