"""The Settings page: keys, webhooks, retention and the archive."""

from aether_dashboard.components import controls
from aether_dashboard.components.archive_settings import render_archive_settings
from aether_dashboard.components.key_settings import render_key_settings
from aether_dashboard.components.markup import render_title
from aether_dashboard.components.retention_settings import render_retention_settings
from aether_dashboard.components.webhook_settings import render_webhook_settings
from aether_dashboard.page_context import PageContext

ADMIN_TAB_LABELS = {"keys": "Keys", "webhooks": "Webhooks", "retention": "Retention", "archive": "Archive"}
OPERATOR_TAB_LABELS = {"webhooks": "Webhooks"}


def render_page(context: PageContext) -> None:
    render_title("Settings")
    match controls.render_tabs(
        context, ADMIN_TAB_LABELS if context.has_role("admin") else OPERATOR_TAB_LABELS
    ):
        case "keys":
            render_key_settings(context)
        case "webhooks":
            render_webhook_settings(context)
        case "retention":
            render_retention_settings(context)
        case "archive":
            render_archive_settings(context)
