"""What the tests of storage share."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.cluster.service import free_port

SHORT = {"env": "CartPole-v1", "stop": {"steps": 3000}}
FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"


@contextmanager
def s3_server(monkeypatch):
    """A local S3 server. Its `uri` makes URIs in a bucket there."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Running on" in line for line in server.stderr)
            subprocess.Popen(["cat"], stdin=server.stderr, stdout=subprocess.DEVNULL)
            options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1&allow_bucket_creation=true"
            yield SimpleNamespace(
                process=server, url=f"http://127.0.0.1:{port}", uri=lambda path: f"s3://bucket/{path}?{options}"
            )
        finally:
            server.kill()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
