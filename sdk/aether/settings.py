"""The SDK's and the CLI's settings, read from the environment."""

import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit
lazy from importlib.util import find_spec

INGEST_PATH = "/api/ingest"
DEFAULT_TENANT = "default"
"""The tenant of a record that names none, if its key is for all tenants."""
RECORDER_FIELD = "recorded_by"
"""In a record without a tenant: the username of the key that recorded it."""
DEVICE_HEADER = "Aether-Device"
DASHBOARD_URL_VARIABLE = "AETHER_MONITORING_DASHBOARD_URL"
INGEST_URL_VARIABLE = "AETHER_MONITORING_INGEST_URL"
USERNAME_VARIABLE = "AETHER_MONITORING_USERNAME"
PASSWORD_VARIABLE = "AETHER_MONITORING_PASSWORD"
ENABLED_VARIABLE = "AETHER_MONITORING_ENABLED"
CONTENT_VARIABLE = "AETHER_MONITORING_CONTENT"
DATA_DIR_VARIABLE = "AETHER_DATA_DIR"
NO_DEPLOYMENT_MESSAGE = (
    f"no Aether deployment is configured: set {DASHBOARD_URL_VARIABLE}, {USERNAME_VARIABLE} and "
    f"{PASSWORD_VARIABLE}, or, to use the embedded database on a long-lived host, run "
    "pip install '.[server]' in a clone of Aether"
)

_VARIABLES = (
    DASHBOARD_URL_VARIABLE,
    INGEST_URL_VARIABLE,
    USERNAME_VARIABLE,
    PASSWORD_VARIABLE,
    ENABLED_VARIABLE,
    CONTENT_VARIABLE,
    DATA_DIR_VARIABLE,
)
_SERVERLESS_VARIABLES = (
    "AWS_LAMBDA_FUNCTION_NAME",
    "VERCEL",
    "K_SERVICE",
    "FUNCTION_TARGET",
    "FUNCTIONS_WORKER_RUNTIME",
)
_TRUE_VALUES, _FALSE_VALUES = ("true", "1", "yes", "on"), ("false", "0", "no", "off")


class ConfigurationError(ValueError):
    """A setting is invalid. The message names the environment variable."""


class Settings(NamedTuple):
    enabled: bool
    api_url: str | None
    """The base URL of `/api/ingest` and the other routes, without a trailing slash."""
    dashboard_url: str | None
    username: str | None
    password: str | None
    shapes_only: bool
    serverless: bool
    """The host may suspend or terminate the process as soon as it has sent a response."""
    data_dir: Path

    def __repr__(self) -> str:
        return f"Settings(api_url={self.api_url!r}, username={self.username!r})"

    @property
    def embedded(self) -> bool:
        """Whether the embedded database is used instead of a deployment."""
        return self.api_url is None and not self.serverless and _has_server_extra()


def load_settings() -> Settings:
    """Read the settings from the current environment. Raises `ConfigurationError`."""
    return _parse_settings(*map(os.environ.get, _VARIABLES))


def get_variable(name: str) -> str | None:
    """Return a variable without the whitespace and quotes that env files leave, or None if blank."""
    return _strip_quotes(os.environ.get(name))


def get_data_directory() -> Path:
    """Return the directory of the embedded database and the spool. It may not exist yet."""
    if configured_directory := get_variable(DATA_DIR_VARIABLE):
        return Path(configured_directory).expanduser().absolute()
    if _is_serverless():
        return Path(get_variable("TMPDIR") or "/tmp", "aether")
    if sys.platform == "win32":
        base_directory = get_variable("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base_directory = "~/Library/Application Support"
    else:
        base_directory = get_variable("XDG_DATA_HOME") or "~/.local/share"
    # Unlike Path.expanduser, os.path.expanduser does not raise for a user without a home directory.
    return Path(os.path.expanduser(base_directory), "aether").absolute()  # noqa: PTH111


def parse_base_url(value: str, name: str) -> str:
    """Return the API's base URL from `value`. `name` identifies the setting in the error message."""
    try:
        parts = urlsplit(value.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or len(value.split()) != 1:
        raise ConfigurationError(f"{name} must be a URL such as https://aether.example.com")
    path = parts.path.rstrip("/").removesuffix(INGEST_PATH)
    return f"{parts.scheme}://{parts.netloc}{path}"


def build_dashboard_url(base_url: str, **query: str | None) -> str:
    """Return a dashboard URL. `query` selects the page, e.g. `tenant_id`, `workflow_id` and `run_id`."""
    return f"{base_url.rstrip('/')}/?{urlencode({name: value for name, value in query.items() if value})}"


@lru_cache(maxsize=8)
def _parse_settings(*values: str | None) -> Settings:
    dashboard_url, ingest_url, username, password, enabled, content, _ = map(_strip_quotes, values)
    enabled, content = (enabled or "").lower(), (content or "full").lower()
    if enabled in _FALSE_VALUES:
        return Settings(False, None, None, None, None, False, _is_serverless(), get_data_directory())
    if enabled and enabled not in _TRUE_VALUES:
        raise ConfigurationError(f"{ENABLED_VARIABLE} must be true or false, not {enabled!r}")
    if content not in ("full", "shapes"):
        raise ConfigurationError(f"{CONTENT_VARIABLE} must be full or shapes, not {content!r}")
    dashboard_url, ingest_url = (
        _parse_url_variable(dashboard_url, DASHBOARD_URL_VARIABLE),
        _parse_url_variable(ingest_url, INGEST_URL_VARIABLE),
    )
    if enabled and not (dashboard_url or ingest_url):
        raise ConfigurationError(f"{ENABLED_VARIABLE} is true, but {DASHBOARD_URL_VARIABLE} is not set")
    return Settings(
        enabled=True,
        api_url=ingest_url or dashboard_url,
        dashboard_url=dashboard_url or ingest_url,
        username=username,
        password=password,
        shapes_only=content == "shapes",
        serverless=_is_serverless(),
        data_dir=get_data_directory(),
    )


def _parse_url_variable(value: str | None, name: str) -> str | None:
    url = value and parse_base_url(value, name)
    if url and "@" in urlsplit(url).netloc:
        raise ConfigurationError(
            f"{name} must not contain credentials; use {USERNAME_VARIABLE} and {PASSWORD_VARIABLE}"
        )
    return url


def _strip_quotes(value: str | None) -> str | None:
    value = (value or "").strip()
    if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
        value = value[1:-1].strip()
    return value or None


def _is_serverless() -> bool:
    return any(map(os.environ.get, _SERVERLESS_VARIABLES))


@lru_cache(maxsize=1)
def _has_server_extra() -> bool:
    return all(map(find_spec, ("fastapi", "psycopg", "rattler")))
