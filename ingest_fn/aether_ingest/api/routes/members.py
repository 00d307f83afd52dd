"""Supabase users who may read a tenant's data directly."""

from uuid import UUID

from aether.wire.access import Member
from aether.wire.response import Page
from aether_ingest.api.auth import Admin
from aether_ingest.api.dependencies import Db, Paging, PathId
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.operations import ActorArgument, TenantPageArguments

router = create_router("access")


class _MemberArguments(ActorArgument):
    tenant_id: str
    user_id: UUID


ADD_MEMBER = Operation[_MemberArguments, Member]("add_member")
REMOVE_MEMBER = Operation[_MemberArguments, Member]("remove_member")
LIST_MEMBERS = Operation[TenantPageArguments, Page[Member]]("members")


@router.put("/tenants/{tenant_id}/members/{user_id}")
def add_member(caller: Admin, db: Db, tenant_id: PathId, user_id: UUID) -> JsonResponse[Member]:
    """Allow a signed-in Supabase user to read this tenant through the public views."""
    return respond_with(db, ADD_MEMBER, {"tenant_id": tenant_id, "user_id": user_id, "actor": caller.actor})


@router.delete("/tenants/{tenant_id}/members/{user_id}")
def remove_member(caller: Admin, db: Db, tenant_id: PathId, user_id: UUID) -> JsonResponse[Member]:
    return respond_with(
        db, REMOVE_MEMBER, {"tenant_id": tenant_id, "user_id": user_id, "actor": caller.actor}
    )


@router.get("/members")
def list_members(
    caller: Admin, db: Db, paging: Paging, tenant_id: str | None = None
) -> JsonResponse[Page[Member]]:
    return respond_with(db, LIST_MEMBERS, {"tenant_id": caller.authorize_tenant(tenant_id), **paging})
