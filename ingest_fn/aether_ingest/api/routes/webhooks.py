"""Webhooks and their delivery log."""

import re
import secrets
from base64 import b64encode
from typing import Annotated, Self, TypedDict, get_args

from pydantic import AfterValidator, Field, HttpUrl, model_validator

from aether.wire.error_codes import ErrorCode
from aether.wire.fields import Id
from aether.wire.policy import StrictModel
from aether.wire.response import Page
from aether.wire.webhooks import (
    CreatedWebhook,
    Delivery,
    Webhook,
    WebhookDetail,
    WebhookEventKind,
    WebhookFormat,
    WebhookSeverity,
)
from aether_ingest.api.auth import Operator
from aether_ingest.api.dependencies import Db, Paging
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.caller import Caller
from aether_ingest.database import Operation
from aether_ingest.errors import ApiException
from aether_ingest.jobs import webhooks
from aether_ingest.operations import (
    ActorArgument,
    ClaimedDelivery,
    PageArguments,
    TenantPageArguments,
    TenantScope,
)
from aether_ingest.webhooks import destinations, pagerduty
from aether_ingest.webhooks.headers import validate_headers

router = create_router("webhooks")


class NewWebhook(StrictModel):
    tenant_id: Id
    workflow_id: Id | None = Field(None, description="Omit it for every workflow of the tenant.")
    name: Id | None = None
    url: HttpUrl | None = Field(None, description="Required, except in the format pagerduty.")
    format: WebhookFormat = "json"
    events: list[WebhookEventKind] | None = Field(
        None, min_length=1, max_length=20, description="Omit it for every kind, including future ones."
    )
    min_severity: WebhookSeverity = "low"
    environments: list[Id] | None = Field(None, min_length=1, max_length=50)
    headers: Annotated[dict[str, str], AfterValidator(validate_headers)] = Field({}, repr=False)
    routing_key: str | None = Field(None, repr=False, description="PagerDuty's integration key.")

    @model_validator(mode="after")
    def _validate_destination(self) -> Self:
        if self.format == "pagerduty":
            if not re.fullmatch("[!-~]{1,255}", self.routing_key or ""):
                raise ValueError("routing_key: the format pagerduty requires a key without spaces")
        elif self.routing_key is not None:
            raise ValueError("routing_key: only the format pagerduty has one")
        elif self.url is None:
            raise ValueError(f"url: the format {self.format} requires one")
        return self


class _VersionArgument(TypedDict):
    message_version: int


class _ListArguments(TenantPageArguments, _VersionArgument):
    pass


class _CreateArguments(ActorArgument, _VersionArgument):
    tenant_id: str
    workflow_id: str | None
    url: str
    format: WebhookFormat
    name: str | None
    events: list[WebhookEventKind] | None
    min_severity: WebhookSeverity
    environments: list[str] | None
    headers: dict[str, str]
    routing_key: str | None
    secret: str


class _WebhookKey(TenantScope, _VersionArgument):
    id: int


class _DeleteArguments(_WebhookKey, ActorArgument):
    pass


class _DeliveryPageArguments(_WebhookKey, PageArguments):
    pass


CREATE_WEBHOOK = Operation[_CreateArguments, Webhook]("create_webhook")
LIST_WEBHOOKS = Operation[_ListArguments, Page[Webhook]]("webhooks")
GET_WEBHOOK = Operation[_WebhookKey, WebhookDetail]("webhook")
DELETE_WEBHOOK = Operation[_DeleteArguments, Webhook]("delete_webhook")
CREATE_TEST_DELIVERY = Operation[_WebhookKey, ClaimedDelivery]("test_webhook")
LIST_DELIVERIES = Operation[_DeliveryPageArguments, Page[Delivery]]("deliveries")


def _build_webhook_key(caller: Caller, webhook_id: int) -> _WebhookKey:
    return {"id": webhook_id, "tenant_id": caller.tenant_id, "message_version": webhooks.MESSAGE_VERSION}


@router.post("/webhooks")
def create_webhook(caller: Operator, db: Db, webhook: NewWebhook) -> CreatedWebhook:
    """Create a webhook. Its signing secret is returned only here."""
    caller.authorize_tenant(webhook.tenant_id)
    url = webhook.url or HttpUrl(pagerduty.EVENTS_URL)
    host = (url.host or "").strip("[]")
    try:
        destinations.resolve_allowed_addresses(host, db.settings.allow_private_webhooks)
    except destinations.DestinationError as error:
        raise ApiException(422, ErrorCode.INVALID_REQUEST, f"url: {error}") from None
    secret = f"whsec_{b64encode(secrets.token_bytes(32)).decode()}"
    arguments: _CreateArguments = {
        "tenant_id": webhook.tenant_id,
        "workflow_id": webhook.workflow_id,
        "url": str(url),
        "format": webhook.format,
        "name": webhook.name,
        "events": None if set(webhook.events or ()) == set(get_args(WebhookEventKind)) else webhook.events,
        "min_severity": webhook.min_severity,
        "environments": webhook.environments,
        "headers": webhook.headers,
        "routing_key": webhook.routing_key,
        "secret": secret,
        "actor": caller.actor,
        "message_version": webhooks.MESSAGE_VERSION,
    }
    return CreatedWebhook(**db.execute(CREATE_WEBHOOK, arguments).model_dump(), secret=secret)


@router.get("/webhooks")
def list_webhooks(
    caller: Operator, db: Db, paging: Paging, tenant_id: str | None = None
) -> JsonResponse[Page[Webhook]]:
    """Webhooks, each with only the host of its URL: the rest may be a secret."""
    tenant_id = caller.authorize_tenant(tenant_id)
    arguments: _ListArguments = {
        "tenant_id": tenant_id,
        "message_version": webhooks.MESSAGE_VERSION,
        **paging,
    }
    return respond_with(db, LIST_WEBHOOKS, arguments)


@router.get("/webhooks/{webhook_id}")
def get_webhook(caller: Operator, db: Db, webhook_id: int) -> JsonResponse[WebhookDetail]:
    return respond_with(db, GET_WEBHOOK, _build_webhook_key(caller, webhook_id))


@router.delete("/webhooks/{webhook_id}")
def delete_webhook(caller: Operator, db: Db, webhook_id: int) -> JsonResponse[Webhook]:
    return respond_with(db, DELETE_WEBHOOK, {**_build_webhook_key(caller, webhook_id), "actor": caller.actor})


@router.post("/webhooks/{webhook_id}/test", response_model_exclude_unset=True)
def send_test_event(caller: Operator, db: Db, webhook_id: int) -> Delivery:
    """Send a test message now, and return its entry in the delivery log."""
    webhook = _build_webhook_key(caller, webhook_id)
    delivery = db.execute(CREATE_TEST_DELIVERY, webhook)
    webhooks.attempt_delivery(db, delivery)
    # The cursor is an exclusive upper bound on the delivery's id.
    return db.execute(LIST_DELIVERIES, {**webhook, "cursor": str(delivery["id"] + 1), "limit": 1}).items[0]


@router.get("/webhooks/{webhook_id}/deliveries")
def list_deliveries(
    caller: Operator, db: Db, paging: Paging, webhook_id: int
) -> JsonResponse[Page[Delivery]]:
    """Each message with its state and the outcome of every attempt."""
    return respond_with(db, LIST_DELIVERIES, {**_build_webhook_key(caller, webhook_id), **paging})
