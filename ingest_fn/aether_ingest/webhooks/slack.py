"""Messages for a Slack incoming webhook, in Block Kit."""

from typing import Any

from aether.wire.webhooks import EVENT_LABELS
from aether_ingest.webhooks.payloads import Message, MessageEvent, format_event_scope, truncate_text

MAX_TEXT_OBJECT_LENGTH = 3_000
MAX_UNESCAPED_LENGTH = MAX_TEXT_OBJECT_LENGTH // len("&amp;")


def _escape_text(text: str) -> str:
    """Slack parses mentions and links only inside angle brackets."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _build_plain_text(text: str) -> dict[str, Any]:
    escaped_text = _escape_text(truncate_text(text, MAX_UNESCAPED_LENGTH))
    return {"type": "plain_text", "text": escaped_text, "emoji": False}


def _build_event_blocks(message: Message, event: MessageEvent) -> list[dict[str, Any]]:
    elements = [_build_plain_text(f"{EVENT_LABELS[message['type']]} · {format_event_scope(message, event)}")]
    link = event["url"] and f"<{_escape_text(event['url'])}|Open in Aether>"
    if link and len(link) <= MAX_TEXT_OBJECT_LENGTH:
        elements.append({"type": "mrkdwn", "text": link, "verbatim": True})
    return [
        {"type": "section", "text": _build_plain_text(event["summary"])},
        {"type": "context", "elements": elements},
    ]


def build_slack_message(message: Message) -> dict[str, Any]:
    blocks = [block for event in message["events"] for block in _build_event_blocks(message, event)]
    if omitted_count := message["count"] - len(message["events"]):
        blocks.append({"type": "context", "elements": [_build_plain_text(f"and {omitted_count:,} more")]})
    first_event = message["events"][0]
    summary = truncate_text(first_event["summary"], MAX_UNESCAPED_LENGTH)
    return {
        "text": _escape_text(f"{summary} ({format_event_scope(message, first_event)})"),  # the notification
        "mrkdwn": False,
        "parse": "none",
        "unfurl_links": False,
        "blocks": blocks,
    }
