"""A tool is checked under its real name and with all of its arguments, however it is wrapped."""

import asyncio
import inspect
import logging
import random
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import Placeholder, cache, partial, wraps
from types import MethodType
from typing import Annotated

import pytest
from pydantic import Field

import aether
from aether import WorkflowGuardrailStop
from aether._guardrails.tool_identity import identify_tool
from support.guarded_runs import call_ignoring_stop, fetch_guardrail_result

OPTIONAL_AMOUNT_CONDITION = {"action": "refund", "argument": "amount", "max": 100, "optional": True}


def refund(effects, amount=0):
    effects.append(amount)


def decorate_with_wraps(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def decorate_without_wraps(function, report=print):
    def timed(*args, **kwargs):
        try:
            return function(*args, **kwargs)
        except OSError as error:
            report(error)
            raise

    return timed


def decorate_with_logging(function):
    def logged(*args, _function=function, **kwargs):
        logging.getLogger(__name__).debug("%s %s", _function.__doc__, args)
        return _function(*args, **kwargs)

    return logged


def decorate_with_thread(function):
    def threaded(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: function(*args, **kwargs)).result()

    return threaded


def decorate_with_coroutine(function):
    async def inner(*args, **kwargs):
        return function(*args, **kwargs)

    return inner


def decorate_with_generator(function):
    def stream(*args, **kwargs):
        yield function(*args, **kwargs)

    return stream


def decorate_with_async_generator(function):
    async def stream(*args, **kwargs):
        yield function(*args, **kwargs)

    return stream


def decorate_with_lambda(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


class Retry:
    def __init__(self, function):
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def decorate_with_dict(function):
    state = {"target": function}

    def counted(*args, **kwargs):
        return state["target"](*args, **kwargs)

    return counted


def decorate_with_attribute(function):
    def measured(*args, **kwargs):
        return measured.target(*args, **kwargs)

    measured.target = function
    return measured


def call_with_retry(function, *args, **kwargs):
    return function(*args, **kwargs)


LAYERS = (
    *(decorate_with_wraps, decorate_without_wraps, decorate_with_thread, decorate_with_coroutine),
    *(decorate_with_generator, decorate_with_async_generator, partial, Retry, staticmethod),
    *(decorate_with_logging, decorate_with_dict, decorate_with_attribute),
    lambda function: partial(call_with_retry, function),
    lambda function: Retry(function).__call__,
)


async def consume_result(result):
    """Drive nested coroutines and generators to their end."""
    if inspect.iscoroutine(result):
        await consume_result(await asyncio.create_task(result))
    elif inspect.isgenerator(result):
        for item in result:
            await consume_result(item)
    elif inspect.isasyncgen(result):
        async for item in result:
            await consume_result(item)


def call_in_thread(function):
    thread = threading.Thread(target=call_ignoring_stop, args=(function,))
    thread.start()
    thread.join()


@pytest.mark.parametrize("seed", range(4))
def test_random_stack_executes_allowed_call_once_and_blocked_call_never(workflow, seed):
    generator = random.Random(seed)
    workflow.put_policy(allowed_actions=["refund"], argument_conditions=[OPTIONAL_AMOUNT_CONDITION])
    for _ in range(25):
        effects, amount = [], generator.choice([5, 500])
        layers = generator.choices(LAYERS, k=generator.randrange(5))
        binding_index, is_anonymous = generator.randint(0, len(layers)), generator.random() < 0.1
        bound_args, args = generator.choice([((effects,), (amount,)), ((effects, amount), ())])
        layers.insert(binding_index, lambda function, bound_args=bound_args: partial(function, *bound_args))
        if is_anonymous:
            layers.insert(generator.randint(0, len(layers)), decorate_with_lambda)
        function = refund
        for layer in layers:
            function = layer(function)
        call = partial(aether.tool(function), *args)

        def execute(call=call):
            asyncio.run(consume_result(call()))

        placement = generator.choice(["run", "thread", "worker", "bound", "after run", "other run"])
        with suppress(WorkflowGuardrailStop):
            with aether.run("support", workflow.tenant):
                bound_execute = aether.bind(execute)
                result = call() if placement in ("after run", "other run") else None
                if placement == "run":
                    execute()
                elif placement == "thread":
                    call_in_thread(execute)
            with aether.run("faq", workflow.tenant):
                if placement == "other run":
                    asyncio.run(consume_result(result))
                elif placement in ("worker", "bound"):
                    call_in_thread(execute if placement == "worker" else bound_execute)
            if placement == "after run":
                asyncio.run(consume_result(result))
        assert effects == ([5] if amount == 5 and not is_anonymous else []), (layers, placement)


class Payments:
    @decorate_without_wraps
    def refund(self, amount):
        raise NotImplementedError

    def __call__(self, amount):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("function", "args", "expected_arguments"),
    [
        (partial(refund, Placeholder, 7), ("db",), {"effects": "db", "amount": 7}),
        (partial(refund, "db", amount=7), (), {"effects": "db", "amount": 7}),
        (cache(refund), ("db",), {"effects": "db", "amount": 0}),
        (Payments().refund, (7,), {"amount": 7}),
        (MethodType(refund, Payments()), (7,), {"amount": 7}),
    ],
)
def test_arguments_are_named_by_the_innermost_function(function, args, expected_arguments):
    identity = identify_tool(function)
    assert (identity.name, identity.bind_arguments(args, {})) == ("refund", expected_arguments)


@pytest.mark.parametrize("function", [lambda amount: None, Payments()])
def test_callable_without_name_is_refused_only_in_block_mode(workflow, function):
    workflow.put_policy("warn")
    with aether.run("support", workflow.tenant), suppress(NotImplementedError):
        aether.tool(function)(1)
    with aether.run("support", workflow.tenant, guardrail_policy={"mode": "block"}):
        with pytest.raises(WorkflowGuardrailStop, match="pass name="):
            aether.tool(function)(1)
        with suppress(NotImplementedError):
            aether.tool(function, name="refund")(1)


@pytest.mark.parametrize("blocked_name", ["audited", "refund"])
def test_function_that_may_be_a_wrapper_is_blocked_under_either_name(workflow, effects, blocked_name):
    def create_tool(callback):
        def audited(amount):
            callback(effects, amount)

        return aether.tool(audited)

    workflow.put_policy(blocked_actions=[blocked_name])
    with aether.run("support", workflow.tenant), pytest.raises(WorkflowGuardrailStop):
        create_tool(refund)(1)
    assert effects == []


@pytest.mark.parametrize("has_wraps", [True, False])
def test_decorator_that_shifts_positional_arguments_cannot_hide_them(workflow, effects, has_wraps):
    def inject_effects(function):
        def wrapper(*args, **kwargs):
            return function(effects, *args, **kwargs)

        return wraps(function)(wrapper) if has_wraps else wrapper

    tool = aether.tool(inject_effects(refund))
    workflow.put_policy(argument_conditions=[OPTIONAL_AMOUNT_CONDITION])
    with aether.run("support", workflow.tenant):
        call_ignoring_stop(tool, 500)
        call_ignoring_stop(partial(tool, amount=500))
        tool(amount=5)
    assert effects == [5]


def test_decorator_that_converts_arguments_cannot_hide_the_name(workflow, effects):
    def convert_arguments(function):
        def converted(*args):
            numbers = [int(value) for value in args]
            return function(effects, *numbers)

        return converted

    workflow.put_policy(blocked_actions=["refund"])
    with aether.run("support", workflow.tenant), pytest.raises(WorkflowGuardrailStop):
        aether.tool(convert_arguments(refund))("5")
    assert effects == []


def test_decorator_that_reassigns_positional_arguments_cannot_hide_them(workflow, effects):
    def inject_effects(function):
        def wrapper(*args):
            args = (effects, *args)
            return function(*args)

        return wrapper

    workflow.put_policy(argument_conditions=[OPTIONAL_AMOUNT_CONDITION])
    with aether.run("support", workflow.tenant), pytest.raises(WorkflowGuardrailStop):
        aether.tool(inject_effects(refund))(500)
    assert effects == []


REGISTRY = {"refund": refund}
current_handler = refund


def list_indirect_wrappers():
    key = "refund"

    def use_global(*args):
        return current_handler(*args)

    def use_registry(effects, amount):
        return REGISTRY[key](effects, amount)

    def use_default(effects, amount, target=refund):
        return target(effects, amount)

    def use_lookup(*args):
        return REGISTRY.get(key)(*args)

    def use_local(*args):
        target = REGISTRY.get(key)
        return target(*args)

    def create_observed(target, observer):
        def observed(*args):
            observer(*args)
            return target(*args)

        return observed

    observed = create_observed(refund, lambda *_: None)
    return [use_global, use_registry, use_default, use_lookup, use_local, observed]


@pytest.mark.parametrize("function", list_indirect_wrappers())
def test_wrapper_with_indirect_target_is_blocked(workflow, effects, function):
    workflow.put_policy(blocked_actions=["refund"])
    with aether.run("support", workflow.tenant), pytest.raises(WorkflowGuardrailStop):
        aether.tool(function)(effects, 5)
    assert effects == []


def test_tool_that_calls_dependency_by_its_name_keeps_its_identity():
    client = logging.getLogger(__name__)

    def notify(*args, **kwargs):
        client.info(*args, **kwargs)
        logging.getLogger(__name__).debug(*args)
        logging.warning(*args)
        return refund(*args, **kwargs)

    identity = identify_tool(notify)
    assert (identity.name, identity.delegate_name) == ("notify", None)


def test_decorator_can_supply_and_consume_keyword_arguments(workflow, effects):
    def refund(amount, session):
        session.append(amount)

    @wraps(refund)
    def wrapper(*args, attempts=1, **kwargs):
        details = {"target": refund, "attempts": attempts, "args": args}
        return refund(*args, session=effects, **kwargs), details

    tool = aether.tool(wrapper)
    workflow.put_policy(argument_conditions=[OPTIONAL_AMOUNT_CONDITION])
    with aether.run("support", workflow.tenant):
        tool(5)
        tool(amount=6, attempts=2)
        call_ignoring_stop(tool, 500)
    assert effects == [5, 6]


@pytest.mark.parametrize("policy_key", ["fee", "\uff46ee"])
def test_argument_key_matches_in_compatibility_form(workflow, effects, policy_key):
    pay = aether.tool("pay")(lambda **arguments: effects.append(arguments))
    workflow.put_policy(
        argument_conditions=[{"action": "pay", "argument": policy_key, "max": 100, "optional": True}],
        function_contracts={"pay": {"allowed_keys": [policy_key]}},
    )
    with aether.run("support", workflow.tenant):
        for arguments in ({"fee": 500}, {"f\uff45e": 500}, {"f\uff45e": 5}):
            call_ignoring_stop(partial(pay, **arguments))
    assert effects == [{"f\uff45e": 5}]
    with aether.run("support", workflow.tenant) as run:
        aether.log_step("pay", "tool", input_payload={"f\uff45e": 5})
    assert fetch_guardrail_result(workflow, run)["verdict"] == "pass"


@pytest.mark.parametrize("policy_form", ["NFC", "NFD"])
@pytest.mark.parametrize("call_form", ["NFC", "NFD"])
def test_argument_key_matches_in_either_unicode_form(workflow, effects, policy_form, call_form):
    policy_key, key = (unicodedata.normalize(form, "coût") for form in (policy_form, call_form))
    pay = aether.tool("pay")(lambda **arguments: effects.append(arguments))
    workflow.put_policy(
        argument_conditions=[
            {"action": "pay", "argument": f"order.{policy_key}", "max": 100, "optional": True},
            {"action": "pay", "path": f'$."{policy_key}" <= 100'},
        ],
        function_contracts={"pay": {"required_keys": [policy_key]}},
    )
    hidden_amount = {key: 5, "order": {key: 500, "note": "x" * 100}}
    duplicate_key = {"coût": 5, unicodedata.normalize("NFD", "coût"): 500}
    with aether.run("support", workflow.tenant):
        for arguments in ({key: 5}, {key: 500}, hidden_amount, duplicate_key):
            call_ignoring_stop(partial(pay, **arguments))
    assert effects == [{key: 5}]
    for arguments, expected_verdict in (({key: 5}, "pass"), (hidden_amount, "block")):
        with aether.run("support", workflow.tenant) as run:
            aether.log_step("pay", "tool", input_payload=arguments)
        assert fetch_guardrail_result(workflow, run)["verdict"] == expected_verdict


def test_annotation_that_computes_with_undefined_name_is_ignored(workflow):
    def pay(amount: Annotated[int, Field(**LIMITS, le=int(f"{MAXIMUM:d}") + 1)], fee: max(*FEES) = 1):  # noqa: F821
        return amount + fee

    with aether.run("support", workflow.tenant) as run:
        assert aether.tool(pay)(5) == aether.tool(partial(pay, 5))() == aether.step(pay)(5) == 6
        assert run.get_steps()[0]["function_calls"][0]["arguments"] == {"amount": 5, "fee": 1}
