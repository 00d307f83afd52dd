"""Records each LangChain tool call of a monitored graph, and checks it on its resolved arguments.

A callback receives only the raw input, not the tool, so `BaseTool.run` and `arun` are patched. Outside a
monitored graph the patches only call the originals.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, base
from langgraph.config import get_config

from aether._guardrails.check_flow import CheckFlow, arun_check_flow, run_check_flow
from aether._integrations.langchain.arguments import (
    get_tool_function,
    is_handoff,
    is_proxy_tool,
    resolve_call,
)
from aether._integrations.langchain.monitored_graph import current_callbacks, find_graph_handler
from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch
from aether._integrations.session import is_aether_tool
from aether._tracing import context
from aether._tracing.step import Step, get_current_step
from aether.exceptions import ApprovalPending, WorkflowGuardrailStop
from aether.langgraph._callbacks import AetherCallbacks
from aether.langgraph._payloads import to_payload


def install() -> None:
    install_patch(BaseTool, "run", _wrap_run)
    install_patch(BaseTool, "arun", _wrap_arun)
    install_patch(base, "_format_output", _wrap_format_output)


def uninstall() -> None:
    uninstall_patch(_wrap_run)
    uninstall_patch(_wrap_arun)
    uninstall_patch(_wrap_format_output)


class _ToolExecution:
    """The context of one tool call. It converts a guardrail stop to an error ToolMessage if possible."""

    def __init__(
        self, callbacks: AetherCallbacks, tool: BaseTool, tool_input: Any, call_id: str | None, is_async: bool
    ) -> None:
        self._callbacks, self._name, self._call_id = callbacks, tool.name, call_id
        self._call = resolve_call(tool, tool_input, call_id)
        self._step = Step(None, {})
        if not (is_aether_tool(get_tool_function(tool, is_async)) or is_handoff(tool)):
            self._step = callbacks.session.open_tool_step(
                self._call, context.get_current_scope(), is_proxy_tool(tool)
            )
        self.result: Any = None

    def check_policy(self) -> CheckFlow[None]:
        self._callbacks.session.raise_if_stopped()
        if not self._step.closed:
            yield from self._callbacks.session.check_tool(self._step, self._call)

    def __enter__(self) -> _ToolExecution:
        self._step.__enter__()
        return self

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(self.result, ToolMessage):
            has_failed = self.result.status == "error"
            self._step.set(output_payload=self.result.content, status="failed" if has_failed else None)
        elif error is None:
            self._step.set(output_payload=to_payload(self.result))
        self._step.__exit__(None, error, None)
        if isinstance(error, ApprovalPending):
            raise self._callbacks.build_approval_interrupt(error.result, get_config()["metadata"]) from None
        if not isinstance(error, WorkflowGuardrailStop):
            return False
        self._callbacks.session.record_stop(error)
        if self._call_id is None:
            return False
        # An exception could be retried or suppressed, and would leave a tool call without a result in the
        # thread. The node finishes instead, and the graph stops before the next node.
        self.result = ToolMessage(
            f"Not run: {error}", tool_call_id=self._call_id, name=self._name, status="error"
        )
        return True


def _wrap_format_output(format_output: Callable[..., Any]) -> Callable[..., Any]:
    """LangChain converts a result to text, which loses the error flag of an object."""

    @wraps(format_output)
    def observe_and_format(content: Any, artifact: Any, *args: Any, **options: Any) -> Any:
        if is_patch_active(_wrap_format_output) and current_callbacks.get() and (step := get_current_step()):
            step.observe_result(content)
            step.observe_result(artifact)
        return format_output(content, artifact, *args, **options)

    return observe_and_format


def _wrap_run(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def run_with_check(tool: BaseTool, tool_input: Any, *args: Any, **options: Any) -> Any:
        if (
            not is_patch_active(_wrap_run)
            or (callbacks := find_graph_handler(options.get("callbacks"))) is None
        ):
            return run(tool, tool_input, *args, **options)
        call_id = options.get("tool_call_id")
        with _ToolExecution(callbacks, tool, tool_input, call_id, is_async=False) as execution:
            run_check_flow(execution.check_policy())
            execution.result = run(tool, tool_input, *args, **options)
        return execution.result

    return run_with_check


def _wrap_arun(arun: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(arun)
    async def arun_with_check(tool: BaseTool, tool_input: Any, *args: Any, **options: Any) -> Any:
        if (
            not is_patch_active(_wrap_arun)
            or (callbacks := find_graph_handler(options.get("callbacks"))) is None
        ):
            return await arun(tool, tool_input, *args, **options)
        call_id = options.get("tool_call_id")
        with _ToolExecution(callbacks, tool, tool_input, call_id, is_async=True) as execution:
            await arun_check_flow(execution.check_policy())
            execution.result = await arun(tool, tool_input, *args, **options)
        return execution.result

    return arun_with_check
