"""When the SDK patches other libraries, and that it can restore them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import aether
from aether._integrations import registry, thread_pool
from aether._runtime import runtime

# Defines `list_patched`, which compares every function of these modules and classes with its original.
SNAPSHOT_SOURCE = """
import concurrent.futures, multiprocessing.spawn, subprocess, threading
owners = [concurrent.futures.ThreadPoolExecutor, threading.Thread, subprocess.Popen, multiprocessing.spawn]
originals = [(owner, *item) for owner in owners for item in vars(owner).items() if callable(item[1])]
def list_patched():
    return [name for owner, name, value in originals if vars(owner)[name] is not value]
import aether
"""


def run_in_new_process(*statements, **variables):
    """Run `statements` after `SNAPSHOT_SOURCE`, and return the lines of stdout."""
    source = SNAPSHOT_SOURCE + "\n".join(statements)
    command = [sys.executable, "-c", source]
    process_result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert process_result.returncode == 0, process_result.stderr
    return process_result.stdout.splitlines()


def get_run_in_pool_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(aether.current_run).result()


@pytest.fixture
def integration(monkeypatch):
    """An integration that logs the calls of its two functions."""
    monkeypatch.setattr(runtime, "integrations", [])
    calls = []
    return SimpleNamespace(
        calls=calls, install=lambda: calls.append("install"), uninstall=lambda: calls.append("uninstall")
    )


def test_importing_every_public_name_patches_nothing(endpoint):
    assert run_in_new_process("from aether import *", "print(list_patched())") == ["[]"]


def test_disabled_monitoring_never_patches():
    output = run_in_new_process(
        "with aether.run('support'), aether.step('plan'): aether.tool('refund')(lambda: 1)()",
        "aether.init('support'); aether.record_decision(chosen='refund'); aether.finish()",
        "print(list_patched())",
        AETHER_MONITORING_ENABLED="false",
    )
    assert output == ["[]"]


@pytest.mark.parametrize("open_run", ["aether.init('support')", "aether.run('support').__enter__()"])
def test_first_run_patches_submit_once_and_uninstall_restores_it(endpoint, open_run):
    output = run_in_new_process(
        f"{open_run}; print(list_patched())",
        "wrapper = concurrent.futures.ThreadPoolExecutor.submit",
        f"{open_run}; print(concurrent.futures.ThreadPoolExecutor.submit is wrapper)",
        "from aether._integrations.registry import uninstall_integrations",
        "uninstall_integrations(); print(list_patched())",
    )
    assert output == ["['submit']", "True", "[]"]


def test_run_after_uninstall_installs_again(endpoint):
    with aether.run("support"):
        registry.uninstall_integrations()
        assert get_run_in_pool_thread() is None
    with aether.run("support") as run:
        assert get_run_in_pool_thread() is run


def test_uninstall_keeps_later_patch_of_another_library(endpoint, monkeypatch):
    with aether.run("support") as run:
        submit = ThreadPoolExecutor.submit

        def submit_from_other_library(*args):
            return submit(*args)

        with monkeypatch.context() as patch:
            patch.setattr(ThreadPoolExecutor, "submit", submit_from_other_library)
            thread_pool.uninstall()
            assert (ThreadPoolExecutor.submit, get_run_in_pool_thread()) == (submit_from_other_library, None)
            thread_pool.install()
            assert (ThreadPoolExecutor.submit, get_run_in_pool_thread()) == (submit_from_other_library, run)


def test_registered_integration_is_installed_when_first_run_opens(endpoint, integration):
    registry.register_integration(integration)
    assert integration.calls == []
    for _ in range(2):
        with aether.run("support"):
            assert integration.calls == ["install"]
    registry.uninstall_integrations()
    assert integration.calls == ["install", "uninstall"]


def test_integration_registered_after_first_run_is_installed_immediately(endpoint, integration):
    with aether.run("support"):
        registry.register_integration(integration)
        assert integration.calls == ["install"]


def test_replay_contains_threads_while_monitoring_is_disabled():
    output = run_in_new_process(
        "refund = aether.tool('refund')(print)",
        "decision = aether.record_decision(chosen='full', alternatives=['partial'])",
        "pool = concurrent.futures.ThreadPoolExecutor(1)",
        "def handler(_): refund('replayed'); pool.submit(refund, 'in a thread').result()",
        "for call in aether.replay(decision, 'partial', handler).tools: print(call.status)",
        "pool.submit(refund, 'executed').result()",
        AETHER_MONITORING_ENABLED="false",
    )
    assert output == ["SIMULATED", "SIMULATED", "executed"]
