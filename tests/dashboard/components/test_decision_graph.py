import pytest

from aether_dashboard.components.decision_graph import describe_opportunity_cost


@pytest.mark.parametrize(
    ("opportunity_cost", "expected"),
    [(-380, "380 cheaper"), (2.5, "2.50 more expensive"), (0, "same cost"), (None, "cost unknown")],
)
def test_opportunity_cost_is_described_relative_to_chosen_action(opportunity_cost, expected):
    assert describe_opportunity_cost(opportunity_cost) == expected
