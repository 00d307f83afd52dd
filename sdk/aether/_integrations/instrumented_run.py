"""Opens the run for a call that an instrumented library makes outside any run."""

from typing import Any, NamedTuple

from aether._runtime import runtime
from aether._tracing.api import create_run
from aether._tracing.run import Run

DEFAULT_WORKFLOW_ID = "default"


class InstrumentedWorkflow(NamedTuple):
    """The arguments of `aether.instrument`."""

    workflow_id: str
    tenant_id: str | None


def create_instrumented_run(**fields: Any) -> Run | None:
    """Open a run of the instrumented workflow, or return None if `instrument` is not in effect.

    The run does not become current, and the caller must close it.
    """
    workflow: InstrumentedWorkflow | None = runtime.instrumented_workflow
    return workflow and create_run(**workflow._asdict(), **fields)
