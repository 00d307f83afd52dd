import json
import threading

import pytest

from aether_stack.cli import main
from support.runs import make_run
from support.sdk import run_script, strict_sdk


@pytest.fixture
def run_doctor(capsys):
    """A function that returns the exit status and the last result of each check."""

    def run_command(*arguments):
        status = main.main(["doctor", "--json", *arguments])
        return status, {result["check"]: result for result in json.loads(capsys.readouterr().out)}

    with strict_sdk():
        yield run_command


def get_problem_states(results):
    return {check: result["state"] for check, result in results.items() if result["state"] != "ok"}


def test_healthy_deployment_passes_the_smoke_test(api, configured, run_doctor):
    stop_event = threading.Event()

    def run_jobs_periodically():
        while not stop_event.wait(0.1):
            api.post("/jobs/run")

    api.run_jobs()
    thread = threading.Thread(target=run_jobs_periodically)
    thread.start()
    try:
        status, results = run_doctor("--smoke")
    finally:
        stop_event.set()
        thread.join()
    assert (status, get_problem_states(results)) == (0, {})
    assert {"schema", "jobs", "credentials", "spool", "verdict", "guardrail", "assessment"} <= set(results)


def test_stale_jobs_and_an_outdated_schema_fail_with_suggested_fixes(create_api, run_doctor, monkeypatch):
    api = create_api()
    for name, value in api.get_environment(api.create_key("viewer")).items():
        monkeypatch.setenv(name, value)
    api.execute_sql("update supabase_migrations.schema_migrations set version = '20200101000000'")
    status, results = run_doctor()
    assert (status, get_problem_states(results)) == (
        1,
        {"schema": "fail", "jobs": "fail", "credentials": "warn"},
    )
    assert "db migrate" in results["schema"]["fix"]
    assert "pg_cron" in results["jobs"]["fix"]


@pytest.mark.parametrize(
    ("name", "value", "check"),
    [
        ("AETHER_MONITORING_PASSWORD", "wrong", "credentials"),
        ("AETHER_MONITORING_USERNAME", "", "settings"),
        ("AETHER_MONITORING_DASHBOARD_URL", "aether.example", "settings"),
        ("AETHER_MONITORING_DASHBOARD_URL", "{url}/elsewhere", "deployment"),
        ("AETHER_MONITORING_ENABLED", "false", "settings"),
        ("AETHER_DATA_DIR", __file__, "spool"),
    ],
)
def test_failure_names_the_misconfigured_variable(
    api, configured, run_doctor, monkeypatch, name, value, check
):
    monkeypatch.setenv(name, value.format(url=api.url))
    status, results = run_doctor()
    assert (status, results[check]["state"]) == (1, "fail")
    assert name in results[check]["detail"] + results[check]["fix"]


def test_spooled_runs_of_a_killed_process_are_sent(api, configured, run_doctor, tenant, workflow_url):
    run_script(f"with aether.run('support', '{tenant}'): pass\nos._exit(0)")
    assert run_doctor()[1]["spool"]["detail"] == "sent 1 waiting records"
    assert len(api.get(f"{workflow_url}/history")["items"]) == 1


def test_conflicting_aether_observer_package_is_detected(configured, tmp_path, monkeypatch, capsys):
    (tmp_path / "aether_observer-0.1.1.dist-info").mkdir()
    (tmp_path / "aether_observer-0.1.1.dist-info/METADATA").write_text(
        "Name: aether-observer\nVersion: 0.1.1"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert main.main(["doctor"]) == 1
    assert "Fix: pip uninstall aether-observer" in capsys.readouterr().out


def test_stalled_queue_fails_with_its_age(create_api, run_doctor, monkeypatch, tenant):
    api = create_api()
    for name, value in api.get_environment().items():
        monkeypatch.setenv(name, value)
    api.run_jobs()
    api.post("/api/ingest", {"runs": [make_run(tenant)]})
    api.execute_sql("update aether.assessment_queue set enqueued_at = now() - interval '1 hour'")
    status, results = run_doctor()
    assert (status, get_problem_states(results)) == (1, {"queue": "fail"})
    assert results["queue"]["detail"].startswith("a run has waited 36")
