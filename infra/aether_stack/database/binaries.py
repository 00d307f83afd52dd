"""Find Postgres server binaries, or install them from conda-forge."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import platformdirs
lazy import rattler

from aether_stack.database.watchdog import lock_path
from aether_stack.errors import StackError

MIN_MAJOR_VERSION = 15
DEFAULT_MAJOR_VERSION = 17
# Debian, Red Hat, Homebrew and Postgres.app do not put the server on PATH.
BIN_DIRECTORY_PATTERNS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql@*/bin",
    "usr/local/opt/postgresql@*/bin",
    "Applications/Postgres.app/Contents/Versions/*/bin",
)


def find_binaries(major_version: int | None, user_options: dict[str, Any]) -> Path:
    """Return the `bin` directory of `major_version`, or of the newest version if it is None.

    `user_options` are the `subprocess` arguments that select the OS user who must be able to run the server.
    """
    directories = {_get_major_version(path, user_options): path for path in _list_bin_directories()}
    selected_version = major_version or max(directories, default=0)
    if selected_version >= MIN_MAJOR_VERSION and selected_version in directories:
        return directories[selected_version]
    return _install_postgres(major_version or DEFAULT_MAJOR_VERSION)


def _list_bin_directories() -> Iterator[Path]:
    for pattern in BIN_DIRECTORY_PATTERNS:
        yield from Path("/").glob(pattern)
    if executable := shutil.which("postgres"):
        yield Path(executable).resolve().parent


def _get_major_version(bin_directory: Path, user_options: dict[str, Any]) -> int:
    """Return the major version of the server in `bin_directory`, or 0 if it cannot be run."""
    command = [str(bin_directory / "postgres"), "--version"]
    try:
        result = subprocess.run(command, capture_output=True, cwd="/", **user_options)
    except OSError:
        return 0
    match = re.search(rb"\(PostgreSQL\) (\d+)", result.stdout)
    return int(match[1]) if match else 0


def _install_postgres(major_version: int) -> Path:
    # The server's OS user cannot read root's user cache.
    is_root = os.geteuid() == 0
    cache = platformdirs.site_cache_path("aether") if is_root else platformdirs.user_cache_path("aether")
    prefix = cache / f"postgresql-{major_version}"
    download_directory = cache / "downloads"
    completion_marker = prefix / ".complete"
    cache.mkdir(parents=True, exist_ok=True)
    with lock_path(cache):
        if not completion_marker.exists():
            print(f"Installing PostgreSQL {major_version} from conda-forge into {prefix}", file=sys.stderr)
            try:
                # Use a separate thread, because the caller's may already run an event loop.
                with ThreadPoolExecutor(1) as executor:
                    installation = _install_conda_package(major_version, prefix, download_directory)
                    executor.submit(asyncio.run, installation).result()
            except Exception as error:
                raise StackError(
                    f"could not install PostgreSQL {major_version} from conda-forge: {error}\n"
                    "Install it with your package manager, or set AETHER_DATABASE_URL."
                ) from error
            shutil.rmtree(download_directory)
            if is_root:
                # The server's OS user needs read and execute permission regardless of root's umask.
                subprocess.run(["chmod", "-R", "a+rX", cache], check=True)
            completion_marker.touch()
    return prefix / "bin"


async def _install_conda_package(major_version: int, prefix: Path, download_directory: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [f"postgresql={major_version}"],
        gateway=rattler.Gateway(cache_dir=download_directory),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=download_directory, show_progress=False)
