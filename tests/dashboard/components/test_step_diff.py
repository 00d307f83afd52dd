from aether_dashboard.components.step_diff import diff_steps
from support.dashboard_data import make_run_model
from support.runs import make_tool_step


def test_argument_names_are_structural_and_argument_values_are_content():
    baseline_run = make_run_model(
        make_tool_step("find", id=1), make_tool_step("check"), make_tool_step("pay", to="a")
    )
    run = make_run_model(
        make_tool_step("find", id=2), make_tool_step("pay", to="a", rush=True), make_tool_step("mail")
    )
    diffs = diff_steps(run.steps, baseline_run.steps)
    assert [diff.kind for diff in diffs] == ["same", "missing", "changed", "added"]
    assert (diffs[0].structural_changes, list(diffs[0].content_changes)) == ({}, ["arguments"])
    assert diffs[2].structural_changes["call"] == ("pay(to)", "pay(rush, to)")
