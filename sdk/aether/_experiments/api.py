"""`aether.run_experiment`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from aether._experiments.result import ExperimentResult
from aether._experiments.runner import (
    DEFAULT_CONCURRENCY,
    DEFAULT_TIMEOUT_SECONDS,
    ExperimentPlan,
    ExperimentRunner,
)
from aether._integrations.instrumented_run import DEFAULT_WORKFLOW_ID, InstrumentedWorkflow
from aether._runtime import runtime
from aether._serialization.serializer import snapshot_value
from aether.client import Client
from aether.scorers import Scorer
from aether.settings import DEFAULT_TENANT
from aether.typed_client import DeploymentApi
from aether.wire.comparison import GateOptions
from aether.wire.datasets import Case
from aether.wire.fields import describe_unknown_name

CLIENT_TIMEOUT_SECONDS = 120


def run_experiment(
    name: str,
    task: Callable[[Any], Any] | str,
    cases: str | Iterable[Case | Mapping[str, Any]],
    scorers: Sequence[Scorer | str] = (),
    *,
    workflow_id: str | None = None,
    tenant_id: str | None = None,
    baseline: str | None = None,
    min_score: Mapping[str, float] | None = None,
    trials: int = 1,
    concurrency: int = DEFAULT_CONCURRENCY,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    recorded_model: bool = False,
    allowed_hosts: Sequence[str] = (),
    resume: bool = False,
    client: Client | None = None,
    **gate_options: Any,
) -> ExperimentResult:
    """Call `task(case.input)` for each case with tools contained, score the outputs, and apply the gate.

    `cases` is a dataset's name, or dicts with `input` and optionally `case_id`, `expected_output` and
    `metadata`. The baseline is the experiment `baseline`, or else the cases' recorded runs. With neither and
    no `min_score`, every case must pass. `gate_options` are the other fields of `GateOptions`. An experiment
    with the same name is replaced.
    """
    for option in gate_options.keys() - GateOptions.model_fields.keys():
        raise TypeError(describe_unknown_name("argument", option, list(GateOptions.model_fields)))
    minimums = [f"{score_name}={float(value)}" for score_name, value in (min_score or {}).items()]
    options = GateOptions(min_score=minimums, **gate_options)
    default_workflow = runtime.instrumented_workflow or InstrumentedWorkflow(DEFAULT_WORKFLOW_ID, None)
    with nullcontext(client) if client else Client(timeout=CLIENT_TIMEOUT_SECONDS) as active_client:
        tenant_id = tenant_id or default_workflow.tenant_id
        plan = ExperimentPlan(
            tenant_id=tenant_id
            or DeploymentApi(active_client).get_current_caller().tenant_id
            or DEFAULT_TENANT,
            workflow_id=workflow_id or default_workflow.workflow_id,
            name=name,
            task=task,
            cases=cases if isinstance(cases, str) else _parse_cases(cases),
            scorers=scorers,
            baseline=baseline,
            trials=trials,
            gate_options=options,
            concurrency=concurrency,
            timeout_seconds=timeout,
            recorded_model=recorded_model,
            allowed_hosts=allowed_hosts,
            resume=resume,
        )
        runner = ExperimentRunner(active_client, plan)
        runner.prepare_trials()
        has_baseline = baseline or all(case.source for case in runner.cases.values())
        if not has_baseline and min_score is None and "strict" not in gate_options:
            runner.store_definition(options.model_copy(update={"strict": True}))
        return runner.execute_trials()


def _parse_case(item: Case | Mapping[str, Any], index: int) -> Case:
    if isinstance(item, Case):
        return item
    if not isinstance(item, Mapping) or "input" not in item:
        raise ValueError(f"cases[{index}] must be a dict with the key 'input'")
    for key in item.keys() - Case.model_fields.keys():
        raise ValueError(f"cases[{index}]: {describe_unknown_name('key', str(key), list(Case.model_fields))}")
    case_id = item.get("case_id")
    return Case.model_validate({**item, "case_id": None if case_id is None else str(case_id)})


def _parse_cases(items: Iterable[Case | Mapping[str, Any]]) -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for index, item in enumerate(items):
        case = _parse_case(item, index)
        case_id = case.model_copy(update={"input": snapshot_value(case.input)}).compute_case_id()
        if case_id in cases:
            repeated_field = "case_id" if case.case_id else "input"
            raise ValueError(
                f"cases[{index}] repeats an earlier {repeated_field}; use `trials` for repetitions"
            )
        cases[case_id] = case.model_copy(update={"case_id": case_id})
    return cases
