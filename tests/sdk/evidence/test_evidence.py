import hashlib
import json
import random
from datetime import UTC, datetime, timedelta, timezone
from uuid import UUID

import pytest

from aether._tracing.event_ids import derive_id, generate_event_id
from aether.evidence import EvidenceError, analyze, evidence_of_run

START = datetime(2026, 4, 12, 7, 58, tzinfo=UTC)


def make_uuid(number):
    return str(UUID(int=number))


def make_record(number, elapsed_ms=0, parent=None, **fields):
    return {
        "event_id": make_uuid(number),
        "trace_id": make_uuid(9001),
        "execution_id": make_uuid(9002),
        "source_id": "agent",
        "layer": "agent",
        "signal": "refund",
        "outcome": "success",
        "timestamp": (START + timedelta(milliseconds=elapsed_ms)).isoformat(),
        "clock_offset_ms": 0,
        "uncertainty_ms": 1,
        "parent_event_id": parent and make_uuid(parent),
    } | fields


def make_document(observations, witnesses=None, **fields):
    witnesses = [
        item | {"source_id": "journal"} for item in (observations if witnesses is None else witnesses)
    ]
    batch = {
        "tenant_id": "acme",
        "run_id": make_uuid(9000),
        "observations": observations,
        "witnesses": witnesses,
    }
    return json.dumps(batch | fields).encode()


def get_finding_kinds(report):
    return {finding.kind for finding in report.findings}


def test_matching_sides_are_consistent_and_the_hash_covers_the_input_bytes():
    evidence = make_document(
        [make_record(1), make_record(2, 10, parent=1)], schema_version="aos.observability-input/v1"
    )
    report = analyze(evidence)
    assert (report.status, report.matched, report.missing, report.order_conflicts) == ("consistent", 2, 0, 0)
    assert report.input_sha256 == hashlib.sha256(evidence).hexdigest()


FIRST_EVENT, SECOND_EVENT = make_record(1), make_record(2, 10)
TEMPERATURE_EVENT = make_record(1, value=21.5, unit="C")


@pytest.mark.parametrize(
    ("observations", "witnesses", "expected"),
    [
        ([FIRST_EVENT], [FIRST_EVENT, SECOND_EVENT], {"missing"}),
        ([FIRST_EVENT, SECOND_EVENT], [FIRST_EVENT], {"missing"}),
        ([], [FIRST_EVENT], {"missing"}),
        ([FIRST_EVENT], [SECOND_EVENT | {"timestamp": FIRST_EVENT["timestamp"]}], {"missing"}),
        ([FIRST_EVENT, FIRST_EVENT], [FIRST_EVENT], {"duplicate"}),
        ([FIRST_EVENT], [FIRST_EVENT, FIRST_EVENT], {"duplicate"}),
        ([FIRST_EVENT], [make_record(1, outcome="failure")], {"conflicting_outcome"}),
        ([TEMPERATURE_EVENT], [TEMPERATURE_EVENT | {"value": 21.500001}], {"conflicting_value"}),
        ([make_record(1, value=1, unit="s")], [make_record(1, value=1000, unit="ms")], {"conflicting_value"}),
        (
            [TEMPERATURE_EVENT | {"value": 2**53}],
            [TEMPERATURE_EVENT | {"value": 2**53 + 1}],
            {"conflicting_value"},
        ),
        ([FIRST_EVENT], [make_record(1, execution_id=make_uuid(5))], {"conflicting_identity"}),
        ([make_record(1, parent=7)], None, {"broken_link"}),
        ([FIRST_EVENT, make_record(2, 10, parent=1, trace_id=make_uuid(5))], None, {"broken_link"}),
        (
            [FIRST_EVENT, SECOND_EVENT, make_record(3, 20, parent=1)],
            [FIRST_EVENT, SECOND_EVENT, make_record(3, 20, parent=2)],
            {"broken_link"},
        ),
        ([make_record(1, parent=1)], None, {"cycle"}),
        (
            [make_record(1, parent=2), make_record(2)],
            [FIRST_EVENT, make_record(2, parent=1)],
            {"cycle", "uncertain_order"},
        ),
        ([FIRST_EVENT, make_record(2, -3, parent=1)], None, {"reversed_order"}),
        ([FIRST_EVENT, make_record(2, 10, parent=1)], [FIRST_EVENT, make_record(2, -3)], {"reversed_order"}),
        ([FIRST_EVENT, make_record(2, 10, parent=1, clock_offset_ms=20)], None, {"reversed_order"}),
    ],
)
def test_contradictions_are_inconsistent(observations, witnesses, expected):
    report = analyze(make_document(observations, witnesses))
    assert (report.status, get_finding_kinds(report)) == ("inconsistent", expected)


