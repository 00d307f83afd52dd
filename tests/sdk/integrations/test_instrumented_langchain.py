"""`aether.instrument` records and checks LangChain's models and tools outside a graph."""

import asyncio
import json
from contextvars import copy_context

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import ToolException, tool
from pydantic import BaseModel

import aether
from support.framework_agents import MODEL, collect_items, create_langchain_model
from support.guarded_runs import MAX_AMOUNT_POLICY
from support.model_server import MODEL_SUFFIX, make_turn


class LocalModel(BaseChatModel):
    """A model with no client integration below it, which cannot stream."""

    _llm_type = "local"
    amount: int

    def _generate(self, *_, **__):
        usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
        calls = [{"name": "refund", "args": {"amount": self.amount}, "id": "call_1"}]
        return ChatResult(
            generations=[ChatGeneration(message=AIMessage("", tool_calls=calls, usage_metadata=usage))]
        )


@pytest.fixture(autouse=True)
def _instrument(workflow):
    aether.instrument(**workflow.ids)


@pytest.fixture
def refund(executed_tools):
    @tool(description="Refunds.")
    def refund(amount: int) -> str:
        if amount < 0:
            raise ToolException("amount is negative")
        executed_tools.append(amount)
        return "paid"

    return refund


@pytest.fixture(params=["invoke", "ainvoke", "stream", "astream"])
def call_model(request):
    """One event loop serves every call, since the model keeps its connection."""

    def call_model(model, messages):
        result = getattr(model, request.param)(messages)
        if request.param.startswith("a"):
            result = runner.run(
                result if request.param == "ainvoke" else collect_items(result), context=copy_context()
            )
        first, *others = list(result) if "stream" in request.param else [result]
        return sum(others, first)

    with asyncio.Runner() as runner:
        yield call_model


@pytest.mark.parametrize("uses_tool_object", [False, True])
def test_loop_has_one_step_per_call(workflow, models, call_model, refund, executed_tools, uses_tool_object):
    workflow.set_policy(limits=[{"action": "refund", "max_calls": 1}])
    models.replies += [make_turn(None, ("refund", {"amount": 5})), make_turn("Paid.")]
    model, messages = create_langchain_model(models.url).bind_tools([refund]), [HumanMessage("Hi")]
    with aether.run(**workflow.ids):
        messages.append(call_model(model, messages))
        (call,) = messages[-1].tool_calls
        messages.append(
            refund.invoke(call)
            if uses_tool_object
            else ToolMessage(refund.func(**call["args"]), tool_call_id=call["id"])
        )
        assert call_model(model, messages).content == "Paid."
    (run,) = workflow.list_runs()
    assert [step["kind"] for step in run["steps"]] == ["llm", "tool", "llm"]
    assert [(step["model"], step["input_tokens"]) for step in run["steps"][::2]] == [
        (MODEL + MODEL_SUFFIX, 100)
    ] * 2
    assert (executed_tools, run["steps"][1]["output_payload"], run["verdict"]) == ([5], "paid", "pass")


def test_model_without_a_client_integration_is_recorded_and_checked(workflow, call_model):
    workflow.set_policy(**MAX_AMOUNT_POLICY)
    assert call_model(LocalModel(amount=5), "Hi").tool_calls
    with pytest.raises(aether.WorkflowGuardrailStop):
        call_model(LocalModel(amount=500), "Hi")
    allowed, blocked = workflow.list_runs()
    assert [(step["name"], step["input_tokens"]) for step in allowed["steps"]] == [("LocalModel", 7)]
    assert (allowed["status"], blocked["status"]) == ("success", "blocked")


def test_stream_delivers_text_but_no_refused_call(workflow, models, refund):
    workflow.set_policy(**MAX_AMOUNT_POLICY)
    models.replies.append(make_turn("One moment.", ("refund", {"amount": 500})))
    chunks = []
    with pytest.raises(aether.WorkflowGuardrailStop):
        chunks.extend(create_langchain_model(models.url).bind_tools([refund]).stream("Hi"))
    assert "".join(chunk.content for chunk in chunks) == "One moment."
    assert not any(chunk.tool_call_chunks for chunk in chunks)


def test_abandoned_stream_is_cancelled(workflow, models):
    models.replies.append(make_turn("A long answer. " * 10))
    chunks = create_langchain_model(models.url).stream("Hi")
    next(chunks)
    chunks.close()
    assert [step["status"] for step in workflow.list_steps("llm")] == ["cancelled"]


@pytest.mark.parametrize("method", ["function_calling", "json_schema"])
def test_structured_output_is_not_a_tool(workflow, models, method):
    class Answer(BaseModel):
        text: str

    workflow.set_policy(allowed_tools=["refund"])
    answer = {"text": "Paid."}
    models.replies.append(
        make_turn(None, ("Answer", answer)) if method == "function_calling" else make_turn(json.dumps(answer))
    )
    model = create_langchain_model(models.url).with_structured_output(Answer, method=method)
    assert model.invoke("Hi") == Answer(**answer)
    assert [(run["verdict"], len(run["steps"])) for run in workflow.list_runs()] == [("pass", 1)]


def test_cache_hit_is_not_paid_for(workflow, models):
    model = create_langchain_model(models.url).model_copy(update={"cache": InMemoryCache()})
    models.replies.append(make_turn("Hi."))
    with aether.run(**workflow.ids):
        model.invoke("Hi")
        model.invoke("Hi")
    assert [step["input_tokens"] for step in workflow.list_steps("llm")] == [100, 0]


@pytest.mark.parametrize("is_async", [False, True])
def test_tool_is_checked_on_its_converted_arguments(workflow, refund, executed_tools, is_async):
    def invoke_refund(amount):
        call = {"type": "tool_call", "id": "call_1", "name": "refund", "args": {"amount": amount}}
        return asyncio.run(refund.ainvoke(call)) if is_async else refund.invoke(call)

    workflow.set_policy(**MAX_AMOUNT_POLICY)
    refund.handle_tool_error = True
    assert [invoke_refund("5").status, invoke_refund(-5).status] == ["success", "error"]
    with pytest.raises(aether.WorkflowGuardrailStop):
        invoke_refund("500")
    assert executed_tools == [5]
    assert [step["status"] for run in workflow.list_runs() for step in run["steps"]] == [
        "success",
        "failed",
        "blocked",
    ]
