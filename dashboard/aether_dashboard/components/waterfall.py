"""The waterfall: a run's steps on a time axis. Each step expands to show its findings and payloads."""

from markupsafe import Markup

from aether.normalization.messages import parse_messages
from aether.normalization.messages.plain_payloads import format_turn
from aether.wire.assessment import Severity
from aether.wire.run import Run, Status, Step, StepKind
from aether_dashboard.components.findings import Finding, build_finding_card, build_level_badge
from aether_dashboard.components.formatting import (
    format_datetime,
    format_duration,
    format_number,
    format_usd,
    format_versioned_name,
)
from aether_dashboard.components.markup import (
    build_badge,
    build_definition_list,
    build_link,
    build_tag,
    build_track_segment,
)
from aether_dashboard.components.payloads import (
    MAX_CHARACTERS,
    PREVIEW_CHARACTERS,
    build_labeled_value,
    build_value_view,
    format_preview,
    format_value,
)
from aether_dashboard.components.step_layout import StepRow
from aether_dashboard.page_context import PageContext

MAX_INDENT_LEVEL = 8


def _format_token_usage(step: Step) -> str | None:
    if step.input_tokens is None and step.output_tokens is None:
        return None
    cached = f" ({step.cached_input_tokens:,} cached)" if step.cached_input_tokens else ""
    return f"{format_number(step.input_tokens)} in{cached}, {format_number(step.output_tokens)} out"


def _has_usage(row: StepRow) -> bool:
    return row.step.input_tokens is not None or row.step.output_tokens is not None or bool(row.cost_usd)


def build_payload_panels(activity: Run | Step, max_characters: int) -> Markup:
    payloads: list[tuple[str, object]] = []
    if isinstance(activity, Step):
        payloads += [(f"Call: {call.function_name}", call.arguments) for call in activity.function_calls]
        payloads.append(("Prompt", activity.prompt_text))
    payloads += [
        ("Input", activity.input_payload),
        ("Output", activity.output_payload),
        ("Metadata", activity.metadata or None),
    ]
    panels = [
        build_labeled_value(label, value, max_characters) for label, value in payloads if value is not None
    ]
    return build_tag("div.side-by-side", panels)


def _get_step_properties(row: StepRow) -> dict[str, str | None]:
    step = row.step
    return {
        "Model": step.model,
        "Prompt": format_versioned_name(step.prompt_name, step.prompt_version),
        "Tool": step.tool_name and f"{step.tool_name} {f'({step.tool_type})' if step.tool_type else ''}",
        "Decision": step.decision_value and f"{step.decision_name or 'decision'} = {step.decision_value}",
        "Action": step.selected_action,
        "Considered": ", ".join(step.candidate_actions),
        "Datasets": ", ".join(
            format_versioned_name(dataset.name, dataset.version) for dataset in step.datasets
        ),
        "Tokens": _format_token_usage(step),
        "Cost": format_usd(row.cost_usd) if _has_usage(row) else None,
        "Started": format_datetime(step.started_at) if step.started_at else None,
        "Figures": ", ".join(f"{name} {status}" for name, status in step.measure_status.items()),
        "Tags": ", ".join(step.tags),
    }


def _build_step_body(row: StepRow, step_url: str, max_characters: int) -> Markup:
    step = row.step
    is_truncated = len(format_value(step.model_dump(mode="json"))) > max_characters
    return build_tag(
        "div.step-body",
        row.findings and build_tag("div.list-group", map(build_finding_card, row.findings)),
        step.error and build_tag("div.notice.danger", build_value_view(step.error, max_characters)),
        build_tag("div.properties", build_definition_list(_get_step_properties(row))),
        build_payload_panels(step, max_characters),
        build_tag("div.small", build_link("Open in full" if is_truncated else "Link to this step", step_url)),
    )


def _format_model_output(step: Step) -> str:
    """Return what the model said or requested. Its input is someone else's words."""
    messages = parse_messages(step.output_payload)
    replies = [message for message in messages if message.role == "assistant"][-1:]
    text = (
        "".join(reply.content for reply in replies)
        if messages
        else format_turn(step.output_payload, "assistant")
    )
    names = [call.function_name for call in step.function_calls] or [
        call.name for reply in replies for call in reply.tool_calls
    ]
    return text or (f"→ {', '.join(names)}" if names else "")


