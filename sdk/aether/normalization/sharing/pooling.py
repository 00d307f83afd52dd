"""One pool of shared values for several runs, so that a message that each of them repeats is held once."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import to_json

from aether.normalization.sharing.expansion import ExpansionError, expand_run
from aether.normalization.sharing.references import is_shared_run


def _replace_values(run: dict[str, Any], values: list[Any]) -> dict[str, Any]:
    return run | {"steps": run["steps"] | {"values": values}}


def pack_runs(runs: Iterable[dict[str, Any]]) -> tuple[list[Any], list[dict[str, Any]]]:
    """Return the pool, and `runs` with indexes into it in place of their `steps.values`."""
    pool: list[Any] = []
    index_by_json: dict[bytes, int] = {}

    def intern_value(value: Any) -> int:
        index = index_by_json.setdefault(to_json(value), len(pool))
        if index == len(pool):
            pool.append(value)
        return index

    return pool, [
        _replace_values(run, [*map(intern_value, run["steps"]["values"])]) if is_shared_run(run) else run
        for run in runs
    ]


def unpack_runs(pool: list[Any], runs: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the full form of packed runs."""
    try:
        return [
            expand_run(_replace_values(run, [pool[index] for index in run["steps"]["values"]]))
            if is_shared_run(run)
            else run
            for run in runs
        ]
    except LookupError, TypeError:
        raise ExpansionError("steps.values: expected indexes into the recording's `values`") from None
