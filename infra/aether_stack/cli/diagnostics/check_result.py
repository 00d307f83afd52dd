"""The result of one `doctor` check."""

from typing import Literal, NamedTuple


class CheckResult(NamedTuple):
    """The field names are keys of the `--json` output."""

    state: Literal["ok", "warn", "fail"]
    check: str
    detail: str
    fix: str | None = None
