"""Gives imported conversations ids and start times that stay the same when a file is imported again."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from aether.client import ApiError, Client
from aether.typed_client import WorkflowApi
from aether.typed_client.base import iterate_items
from aether.wire.error_codes import ErrorCode
from aether_stack import output
from aether_stack.cli.upload import SourceLocation
from aether_stack.cli.upload_report import UploadReport
lazy from aether_ingest.ingestion.adapters.chat import UNDATED_TAG, convert_chat

type LocatedObject = tuple[SourceLocation, dict[str, Any]]


class ChatImporter:
    def __init__(self, client: Client, tenant_id: str | None, workflow_id: str | None) -> None:
        self._client, self._tenant_id, self._workflow_id = client, tenant_id or "default", workflow_id
        self._start_times: dict[tuple[str, str], dict[str, datetime] | None] = {}
        self._import_time = datetime.now(UTC)

    def convert_documents(
        self, documents: Iterator[LocatedObject], report: UploadReport
    ) -> Iterator[LocatedObject]:
        occurrence_counts: Counter[tuple[str, str]] = Counter()
        for index, (location, document) in enumerate(documents):
            try:
                run = convert_chat(document)
                if not run.setdefault("workflow_id", self._workflow_id):
                    raise ValueError("workflow_id: the line has none; pass --workflow")
            except (ValueError, RecursionError) as error:
                report.add_rejection(location, str(error))
                continue
            if run["run_id"] != document.get("run_id"):  # Equal lines of one file are separate conversations.
                occurrence_counts[key := (location.file, run["run_id"])] += 1
                if occurrence_counts[key] > 1:
                    run["run_id"] += f"-{occurrence_counts[key]}"
            if UNDATED_TAG in run.get("tags", ()):
                run["started_at"] = self._choose_start_time(run, location, index).isoformat()
            yield location, run

    def _choose_start_time(self, run: dict[str, Any], location: SourceLocation, index: int) -> datetime:
        """Another `started_at` would make a stored run a new attempt, so a stored run keeps its own."""
        workflow_key = (str(run.get("tenant_id", self._tenant_id)), str(run["workflow_id"]))
        if workflow_key not in self._start_times:
            self._start_times[workflow_key] = self._fetch_start_times(*workflow_key)
        start_times = self._start_times[workflow_key]
        if start_times is None and (path := Path(location.file)).is_file():
            offset = timedelta(microseconds=(location.line or 0) + (location.column or 0))
            return datetime.fromtimestamp(path.stat().st_mtime, UTC) + offset
        default = self._import_time + timedelta(microseconds=index)
        return default if start_times is None else start_times.setdefault(str(run["run_id"]), default)

    def _fetch_start_times(self, tenant_id: str, workflow_id: str) -> dict[str, datetime] | None:
        """Return None if the key may not read runs."""
        workflow = WorkflowApi(self._client, tenant_id, workflow_id)
        try:
            runs = iterate_items(workflow.list_runs, tag=[UNDATED_TAG], limit=1000)
            return {run.run_id: run.started_at for run in runs}
        except ApiError as error:
            if error.code == ErrorCode.NOT_FOUND:
                return {}
            if error.code != ErrorCode.PERMISSION_DENIED:
                raise
        output.print_note(
            "This key cannot read runs, so a line without a time gets the modification time of its file."
            " Importing a file again after it has changed stores those lines as new attempts."
        )
        return None
