"""Converts LangChain callbacks to steps, and checks a model's tool calls before any of them starts."""

import asyncio
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolCall
from langchain_core.outputs import LLMResult
from langgraph.callbacks import GraphCallbackHandler
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command, Interrupt

from aether._guardrails.check_flow import CheckFlow, arun_check_flow, run_check_flow
from aether._guardrails.check_request import ActionCall
from aether._integrations.langchain.arguments import is_handoff, resolve_call
from aether._integrations.langchain.messages import parse_model_response
from aether._integrations.langchain.monitored_graph import GraphHandler, current_callbacks
from aether._integrations.layers import claim_model_call, omit_client_fields
from aether._integrations.session import IntegrationSession, build_action_call, suppress_internal_errors
from aether._tracing import context
from aether._tracing.step import Step
from aether.exceptions import WorkflowGuardrailStop
from aether.langgraph._graph_structure import GraphStructure
from aether.langgraph._payloads import (
    find_pending_calls,
    format_route_targets,
    to_payload,
)

RUN_ID_KEY = "aether_run_id"
APPROVALS_KEY = "aether_approvals"

current_async_callbacks: ContextVar[AetherAsyncCallbacks | None] = ContextVar(
    "aether_langgraph_async", default=None
)


class AetherCallbacks(GraphHandler, GraphCallbackHandler):
    """Must be sync and inline: only then do its exceptions and context variables always reach the graph."""

    raise_error = run_inline = True

    def __init__(self, session: IntegrationSession, structure: GraphStructure, is_resuming: bool) -> None:
        self.session, self._structure, self._is_resuming = session, structure, is_resuming
        self.output: Any = None
        self._root_run_id: UUID | None = None
        self._is_interrupted = False
        self._task_by_chain: dict[UUID | None, str | None] = {}
        """The task of each chain. A chain that starts a new task is a node."""
        self._steps: dict[UUID, Step] = {}
        self._node_names: dict[UUID, str] = {}
        self._routers: dict[UUID, tuple[str, Mapping[Any, str]]] = {}
        self._structured_output_run_ids: set[UUID] = set()
        self._checked_signatures: dict[str | None, str] = {}
        """By call id: the call's signature when it was checked."""
        self._pending_results: dict[str | None, Any] = {}
        """By call id: the check result with a pending approval, or None."""

    @property
    def is_superseded(self) -> bool:
        """True inside a graph that a node runs through its own wrapper, which inherits this handler too."""
        return current_callbacks.get() not in (None, self)

    ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = is_superseded

    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> None:
        run_check_flow(self.start_chain(inputs, **event))

    def start_chain(
        self,
        inputs: Any,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        name: str | None = None,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **_: Any,
    ) -> CheckFlow[None]:
        if run_id in self._task_by_chain:
            return
        name, tags, metadata = name or "", tags or [], metadata or {}
        task = self._task_by_chain[run_id] = metadata.get("langgraph_checkpoint_ns")
        self._root_run_id = self._root_run_id or run_id
        if name == metadata.get("langgraph_node") and task != self._task_by_chain.get(parent_run_id, task):
            self._node_names[run_id] = name
            if "langsmith:hidden" not in tags:
                yield from self._check_node_calls(name, inputs, metadata)
                context.scope_variable.set(self._open_step(run_id, name, "other", inputs, latest_only=True))
        elif parent_run_id in self._node_names and "seq:step:1" not in tags:
            node = self._node_names[parent_run_id]
            if (node, name) in self._structure.routers:
                self._routers[run_id] = node, self._structure.routers[node, name]

    def _check_node_calls(self, name: str, state: Any, metadata: dict[str, Any]) -> CheckFlow[None]:
        """Pause for an approval before any sibling call starts, because resuming reruns the whole node."""
        calls: list[ToolCall] = []
        with suppress_internal_errors():
            calls = find_pending_calls(state)
        try:
            self.session.raise_if_stopped()
            # Check calls that no model requested in this invocation: from a resumed thread, or built by code.
            should_check_unrequested = self._is_resuming or name in self._structure.nodes_with_tools
            yield from self._check_calls(
                [call for call in calls if self._needs_check(call, should_check_unrequested)]
            )
        except WorkflowGuardrailStop:
            # A ToolNode continues, to return an error message for each call. Another node might execute them.
            if self._structure.is_tool_node(name):
                return
            raise
        for call in calls:
            if (check_result := self._pending_results.get(call["id"])) is not None:
                raise self.build_approval_interrupt(check_result, metadata)

    def _needs_check(self, call: ToolCall, should_check_unrequested: bool) -> bool:
        """A node may have modified a call since it was checked."""
        return (
            self._checked_signatures[call["id"]] != _format_signature(call)
            if call["id"] in self._checked_signatures
            else should_check_unrequested
        )

    def _check_calls(self, calls: list[ToolCall]) -> CheckFlow[None]:
        if calls := [call for call in calls if self._is_action(call)]:
            uninstrumented_actions = {call["name"] for call in calls} - self._structure.tools.keys()
            check_result = yield from self.session.check_turn(
                [self._to_action_call(call) for call in calls], uninstrumented_actions
            )
            self._checked_signatures |= {call["id"]: _format_signature(call) for call in calls}
            self._pending_results |= {call["id"]: check_result for call in calls}

    def _is_action(self, call: ToolCall) -> bool:
        """Structured output and handoffs are encoded as tool calls too."""
        if tool := self._structure.tools.get(call["name"]):
            return not is_handoff(tool)
        return call["name"] not in self._structure.output_tool_names

    def _to_action_call(self, call: ToolCall) -> ActionCall:
        tool = self._structure.tools.get(call["name"])
        return (
            resolve_call(tool, call["args"], call["id"])
            if tool
            else build_action_call(call["name"], call["args"])
        )

    def build_approval_interrupt(self, check_result: Any, metadata: Mapping[str, Any]) -> GraphInterrupt:
        """Build the exception directly, since `interrupt()` would treat any resume value as an approval."""
        approvals = [approval.model_dump(mode="json") for approval in check_result.approvals]
        value = {APPROVALS_KEY: approvals, RUN_ID_KEY: self.session.run.run_id}
        return GraphInterrupt((Interrupt.from_ns(value, metadata["langgraph_checkpoint_ns"]),))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        with suppress_internal_errors():
            if run_id == self._root_run_id:
                self.output = to_payload(outputs)
            if run_id in self._routers:
                node, names = self._routers.pop(run_id)
                self._record_route(node, outputs, names)
        self._end_step(run_id, outputs)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        # A Command for the parent graph propagates through each enclosing node; record it only at its origin.
        is_command_origin = isinstance(error, ParentCommand) and error.args[0].graph == Command.PARENT
        self._end_step(run_id, error.args[0] if is_command_origin else None, error)
        self._is_interrupted = self._is_interrupted or isinstance(error, GraphInterrupt)
        # A consumer may close the stream at the interrupt chunk, which precedes `on_interrupt`.
        if self._is_interrupted and run_id == self._root_run_id and isinstance(error, GeneratorExit):
            self.session.mark_paused()

    on_llm_error = on_retriever_error = on_chain_error

    def on_interrupt(self, event: Any) -> None:
        if event.run_id == self._root_run_id:
            self.session.mark_paused()

    def _record_route(self, node: str, route: Any, names: Mapping[Any, str]) -> None:
        self.session.open_step(
            "route",
            "system",
            context.get_current_scope(),
            decision_name=node,
            decision_value=format_route_targets(route, names),
            candidate_actions=sorted(set(names.values())),
        ).end()

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **event: Any) -> None:
        self.session.raise_if_stopped()
        with suppress_internal_errors():
            metadata, parameters = event.get("metadata") or {}, event.get("invocation_params") or {}
            model = metadata.get("ls_model_name") or parameters.get("model") or parameters.get("model_name")
            name = event.get("name") or (serialized or {}).get("name") or "model"
            provider = metadata.get("ls_provider")
            claim_model_call(
                self._open_step(
                    run_id, name, "llm", messages[0], model=model, requested_model=model, provider=provider
                )
            )
            if (event.get("options") or {}).get("ls_structured_output_format"):
                self._structured_output_run_ids.add(run_id)

    def on_llm_start(self, serialized: Any, prompts: list[str], **event: Any) -> None:
        self.on_chat_model_start(serialized, prompts, **event)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        run_check_flow(self.end_model(response, run_id))

    def end_model(self, response: LLMResult, run_id: UUID) -> CheckFlow[None]:
        """Raising a guardrail stop here keeps the model's message out of the checkpoint."""
        if (step := self._steps.pop(run_id, None)) is None:
            return
        calls: list[ToolCall] = []
        uninstrumented_calls: list[ToolCall] = []
        with suppress_internal_errors():
            fields, calls = parse_model_response(response)
            if run_id in self._structured_output_run_ids:  # structured output is encoded as a tool call
                self._checked_signatures |= {call["id"]: _format_signature(call) for call in calls}
                calls = []
            # A node may execute these with plain functions, which record no step for the rules to evaluate.
            uninstrumented_calls = [
                call for call in calls if call["name"] not in self._structure.tools and self._is_action(call)
            ]
            step.set(
                **omit_client_fields(step, fields),
                function_calls=[
                    {"function_name": call["name"], "arguments": call["args"]}
                    for call in uninstrumented_calls
                ],
            )
        step.end()
        yield from self._check_calls(calls)
        # Pause now, since this node may next execute a plain function that nothing would check.
        if (
            uninstrumented_calls
            and (check_result := self._pending_results[uninstrumented_calls[0]["id"]]) is not None
        ):
            raise self.build_approval_interrupt(check_result, get_config()["metadata"])

    def on_retriever_start(self, serialized: Any, query: str, *, run_id: UUID, **event: Any) -> None:
        self._open_step(run_id, event.get("name") or "retriever", "retrieval", query)

    def on_retriever_end(self, documents: Any, *, run_id: UUID, **_: Any) -> None:
        self._end_step(run_id, documents)

    def _open_step(
        self, run_id: UUID, name: str, kind: str, input_value: Any, latest_only: bool = False, **fields: Any
    ) -> Step:
        step = self._steps[run_id] = self.session.open_step(name, kind, context.get_current_scope(), **fields)
        with suppress_internal_errors():
            step.set(input_payload=to_payload(input_value, latest_only))
        return step

    def _end_step(self, run_id: UUID, output: Any, error: BaseException | None = None) -> None:
        node = self._node_names.pop(run_id, None)
        if step := self._steps.pop(run_id, None):
            with suppress_internal_errors():
                step.set(output_payload=to_payload(output))
                commands = output if isinstance(output, list) else [output]
                for command in commands if node else ():
                    if isinstance(command, Command) and command.goto:
                        self._record_route(str(node), command.goto, {})
            step.end(error)


def _format_signature(call: ToolCall) -> str:
    return repr((call["name"], call["args"]))


class AetherAsyncCallbacks(BaseCallbackHandler):
    """Async versions of the two callbacks that may wait for a check, so that the event loop is not blocked.

    An async invocation calls this handler first, and `AetherCallbacks` then has nothing left to do. A sync
    invocation skips this handler.
    """

    raise_error = run_inline = True
    ignore_chat_model = ignore_retriever = ignore_agent = True

    def __init__(self, callbacks: AetherCallbacks) -> None:
        self._callbacks = callbacks

    @property
    def _should_ignore(self) -> bool:
        return asyncio._get_running_loop() is None or self._callbacks.is_superseded

    ignore_chain = ignore_llm = _should_ignore

    async def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> None:
        await arun_check_flow(self._callbacks.start_chain(inputs, **event))

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        await arun_check_flow(self._callbacks.end_model(response, run_id))
