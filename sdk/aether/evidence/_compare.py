"""Matches observations with witnesses by event id, and reports conflicts and inconclusive findings."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from uuid import UUID

from aether.evidence._input import Evidence, Observation, Outcome, read_evidence
from aether.evidence._order import (
    RecordsByEventId,
    check_parent_links,
    find_cycles,
    get_corrected_time,
    get_time_interval,
)
from aether.evidence._report import (
    ConflictKind,
    Finding,
    InconclusiveKind,
    Report,
    Side,
    Status,
    TimelineEntry,
)


def analyze(evidence: bytes | Evidence) -> Report:
    """Compare evidence, given as a file's bytes or as a model. Raises `EvidenceError` if it is invalid."""
    document = evidence if isinstance(evidence, bytes) else evidence.to_bytes()
    parsed_evidence = read_evidence(document)
    observed, witnessed = (
        _group_by_event_id(parsed_evidence.observations),
        _group_by_event_id(parsed_evidence.witnesses),
    )
    pairs = [
        (observations[0], witnessed[event_id][0])
        for event_id, observations in observed.items()
        if len(observations) == len(witnessed.get(event_id, ())) == 1
    ]
    findings = [
        *_find_unmatched_events(observed, witnessed),
        *_check_side("observations", observed, witnessed),
        *_check_side("witnesses", witnessed, observed),
        *(finding for observation, witness in pairs for finding in _compare_records(observation, witness)),
        *find_cycles(parsed_evidence.observations + parsed_evidence.witnesses),
    ]
    findings.sort(key=lambda finding: not finding.conflict)
    status: Status = "consistent"
    if findings:
        status = "inconsistent" if findings[0].conflict else "inconclusive"
    finding_kinds = [finding.kind for finding in findings]
    matched_count = len(pairs) - finding_kinds.count("conflicting_identity")
    missing_count, order_conflict_count = (
        finding_kinds.count("missing"),
        finding_kinds.count("reversed_order"),
    )
    return Report(
        status=status,
        summary=f"{status.capitalize()}: {matched_count} matched, {missing_count} missing, "
        f"{finding_kinds.count('duplicate')} duplicated, {order_conflict_count} out of order.",
        tenant_id=parsed_evidence.tenant_id,
        run_id=parsed_evidence.run_id,
        input_sha256=hashlib.sha256(document).hexdigest(),
        observations=len(parsed_evidence.observations),
        witnesses=len(parsed_evidence.witnesses),
        matched=matched_count,
        missing=missing_count,
        order_conflicts=order_conflict_count,
        findings=findings,
        timeline=_build_timeline(parsed_evidence, findings),
    )


def _group_by_event_id(records: list[Observation]) -> RecordsByEventId:
    events: RecordsByEventId = {}
    for record in records:
        events.setdefault(record.event_id, []).append(record)
    return events


def _find_unmatched_events(observed: RecordsByEventId, witnessed: RecordsByEventId) -> Iterator[Finding]:
    if not observed and not witnessed:
        yield Finding(kind="no_evidence", summary="There are no records to compare.")
    for event_id, (witness, *_) in witnessed.items():
        if event_id not in observed:
            summary = f"{witness.source_id} recorded {witness.signal}, which the agent did not report."
            yield Finding(kind="missing", side="observations", event_ids=[event_id], summary=summary)
    witnessed_signals = {witness.signal for records in witnessed.values() for witness in records}
    for event_id, (observation, *_) in observed.items():
        if event_id not in witnessed:
            # A missing witness is a conflict only if the witness records other events with this signal.
            is_witness_expected = observation.signal in witnessed_signals and observation.outcome in (
                Outcome.SUCCESS,
                Outcome.OBSERVED,
            )
            yield Finding(
                kind="missing" if is_witness_expected else "unwitnessed",
                side="witnesses",
                event_ids=[event_id],
                summary=f"{observation.source_id} reported {observation.signal} ({observation.outcome}), "
                "which no witness recorded.",
            )


def _format_occurrence_count(count: int) -> str:
    return {0: "not at all", 1: "once", 2: "twice"}.get(count, f"{count} times")


