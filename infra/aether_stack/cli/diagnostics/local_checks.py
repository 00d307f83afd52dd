"""Checks of this machine: the installed package, the settings and the spool."""

from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from urllib.parse import urlsplit

import aether
from aether import settings
from aether.spool_status import get_spool_status
from aether_stack.cli.api_client import describe_local_database
from aether_stack.cli.diagnostics.check_result import CheckResult

FLUSH_TIMEOUT_SECONDS = 15
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def check_package() -> CheckResult:
    try:
        conflicting_version = version("aether-observer")
    except PackageNotFoundError:
        return CheckResult("ok", "package", f"aether-monitoring {version('aether-monitoring')}")
    return CheckResult(
        "fail",
        "package",
        f"aether-observer {conflicting_version} is installed too;"
        " it is another project, with the same import and command",
        "pip uninstall aether-observer aether-monitoring, then install aether-monitoring again",
    )


def check_settings(config: settings.Settings) -> Iterator[CheckResult]:
    if not config.enabled:
        fix = f"unset {settings.ENABLED_VARIABLE}, or set it to true"
        yield CheckResult("fail", "settings", "monitoring is off", fix)
    elif config.embedded:
        yield CheckResult("ok", "settings", f"no address, so {describe_local_database()} is used")
    elif not config.api_url:
        yield CheckResult("fail", "settings", "nothing is recorded", settings.NO_DEPLOYMENT_MESSAGE)
    elif not (config.username and config.password):
        missing_variable = settings.PASSWORD_VARIABLE if config.username else settings.USERNAME_VARIABLE
        fix = "create a key with `aether-observer keys`"
        yield CheckResult("fail", "settings", f"{missing_variable} is not set", fix)
    else:
        yield CheckResult("ok", "settings", f"{config.api_url} as {config.username}")
        url = urlsplit(config.api_url)
        if url.scheme == "http" and url.hostname not in _LOOPBACK_HOSTS:
            detail = "the password and the runs are sent unencrypted"
            yield CheckResult("warn", "settings", detail, "use an https address")


def check_spool(config: settings.Settings, should_flush: bool) -> Iterator[CheckResult]:
    status = get_spool_status(config)
    if not status.is_writable:
        detail = f"{status.directory} is not writable, so a crash would lose runs"
        fix = (
            f"set {settings.DATA_DIR_VARIABLE} to a directory that this user owns, on a disk with free space"
        )
        yield CheckResult("fail", "spool", detail, fix)
        return
    initial_count = status.pending_count
    if initial_count and should_flush:
        aether.flush(FLUSH_TIMEOUT_SECONDS)
        status = get_spool_status(config)
    if status.pending_count:
        fix = "they are sent when the deployment accepts their key"
        if should_flush and status.delivery_error:
            fix = f"resolve this error: {status.delivery_error}"
        detail = f"{status.pending_count} records are pending in {status.directory}"
        yield CheckResult("warn", "spool", detail, fix)
    elif initial_count:
        yield CheckResult("ok", "spool", f"sent {initial_count} waiting records")
    else:
        yield CheckResult("ok", "spool", f"{status.directory} is empty")
    for directory, record_count in status.other_deployment_counts.items():
        detail = f"{record_count} records for another deployment are pending in {directory}"
        fix = "run this command with that deployment's settings, or delete the directory"
        yield CheckResult("warn", "spool", detail, fix)
