"""The routes under a workflow's `/datasets` and `/experiments`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

from pydantic import BaseModel

from aether.client import Client
from aether.typed_client.base import BaseApi, Paging, TimePaging, encode_segment, iterate_items
from aether.typed_client.workflow import HistoryFilters
from aether.wire.datasets import (
    MAX_BATCH_CASES,
    MAX_CASE_BYTES,
    MAX_CASES,
    Case,
    CaseAddition,
    CaseChange,
    CasePage,
    DatasetDefinition,
    DatasetPage,
    DatasetSummary,
    RunSelection,
    StoredCase,
)
from aether.wire.experiments import (
    CaseComparisonPage,
    CaseDetail,
    CaseResult,
    ChangeKind,
    Experiment,
    ExperimentDefinition,
    ExperimentPage,
    ResultAddition,
    StoredResult,
)
from aether.wire.response import EmptyResponse, Page

_RUNS_PER_REQUEST = 50


def _encode_batches(key: str, models: Iterable[BaseModel]) -> Iterator[bytes]:
    """Yield request bodies `{key: [...]}` that are within the limits of one request."""
    batch: list[bytes] = []
    byte_count = 0
    for model in models:
        encoded = model.model_dump_json(exclude_defaults=True, exclude={"has_recording"}).encode()
        if batch and (len(batch) == MAX_BATCH_CASES or byte_count + len(encoded) > MAX_CASE_BYTES):
            yield b'{"%b":[%b]}' % (key.encode(), b",".join(batch))
            batch, byte_count = [], 0
        batch.append(encoded)
        byte_count += len(encoded)
    yield b'{"%b":[%b]}' % (key.encode(), b",".join(batch))


def _assign_case_ids(cases: Iterable[Case]) -> Iterator[Case]:
    """Number the default ids of cases with equal inputs, so that one does not replace another."""
    counts: Counter[str] = Counter()
    for case in cases:
        if case.case_id is None:
            counts[case_id := case.compute_case_id()] += 1
            suffix = f"-{counts[case_id]}" if counts[case_id] > 1 else ""
            case = case.model_copy(update={"case_id": case_id + suffix})
        yield case


class _CaseCollectionApi(BaseApi):
    """The routes that datasets and experiments have in common. `name` is that of one of them."""

    _collection: str

    def __init__(self, client: Client, tenant_id: str, workflow_id: str) -> None:
        workflow_path = f"/workflows/{encode_segment(tenant_id)}/{encode_segment(workflow_id)}"
        super().__init__(client, f"{workflow_path}/{self._collection}")

    def list_cases(self, name: str, *, recordings: bool = False, **paging: Unpack[Paging]) -> CasePage:
        """In the order in which they were added. A page of large cases is shorter than `limit`."""
        parameters = {"recordings": recordings, **paging}
        return self._send_request(CasePage, "GET", f"/{encode_segment(name)}/cases", parameters)

    def iterate_cases(self, name: str, *, recordings: bool = False) -> Iterator[StoredCase]:
        return iterate_items(self.list_cases, name, recordings=recordings, limit=MAX_BATCH_CASES)

    def add_cases(self, name: str, cases: Iterable[Case]) -> CaseAddition:
        """Add any number of cases, in as many requests as they need."""
        total = CaseAddition()
        for body in _encode_batches("cases", _assign_case_ids(cases)):
            batch = self._send_request(CaseAddition, "POST", f"/{encode_segment(name)}/cases", body=body)
            total.merge_counts(batch)
        return total

    def add_runs(
        self,
        name: str,
        selection: RunSelection | None = None,
        *,
        max_cases: int = MAX_CASES,
        limit: int = _RUNS_PER_REQUEST,
        cursor: str | None = None,
        **filters: Unpack[HistoryFilters],
    ) -> CaseAddition:
        """Copy `selection.run_ids`, or else the newest runs that match `filters`, into cases.

        `limit` is the number of runs that one request examines.
        """
        total = CaseAddition()
        path, body = f"/{encode_segment(name)}/runs", selection or RunSelection()
        while (remaining := max_cases - total.added - total.updated - total.unchanged) > 0:
            parameters: Mapping[str, Any] = filters
            paging = {"limit": min(remaining, limit), "cursor": cursor}
            batch = self._send_request(CaseAddition, "POST", path, {**parameters, **paging}, body=body)
            total.merge_counts(batch)
            if not (cursor := batch.next):
                break
        total.next = cursor
        return total


class DatasetApi(_CaseCollectionApi):
    """Adding cases or runs to a dataset that does not exist creates it."""

    _collection = "datasets"

    def list_datasets(self, **paging: Unpack[Paging]) -> DatasetPage:
        return self._send_request(DatasetPage, "GET", "", paging)

    def create_dataset(self, name: str, description: str | None = None) -> DatasetSummary:
        body = DatasetDefinition(name=name, description=description)
        return self._send_request(DatasetSummary, "POST", "", body=body)

    def get_dataset(self, name: str) -> DatasetSummary:
        return self._send_request(DatasetSummary, "GET", f"/{encode_segment(name)}")

    def delete_dataset(self, name: str) -> EmptyResponse:
        return self._send_request(EmptyResponse, "DELETE", f"/{encode_segment(name)}")

    def get_case(self, name: str, case_id: str) -> StoredCase:
        return self._send_request(StoredCase, "GET", _build_case_path(name, case_id))

    def update_case(self, name: str, case_id: str, change: CaseChange) -> StoredCase:
        body = change.model_dump(exclude_unset=True)
        return self._send_request(StoredCase, "PUT", _build_case_path(name, case_id), body=body)

    def delete_case(self, name: str, case_id: str) -> EmptyResponse:
        return self._send_request(EmptyResponse, "DELETE", _build_case_path(name, case_id))


class ExperimentApi(_CaseCollectionApi):
    _collection = "experiments"

    def list_experiments(
        self, *, dataset: str | None = None, **filters: Unpack[TimePaging]
    ) -> ExperimentPage:
        return self._send_request(ExperimentPage, "GET", "", {"dataset": dataset, **filters})

    def create_experiment(
        self, definition: ExperimentDefinition, *, restart: bool = False, staged_name: str | None = None
    ) -> Experiment:
        """An existing experiment keeps its cases and results, unless `restart` discards them.

        The experiment `staged_name` replaces an existing one atomically, and takes its name.
        """
        parameters = {"restart": restart, "staged_name": staged_name}
        return self._send_request(Experiment, "POST", "", parameters, body=definition)

    def get_experiment(self, name: str) -> Experiment:
        return self._send_request(Experiment, "GET", f"/{encode_segment(name)}")

    def delete_experiment(self, name: str) -> EmptyResponse:
        return self._send_request(EmptyResponse, "DELETE", f"/{encode_segment(name)}")

    def add_results(self, name: str, results: Iterable[CaseResult]) -> ResultAddition:
        """Store any number of results, in as many requests as they need."""
        total = ResultAddition(stored=0)
        for body in _encode_batches("results", results):
            batch = self._send_request(ResultAddition, "POST", f"/{encode_segment(name)}/results", body=body)
            total.stored += batch.stored
            total.skipped += batch.skipped
        return total

    def list_results(self, name: str, **paging: Unpack[Paging]) -> Page[StoredResult]:
        return self._send_request(Page[StoredResult], "GET", f"/{encode_segment(name)}/results", paging)

    def list_case_comparisons(
        self, name: str, *, outcome: ChangeKind | None = None, **paging: Unpack[Paging]
    ) -> CaseComparisonPage:
        """Each case against the baseline, with the largest regression first."""
        parameters = {"outcome": outcome, **paging}
        return self._send_request(CaseComparisonPage, "GET", f"/{encode_segment(name)}/changes", parameters)

    def get_case_detail(self, name: str, case_id: str, *, trial: int = 0) -> CaseDetail:
        """Only the results of `trial` have their recordings."""
        return self._send_request(CaseDetail, "GET", _build_case_path(name, case_id), {"trial": trial})


def _build_case_path(name: str, case_id: str) -> str:
    return f"/{encode_segment(name)}/cases/{encode_segment(case_id)}"
