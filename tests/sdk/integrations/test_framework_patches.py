import os
import subprocess
import sys

import pytest

SCRIPT = """
import logging
import sys

from agents import Runner
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import _configure_hooks


def get_reversible_targets():
    return [
        *(vars(BaseTool)[name] for name in ("run", "arun")),
        *(vars(Runner)[name] for name in ("run", "run_sync", "run_streamed")),
        list(logging.getLogger("langchain_core.callbacks.manager").filters),
    ]


def count_patched_targets():
    return sum(target != original for target, original in zip(get_reversible_targets(), originals))


originals, original_hook_count = get_reversible_targets(), len(_configure_hooks)

import aether.langgraph
import aether.openai_agents
from aether._integrations import registry

assert (count_patched_targets(), len(_configure_hooks)) == (0, original_hook_count)
is_enabled = sys.argv[1] == "true"
for _ in range(2):
    with aether.run("support"):
        assert count_patched_targets() == (len(originals) if is_enabled else 0)
        assert len(_configure_hooks) == original_hook_count + (2 if is_enabled else 0)
    registry.uninstall_integrations()
    assert count_patched_targets() == 0
"""


@pytest.mark.parametrize("enabled", ["true", "false"])
def test_frameworks_are_patched_only_from_an_enabled_run_until_uninstall(api, tmp_path, enabled):
    environment = (
        os.environ
        | api.get_environment(api.create_key("agent", "default"))
        | {"AETHER_DATA_DIR": str(tmp_path), "AETHER_MONITORING_ENABLED": enabled}
    )
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, enabled], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
