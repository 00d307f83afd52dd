"""Release 1 (commit e602606), as users still run it: its function, its SDK and a database that it wrote.

`source.zip` is `git archive --format=zip -9 e602606 sdk ingest_fn`. tests/upgrade/record_release.py wrote
the other files.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from contextlib import contextmanager
from functools import cache

from support import ROOT
from support.deployment import ADMIN, Deployment
from support.supabase import find_free_port, is_serving, run_process

RELEASE_DIRECTORY = ROOT / "tests" / "upgrade" / "release_1"
DUMP_PATH = RELEASE_DIRECTORY / "database.sql.gz"
EXPORT_PATH = RELEASE_DIRECTORY / "export.jsonl.gz"
CREDENTIALS_PATH = RELEASE_DIRECTORY / "credentials.json"
LAST_RELEASED_MIGRATION = "20270102000006"


@cache
def _extract_source():
    directory = tempfile.TemporaryDirectory()
    with zipfile.ZipFile(RELEASE_DIRECTORY / "source.zip") as archive:
        archive.extractall(directory.name)
    return directory


def _build_environment(variables):
    """PYTHONPATH takes precedence over the editable install of the checkout."""
    source = _extract_source().name
    return os.environ | {"PYTHONPATH": f"{source}/sdk{os.pathsep}{source}/ingest_fn"} | variables


@contextmanager
def start_released_function(database_url):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "uvicorn", "aether_ingest.hosted:app", f"--port={port}"]
    variables = {
        "AETHER_DATABASE_URL": database_url,
        "AETHER_ADMIN_PASSWORD": ADMIN[1],
        "AETHER_UI_URL": "https://aether.example",
        "AETHER_ALLOW_PRIVATE_WEBHOOKS": "true",
    }
    with run_process(
        [*command, "--log-level=warning"], lambda: is_serving(url), env=_build_environment(variables)
    ):
        deployment = Deployment(url, database_url, db=None)
        with deployment.admin:
            yield deployment


def run_released_sdk(source, **variables):
    """Runs `source` with the released `aether` imported, and returns its standard output."""
    prelude = f"import aether\nassert aether.__file__.startswith({_extract_source().name!r})\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(source)]
    result = subprocess.run(command, env=_build_environment(variables), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def restore_released_database(server, database):
    """Loads the dump as `postgres`, and returns the database's URL."""
    url = server.get_url(database)
    command = [server.programs / "psql", "-qX1", "--set=ON_ERROR_STOP=1", f"--output={os.devnull}", url]
    subprocess.run(command, input=gzip.decompress(DUMP_PATH.read_bytes()), check=True)
    return url


def read_exported_records():
    return [json.loads(line) for line in gzip.decompress(EXPORT_PATH.read_bytes()).splitlines()]
