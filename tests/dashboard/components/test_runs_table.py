from aether.wire.history import RunSummary
from aether_dashboard.components.runs_table import build_assessment_badges


def test_unassessed_run_has_not_assessed_badge():
    assert "not assessed" in build_assessment_badges(RunSummary.model_construct(assessed=False))[0]
