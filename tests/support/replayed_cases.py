"""Records a task as production would, and replays the recording."""

import aether
from aether._experiments.engine import execute_cases
from aether._experiments.outcome import ReplayCase
from aether.normalization.sharing.expansion import expand_run
from support.replay_tools import executed


def record_case(list_delivered_runs, task, *inputs):
    """Call `task` in a run for each of `inputs`. Returns the case and the last output."""
    aether.instrument("support")
    for task_input in inputs:
        with aether.run("support", input_payload=task_input):
            output = task(task_input)
    executed.clear()
    runs = [expand_run(run) for run in list_delivered_runs()[-len(inputs) :]]
    return ReplayCase("case", inputs[0], runs), output


def replay_case(task, case=None, **options):
    [outcome] = execute_cases(task, [case or ReplayCase("case", "Refund me.")], **options)
    return outcome


def list_step_summaries(run):
    return [
        (step.get("kind"), step["name"], step.get("status", "success"), step.get("input_tokens"))
        for step in run["steps"]
    ]
