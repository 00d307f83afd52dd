"""A real S3 server on a loopback port: MinIO, which `make tools` installs."""

import subprocess
from compression import zstd
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from obstore.store import S3Store

from support.deployment import wait_until
from support.supabase import find_free_port

MINIO = Path(__file__).parents[2] / ".tools/minio/bin/minio"
BUCKET, REGION = "aether-test", "us-east-1"
ACCESS_KEY_ID, SECRET_ACCESS_KEY = "test-access-key", "test-secret-key"


class S3Server:
    def __init__(self, url):
        self.url = url
        self.store = S3Store(
            BUCKET,
            endpoint=url,
            region=REGION,
            access_key_id=ACCESS_KEY_ID,
            secret_access_key=SECRET_ACCESS_KEY,
            client_options={"allow_http": True},
        )

    def get_settings(self, prefix="runs"):
        return {
            "archive_url": f"s3://{BUCKET}/{prefix}",
            "archive_endpoint_url": self.url,
            "archive_region": REGION,
            "archive_access_key_id": ACCESS_KEY_ID,
            "archive_secret_access_key": SECRET_ACCESS_KEY,
        }

    def read_objects(self, prefix):
        keys = [item["path"] for item in self.store.list(prefix).collect()]
        return {key: bytes(self.store.get(key).bytes()) for key in keys}

    def read_lines(self, prefix):
        """What an engine that reads the bucket sees."""
        return [
            line
            for content in self.read_objects(prefix).values()
            for line in zstd.decompress(content).splitlines()
        ]


def _is_ready(url):
    try:
        return httpx.get(f"{url}/minio/health/cluster", verify=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def start_s3_server(directory):
    if not MINIO.exists():
        pytest.skip("MinIO is not installed; run `make tools`")
    (directory / "data" / BUCKET).mkdir(parents=True)
    address = f"127.0.0.1:{find_free_port()}"
    environment = {
        "HOME": str(directory),
        "MINIO_ROOT_USER": ACCESS_KEY_ID,
        "MINIO_ROOT_PASSWORD": SECRET_ACCESS_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = [MINIO, "server", "--quiet", "--address", address, directory / "data"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: _is_ready(f"http://{address}"))
            yield S3Server(f"http://{address}")
        finally:
            process.kill()
