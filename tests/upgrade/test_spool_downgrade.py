"""After a rollback, the SDK of release 1 delivers what the current one left in the spool."""

from support.release import run_released_sdk
from support.sdk import run_script

HISTORY = [{"role": "user", "content": f"turn {index}"} for index in range(4)]
AGENT_SCRIPT = f"""
with aether.run("support", os.environ["TENANT"], run_id="shared"):
    for length in (2, 4):
        aether.log_step("chat", "llm", input_payload={HISTORY!r}[:length])
os._exit(0)
"""


def test_released_sdk_delivers_a_run_in_the_shared_form(api, tenant, workflow_url, configured):
    run_script(AGENT_SCRIPT, TENANT=tenant, AETHER_MONITORING_PASSWORD="incorrect")
    assert run_released_sdk("print(aether.flush(30), aether.losses())").strip() == "0 {}"
    steps = api.get(f"{workflow_url}/runs/shared")["run"]["steps"]
    assert [step["input_payload"] for step in steps] == [HISTORY[:2], HISTORY]
