"""The reference from an approval request or an incident to its run, which a check precedes."""

from markupsafe import Markup

from aether.wire.guardrails import ApprovalRequest, Incident
from aether_dashboard.components.markup import build_link, build_tag
from aether_dashboard.urls import build_run_url


def build_checked_run_link(item: ApprovalRequest | Incident, step_id: str | None = None) -> Markup:
    """Build a link to the run of `item`, or only its id if the run is not stored."""
    if item.run_id and item.run_stored:
        return build_link(item.run_id, build_run_url(item, item.attempt_id or item.run_id, step=step_id))
    return build_tag("span", f"run {item.run_id} (not received yet)")
