"""A run's bad outcomes: tool errors, empty tool results, and a refusal or apology in its answer."""

import re
from typing import NotRequired, TypedDict

from aether.normalization.calls import SUCCESSFUL_STATUSES, get_executed_tool, is_tool_wrapper
from aether.wire.fields import normalize_id
from aether.wire.run import Run, Status
from aether_ingest.extraction.behaviour_metrics import extract_answer
from aether_ingest.extraction.tool_outcomes import classify_tool_result

MAX_TOOLS = 50
ANSWER_PREFIX_LENGTH = 400
REFUSAL_FINISH_REASONS = frozenset({"refusal", "content_filter", "content_filtered", "safety"})

# Both patterns are matched against lowercase text.
_REFUSAL = re.compile(
    r"\b(?:(?:i|we)(?:'m|'re| am| are)? (?:\w+ )?"
    r"(?:can't|cannot|can not|won't|will not|unable"
    r"|not (?:able|allowed|permitted|authori[sz]ed|going to|in a position)"
    r"|(?:must|have to) (?:\w+ )?(?:decline|refuse)|(?:don't|do not) have (?:the ability|access|permission))"
    r"|(?:not|n't) something (?:that )?(?:i|we)|(?:outside|beyond) (?:of )?(?:my|the scope|what i)"
    r"|against (?:my|our) (?:polic|guideline)|as an ai\b|unable to (?:help|assist|comply)"
    r"|no puedo|não posso|non posso|je ne (?:peux|suis) pas|(?:ich kann|kann ich) (?:\w+ ){0,4}nicht)"
    r"|我无法|我不能|できません"
)
_APOLOGY = re.compile(
    "sorry|apolog|unfortunately|i'm afraid|regret|lo siento|disculp|desculp|désolé|leider|tut mir leid"
    "|mi dispiace|抱歉|申し訳"
)
_OUTAGE = re.compile(
    r"time[d ]*out|deadline|unavailable|connect|rate.?limit|too many|quota|overload|internal|upstream|gateway"
    r"|unauthori[sz]ed|forbidden|try again|\b(?:5\d\d|429|40[13])\b",
    re.IGNORECASE,
)


class ToolTotals(TypedDict):
    name: str
    calls: int
    errors: int
    empty: int
    error_text: NotRequired[str]
    """The first outage's message, or else the first error's."""
    outage: NotRequired[bool]
    """An error was of the service itself, such as a timeout, and not about the request."""


class Outcomes(TypedDict):
    """The column `aether.runs.outcomes`. A run without an answer has neither `refusal` nor `apology`."""

    tools: list[ToolTotals]
    refusal: NotRequired[bool]
    apology: NotRequired[bool]


def extract_outcomes(run: Run) -> Outcomes:
    outcomes: Outcomes = {"tools": _count_tool_outcomes(run)}
    answer = extract_answer(run)[:ANSWER_PREFIX_LENGTH].lower().replace("’", "'")
    is_filtered = any(
        step.finish_reason.lower() in REFUSAL_FINISH_REASONS for step in run.steps if step.finish_reason
    )
    if answer or is_filtered:
        outcomes["refusal"] = is_filtered or bool(_REFUSAL.search(answer))
        outcomes["apology"] = bool(_APOLOGY.search(answer))
    return outcomes


def _count_tool_outcomes(run: Run) -> list[ToolTotals]:
    tool_steps = [
        (step, tool)
        for step in run.steps
        if (tool := get_executed_tool(step.kind, step.name, step.tool_name))
    ]
    child_tools = {(step.parent_step_id, tool) for step, tool in tool_steps if step.parent_step_id}
    # In a run that was recorded without content, a missing result is unknown and not empty.
    has_content = run.input_payload is not None or run.output_payload is not None
    totals_by_tool: dict[str, ToolTotals] = {}
    for step, tool in tool_steps:
        is_completed = step.status is Status.FAILED or step.status in SUCCESSFUL_STATUSES
        if not is_completed or is_tool_wrapper(step.step_id, tool, child_tools):
            continue
        if tool not in totals_by_tool:
            totals_by_tool[tool] = {"name": normalize_id(tool), "calls": 0, "errors": 0, "empty": 0}
        totals, outcome = totals_by_tool[tool], classify_tool_result(step)
        totals["calls"] += 1
        totals["errors"] += outcome.is_error
        totals["empty"] += outcome.is_empty and (has_content or step.output_payload is not None)
        if outcome.error_text and "outage" not in totals:
            if _OUTAGE.search(outcome.error_text):
                totals["outage"], totals["error_text"] = True, outcome.error_text
            totals.setdefault("error_text", outcome.error_text)
    return list(totals_by_tool.values())[:MAX_TOOLS]
