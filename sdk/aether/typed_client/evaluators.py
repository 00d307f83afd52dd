"""The routes of a workflow that use the function's model endpoint."""

from typing import Any, Unpack

from aether.client import Client
from aether.typed_client.base import BaseApi, TimeFilters, TimePaging, encode_segment
from aether.wire.evaluators import (
    AlertExplanation,
    Evaluation,
    EvaluationState,
    Evaluator,
    EvaluatorDefinition,
    EvaluatorList,
    JudgedRun,
    Judgment,
    RetryResult,
)
from aether.wire.response import EmptyResponse, Page
from aether.wire.run import Run


def _build_path(name: str, suffix: str = "") -> str:
    return f"/evaluators/{encode_segment(name)}{suffix}"


class EvaluatorApi(BaseApi):
    def __init__(self, client: Client, tenant_id: str, workflow_id: str) -> None:
        super().__init__(client, f"/workflows/{encode_segment(tenant_id)}/{encode_segment(workflow_id)}")

    def list_evaluators(self, **filters: Unpack[TimeFilters]) -> EvaluatorList:
        return self._send_request(EvaluatorList, "GET", "/evaluators", filters)

    def create_evaluator(self, definition: EvaluatorDefinition) -> Evaluator:
        return self._send_request(Evaluator, "POST", "/evaluators", body=definition)

    def get_evaluator(self, name: str) -> Evaluator:
        return self._send_request(Evaluator, "GET", _build_path(name))

    def update_evaluator(self, definition: EvaluatorDefinition) -> Evaluator:
        return self._send_request(Evaluator, "PUT", _build_path(definition.name), body=definition)

    def delete_evaluator(self, name: str) -> EmptyResponse:
        return self._send_request(EmptyResponse, "DELETE", _build_path(name))

    def try_evaluator(self, definition: EvaluatorDefinition) -> Page[JudgedRun]:
        """Judge ten stored runs, and save neither the evaluator nor the scores."""
        return self._send_request(Page[JudgedRun], "POST", "/evaluator-trials", body=definition)

    def list_evaluations(
        self, name: str, *, state: EvaluationState | None = None, **filters: Unpack[TimePaging]
    ) -> Page[Evaluation]:
        params = {"state": state, **filters}
        return self._send_request(Page[Evaluation], "GET", _build_path(name, "/evaluations"), params)

    def retry_evaluations(self, name: str) -> RetryResult:
        return self._send_request(RetryResult, "POST", _build_path(name, "/retries"))

    def judge_run(self, name: str, run: Run, expected_output: Any = None) -> Judgment:
        """Apply a saved judge to a run that need not be stored, and store no score."""
        body = {"run": run, "expected_output": expected_output}
        return self._send_request(Judgment, "POST", _build_path(name, "/judgments"), body=body)

    def explain_alert(self, alert_id: int) -> AlertExplanation:
        return self._send_request(AlertExplanation, "POST", f"/alert-explanations/{alert_id}")