@pytest.mark.parametrize(
    ("observations", "witnesses", "expected"),
    [
        ([], [], {"no_evidence"}),
        ([FIRST_EVENT], [], {"unwitnessed"}),
        ([FIRST_EVENT, make_record(2, signal="plan")], [FIRST_EVENT], {"unwitnessed"}),
        ([FIRST_EVENT, make_record(2, outcome="failure")], [FIRST_EVENT], {"unwitnessed"}),
        ([make_record(1, outcome="unknown")], None, {"unconfirmed"}),
        ([FIRST_EVENT], [make_record(1, outcome="observed")], {"unconfirmed"}),
        ([FIRST_EVENT], [make_record(1, signal="charge")], {"unconfirmed"}),
        ([TEMPERATURE_EVENT], [FIRST_EVENT], {"unconfirmed"}),
        ([make_record(1, source_id="journal")], None, {"same_source"}),
        ([make_record(1, uncertainty_ms=None)], None, {"uncalibrated"}),
        ([FIRST_EVENT, make_record(2, -2, parent=1)], None, {"uncertain_order"}),
        (
            [FIRST_EVENT, make_record(2, -9000, parent=1, clock_offset_ms=None)],
            None,
            {"uncalibrated", "uncertain_order"},
        ),
    ],
)
def test_unconfirmed_evidence_is_inconclusive(observations, witnesses, expected):
    report = analyze(make_document(observations, witnesses))
    assert (report.status, get_finding_kinds(report), report.order_conflicts) == ("inconclusive", expected, 0)


def test_witness_without_a_parent_need_not_confirm_the_order():
    assert (
        analyze(
            make_document([FIRST_EVENT, make_record(2, 10, parent=1)], [FIRST_EVENT, make_record(2)])
        ).status
        == "consistent"
    )


def test_clock_offset_is_corrected_on_the_timeline():
    report = analyze(
        make_document([FIRST_EVENT, make_record(2, -490, parent=1, clock_offset_ms=-500, uncertainty_ms=2.5)])
    )
    last = report.timeline[-1]
    assert report.status == "consistent"
    assert last.corrected_at == START + timedelta(milliseconds=10)
    assert (last.latest - last.corrected_at, last.corrected_at - last.earliest) == (
        timedelta(0, 0, 2500),
    ) * 2


def test_reversed_order_is_detected_across_an_uncalibrated_event():
    chain = [FIRST_EVENT, make_record(2, parent=1, uncertainty_ms=None), make_record(3, -50, parent=2)]
    [finding] = [finding for finding in analyze(make_document(chain, [])).findings if finding.conflict]
    assert (finding.kind, [item.int for item in finding.event_ids]) == ("reversed_order", [3, 1])


def test_each_cycle_is_reported_even_at_the_record_limit():
    cycle_records = [make_record(n, parent=n % 498 + 1) for n in range(1, 499)]
    report = analyze(
        make_document([*cycle_records, make_record(600, parent=601), make_record(601, parent=600)])
    )
    assert sorted(len(finding.event_ids) for finding in report.findings if finding.kind == "cycle") == [
        2,
        498,
    ]


