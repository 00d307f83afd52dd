"""The machine-readable `code` of an error response or a rejected record."""

from enum import StrEnum


class ErrorCode(StrEnum):
    """Branch on these, never on a message. Fields that carry a code are `str`: a newer server may add one."""

    INVALID_REQUEST = "invalid_request"
    INVALID_CURSOR = "invalid_cursor"
    UNAUTHENTICATED = "unauthenticated"
    PERMISSION_DENIED = "permission_denied"
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"
    ALREADY_EXISTS = "already_exists"
    RECORD_DELETED = "record_deleted"
    PAYLOAD_TOO_LARGE = "payload_too_large"
    RESPONSE_TOO_LARGE = "response_too_large"
    BODY_DAMAGED = "body_damaged"
    BLOCKED_BY_FIREWALL = "blocked_by_firewall"
    RATE_LIMITED = "rate_limited"
    UNAVAILABLE = "unavailable"
    MIGRATION_REQUIRED = "migration_required"
    MODEL_NOT_CONFIGURED = "model_not_configured"
    MODEL_FAILED = "model_failed"
    BUDGET_EXCEEDED = "budget_exceeded"
    ARCHIVE_NOT_CONFIGURED = "archive_not_configured"
    ARCHIVE_UNAVAILABLE = "archive_unavailable"


_CODE_BY_STATUS = {
    401: ErrorCode.UNAUTHENTICATED,
    403: ErrorCode.PERMISSION_DENIED,
    404: ErrorCode.NOT_FOUND,
    409: ErrorCode.CONFLICT,
    410: ErrorCode.RECORD_DELETED,
    413: ErrorCode.PAYLOAD_TOO_LARGE,
    429: ErrorCode.RATE_LIMITED,
}


def get_default_error_code(status: int) -> ErrorCode:
    """The code for an error that has only an HTTP status, such as one that the web framework raises."""
    return _CODE_BY_STATUS.get(status, ErrorCode.UNAVAILABLE if status >= 500 else ErrorCode.INVALID_REQUEST)
