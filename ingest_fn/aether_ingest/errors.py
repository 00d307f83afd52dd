"""The exception that becomes an error response."""

from starlette.exceptions import HTTPException

RETRY_AFTER_SECONDS = {429: "30", 503: "5"}


class ApiException(HTTPException):
    """An HTTP error with an `ErrorCode`, and a `message` that names the field and the cause."""

    def __init__(self, status: int, code: str, message: str) -> None:
        headers = {}
        if status == 401:
            headers["WWW-Authenticate"] = 'Basic realm="Aether", charset="UTF-8"'
        if status in RETRY_AFTER_SECONDS:
            headers["Retry-After"] = RETRY_AFTER_SECONDS[status]
        self.code = code
        # The database reports a deleted record as 410; its sender gets 422, as for any rejected record.
        super().__init__(422 if status == 410 else status, message, headers)
