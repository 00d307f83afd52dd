"""The examples of `aether.instrument()` run without an API key."""

import re

import pytest

from aether_dashboard.components.onboarding import FIRST_RUN_SNIPPET
from support import ROOT
from support.sdk import run_script


@pytest.fixture
def run_example(api, tenant, configured):
    """Runs `source` as this test's tenant, and returns its output and the runs of `workflow_id`."""

    def run_source(source, workflow_id):
        process = run_script(source.replace('"acme"', repr(tenant)))
        assert (process.returncode, process.stderr) == (0, "")
        api.run_jobs()
        return process.stdout, api.get(f"/workflows/{tenant}/{workflow_id}/history")["items"]

    return run_source


@pytest.mark.parametrize("library", ["openai", "anthropic"])
def test_example_executes_the_small_refund_and_blocks_the_large_one(run_example, library):
    source = (ROOT / "examples" / f"{library}_quickstart.py").read_text()
    output, runs = run_example(source, f"{library}-quickstart")
    assert ("paying 40" in output, "paying 900" in output) == (True, False)
    assert [run["status"] for run in runs] == ["blocked", "success"]


def test_readme_example_records_a_priced_call(run_example):
    source = re.search(r"<<'PY'\n(.*?)\nPY\n", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    output, (run,) = run_example(source, "my-agent")
    assert run["run_id"] in output
    assert run["cost_usd"] == pytest.approx((9 * 2.5 + 2 * 10) / 1e6)


def test_first_run_snippet_records_a_run(run_example, tenant):
    _, runs = run_example(FIRST_RUN_SNIPPET.format(tenant_id=tenant), "my-agent")
    assert len(runs) == 1
