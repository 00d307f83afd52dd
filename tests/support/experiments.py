"""Typed clients and sample data for tests of datasets and experiments."""

from aether import Client
from aether.typed_client import DatasetApi, ExperimentApi
from aether.wire.experiments import CaseResult, ResultScore
from support.chat_runs import make_chat_run, make_messages
from support.deployment import ADMIN


def create_apis(api, tenant_id):
    client = Client(api.url, *ADMIN)
    return DatasetApi(client, tenant_id, "support"), ExperimentApi(client, tenant_id, "support")


def make_session_runs(tenant_id, *texts, first_number=0, **fields):
    """One run for each user message in `texts`, which alternate with the answers."""
    messages = make_messages(*texts)
    return [
        make_chat_run(
            tenant_id,
            first_number + index // 2,
            messages[: index + 1],
            **{"input_payload": texts[index], "output_payload": texts[index + 1], **fields},
        )
        for index in range(0, len(texts), 2)
    ]


def make_result(case_id, output="ok", *, status="success", trial=0, runs=(), **scores):
    scores = {name: ResultScore(value=value) for name, value in scores.items()}
    return CaseResult(
        case_id=case_id, trial=trial, status=status, output=output, scores=scores, runs=list(runs)
    )
