"""Calls scorers, and isolates their failures."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextvars import copy_context
from functools import cache, partial
from threading import Thread
from typing import Any

from aether.client import Client
from aether.scorers.builtin import BUILTIN_SCORERS, JUDGE_PREFIX, get_builtin_scorer
from aether.scorers.protocols import CONTEXT_PARAMETERS, ScoredCase, Scorer
from aether.scorers.results import Scoring, parse_result, parse_score_name
from aether.wire.run import Run

SCORER_TIMEOUT_SECONDS = 120.0
_MAX_ERROR_LENGTH = 1_000


def resolve_scorers(scorers: Iterable[Scorer | str]) -> dict[str, Scorer]:
    """Return the scorers by name. Raises ValueError for one that could not score any case."""
    scorers_by_name: dict[str, Scorer] = {}
    for item in [scorers] if isinstance(scorers, str) or callable(scorers) else scorers:
        scorer = get_builtin_scorer(item) if isinstance(item, str) else item
        if not callable(scorer):
            names = ", ".join([*BUILTIN_SCORERS, f"{JUDGE_PREFIX}NAME"])
            raise ValueError(f"unknown scorer {item!r}; expected a function or one of {names}")
        name = _get_scorer_name(scorer, len(scorers_by_name) + 1)
        if name in scorers_by_name:
            raise ValueError(f"two scorers are named {name!r}; each needs its own __name__")
        try:
            inspect.signature(scorer).bind(None, None, **dict.fromkeys(_get_context_parameters(scorer)))
        except TypeError as error:
            raise ValueError(f"scorer {name!r} must accept (case, output): {error}") from None
        scorers_by_name[name] = scorer
    return scorers_by_name


def apply_scorers(
    scorers: Mapping[str, Scorer],
    case: ScoredCase,
    output: Any,
    *,
    run: Run | None = None,
    recorded_run: Run | None = None,
    client: Client | None = None,
    timeout: float = SCORER_TIMEOUT_SECONDS,
) -> Scoring:
    """Score `output`, which `run` produced. `recorded_run` is the run that `case` was copied from.

    A scorer that raises, exceeds `timeout` or returns an invalid value gives an error and no score.
    """
    context = {"run": run, "recorded_run": recorded_run, "client": client}
    scoring = Scoring()
    for name, scorer in scorers.items():
        arguments = {parameter: context[parameter] for parameter in _get_context_parameters(scorer)}
        future: Future[Any] = Future()
        call = partial(scorer, case, output, **arguments)
        # A daemon thread, because a scorer that never returns must not prevent the process from exiting.
        Thread(target=_call_scorer, args=(call, future), context=copy_context(), daemon=True).start()
        if not wait([future], timeout).done:
            scoring.errors[name] = f"timed out after {timeout:g} s"
        elif (exception := future.exception()) is not None:
            scoring.errors[name] = f"{type(exception).__name__}: {exception}"[:_MAX_ERROR_LENGTH]
        else:
            _merge_result(scoring, name, future.result())
    return scoring


def _merge_result(scoring: Scoring, scorer_name: str, result: Any) -> None:
    try:
        parsed = parse_result(scorer_name, result)
        if duplicates := sorted(parsed.scores.keys() & scoring.scores.keys()):
            raise ValueError(f"returned the score {duplicates[0]!r}, which another scorer also returned")
    except (ValueError, OverflowError) as error:
        scoring.errors[scorer_name] = str(error)
    else:
        scoring.scores |= parsed.scores
        scoring.reasons |= parsed.reasons


def _get_scorer_name(scorer: Scorer, position: int) -> str:
    function = scorer.func if isinstance(scorer, partial) and not hasattr(scorer, "__name__") else scorer
    name = getattr(function, "__name__", type(function).__name__)
    return f"scorer_{position}" if name == "<lambda>" else parse_score_name(name)


def _get_context_parameters(scorer: Scorer) -> list[str]:
    return [name for name in list(inspect.signature(scorer).parameters)[2:] if name in CONTEXT_PARAMETERS]


def _call_scorer(call: partial[Any], future: Future[Any]) -> None:
    try:
        result = call()
    except BaseException as error:  # includes sys.exit() and pytest.fail()
        future.set_exception(error)
        return
    if inspect.isawaitable(result):
        asyncio.run_coroutine_threadsafe(_await_result(result, future), _get_event_loop(os.getpid()))
    else:
        future.set_result(result)


async def _await_result(result: Awaitable[Any], future: Future[Any]) -> None:
    try:
        future.set_result(await result)
    except BaseException as error:
        future.set_exception(error)


@cache
def _get_event_loop(_process_id: int) -> asyncio.AbstractEventLoop:
    """One loop per process, because an async client that scorers share is bound to its first loop."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="aether-scorers", daemon=True).start()
    return loop
