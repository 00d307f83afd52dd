"""The password of the local `admin` user."""

import secrets
from pathlib import Path

from aether import settings
from aether_stack.database.watchdog import lock_path

ADMIN_PASSWORD_VARIABLE = "AETHER_ADMIN_PASSWORD"


def get_admin_password_path() -> Path:
    return settings.get_data_directory() / "admin-password"


def get_admin_password() -> str:
    """Return AETHER_ADMIN_PASSWORD, or else the password in the data directory, generated on first use."""
    if configured_password := settings.get_variable(ADMIN_PASSWORD_VARIABLE):
        return configured_password
    path = get_admin_password_path()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_path(path):
        if not path.read_text("utf-8").strip():
            path.write_text(secrets.token_hex(12) + "\n", "utf-8")
        return path.read_text("utf-8").strip()
