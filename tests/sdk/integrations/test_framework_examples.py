import os
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.parametrize("framework", ["langgraph", "openai_agents"])
def test_example_executes_the_small_refund_and_blocks_the_large_one(api, tmp_path, framework):
    example = ROOT / "examples" / f"{framework}_quickstart.py"
    environment = (
        os.environ | api.get_environment(api.create_key("agent", "acme")) | {"AETHER_DATA_DIR": str(tmp_path)}
    )
    process = subprocess.run([sys.executable, example], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert "paying 40" in process.stdout
    assert "paying 900" not in process.stdout
    runs = api.get(f"/workflows/acme/{framework.replace('_', '-')}-quickstart/history")["items"]
    assert [run["status"] for run in runs] == ["blocked", "success"]
