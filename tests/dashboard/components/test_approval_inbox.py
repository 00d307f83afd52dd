from aether.wire.guardrails import ApprovalRequest
from aether_dashboard.components.approval_inbox import INBOX_SIZE, update_inbox


def make_requests(*request_ids, state="pending"):
    return [ApprovalRequest.model_construct(id=request_id, state=state) for request_id in request_ids]


def test_new_request_does_not_displace_displayed_request():
    displayed = update_inbox({}, make_requests(2, 1))
    displayed = update_inbox(displayed, make_requests(3, 2) + make_requests(1, state="used"))
    assert [(key, request.state) for key, request in displayed.items()] == [
        (1, "used"),
        (2, "pending"),
        (3, "pending"),
    ]
    assert len(update_inbox(displayed, make_requests(*range(99, 1, -1)))) == 1 + INBOX_SIZE


def test_closed_requests_are_removed_when_none_is_open_and_a_new_one_arrives():
    displayed = update_inbox(update_inbox({}, make_requests(1)), make_requests(1, state="denied"))
    assert (list(displayed), list(update_inbox(displayed, make_requests(2)))) == ([1], [2])
