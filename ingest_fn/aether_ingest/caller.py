"""The authenticated caller of a request, and what its role and tenant permit."""

from dataclasses import dataclass

from aether.wire.access import Role
from aether.wire.error_codes import ErrorCode
from aether_ingest.errors import ApiException


@dataclass(frozen=True)
class Caller:
    username: str
    name: str
    role: Role
    tenant_id: str | None
    """None for a key with access to every tenant."""

    @property
    def actor(self) -> str:
        """The caller's name in the audit log and in policy versions."""
        return self.name if self.name == self.username else f"{self.name} ({self.username})"

    def authorize_tenant(self, tenant_id: str | None) -> str | None:
        """Raise 403 unless the key may access `tenant_id`, and return the tenant to filter by.

        A `tenant_id` of None requests everything that the key may access.
        """
        if self.tenant_id is not None and tenant_id not in (None, self.tenant_id):
            message = f"tenant_id: this key is for {self.tenant_id!r}, not {tenant_id!r}"
            raise ApiException(403, ErrorCode.PERMISSION_DENIED, message)
        return self.tenant_id or tenant_id

    def require_role(self, *roles: Role) -> None:
        """Raise 403 unless the caller is an admin or has one of `roles`."""
        if self.role not in (*roles, "admin"):
            required = " or ".join(dict.fromkeys((*roles, "admin")))
            message = f"role: this needs {required}, and the key is {self.role}"
            raise ApiException(403, ErrorCode.PERMISSION_DENIED, message)
