import subprocess
import sys

import pytest
import trustme

from cachelayer_conformance.races import PATIENCE
from tests.support.servers import RedisServer, free_port


@pytest.fixture
def tls_redis(cleanup, tmp_path):
    authority, port, ca, pem = trustme.CA(), free_port(), tmp_path / "ca.pem", tmp_path / "cert.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-ca-cert-file", ca
    server = cleanup.enter_context(RedisServer("--tls-port", port, *files))
    server.url = f"rediss://127.0.0.1:{port}?ssl_certfile={pem}&ssl_ca_certs={ca}"
    return server


@pytest.fixture
def run_program(tmp_path):
    """Run a program that must end well, and log nothing."""

    def run_program(text, *arguments):
        (program := tmp_path / "program.py").write_text(text)
        command = [sys.executable, "-W", "ignore", program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, check=False)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr

    return run_program
