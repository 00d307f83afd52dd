from datetime import UTC, datetime

from aether.wire.alerts import Alert
from aether.wire.guardrails import ApprovalRequest, Incident
from aether.wire.workflows import WorkflowSummary
from aether_dashboard.components.attention_list import collect_attention_items
from support.dashboard_data import WORKFLOW_IDS


def make_alert(alert_type, severity):
    return Alert.model_construct(
        **WORKFLOW_IDS, id=1, type=alert_type, severity=severity, summary="", changes=[], imported=False
    )


def test_items_are_sorted_by_priority_and_old_blocks_are_excluded():
    workflow = WorkflowSummary.model_construct(**WORKFLOW_IDS, lost_records={"full": 2}, set_aside_runs=0)
    alerts = [make_alert("run", "high"), make_alert("shift", "medium")]
    approval = ApprovalRequest.model_construct(**WORKFLOW_IDS, action="refund")
    old_block = Incident.model_construct(
        **WORKFLOW_IDS, accepted_at=None, created_at=datetime(2020, 1, 1, tzinfo=UTC)
    )
    items = collect_attention_items([workflow], alerts, [approval], [old_block])
    assert [item.kind for item in items] == ["approval", "shift", "high", "lost"]


def test_blocks_after_the_third_are_counted_by_workflow():
    fields = {"tenant_id": "t", "accepted_at": None, "created_at": datetime.now(UTC), "stopped": True}
    blocks = [Incident.model_construct(**fields, workflow_id=name, summary="blocked") for name in "aaabab"]
    items = collect_attention_items([], [], [], blocks)
    assert [(item.workflow_id, item.content) for item in items] == [
        *[("a", "blocked")] * 3,
        ("b", "2 other runs broke a block rule in the last day"),
        ("a", "1 other run broke a block rule in the last day"),
    ]
