"""The scorers that can be named by a string."""

import json
from collections.abc import Callable
from reprlib import Repr
from typing import Any, NoReturn

from pydantic_core import to_jsonable_python

from aether.client import Client
from aether.normalization.messages import build_transcript, get_opening_and_answer, parse_messages
from aether.normalization.messages.model import format_value
from aether.scorers.protocols import ScoredCase, Scorer
from aether.typed_client import DeploymentApi, EvaluatorApi
from aether.wire.assessment import Violation
from aether.wire.run import Run

JUDGE_PREFIX = "judge:"

type _Verdict = tuple[bool, str | None]

_abbreviate = Repr(maxstring=200, maxother=200, maxdict=20, maxlist=20).repr


def exact_match(case: ScoredCase, output: Any) -> _Verdict:
    """The output equals the expected output, apart from surrounding whitespace and JSON formatting."""
    expected, actual = _extract_answer(_require_expected_output(case)), _extract_answer(output)
    if _canonicalize_value(expected) == _canonicalize_value(actual):
        return True, None
    return False, f"expected {_abbreviate(expected)}, got {_abbreviate(actual)}"


def contains(case: ScoredCase, output: Any) -> _Verdict:
    """The output contains the expected output, or each item of an expected list, ignoring case."""
    expected = _extract_answer(_require_expected_output(case))
    parts = [format_value(part).strip() for part in (expected if isinstance(expected, list) else [expected])]
    if not (parts and all(parts)):
        raise ValueError(f"expected_output of case {case.case_id!r} is empty, so every output contains it")
    text = format_value(_extract_answer(output)).casefold()
    missing = [part for part in parts if part.casefold() not in text]
    return not missing, f"the output lacks {', '.join(map(_abbreviate, missing))}" if missing else None


def valid_json(case: ScoredCase, output: Any) -> _Verdict:
    """The output is JSON text, or a value that can be serialized as JSON."""
    if output is None:
        return False, "there is no output"
    try:
        answer = _extract_answer(output, fallback=None)
        _parse_json(answer if isinstance(answer, str) else json.dumps(answer))
    except ValueError as error:
        return False, str(error)
    return True, None


def same_tool_calls(case: ScoredCase, output: Any, run: Run | None, recorded_run: Run | None) -> _Verdict:
    """The run called the same tools as the recording, with the same arguments and in the same order."""
    if run is None or recorded_run is None:
        raise ValueError(f"case {case.case_id!r} has no recorded run to compare tool calls with")
    expected, actual = _list_tool_calls(recorded_run), _list_tool_calls(run)
    for number, calls in enumerate(zip([*expected, "no call"], [*actual, "no call"], strict=False), 1):
        if calls[0] != calls[1]:
            return False, f"call {number}: expected {calls[0][:500]}, got {calls[1][:500]}"
    return True, None


def passes_policy(case: ScoredCase, output: Any, run: Run | None, client: Client | None) -> _Verdict:
    """The run violates no rule of the workflow's policy, whatever the policy's mode."""
    if run is None or client is None:
        raise ValueError("passes_policy needs a run and a deployment")
    result = DeploymentApi(client).observe_run(run, dry_run=True).guardrail_result
    if result is None:
        raise ValueError(f"workflow {run.workflow_id!r} has no policy")
    summaries = [violation.summary for violation in result.violations if _is_caused_by_run(violation)]
    return not summaries, "\n".join(summaries) or None


def create_judge_scorer(name: str) -> Scorer:
    """Return a scorer that calls the workflow's saved evaluator `name`. Its score has that name."""

    def call_judge(case: ScoredCase, output: Any, run: Run | None, client: Client | None) -> tuple[Any, str]:
        if run is None or client is None:
            raise ValueError("a judge needs a run and a deployment")
        judgment = EvaluatorApi(client, run.tenant_id, run.workflow_id).judge_run(
            name, run, case.expected_output
        )
        return judgment.value, judgment.reason

    call_judge.__name__ = name
    return call_judge


BUILTIN_SCORERS: dict[str, Scorer] = {
    "exact_match": exact_match,
    "contains": contains,
    "valid_json": valid_json,
    "same_tool_calls": same_tool_calls,
    "passes_policy": passes_policy,
}


def get_builtin_scorer(name: str) -> Scorer | None:
    """Return the scorer for a name in BUILTIN_SCORERS or for `judge:NAME`, and None for any other."""
    if name.startswith(JUDGE_PREFIX):
        return create_judge_scorer(name.removeprefix(JUDGE_PREFIX))
    return BUILTIN_SCORERS.get(name.replace("-", "_"))


def _is_caused_by_run(violation: Violation) -> bool:
    """A dry run has no approvals, and a limit across runs would count today's production traffic."""
    settings = violation.expected if isinstance(violation.expected, dict) else {}
    needs_approval = violation.kind == "approval_required_action" or settings.get("require_approval")
    return not (violation.waived or settings.get("period_seconds") or needs_approval)


def _require_expected_output(case: ScoredCase) -> Any:
    if case.expected_output is None:
        raise ValueError(f"case {case.case_id!r} has no expected_output")
    return case.expected_output


def _extract_answer(value: Any, fallback: Callable[[Any], str] | None = str) -> Any:
    """Return the text of a model's message or response, and any other value as JSON data."""
    value = to_jsonable_python(value, fallback=fallback)
    if isinstance(value, dict | list):
        return get_opening_and_answer(parse_messages(value))[1] or value
    return value


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not valid JSON")


def _parse_float(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _parse_json(text: str) -> Any:
    return json.loads(text, parse_constant=_reject_constant, parse_float=_parse_float)


def _canonicalize_value(value: Any) -> str:
    """A CSV file has only strings, so the text `42` equals the number. 1.0 equals 1, and true does not."""
    text = value.strip() if isinstance(value, str) else json.dumps(value)
    try:
        return json.dumps(_parse_json(text), sort_keys=True, ensure_ascii=False)
    except ValueError:
        return json.dumps(text, ensure_ascii=False)


def _list_tool_calls(run: Run) -> list[str]:
    return [
        f"{call.name}({_canonicalize_value(call.arguments or {})})"
        for message in build_transcript(run)
        for call in message.tool_calls
    ]
