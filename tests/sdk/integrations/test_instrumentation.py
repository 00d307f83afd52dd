"""Installing and removing `aether.instrument()`."""

import sys

import openai
import pytest
from openai._base_client import SyncAPIClient

import aether
from support.model_server import make_turn
from support.sdk import run_script


def call_model(models):
    models.replies.append(make_turn("Hi."))
    client = openai.OpenAI(base_url=models.url, api_key="none")
    return client.chat.completions.create(model="gpt-4.1", messages=[]).choices[0].message.content


def test_second_call_changes_nothing_and_uninstrument_restores_the_library(models, delivered_runs):
    original_request, original_finders = SyncAPIClient.request, list(sys.meta_path)
    aether.instrument("support")
    aether.instrument("other")
    call_model(models)
    aether.uninstrument()
    aether.uninstrument()
    call_model(models)
    assert (SyncAPIClient.request, sys.meta_path) == (original_request, original_finders)
    assert [(run["workflow_id"], len(run["steps"])) for run in delivered_runs()] == [("support", 1)]


def test_library_is_patched_when_the_application_imports_it(models, endpoint):
    models.replies.append(make_turn("Hi."))
    process = run_script(
        f"""
        import importlib.resources, sys
        aether.instrument()
        assert not {{"openai", "anthropic"}} & sys.modules.keys()
        from openai import OpenAI
        OpenAI(base_url="{models.url}", api_key="none").chat.completions.create(model="gpt-4.1", messages=[])
        assert "anthropic" not in sys.modules
        assert importlib.resources.files("openai").joinpath("py.typed").is_file()
        """
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert [run["workflow_id"] for run in endpoint.list_records()] == ["default"]


def test_nothing_is_patched_when_monitoring_is_disabled(monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_ENABLED", "false")
    original_request = SyncAPIClient.request
    aether.instrument()
    assert SyncAPIClient.request is original_request


@pytest.mark.parametrize("is_patchable", [True, False])
def test_unsupported_version_gives_one_warning(models, delivered_runs, monkeypatch, caplog, is_patchable):
    monkeypatch.setattr(openai, "__version__", "99.0.0")
    if not is_patchable:
        monkeypatch.delattr("openai._base_client.AsyncAPIClient.request")
    for _ in range(2):
        aether.instrument()
        assert call_model(models) == "Hi."
        aether.uninstrument()
    (warning,) = [record.message for record in caplog.records if record.name == "aether"]
    assert "openai 99.0.0 is not supported" in warning
    assert len(delivered_runs()) == (2 if is_patchable else 0)
