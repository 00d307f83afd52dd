"""A conversation whose export exceeds the request limits is imported in the shared form."""

import json

from aether.limits import MAX_BODY_BYTES
from aether_stack.cli import main
from support.chat_runs import make_chat_run, make_messages, read_stored_steps


def test_observe_imports_a_conversation_that_exceeds_the_request_limit(
    api, tenant, configured, tmp_path, monkeypatch
):
    monkeypatch.setattr("aether.client._MIN_GZIP_BYTES", 2 * MAX_BODY_BYTES)
    messages = make_messages(*(f"@shared:v{index} " + "word " * 1000 for index in range(60)))
    run = make_chat_run(tenant, 0, *(messages[:count] for count in range(1, 60, 2)))
    run["steps"][0] |= {"prompt_text": "prompt " * 50, "metadata": {"rows": [{"a": 1}, [2], None]}}
    path = tmp_path / "export.jsonl"
    assert MAX_BODY_BYTES < path.write_text(json.dumps(run)) < 2 * MAX_BODY_BYTES
    assert main.main(["observe", str(path)]) == 0
    assert read_stored_steps(api, tenant) == {"run-0": run["steps"]}
