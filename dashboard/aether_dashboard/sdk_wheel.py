"""Serves this deployment's SDK as a wheel, because it is not on PyPI and a user may have no clone.

The route needs no session, since pip has none. The wheel contains only the `aether` package.
"""

from base64 import urlsafe_b64encode
from functools import cache
from hashlib import sha256
from importlib.metadata import metadata
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from starlette.requests import Request
from starlette.responses import Response

import aether

_METADATA = metadata("aether-monitoring")
_NAME_AND_VERSION = f"aether_monitoring-{_METADATA['Version']}"
_SERVER_EXTRAS = ("ingest", "dashboard", "server")
SDK_WHEEL_PATH = f"/ui/sdk/{_NAME_AND_VERSION}-py3-none-any.whl"


def _format_metadata() -> str:
    """Return the distribution's requirements, without the extras whose packages the wheel lacks."""
    lines = ["Metadata-Version: 2.1"]
    for name in ("Name", "Version", "Summary", "Requires-Python", "Provides-Extra", "Requires-Dist"):
        for value in _METADATA.get_all(name, []):
            if value.rpartition("extra == ")[2].strip("'\"") not in _SERVER_EXTRAS:
                lines.append(f"{name}: {value}")
    return "\n".join(lines) + "\n"


def _format_record(path: str, content: bytes) -> str:
    digest = urlsafe_b64encode(sha256(content).digest()).rstrip(b"=").decode()
    return f"{path},sha256={digest},{len(content)}\n"


@cache
def build_sdk_wheel() -> bytes:
    """The same source gives the same bytes, so that a lock file's hash stays valid."""
    package_directory = Path(aether.__file__).parent
    paths = sorted([*package_directory.rglob("*.py"), package_directory / "py.typed"])
    files = {path.relative_to(package_directory.parent).as_posix(): path.read_bytes() for path in paths}
    dist_info = f"{_NAME_AND_VERSION}.dist-info"
    files[f"{dist_info}/METADATA"] = _format_metadata().encode()
    files[f"{dist_info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    records = "".join(_format_record(path, content) for path, content in files.items())
    files[f"{dist_info}/RECORD"] = f"{records}{dist_info}/RECORD,,\n".encode()
    buffer = BytesIO()
    with ZipFile(buffer, "w") as archive:
        for path, content in files.items():
            archive.writestr(ZipInfo(path), content, ZIP_DEFLATED)
    return buffer.getvalue()


def download_sdk_wheel(_: Request) -> Response:
    return Response(build_sdk_wheel(), media_type="application/zip", headers={"Cache-Control": "no-cache"})