def generate_calibrated_history(rng):
    """Generate causally ordered events, timestamped by skewed clocks within their stated uncertainty."""
    true_us, sides = {}, ([], [])
    for number in range(1, rng.randint(2, 12)):
        parent = rng.choice([None, *true_us])
        true_us[number] = true_us.get(parent, 0) + rng.choice([0, 1, 300, 5000, 80_000])
        for side in sides:
            for _ in range(rng.choice([0, 1, 1, 1, 1, 2])):
                offset_us, bound_us = rng.randint(-(10**10), 10**10), rng.choice([0, 100, 700, 20_000])
                error_us = rng.choice([-bound_us, bound_us, rng.randint(-bound_us, bound_us)])
                timestamp = START + timedelta(microseconds=true_us[number] + offset_us + error_us)
                zone = timezone(timedelta(minutes=rng.choice([0, 330, -480])))
                clock = {"clock_offset_ms": offset_us / 1000, "uncertainty_ms": bound_us / 1000}
                if rng.random() < 0.15:
                    clock[rng.choice(list(clock))] = None
                side.append(
                    make_record(
                        number, parent=parent, timestamp=timestamp.astimezone(zone).isoformat(), **clock
                    )
                )
    return sides


def test_reversed_order_has_no_false_positives_or_negatives_with_calibrated_clocks():
    rng, reversal_count = random.Random(6), 0
    for _ in range(400):
        observations, witnesses = generate_calibrated_history(rng)
        assert analyze(make_document(observations, witnesses)).order_conflicts == 0
        for cause in observations[:1]:
            duplicates = [item for item in observations if item["event_id"] == cause["event_id"]]
            if all(None not in (item["clock_offset_ms"], item["uncertainty_ms"]) for item in duplicates):
                effect = make_record(99, -42, parent=UUID(cause["event_id"]).int)
                assert analyze(make_document([*observations, effect], witnesses)).order_conflicts == 1
                reversal_count += 1
    assert reversal_count > 200


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        (make_document([make_record(1, api_key="x")]), r"observations\[0\].api_key: Extra inputs"),
        (make_document([], metadata={}), "metadata: Extra inputs"),
        (make_document([], run_id="run-1"), "run_id: .*UUID"),
        (make_document([], schema_version="v2"), "schema_version"),
        (make_document([make_record(1, timestamp="2026-04-12T07:58:00")]), "timestamp: .*timezone"),
        (make_document([make_record(1, timestamp=1775980680)]), "timestamp: must be a date and time"),
        (make_document([make_record(1, timestamp="0001-01-01T00:00:00+09:00")]), "year"),
        (make_document([make_record(1, value=float("nan"), unit="C")]), "finite"),
        (make_document([make_record(1, value=True, unit="count")]), "value"),
        (make_document([make_record(1, value=3)]), "value and unit"),
        (make_document([make_record(1, value=3, unit="kg")]), "unit"),
        (make_document([make_record(1, uncertainty_ms=-1)]), "uncertainty_ms"),
        (make_document([make_record(1, clock_offset_ms=1e300)]), "clock_offset_ms"),
        (make_document([make_record(1, layer="cloud")]), "layer"),
        (make_document([FIRST_EVENT] * 501, []), "observations: .*at most 500"),
        (make_document([FIRST_EVENT]) + b" " * 2**20, "1 MiB"),
        (make_document([FIRST_EVENT])[:-1] + b', "witnesses": []}', "'witnesses' appears twice"),
        (b"[" * 100_000, "nested too deeply"),
        (b"", "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_evidence_is_rejected_with_field_and_cause(evidence, message):
    with pytest.raises(EvidenceError, match=message):
        analyze(evidence)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_utf8_with_bom_and_utf16_files_are_accepted(encoding):
    assert (
        analyze(make_document([make_record(1, outcome="Success")]).decode().encode(encoding)).status
        == "consistent"
    )


def make_run_with_events(*event_ids):
    refund = {"name": "refund", "kind": "tool", "started_at": START}
    steps = [{"name": "plan"}, *(refund | {"event_id": event_id} for event_id in event_ids)]
    return {
        "tenant_id": "acme",
        "workflow_id": "refunds",
        "run_id": "r1",
        "started_at": START,
        "steps": steps,
    }


def make_event_id(run_id):
    return str(generate_event_id(derive_id("acme", "refunds", run_id)))


def make_journal_entry(event_id, **fields):
    return {"event_id": event_id, "timestamp": START.isoformat(), "amount": 500} | fields


def test_shared_journal_is_filtered_to_the_run_by_event_id():
    run_event_id = make_event_id("r1")
    journal = [
        make_journal_entry(make_event_id("r0")),
        make_journal_entry(run_event_id),
        make_journal_entry("made-by-hand", timestamp="2026-04-11T07:58:00Z"),
    ]
    assert (
        analyze(evidence_of_run(make_run_with_events(run_event_id), journal, uncertainty_ms=50)).status
        == "consistent"
    )
    assert get_finding_kinds(analyze(evidence_of_run(make_run_with_events(run_event_id), journal))) == {
        "uncalibrated"
    }


@pytest.mark.parametrize("second_id", [make_uuid(5), "retry-1", ""])
def test_unattributed_entry_within_the_run_time_window_is_included(second_id):
    run_event_id = make_event_id("r1")
    report = analyze(
        evidence_of_run(
            make_run_with_events(run_event_id),
            [make_journal_entry(run_event_id), make_journal_entry(second_id)],
            uncertainty_ms=1,
        )
    )
    assert (report.status, report.matched, report.missing) == ("inconsistent", 1, 1)


@pytest.mark.parametrize(
    ("entry_fields", "status"),
    [
        ({"Outcome": "failure"}, "inconsistent"),
        ({"status": "Declined"}, "inconsistent"),
        ({"status": "pending"}, "inconclusive"),
        ({"status": "succeeded"}, "consistent"),
        ({"status": 200, "outcome": "success"}, "consistent"),
    ],
)
def test_journal_status_maps_to_the_outcome(entry_fields, status):
    journal = [{"Event ID": "k", "Timestamp": START.isoformat(), **entry_fields}]
    assert analyze(evidence_of_run(make_run_with_events("k"), journal, uncertainty_ms=1)).status == status


def test_outer_tool_effect_may_follow_the_nested_tool_effect():
    run = make_run_with_events("outer", "inner")
    run["steps"][1]["step_id"] = run["steps"][2]["parent_step_id"] = "s1"
    journal = [
        make_journal_entry("inner"),
        make_journal_entry("outer", timestamp=(START + timedelta(seconds=1)).isoformat()),
    ]
    assert analyze(evidence_of_run(run, journal, uncertainty_ms=1)).status == "consistent"


def test_a_call_that_the_run_never_reported_is_missing():
    journal = [make_journal_entry(make_event_id("r1")), make_journal_entry("", run_id="r1")]
    assert analyze(evidence_of_run(make_run_with_events(), journal)).missing == 2


def test_custom_event_ids_exclude_only_entries_with_another_run_id():
    journal = [
        make_journal_entry("key-1"),
        make_journal_entry("key-2"),
        make_journal_entry("key-3", run_id="r2"),
    ]
    report = analyze(evidence_of_run(make_run_with_events("key-1"), journal))
    assert (report.matched, report.missing) == (1, 1)


def test_journal_calibration_fields_are_parsed_from_strings():
    journal = [
        make_journal_entry(
            "k", clock_offset_ms="-250.5", uncertainty_ms="2", value="1", unit="count", outcome=""
        )
    ]
    [witness] = evidence_of_run(make_run_with_events("k"), journal, uncertainty_ms=50).witnesses
    assert (witness.clock_offset_ms, witness.uncertainty_ms, witness.value) == (-250.5, 2, 1)


def test_error_names_the_invalid_journal_entry():
    with pytest.raises(EvidenceError, match="journal entry 2: timestamp"):
        evidence_of_run(
            make_run_with_events("k"),
            [make_journal_entry("k"), make_journal_entry("k", timestamp="2026-04-12 07:58")],
        )
    with pytest.raises(EvidenceError, match=r"journal entry 1: .*event_id"):
        evidence_of_run(make_run_with_events("k"), [{"id": "k"}])
