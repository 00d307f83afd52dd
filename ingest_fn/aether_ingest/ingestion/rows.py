"""Validate and mask each type of record, and reduce it to the row that its SQL function expects."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
from pydantic_core import from_json, to_json

from aether.masking import mask_json, mask_parsed_record, may_contain_secret
from aether.normalization.messages import Message, build_transcript
from aether.normalization.sharing.expansion import ExpansionError, ExpansionLimitError, expand_run
from aether.wire.error_codes import ErrorCode
from aether.wire.run import DropReport, OpenRun, Run, Score, ScoreValue
from aether_ingest.errors import ApiException
from aether_ingest.extraction.argument_flows import add_argument_flows
from aether_ingest.extraction.behaviour_metrics import compute_behaviour_metrics
from aether_ingest.extraction.call_sources import CallTracer, extract_session_input
from aether_ingest.extraction.facts import Facts, extract_facts
from aether_ingest.extraction.metrics import compute_metrics
from aether_ingest.extraction.outcomes import extract_outcomes
from aether_ingest.extraction.search_terms import extract_search_terms
from aether_ingest.extraction.step_fields import extract_step_fields
from aether_ingest.extraction.text_index import build_text_index
from aether_ingest.extraction.tool_calls import Call, extract_calls
from aether_ingest.ingestion.shared_values import SharedValues, parse_body
from aether_ingest.ingestion.sharing import EncodedRun, encode_run

type Stage = Callable[[Any], Any]
"""One function in a chain. The first stage receives a record, and the last returns a Row."""

_RUN_FIELDS = (
    *("tenant_id", "workflow_id", "run_id", "environment", "status", "started_at", "finished_at"),
    *("agent_name", "workflow_version", "session_id", "user_id", "tags", "incomplete", "simulated"),
    *("observations_before_guardrails", "max_observations", "sliding_window_days"),
)


@dataclass
class Row:
    """A record in the form that its SQL function expects."""

    key: tuple[str, ...]
    """The record's identifiers, starting with the tenant id."""
    columns: dict[str, Any]
    body: bytes | None = None
    """A run as one line of JSON. Postgres parses it once; inside `columns` it would parse it three times."""
    shared: SharedValues | None = None
    """The values that `body` refers to."""


@dataclass(slots=True)
class _Reduction:
    """A run, its row so far, and the results that later stages read."""

    run: Run
    row: Row
    facts: Facts = field(default_factory=dict)
    transcript: list[Message] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


def build_score_columns(value: ScoreValue) -> dict[str, Any]:
    return {"label": value} if isinstance(value, str) else {"value": float(value)}


def convert_expansion_error(error: ExpansionError) -> ApiException:
    if isinstance(error, ExpansionLimitError):
        return ApiException(413, ErrorCode.PAYLOAD_TOO_LARGE, str(error))
    return ApiException(422, ErrorCode.INVALID_REQUEST, str(error))


def _validate_run(record: Any) -> Run:
    try:
        return Run.model_validate(expand_run(record))
    except ExpansionError as error:
        raise convert_expansion_error(error) from None


def _may_need_masking(encoded: EncodedRun) -> bool:
    # A piece of a string cannot be examined alone, because a secret may span two pieces.
    if may_contain_secret(encoded.body) or any(
        may_contain_secret(text.encode()) for text in encoded.split_texts
    ):
        return True
    if encoded.shared is None:
        return False
    # A rule that depends on the keys around a value has a hint in the body, so none applies here.
    hinted_values = b"[%b]" % b",".join(
        [value for value in encoded.shared.values if may_contain_secret(value)]
    )
    return mask_json(hinted_values) is not hinted_values


def _mask_run(encoded: EncodedRun) -> Run | None:
    """Return the masked run, or None if it has no secret."""
    if not _may_need_masking(encoded):
        return None
    record = parse_body(encoded.body, encoded.shared) if encoded.shared else from_json(encoded.body)
    masked_record = mask_parsed_record(record)
    return None if masked_record == record else Run.model_validate(masked_record)


