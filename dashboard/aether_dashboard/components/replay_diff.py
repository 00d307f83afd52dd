"""The diff between a decision's chosen action and one of its alternatives."""

from collections.abc import Container

from markupsafe import Markup

from aether.wire.decision import FieldDiff, ReplayDiff, ToolReplay
from aether.wire.stored_decisions import StoredReplay
from aether_dashboard.components.decision_graph import describe_opportunity_cost
from aether_dashboard.components.formatting import format_relative_time
from aether_dashboard.components.markup import (
    build_badge,
    build_collapsible,
    build_heading,
    build_notice,
    build_table,
    build_tag,
    build_two_line_cell,
)
from aether_dashboard.components.pagination import slice_page
from aether_dashboard.components.payloads import build_value_view
from aether_dashboard.page_context import PageContext

TOOLS_PER_PAGE = 200
_REPLAY_STATUS_TONES = {
    "RECORDED": "success",
    "SIMULATED": "accent",
    "UNKNOWN": "warning",
    "CHANGED": "accent",
    "SAME": "neutral",
}


def _build_status_badge(status: str) -> Markup | None:
    return build_badge(status.lower(), _REPLAY_STATUS_TONES[status])


def _build_tool_outputs(tool: ToolReplay) -> Markup:
    if tool.status == "RECORDED":
        return build_value_view(tool.outputs)
    return build_tag("span.muted", tool.reason or "A side effect: it was not executed.")


def _build_tools_table(context: PageContext, tools: list[ToolReplay], list_name: str) -> list[Markup | None]:
    if not tools:
        return []
    page = slice_page(context, tools, TOOLS_PER_PAGE, list_name)
    rows = [
        (
            build_tag(
                "div.name", build_two_line_cell(tool.name, tool.type.replace("_", " ")), title=tool.name
            ),
            _build_status_badge(tool.status),
            build_value_view(tool.inputs),
            _build_tool_outputs(tool),
        )
        for tool in page.items
    ]
    columns = {"Tool": "", "In replay": "", "Inputs": "half.wrap", "Outputs": "half.wrap"}
    return [build_table(columns, rows), page.links]


def _build_field_value(value: object) -> Markup:
    return build_tag("span.muted", "not recorded") if value is None else build_value_view(value)


def _build_fields_table(fields: list[FieldDiff], missing_names: Container[str] = ()) -> Markup:
    """`missing_names` are the fields for which a handler produced no value."""
    rows = [
        (
            build_tag("div.truncate.name", field.name, title=field.name),
            _build_field_value(field.chosen),
            *(
                (build_tag("span.muted", "not produced"), _build_status_badge("UNKNOWN"))
                if field.name in missing_names
                else (_build_field_value(field.alternative), _build_status_badge(field.status))
            ),
        )
        for field in fields
    ]
    return build_table({"Field": "", "Chosen": "half.wrap", "Alternative": "half.wrap", "": ""}, rows)


def build_recorded_diff(context: PageContext, diff: ReplayDiff) -> list[object]:
    """Show the diff that the API computes from the decision's record alone."""
    note = f"The alternative: {describe_opportunity_cost(diff.opportunity_cost)} · read from the record"
    return [
        build_heading(f"{diff.chosen['action']} against {diff.action}", note),
        _build_fields_table(diff.fields),
        _build_tools_table(context, diff.tools, "recorded"),
    ]


def _build_outcome_notice(replay: StoredReplay, has_cost: bool) -> Markup:
    if replay.error:
        return build_notice(f"The handler stopped, so it produced no cost: {replay.error}", "danger")
    if not has_cost:
        outcome = "nothing" if replay.result is None else "no cost"
        return build_notice(f"The handler returned {outcome}, so its opportunity cost is unknown.", "warning")
    return build_notice(f"The handler's result: {describe_opportunity_cost(replay.opportunity_cost)}.")


def build_handler_replay(context: PageContext, replay: StoredReplay) -> list[object]:
    """Show the stored result of replaying an alternative through the user's handler.

    A stored diff can repeat the record's values for fields that the handler did not return. They are omitted.
    """
    returned_names = set(replay.result) if isinstance(replay.result, dict) and not replay.error else set()
    missing_names = {field.name for field in replay.fields} - returned_names - {"action"}
    note = f"{format_relative_time(replay.replayed_at)} by {replay.replayed_by}"
    chosen_tools = _build_tools_table(context, replay.chosen_tools, f"chosen-{replay.replay_id}")
    return [
        build_heading(f"Replayed through {replay.handler}", note),
        _build_outcome_notice(replay, "cost" in returned_names),
        _build_fields_table(replay.fields, missing_names),
        _build_tools_table(context, replay.tools, f"replayed-{replay.replay_id}"),
        replay.result is not None
        and build_collapsible("What the handler returned", build_value_view(replay.result)),
        chosen_tools and build_collapsible("What the chosen path called", chosen_tools),
    ]
