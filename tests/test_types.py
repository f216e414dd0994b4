"""Type checkers accept the typical uses, and refuse the mistakes among them."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROGRAM = ROOT / "tests/data/typical_uses.py"


def check(*command):
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_mypy():
    check("mypy", "--strict", "--follow-imports=silent", PROGRAM)


def test_pyright(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it asks PyPI for its latest version.
    settings = {"extraPaths": [str(ROOT)], "reportUnnecessaryTypeIgnoreComment": "error"}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    check("pyright", "--project", tmp_path, "--pythonpath", sys.executable, PROGRAM)
