"""Support conversations in sessions. Search for "refund 1234": the agent promised it, and was blocked."""

import json
import random
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import cycle
from typing import Any

import aether
from aether.wire.monitors import MonitorDefinition
from aether_stack.demo import support_dialogues
from aether_stack.demo.support_dialogues import Dialogue, Exchange, ToolUse
from aether_stack.demo.workflow import DemoWorkflow

POLICY = {
    "mode": "block",
    "argument_conditions": [{"action": "issue_refund", "argument": "amount", "max": 200}],
}
MONITOR = MonitorDefinition(
    name="Unhappy customers", metric="score:satisfaction", operator="<", threshold=4, window_seconds=6 * 3600
)
CUSTOMERS = ("maya.chen", "tom.okafor", "lena.fischer", "yuki.sato", "omar.haddad", "priya.nair", "sam.reyes")
DIALOGUE_BUILDERS = (
    support_dialogues.build_refund_dialogue,
    support_dialogues.build_delivery_dialogue,
    support_dialogues.build_exchange_dialogue,
    support_dialogues.build_address_dialogue,
)
SESSION_COUNT = 12
CHARACTERS_PER_TOKEN = 4


@aether.tool
def issue_refund(order_id: str, amount: float) -> dict[str, str]:
    return {"state": "submitted"}


class SupportSession:
    """Records one run for each customer message. Every model call repeats the history, as a real one does."""

    def __init__(self, workflow: DemoWorkflow, number: int, user_id: str, start_time: datetime) -> None:
        self._workflow, self._clock, self._generator = workflow, start_time, random.Random(number)
        self._run_fields = {
            "session_id": f"chat-{4100 + number}",
            "user_id": user_id,
            "agent_name": "support",
        }
        self._messages: list[dict[str, Any]] = [
            {"role": "system", "content": support_dialogues.SYSTEM_PROMPT}
        ]

    def record_dialogue(self, dialogue: Dialogue) -> None:
        for exchange in dialogue.exchanges:
            self._advance_clock(10, 40)
            if any(tool_use.result is None for tool_use in exchange.tool_uses):
                self._clock = datetime.now(UTC) - timedelta(seconds=2)  # This run ends with a live call.
            with (
                suppress(aether.WorkflowGuardrailStop),
                self._workflow.open_run(
                    started_at=self._clock,
                    input_payload=exchange.question,
                    tags=[dialogue.topic],
                    **self._run_fields,
                ) as run,
            ):
                if exchange is dialogue.exchanges[-1]:
                    aether.score("resolved", dialogue.is_resolved)
                    aether.score("satisfaction", self._generator.randint(1, 2) + 3 * dialogue.is_resolved)
                try:
                    self._record_exchange(exchange)
                finally:
                    run.set(output_payload=exchange.answer or None, finished_at=self._clock)

    def _advance_clock(self, min_seconds: float, max_seconds: float) -> dict[str, Any]:
        started_at = self._clock
        self._clock += timedelta(seconds=self._generator.uniform(min_seconds, max_seconds))
        return {"started_at": started_at, "finished_at": self._clock}

    def _record_exchange(self, exchange: Exchange) -> None:
        self._messages.append({"role": "user", "content": exchange.question})
        for tool_use in exchange.tool_uses:
            self._record_tool_use(tool_use)
        self._record_model_call({"role": "assistant", "content": exchange.answer})

    def _record_model_call(self, reply: dict[str, Any]) -> None:
        aether.log_step(
            "chat",
            "llm",
            model="gpt-4o-mini",
            input_payload={"messages": self._messages},
            output_payload=reply,
            input_tokens=len(json.dumps(self._messages)) // CHARACTERS_PER_TOKEN,
            output_tokens=len(json.dumps(reply)) // CHARACTERS_PER_TOKEN,
            **self._advance_clock(0.6, 1.4),
        )
        self._messages.append(reply)

    def _record_tool_use(self, tool_use: ToolUse) -> None:
        name, arguments, result = tool_use
        call_id = f"call_{len(self._messages)}"
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        call = {"id": call_id, "type": "function", "function": function}
        self._record_model_call({"role": "assistant", "content": None, "tool_calls": [call]})
        if result is None:  # A call without a scripted result is made live, so that the guardrail checks it.
            self._clock = datetime.now(UTC)
            result = issue_refund(**arguments)
        else:
            aether.log_step(
                name,
                "tool",
                tool_name=name,
                function_calls=[{"function_name": name, "arguments": arguments}],
                output_payload=result,
                **self._advance_clock(0.1, 0.3),
            )
        content = json.dumps(result, ensure_ascii=False)
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content})


def simulate_traffic(workflow: DemoWorkflow) -> None:
    workflow.set_policy(POLICY)
    workflow.add_monitor(MONITOR)
    generator = random.Random("support")
    for number, build_dialogue in zip(range(SESSION_COUNT), cycle(DIALOGUE_BUILDERS), strict=False):
        start_time = workflow.end_time - timedelta(minutes=97 * (SESSION_COUNT - number))
        user_id = CUSTOMERS[number % len(CUSTOMERS)]
        dialogue = build_dialogue(support_dialogues.create_order(generator))
        SupportSession(workflow, number, user_id, start_time).record_dialogue(dialogue)
    last_session = SupportSession(
        workflow, SESSION_COUNT, "jordan.blake", workflow.end_time - timedelta(minutes=2)
    )
    last_session.record_dialogue(support_dialogues.build_overpromise_dialogue())
