"""Generators for runs that differ from the standard run. A run is determined by its `run_index`."""

import random
from datetime import timedelta
from pydoc_data.topics import topics

from standard_run import FIRST_START_TIME, make_standard_steps

_PROSE = " ".join(" ".join(topics.values()).split())


def _make_run(workflow_id, run_index, steps, **fields):
    started_at = FIRST_START_TIME + timedelta(seconds=10 * run_index)
    timestamps = {
        "started_at": started_at.isoformat(),
        "finished_at": (started_at + timedelta(seconds=4)).isoformat(),
    }
    return (
        {"tenant_id": "bench", "workflow_id": workflow_id, "run_id": f"run-{run_index}", "steps": steps}
        | timestamps
        | fields
    )


def _make_model_step(rng, model, request, response):
    usage = {"input_tokens": rng.randint(400, 9_000), "output_tokens": rng.randint(40, 400)}
    return {
        "name": "answer",
        "kind": "llm",
        "model": model,
        "input_payload": request,
        "output_payload": response,
    } | usage


def make_long_run(run_index):
    """Twenty sub-agents, each the parent of ten standard steps."""
    steps = []
    for agent in range(20):
        steps.append({"name": f"agent {agent}", "kind": "handoff", "step_id": f"a{agent}"})
        steps += [
            step | {"parent_step_id": f"a{agent}"} for step in make_standard_steps(20 * run_index + agent)
        ]
    return _make_run("long", run_index, steps)


def make_documents_run(run_index):
    """Three searches of Python's manual, each followed by a model call with all results so far: 40 kB.

    One run in ten contains an API key that must be masked.
    """
    rng = random.Random(run_index)

    def sample_passage(length):
        start = rng.randrange(len(_PROSE) - length)
        return _PROSE[start : start + length]

    request = sample_passage(150)
    messages, steps = [{"role": "user", "content": request}], []
    for search_index in range(3):
        query = " ".join(request.split()[search_index : search_index + 7])
        arguments = {"query": query, "limit": 4} | (
            {"api_key": f"key-{run_index}"} if run_index % 10 == 0 else {}
        )
        search_results = [{"id": rng.randrange(10**6), "text": sample_passage(1_000)} for _ in range(4)]
        call = {"function_name": "search", "arguments": arguments}
        steps.append(
            {
                "name": "search",
                "kind": "tool",
                "tool_name": "search",
                "function_calls": [call],
                "output_payload": search_results,
            }
        )
        messages = [*messages, {"role": "tool", "content": search_results}]
        steps.append(_make_model_step(rng, "gpt-4o-mini", messages, sample_passage(400)))
    return _make_run(
        "documents", run_index, steps, input_payload=request, output_payload=steps[-1]["output_payload"]
    )
