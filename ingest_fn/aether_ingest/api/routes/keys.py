"""API keys, sessions and the audit log."""

import secrets
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, TypedDict

from fastapi import Request
from pydantic import BeforeValidator

from aether.wire.access import ApiKey, AuditEntry, CallerIdentity, CreatedApiKey, Role, Session
from aether.wire.fields import Id
from aether.wire.policy import StrictModel
from aether.wire.response import EmptyResponse, Page
from aether_ingest.api.auth import (
    Admin,
    AnyCaller,
    Auditor,
    get_device_hash,
    get_session_hash,
    hash_secret,
    hash_token,
)
from aether_ingest.api.dependencies import Db, Paging, PathId, TimeRange
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.operations import ActorArgument, TenantPageArguments, TenantScope, TimeRangeArguments

router = create_router("access")


class NewKey(StrictModel):
    name: Id
    role: Annotated[Role, BeforeValidator(lambda role: str(role).strip().lower())]
    tenant_id: Id | None = None


class _RevokeKeyArguments(TenantScope, ActorArgument):
    username: str


class _CreateKeyArguments(TenantScope, ActorArgument):
    username: str
    name: str
    role: Role
    secret_hash: str


class _CreateSessionArguments(TypedDict):
    username: str
    token_hash: str
    parent: str | None
    """The hash of the session that made the request. The new one expires no later."""
    device_hash: str | None


class _AuditArguments(TenantPageArguments, TimeRangeArguments):
    pass


class _SessionKey(TypedDict):
    token_hash: str | None


CREATE_KEY = Operation[_CreateKeyArguments, ApiKey]("create_key")
LIST_KEYS = Operation[TenantPageArguments, Page[ApiKey]]("keys")
REVOKE_KEY = Operation[_RevokeKeyArguments, ApiKey]("revoke_key")
CREATE_SESSION = Operation[_CreateSessionArguments, datetime]("open_session")
DELETE_SESSION = Operation[_SessionKey, None]("close_session")
LIST_AUDIT_ENTRIES = Operation[_AuditArguments, Page[AuditEntry]]("audit_log")


@router.post("/keys")
def create_key(caller: Admin, db: Db, key: NewKey) -> CreatedApiKey:
    """Create a key; its password is returned only here. Without `tenant_id` it has the caller's scope."""
    password = f"aek_{secrets.token_hex(32)}"
    arguments: _CreateKeyArguments = {
        "name": key.name,
        "role": key.role,
        "tenant_id": caller.authorize_tenant(key.tenant_id),
        "username": f"{key.role}-{secrets.token_hex(6)}",
        "secret_hash": hash_secret(password),
        "actor": caller.actor,
    }
    return CreatedApiKey(**db.execute(CREATE_KEY, arguments).model_dump(), password=password)


@router.get("/keys")
def list_keys(
    caller: Admin, db: Db, paging: Paging, tenant_id: str | None = None
) -> JsonResponse[Page[ApiKey]]:
    return respond_with(db, LIST_KEYS, {"tenant_id": caller.authorize_tenant(tenant_id), **paging})


@router.delete("/keys/{username}")
def revoke_key(caller: Admin, db: Db, username: PathId) -> JsonResponse[ApiKey]:
    """Revoke a key and its sessions immediately."""
    return respond_with(
        db, REVOKE_KEY, {"username": username, "tenant_id": caller.tenant_id, "actor": caller.actor}
    )


@router.get("/me")
def get_current_caller(caller: AnyCaller) -> CallerIdentity:
    return CallerIdentity(**asdict(caller))


@router.post("/sessions")
def create_session(caller: AnyCaller, db: Db, request: Request) -> Session:
    """Exchange credentials for a bearer token that expires after 12 hours."""
    token = secrets.token_urlsafe(32)
    arguments: _CreateSessionArguments = {
        "username": caller.username,
        "token_hash": hash_token(request, token),
        "parent": get_session_hash(request),
        "device_hash": get_device_hash(request),
    }
    return Session(**asdict(caller), token=token, expires_at=db.execute(CREATE_SESSION, arguments))


@router.delete("/sessions")
def delete_session(_: AnyCaller, db: Db, request: Request) -> EmptyResponse:
    """End the session that makes this request."""
    db.execute(DELETE_SESSION, {"token_hash": get_session_hash(request)})
    return EmptyResponse()


@router.get("/audit")
def list_audit_entries(
    caller: Auditor, db: Db, paging: Paging, time_range: TimeRange, tenant_id: str | None = None
) -> JsonResponse[Page[AuditEntry]]:
    """Who changed what, and when."""
    return respond_with(
        db, LIST_AUDIT_ENTRIES, {"tenant_id": caller.authorize_tenant(tenant_id), **paging, **time_range}
    )
