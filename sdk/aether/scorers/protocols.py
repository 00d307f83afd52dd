"""The types that a scorer works with."""

from collections.abc import Callable
from typing import Any, Protocol

type Scorer = Callable[..., Any]
"""`scorer(case, output)`, sync or async. It may also declare the parameters in CONTEXT_PARAMETERS."""

CONTEXT_PARAMETERS = ("run", "recorded_run", "client")


class ScoredCase(Protocol):
    @property
    def case_id(self) -> str | None: ...

    @property
    def input(self) -> Any: ...

    @property
    def expected_output(self) -> Any: ...
