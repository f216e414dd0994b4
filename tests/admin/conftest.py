import json
from types import SimpleNamespace

import pytest

from cachelayer.admin.cli import main


@pytest.fixture
def command(capsys, namespace):
    def command(url, *arguments, as_json=True):
        capsys.readouterr()
        code = main(["--url", url, "--namespace", namespace, *arguments, *["--json"] * as_json])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, **json.loads(out) if as_json else {})

    return command