def _serialize_and_mask_run(run: Run) -> _Reduction:
    # The policy is exempt from masking: it has keys such as `password`, but their values are rules.
    policy, run.guardrail_policy = run.guardrail_policy, None
    columns: dict[str, Any] = {"checked_started_at": run.checked_started_at} if run.checked_started_at else {}
    encoded = encode_run(run)
    if masked_run := _mask_run(encoded):
        run, encoded = masked_run, encode_run(masked_run)
    body, columns["payload_bytes"] = encoded.body, encoded.payload_bytes
    if policy is not None:
        columns["inline_policy"] = policy.model_dump(mode="json", exclude_none=True)
        body = b'%s,"guardrail_policy":%s}' % (body[:-1], policy.model_dump_json(exclude_unset=True).encode())
    return _Reduction(run, Row((run.tenant_id, run.workflow_id, run.run_id), columns, body, encoded.shared))


def validate_and_mask_run(record: Any) -> tuple[Run, Row]:
    """Return the masked run, and a row that has only its body."""
    reduction = _serialize_and_mask_run(_validate_run(record))
    return reduction.run, reduction.row


def _build_field_columns(run: Run) -> dict[str, Any]:
    columns = {name: value for name in _RUN_FIELDS if (value := getattr(run, name)) is not None}
    if run.scores:
        columns["scores"] = [
            {"name": name, "scored_at": run.started_at, "comment": run.score_comments.get(name)}
            | build_score_columns(value)
            for name, value in run.scores.items()
        ]
    return columns


def _build_provenance_columns(item: _Reduction) -> dict[str, Any]:
    run, transcript, facts = item.run, item.transcript, item.facts
    tracer = CallTracer(run, item.calls)
    provenance = add_argument_flows(run, transcript, facts, tracer)
    tracer.trace_remaining_calls(transcript)
    if run.session_id is not None and (input_tokens := extract_session_input(transcript)).strip():
        provenance = (provenance or {}) | {"input": input_tokens}
    columns = {"facts": list(facts), "fact_steps": list(facts.values()), "provenance": provenance}
    # Arguments are the only column values that can be NaN or infinite, which msgspec would encode as null.
    return columns | {"calls": msgspec.Raw(to_json(item.calls, inf_nan_mode="strings"))}


def _create_result_stage(name: str, compute_result: Callable[[Run], Any]) -> Stage:
    def set_result(item: _Reduction) -> _Reduction:
        setattr(item, name, compute_result(item.run))
        return item

    return set_result


def _create_column_stage(build_columns: Callable[[_Reduction], dict[str, Any]]) -> Stage:
    def add_columns(item: _Reduction) -> _Reduction:
        item.row.columns |= build_columns(item)
        return item

    return add_columns


RUN_STAGES: tuple[Stage, ...] = (
    _validate_run,
    _serialize_and_mask_run,
    _create_column_stage(lambda item: _build_field_columns(item.run)),
    _create_column_stage(lambda item: compute_metrics(item.run)),
    _create_result_stage("facts", extract_facts),
    _create_result_stage("transcript", build_transcript),
    _create_result_stage("calls", extract_calls),
    _create_column_stage(_build_provenance_columns),
    _create_column_stage(lambda item: {"text_index": build_text_index(item.transcript, item.run.tenant_id)}),
    _create_column_stage(lambda item: {"terms": extract_search_terms(item.run)}),
    _create_column_stage(lambda item: {"measures": compute_behaviour_metrics(item.run)}),
    _create_column_stage(lambda item: {"outcomes": extract_outcomes(item.run)}),
    _create_column_stage(lambda item: {"step_fields": extract_step_fields(item.run)}),
    lambda item: item.row,
)


def reduce_run(record: Any) -> Row:
    for stage in RUN_STAGES:
        record = stage(record)
    return cast(Row, record)


def reduce_score(record: Any) -> Row:
    score = Score.model_validate_json(mask_json(to_json(record)))
    columns = score.model_dump(exclude={"value"}) | build_score_columns(score.value)
    return Row((score.tenant_id, score.workflow_id, score.run_id), columns)


def reduce_open_run(record: Any) -> Row:
    open_run = OpenRun.model_validate_json(mask_json(to_json(record)))
    return Row((open_run.tenant_id, open_run.workflow_id, open_run.run_id), open_run.model_dump())


def reduce_drop_report(record: Any) -> Row:
    report = DropReport.model_validate(record)
    return Row((report.tenant_id, report.workflow_id, report.loss_id), report.model_dump())
