"""Callers, API keys, sessions, tenant members and the audit log."""

from typing import Any, Literal

from pydantic import Field

from aether.wire.response import ResponseModel, Timestamp

Role = Literal["agent", "viewer", "auditor", "operator", "admin"]


class CallerIdentity(ResponseModel):
    username: str
    name: str
    role: Role
    tenant_id: str | None = Field(description="null for a key with access to every tenant.")


class Session(CallerIdentity):
    token: str
    expires_at: Timestamp


class ApiKey(CallerIdentity):
    id: int
    created_by: str
    created_at: Timestamp
    revoked_at: Timestamp | None


class CreatedApiKey(ApiKey):
    password: str = Field(description="Returned only here; the database stores a hash.")


class Member(ResponseModel):
    """A Supabase user who may read a tenant through the public views."""

    id: int
    user_id: str
    tenant_id: str
    added_at: Timestamp


class AuditEntry(ResponseModel):
    id: int
    tenant_id: str | None
    workflow_id: str | None
    actor: str
    action: str
    detail: dict[str, Any] = Field(description="The keys depend on `action`.")
    created_at: Timestamp
