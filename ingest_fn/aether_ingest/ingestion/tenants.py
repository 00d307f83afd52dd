"""Assigns a record that names no tenant to the tenant of the key that recorded it."""

from typing import Any, TypedDict

from aether.settings import DEFAULT_TENANT, RECORDER_FIELD
from aether.wire.error_codes import ErrorCode
from aether_ingest.caller import Caller
from aether_ingest.database import Database, Operation
from aether_ingest.errors import ApiException

MAX_RECORDERS = 10


class _KeyArguments(TypedDict):
    username: str


GET_KEY_TENANT = Operation[_KeyArguments, str | None]("key_tenant")


class TenantResolver:
    """Resolves the tenants of one request's records.

    Any process may deliver a spool, so the SDK adds its key's username to a record without a tenant.
    """

    def __init__(self, db: Database, caller: Caller | None) -> None:
        self._db, self._caller = db, caller
        self._tenant_by_username: dict[str, str | None] = {}

    def assign_tenant(self, record: Any) -> Any:
        """Return `record` with a `tenant_id`. Raises ApiException if the caller has no access to it."""
        if not isinstance(record, dict) or record.get("tenant_id") not in (None, ""):
            return record
        fields = dict(record)
        username = fields.pop(RECORDER_FIELD, None)
        tenant_id = self._caller.tenant_id if self._caller else None
        if username is not None and self._caller and username != self._caller.username:
            recorder_tenant_id = self._get_key_tenant(str(username)) or DEFAULT_TENANT
            if tenant_id not in (None, recorder_tenant_id):
                message = f"{RECORDER_FIELD}: not a key of the tenant {tenant_id!r}"
                raise ApiException(403, ErrorCode.PERMISSION_DENIED, message)
            tenant_id = recorder_tenant_id
        return fields | {"tenant_id": tenant_id or DEFAULT_TENANT}

    def _get_key_tenant(self, username: str) -> str | None:
        if username not in self._tenant_by_username:
            if len(self._tenant_by_username) >= MAX_RECORDERS:
                message = f"{RECORDER_FIELD}: more than {MAX_RECORDERS} other keys in one list"
                raise ApiException(422, ErrorCode.INVALID_REQUEST, message)
            self._tenant_by_username[username] = self._db.execute(GET_KEY_TENANT, {"username": username})
        return self._tenant_by_username[username]
