"""One case of an experiment: its result beside the baseline's, and the two transcripts."""

from markupsafe import Markup

from aether.wire.experiments import MAX_TRIALS, CaseDetail, Experiment, ResultScore, StoredResult
from aether_dashboard.components import collections, controls
from aether_dashboard.components.experiment_results import (
    RECORDED_RUNS_LABEL,
    build_status_badges,
    format_score_value,
)
from aether_dashboard.components.formatting import format_count, format_duration, format_usd
from aether_dashboard.components.markup import (
    build_definition_list,
    build_heading,
    build_link,
    build_notice,
    build_tag,
    render_html,
)
from aether_dashboard.components.payloads import MAX_CHARACTERS, build_labeled_value, format_value
from aether_dashboard.components.transcript import build_transcript_view
from aether_dashboard.components.transcript_diff import build_transcript_diff, list_recorded_messages
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url


def _select_result(results: list[StoredResult], trial: int) -> StoredResult | None:
    """The nearest trial, which is the one whose recording the API returns."""
    return min(results, key=lambda result: (abs(result.trial - trial), result.trial), default=None)


def _build_score(score: ResultScore) -> list[object]:
    value = "The scorer failed" if score.error else format_score_value(score.value)
    note = score.error or score.reason
    return [build_tag("b", value), note and build_tag("div.muted.small", format_value(note))]


def _build_result_card(label: str, result: StoredResult | None) -> Markup:
    if result is None:
        return build_tag("div.card", build_tag("b", label), build_tag("p.muted", "No result for this case."))
    token_count = (result.input_tokens or 0) + (result.output_tokens or 0)
    figures = [
        result.latency_ms is not None and format_duration(result.latency_ms),
        token_count > 0 and format_count(token_count, "token"),
        result.cost_usd is not None and format_usd(result.cost_usd),
    ]
    return build_tag(
        "div.card",
        build_tag(
            "div.flex-row.wrapping",
            build_tag("b", label),
            build_status_badges([result.status]),
            build_tag("span.end.muted.small", " · ".join(figure for figure in figures if figure)),
        ),
        result.error and build_notice(format_value(result.error), "danger"),
        result.output is not None and build_labeled_value("Output", result.output, MAX_CHARACTERS),
        build_definition_list({name: _build_score(score) for name, score in result.scores.items()}),
    )


def _build_comparison(experiment: Experiment, detail: CaseDetail, trial: int) -> list[object]:
    baseline, result = _select_result(detail.baseline_results, trial), _select_result(detail.results, trial)
    labels = (experiment.baseline or RECORDED_RUNS_LABEL, experiment.name)
    baseline_recording = baseline.recording if baseline else None
    left = list_recorded_messages(baseline_recording if experiment.baseline else detail.case.recording)
    right = list_recorded_messages(result.recording if result else None)
    cards = [_build_result_card(labels[1], result)]
    if baseline or experiment.baseline:
        cards.insert(0, _build_result_card(labels[0], baseline))
    sections: list[object] = [build_tag("div.side-by-side", cards)]
    if left and right:
        sections += [build_heading("Transcripts"), build_transcript_diff(labels, left, right)]
    elif left or right:
        sections += [build_heading("Transcript", labels[bool(right)]), build_transcript_view(left or right)]
    return sections


def _render_case(context: PageContext, name: str, case_id: str) -> None:
    api = collections.create_experiment_api(context)
    # The URL counts trials from 1, as the page does.
    trial = {str(index + 1): index for index in range(MAX_TRIALS)}.get(context.get_param("trial") or "", 0)
    experiment, detail = api.get_experiment(name), api.get_case_detail(name, case_id, trial=trial)
    parent = build_link(name, build_url("experiment", context.workflow, name=name))
    origin = collections.build_case_origin(context, detail.case)
    collections.render_item_title(context, "experiment_list", case_id, parent, subtitle=origin)
    if len(detail.results) > 1:
        labels = {str(result.trial + 1): f"{result.trial + 1}: {result.status}" for result in detail.results}
        controls.render_select(context, "trial", "Trial", labels, width=190)
    render_html(
        detail.is_case_changed
        and build_notice("This case was edited between the two experiments.", "warning"),
        collections.build_case_fields(detail.case),
        _build_comparison(experiment, detail, trial),
    )


def render_page(context: PageContext) -> None:
    with collections.report_missing_item(context, "case", "experiment_list"):
        _render_case(context, context.get_param("name") or " ", context.get_param("case") or " ")
