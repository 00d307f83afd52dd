"""Deliver the pending webhook messages in the outbox."""

import hashlib
import hmac
import time
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pydantic_core import to_json

from aether_ingest import operations
from aether_ingest.database import Database
from aether_ingest.operations import ClaimedDelivery, DeliveryClaim, DeliveryOutcome
from aether_ingest.webhooks import destinations
from aether_ingest.webhooks.pagerduty import build_pagerduty_event
from aether_ingest.webhooks.payloads import build_json_message
from aether_ingest.webhooks.slack import build_slack_message

MESSAGE_VERSION = 2
"""Tells the database that this function knows every format and kind of event, so that none is withheld."""


def _build_body(delivery: ClaimedDelivery, ui_url: str | None) -> bytes:
    message = build_json_message(delivery, ui_url)
    if routing_key := delivery["routing_key"]:
        return to_json(build_pagerduty_event(message, routing_key))
    return to_json(build_slack_message(message) if delivery["format"] == "slack" else message)


def _build_signature_headers(delivery: ClaimedDelivery, body: bytes) -> dict[str, str]:
    """Follows the Standard Webhooks specification, so that its libraries can verify the message."""
    message_id, timestamp = f"msg_{delivery['id']}", str(int(time.time()))
    key = b64decode(delivery["secret"].removeprefix("whsec_"))
    signature = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, hashlib.sha256)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{b64encode(signature).decode()}",
    }


def attempt_delivery(db: Database, delivery: ClaimedDelivery) -> None:
    """Send the message once and record the outcome."""
    body = _build_body(delivery, db.settings.ui_url)
    headers = delivery["headers"] | _build_signature_headers(delivery, body)
    try:
        status = destinations.post_json(delivery["url"], body, headers, db.settings.allow_private_webhooks)
        outcome: DeliveryOutcome = {"status": status, "delivered": 200 <= status < 300}
    except destinations.DestinationError as error:
        outcome = {"error": str(error), "delivered": False}
    db.execute(operations.FINISH_DELIVERY, {"id": delivery["id"], "outcome": outcome})


def process_batch(db: Database, tenant_id: str | None = None, workflow_id: str | None = None) -> int:
    """With `tenant_id` and `workflow_id`, deliver only that workflow's new approval requests."""
    arguments: DeliveryClaim = {"message_version": MESSAGE_VERSION}
    if tenant_id is not None and workflow_id is not None:
        arguments |= {"tenant_id": tenant_id, "workflow_id": workflow_id}
    claimed = db.execute(operations.CLAIM_DELIVERIES, arguments)
    if claimed["items"]:
        with ThreadPoolExecutor(len(claimed["items"])) as pool:
            list(pool.map(partial(attempt_delivery, db), claimed["items"]))
    return claimed["remaining"]
