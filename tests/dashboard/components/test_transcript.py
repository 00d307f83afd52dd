import re

import pytest

from aether.wire.assessment import Assessment
from aether.wire.history import RunDetail
from aether.wire.transcript import TranscriptMessage
from aether_dashboard.components.highlighting import Highlighter
from aether_dashboard.components.transcript import TurnKey, build_transcript_view, match_tool_results
from aether_dashboard.components.transcript_annotations import link_steps, mark_findings
from support.dashboard_data import make_run_model


def make_message(role, content="", **fields):
    return TranscriptMessage(role=role, content=content, run_id="run-0", **fields)


def make_request(*calls, **fields):
    return make_message("assistant", tool_calls=[{"name": "lookup"} | call for call in calls], **fields)


def test_results_match_calls_by_id_also_when_ids_are_reused_or_missing():
    messages = [
        make_request({"id": "a"}, {"id": "b"}),
        make_message("tool", tool_call_id="b"),
        make_request({"id": "a"}),
        make_message("tool", tool_call_id="a"),
        make_message("user"),
        make_request({}, {"name": "refund"}),
        make_message("tool", tool_name="refund"),
        make_message("tool", tool_name="unrequested"),
    ]
    assert match_tool_results(messages) == {TurnKey(0, 1): 1, TurnKey(2, 0): 3, TurnKey(5, 1): 6}


def test_only_tool_turns_with_a_match_are_open_and_the_system_prompt_never_matches():
    messages = [
        make_message("system", "Refund damaged items."),
        make_message("user", "A <b>refund</b> & more"),
    ]
    for result in ('{"state": "shipped"}', '{"state": "refund"}'):
        messages += [make_request({}), make_message("tool", result)]
    highlighter = Highlighter("refund")
    view = build_transcript_view(messages, highlighter=highlighter)
    assert re.findall("<details( open)?", view) == ["", "", " open"]
    assert "A &lt;b&gt;<mark>refund</mark>&lt;/b&gt; &amp; more" in view
    assert highlighter.match_count == 2


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"id":18446744073709551617}', "{\n  &#34;id&#34;: 18446744073709551617\n}"),
        ('{"to":"a","to":"b"}', "{&#34;to&#34;:&#34;a&#34;,&#34;to&#34;:&#34;b&#34;}"),
        ("[image] of a tent", "[image] of a tent"),
        ("pay \u202e001", r"pay \u202e001"),
        ("word " * 2000, "word " * 2000),
    ],
    ids=["large integer", "repeated key", "not JSON", "bidi control", "long text"],
)
def test_content_is_shown_without_loss(content, expected):
    assert f">{expected}</div>" in build_transcript_view([make_message("tool", content)])


def test_findings_are_marked_at_their_call_or_at_the_nearest_earlier_turn():
    messages = [
        make_message("user", "Refund me", step_id="s1"),
        make_request({"step_id": "s2"}, {"name": "refund", "step_id": "s4"}, step_id="s1"),
    ]
    steps = [{"name": "chat"}, {"name": "lookup"}, {"name": "audit"}, {"name": "refund", "status": "blocked"}]
    violations = [{"kind": "k", "summary": f"at {step_id}", "step_id": step_id} for step_id in ("s3", "s4")]
    assessment = Assessment(guardrail_result={"mode": "block", "verdict": "block", "violations": violations})
    detail = RunDetail.model_construct(run=make_run_model(*steps), assessment=assessment)
    annotations = link_steps(messages, lambda run_id, step_id: f"{run_id}/{step_id}")
    mark_findings(annotations, messages, detail)
    lookup, refund = annotations[TurnKey(1, 0)], annotations[TurnKey(1, 1)]
    assert [note.striptags() for note in lookup.notes + refund.notes] == ["violationat s3", "violationat s4"]
    assert (refund.step_url, [badge.striptags() for badge in refund.badges]) == ("run-0/s4", ["blocked"])
    assert not annotations[TurnKey(0)].notes