def _format_step_preview(step: Step) -> str:
    """Return a one-line preview, which replaces the step's bar in a run that has no timings."""
    action = step.selected_action and f"→ {step.selected_action}"
    if step.kind == StepKind.LLM:
        return format_preview(step.error or _format_model_output(step) or action)
    arguments = [call.arguments for call in step.function_calls]
    candidates = (step.error, *arguments, step.output_payload, step.input_payload, action)
    return next(filter(None, map(format_preview, candidates)), "")


def _build_step_name(step: Step, indent_style: str) -> Markup:
    return build_tag(
        "span.step-name",
        build_tag(f"span.kind.{step.kind}", step.kind),
        build_tag("span.truncate", step.name, title=step.name),
        step.tool_name
        and step.tool_name not in step.name
        and build_tag("span.truncate.muted", step.tool_name),
        step.status != Status.SUCCESS and build_badge(step.status),
        step.unchecked and build_badge("unchecked", "warning"),
        style=indent_style,
    )


def _build_step_track(row: StepRow, axis_start_ms: float, axis_length_ms: float) -> Markup:
    if not axis_length_ms:
        return build_tag("span.truncate.muted.small", _format_step_preview(row.step))
    if row.latency_ms is None:
        return build_tag("div.track")
    tone = "danger" if row.step.status in (Status.FAILED, Status.BLOCKED) else row.step.kind
    start = (row.start_ms - axis_start_ms) / axis_length_ms
    return build_tag("div.track", build_track_segment(start, row.latency_ms / axis_length_ms, tone))


def _build_findings_note(findings: list[Finding], indent_style: str) -> Markup:
    first_finding, *other_findings = findings
    return build_tag(
        "span.step-note",
        build_level_badge(first_finding),
        build_tag("span.truncate", first_finding.summary),
        other_findings and build_tag("span.muted.number", f"and {len(other_findings)} more"),
        style=indent_style,
    )


def _build_step_summary(row: StepRow, axis_start_ms: float, axis_length_ms: float) -> Markup:
    indent_style = f"padding-left:calc({min(row.depth, MAX_INDENT_LEVEL)} * var(--indent))"
    token_counts = [count for count in (row.step.input_tokens, row.step.output_tokens) if count is not None]
    return build_tag(
        "summary",
        _build_step_name(row.step, indent_style),
        _build_step_track(row, axis_start_ms, axis_length_ms),
        build_tag("span.number", format_duration(row.latency_ms)),
        build_tag("span.number.muted", format_number(sum(token_counts)) if token_counts else ""),
        build_tag("span.number.muted", format_usd(row.cost_usd) if _has_usage(row) else ""),
        row.findings and _build_findings_note(row.findings, indent_style),
    )


def _build_header(axis_start_ms: float, axis_length_ms: float) -> Markup:
    ticks = [build_tag("span", format_duration(ms)) for ms in (axis_start_ms, axis_start_ms + axis_length_ms)]
    return build_tag(
        "div.step-head",
        build_tag("span", "Step"),
        build_tag("span.axis", ticks if axis_length_ms else "No timings were recorded"),
        [build_tag("span.number", name) for name in ("Latency", "Tokens", "Cost")],
    )


def build_waterfall(context: PageContext, rows: list[StepRow]) -> Markup:
    """The time axis spans only `rows`, so that one page of a long run stays legible."""
    axis_start_ms = min(row.start_ms for row in rows)
    axis_length_ms = max(row.start_ms + (row.latency_ms or 0) for row in rows) - axis_start_ms
    step_elements = []
    for row in rows:
        is_selected = row.step.step_id == context.get_param("step")
        is_flagged = any(finding.level not in (Severity.INFO, Severity.LOW) for finding in row.findings)
        step_url = context.build_current_url(**{"step": row.step.step_id, "from": None})
        step_elements.append(
            build_tag(
                "details.step.flagged" if is_flagged else "details.step",
                _build_step_summary(row, axis_start_ms, axis_length_ms),
                _build_step_body(row, step_url, MAX_CHARACTERS if is_selected else PREVIEW_CHARACTERS),
                open="" if is_selected else None,
            )
        )
    has_measures = axis_length_ms or any(map(_has_usage, rows))
    selector = "div.waterfall" if has_measures else "div.waterfall.unmeasured"
    return build_tag(selector, _build_header(axis_start_ms, axis_length_ms), step_elements)
