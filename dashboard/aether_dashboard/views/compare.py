"""The Compare page: a statistical comparison of two variants of a workflow."""

from collections import Counter

import streamlit as st

from aether.gate_report import format_markdown
from aether.typed_client.base import TimeFilters
from aether.wire.comparison import ComparisonOptions, Variant, VariantDimension
from aether_dashboard.components import controls
from aether_dashboard.components.compared_periods import format_period_param, render_compared_periods
from aether_dashboard.components.comparison_report import build_comparison_report
from aether_dashboard.components.formatting import format_time_range
from aether_dashboard.components.markup import build_empty_state, render_html
from aether_dashboard.components.payloads import render_download_button
from aether_dashboard.components.score_directions import render_score_directions
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.components.workflow_title import render_workflow_title
from aether_dashboard.page_context import PageContext

# The limits of `list_variants`.
SAMPLED_RUN_COUNT, MAX_VARIANTS = 5_000, 500
DIMENSION_LABELS: dict[VariantDimension, str] = {
    "version": "Version",
    "prompt": "Prompt",
    "model": "Model",
    "environment": "Environment",
    "tag": "Tag",
    "period": "Period",
}


def select_comparable_variants(variants: list[Variant]) -> list[Variant]:
    """Return the variants oldest first, excluding any that every run has, since it cannot partition them."""
    total_runs = sum(variant.runs for variant in variants if variant.by == "environment")
    return sorted(
        (variant for variant in variants if variant.runs != total_runs),
        key=lambda variant: variant.first_seen,
    )


def _choose_default_dimension(variants: list[Variant]) -> VariantDimension:
    variant_counts = Counter(variant.by for variant in select_comparable_variants(variants))
    return next((dimension for dimension in DIMENSION_LABELS if variant_counts[dimension] > 1), "period")


def _render_variant_selects(
    context: PageContext, variants: list[Variant], dimension: VariantDimension
) -> tuple[str, str]:
    """Render the selects for A and B, which default to the two newest variants."""
    # The API lists only the variants of recent runs. An older one is typed in or taken from the URL.
    recent_values = [variant.value for variant in variants if variant.by == dimension]
    values = filter(None, [*recent_values, context.get_param("a"), context.get_param("b")])
    labels = {value: value for value in values}
    comparable_values = [
        variant.value for variant in select_comparable_variants(variants) if variant.by == dimension
    ]
    default_a, default_b = ["", "", *(comparable_values or recent_values)][-2:]

    def render_variant_select(name: str, default: str) -> str:
        options = labels if default else {"": "Choose or type one"} | labels
        return controls.render_select(context, name, name.upper(), options, default, accept_new_options=True)

    return render_variant_select("a", default_a), render_variant_select("b", default_b)


def _render_comparison(context: PageContext) -> None:
    variants = context.workflow_api.list_variants().items
    with controls.create_row():
        default_dimension = _choose_default_dimension(variants)
        dimension = controls.render_select(
            context,
            "by",
            "Compare by",
            DIMENSION_LABELS,
            default_dimension,
            dependent_params=("a", "b"),
            width=150,
        )
        if dimension != "period":
            variant_a, variant_b = _render_variant_selects(context, variants, dimension)
        environment = controls.render_environment_select(context) if dimension != "environment" else None
        bounds: TimeFilters = {} if dimension == "period" else {**render_time_range(context).bounds}
    labels_by_variant = {}
    if dimension == "period":
        periods = render_compared_periods(context)
        variant_a, variant_b = map(format_period_param, periods)
        labels_by_variant = {format_period_param(period): format_time_range(period) for period in periods}
    if dimension != "period" and (context.workflow.runs > SAMPLED_RUN_COUNT or len(variants) >= MAX_VARIANTS):
        st.caption(
            f"The lists have the commonest variants of the newest {SAMPLED_RUN_COUNT:,} runs. Type any other."
        )
    if not (variant_a and variant_b) or variant_a == variant_b:
        render_html(build_empty_state("Choose two different variants to compare"))
        return
    with controls.report_errors("compare"):
        comparison = context.workflow_api.compare_variants(
            dimension, variant_a, variant_b, ComparisonOptions(environment=environment), **bounds
        )
        for variant, label in labels_by_variant.items():
            comparison.summary = comparison.summary.replace(variant, f"“{label}”")
        render_html(build_comparison_report(comparison))
        render_download_button("Download as Markdown", format_markdown(comparison), "comparison.md")


def render_page(context: PageContext) -> None:
    render_workflow_title(context.workflow, "Compare")
    if controls.render_tabs(context, {"variants": "Variants", "scores": "Score directions"}) == "scores":
        render_score_directions(context)
    else:
        _render_comparison(context)
