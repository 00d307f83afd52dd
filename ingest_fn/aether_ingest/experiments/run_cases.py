"""Building cases from stored runs."""

from collections.abc import Iterator
from typing import Any, TypedDict

from aether.normalization.messages import TranscriptBuilder, get_opening_and_answer
from aether.wire.datasets import (
    MAX_CASE_RUNS,
    Case,
    CaseAddition,
    CaseChange,
    CaseSource,
    RunSelection,
    SkippedCase,
)
from aether.wire.error_codes import ErrorCode
from aether_ingest.database import Database, Operation
from aether_ingest.errors import ApiException
from aether_ingest.experiments import recordings
from aether_ingest.experiments.cases import store_cases, update_case
from aether_ingest.experiments.collections import CollectionKey
from aether_ingest.run_search import read_contents


class _SourceArguments(CollectionKey):
    run_ids: list[str]
    include_session: bool
    max_runs: int


class _SourceRow(TypedDict):
    attempt_id: str
    is_case: bool
    """The collection has a case with this id."""
    is_in_case: bool
    """The run is part of one of the collection's cases."""
    source: dict[str, Any] | None
    """A CaseSource without its output. None if the run is not stored."""


LIST_CASE_SOURCES = Operation[_SourceArguments, list[_SourceRow]]("case_sources")


def _build_case(db: Database, key: CollectionKey, row: _SourceRow, selection: RunSelection) -> Case:
    attempt_ids = row["source"]["run_ids"] if row["source"] else []
    if len(attempt_ids) > MAX_CASE_RUNS:
        message = f"its session has more than {MAX_CASE_RUNS} runs up to this one; add it without its session"
        raise ApiException(413, ErrorCode.PAYLOAD_TOO_LARGE, message)
    contents = [
        content and recordings.share_messages(content) for content in read_contents(db, key, attempt_ids)
    ]
    if not row["source"] or None in contents:
        raise ApiException(404, ErrorCode.NOT_FOUND, "this workflow has no such run")
    recording = recordings.build_recording(contents)
    runs, builder = recording.expand_runs(), TranscriptBuilder()
    for run in runs:
        builder.add_run(run)
    output = runs[-1].output_payload
    if output is None:
        last_messages = [message for message in builder.messages if message.run_id == runs[-1].run_id]
        output = get_opening_and_answer(last_messages)[1] or None
    return Case(
        case_id=row["attempt_id"],
        input=get_opening_and_answer(builder.messages)[0]
        if runs[0].input_payload is None
        else runs[0].input_payload,
        expected_output=output
        if selection.expect_recorded_output
        else recordings.mask_fields({"expected_output": selection.expected_output})["expected_output"],
        turns=[message.content for message in builder.messages if message.role == "user" and message.content],
        source=CaseSource(**row["source"], output=output, error=runs[-1].error),
        recording=recording,
    )


def add_runs(db: Database, key: CollectionKey, run_ids: list[str], selection: RunSelection) -> CaseAddition:
    """Copy runs into cases. A case that exists is kept, and takes an expected output given for it by id.

    The `run_ids` of a search are newest first, and one that is already part of a case is omitted.
    """
    is_search = selection.run_ids is None
    arguments: _SourceArguments = {
        **key,
        "run_ids": list(dict.fromkeys(run_ids)),
        "include_session": selection.include_session,
        "max_runs": MAX_CASE_RUNS,
    }
    rows = db.execute(LIST_CASE_SOURCES, arguments)

    def build_new_cases() -> Iterator[Case | SkippedCase]:
        included_run_ids: set[str] = set()
        for row in rows:
            is_included = row["is_in_case"] or row["attempt_id"] in included_run_ids
            if row["is_case"] or (is_search and is_included):
                continue
            try:
                case = _build_case(db, key, row, selection)
            except recordings.CONTENT_ERRORS as error:
                yield recordings.describe_skipped_case(row["attempt_id"], error)
            else:
                included_run_ids.update(case.source.run_ids if case.source else ())
                yield case

    total = store_cases(db, key, build_new_cases(), is_masked=True)
    for row in rows:
        if row["is_case"] and not is_search and selection.expected_output is not None:
            change = CaseChange(expected_output=selection.expected_output)
            total.merge_counts(update_case(db, key, row["attempt_id"], change))
        elif row["is_case"]:
            total.unchanged += 1
    return total