def _describe_duplicate(records: list[Observation], other_side_records: list[Observation]) -> str:
    other_source = other_side_records[0].source_id if other_side_records else "the other side"
    return (
        f"{records[0].source_id} recorded {records[0].signal} {_format_occurrence_count(len(records))}; "
        f"{other_source} recorded it {_format_occurrence_count(len(other_side_records))}."
    )


def _check_side(
    side: Side, side_events: RecordsByEventId, other_side_events: RecordsByEventId
) -> Iterator[Finding]:
    uncalibrated_events_by_source: dict[str, list[UUID]] = defaultdict(list)
    for event_id, records in side_events.items():
        if len(records) > 1:
            summary = _describe_duplicate(records, other_side_events.get(event_id, []))
            yield Finding(kind="duplicate", side=side, event_ids=[event_id], summary=summary)
        for source in dict.fromkeys(
            record.source_id for record in records if get_time_interval(record) is None
        ):
            uncalibrated_events_by_source[source].append(event_id)
    for source, event_ids in uncalibrated_events_by_source.items():
        summary = f"The clock offset or uncertainty of {source} is unknown for {len(event_ids)} event(s)."
        yield Finding(kind="uncalibrated", side=side, event_ids=event_ids, summary=summary)
    yield from check_parent_links(side, side_events, other_side_events)


def _compare_records(observation: Observation, witness: Observation) -> Iterator[Finding]:
    def build_finding(
        kind: ConflictKind | InconclusiveKind, observed_value: object, witnessed_value: object
    ) -> Finding:
        summary = (
            f"For {observation.signal}, {observation.source_id} says {observed_value}; "
            f"{witness.source_id} says {witnessed_value}."
        )
        return Finding(kind=kind, event_ids=[observation.event_id], summary=summary)

    if (observation.trace_id, observation.execution_id) != (witness.trace_id, witness.execution_id):
        identities = (
            f"trace {record.trace_id}, execution {record.execution_id}" for record in (observation, witness)
        )
        yield build_finding("conflicting_identity", *identities)
        return
    if observation.source_id == witness.source_id:
        summary = (
            f"Both records of {observation.signal} come from {observation.source_id}, "
            "so neither confirms the other."
        )
        yield Finding(kind="same_source", event_ids=[observation.event_id], summary=summary)
    if observation.signal != witness.signal:
        yield build_finding("unconfirmed", f"the signal is {observation.signal}", witness.signal)
    outcomes = {observation.outcome, witness.outcome}
    if outcomes == {Outcome.SUCCESS, Outcome.FAILURE}:
        yield build_finding("conflicting_outcome", observation.outcome, witness.outcome)
    elif len(outcomes) > 1 or Outcome.UNKNOWN in outcomes:
        yield build_finding("unconfirmed", observation.outcome, witness.outcome)
    if observation.unit and not witness.unit:
        yield build_finding(
            "unconfirmed", f"{observation.value} {observation.unit}", "nothing about the value"
        )
    elif observation.unit and (observation.value, observation.unit) != (witness.value, witness.unit):
        yield build_finding(
            "conflicting_value", f"{observation.value} {observation.unit}", f"{witness.value} {witness.unit}"
        )
    if observation.parent_event_id and witness.parent_event_id not in (None, observation.parent_event_id):
        yield build_finding(
            "broken_link", f"the parent is {observation.parent_event_id}", witness.parent_event_id
        )


def _build_timeline(evidence: Evidence, findings: list[Finding]) -> list[TimelineEntry]:
    finding_kinds_by_event: dict[UUID, set[ConflictKind | InconclusiveKind]] = defaultdict(set)
    for finding in findings:
        for event_id in finding.event_ids:
            finding_kinds_by_event[event_id].add(finding.kind)
    sides: dict[Side, list[Observation]] = {
        "observations": evidence.observations,
        "witnesses": evidence.witnesses,
    }
    entries = []
    for side, records in sides.items():
        for record in records:
            earliest, latest = get_time_interval(record) or (None, None)
            entries.append(
                TimelineEntry(
                    **dict(record),
                    side=side,
                    corrected_at=get_corrected_time(record),
                    earliest=earliest,
                    latest=latest,
                    findings=sorted(finding_kinds_by_event[record.event_id]),
                )
            )
    return sorted(entries, key=lambda entry: entry.corrected_at or entry.timestamp)
