import base64
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

import aether
from aether import settings
from support.runs import make_run
from support.sdk import serve_mock_endpoint

DASHBOARD_URL_VARIABLE = "AETHER_MONITORING_DASHBOARD_URL"


@pytest.mark.parametrize("url_template", ["{}/", " {} ", '"{}"', "'{}/'\r", "{}/api/ingest", "{}/?view=runs"])
def test_url_is_normalized(endpoint, monkeypatch, url_template):
    monkeypatch.setenv(DASHBOARD_URL_VARIABLE, url_template.format(endpoint.url))
    assert settings.load_settings().api_url == endpoint.url


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (DASHBOARD_URL_VARIABLE, "aether.example.com"),
        (DASHBOARD_URL_VARIABLE, "https://aether.example.com:port"),
        (DASHBOARD_URL_VARIABLE, "https://aether example.com"),
        (DASHBOARD_URL_VARIABLE, "https://agent:hunter2@aether.example.com"),
        ("AETHER_MONITORING_INGEST_URL", "ftp://aether.example.com"),
        ("AETHER_MONITORING_ENABLED", "true"),
        ("AETHER_MONITORING_ENABLED", "flase"),
        ("AETHER_MONITORING_CONTENT", "shape"),
    ],
)
def test_invalid_setting_is_logged_once_by_name_and_raised_only_by_finish(monkeypatch, caplog, name, value):
    monkeypatch.setenv(name, value)
    aether.init("support")
    aether.log_step("plan")
    with pytest.raises(aether.ConfigurationError, match=name):
        aether.finish()
    assert (caplog.text.count(name), "hunter2" in caplog.text) == (1, False)


def test_runs_use_the_ingest_url_and_links_use_the_dashboard_url(endpoint, delivered_runs, monkeypatch):
    monkeypatch.setenv(DASHBOARD_URL_VARIABLE, "https://aether.example")
    monkeypatch.setenv("AETHER_MONITORING_INGEST_URL", f"{endpoint.url}/api/ingest/")
    with aether.run("support", "acme") as run:
        assert run.url.startswith("https://aether.example/?tenant_id=acme&")
    assert len(delivered_runs()) == 1


def test_non_ascii_password_authenticates(create_api, monkeypatch):
    deployment = create_api(admin_password="pässwörd: 密码 long enough")
    for name, value in deployment.get_environment(("admin", '"pässwörd: 密码 long enough"')).items():
        monkeypatch.setenv(name, value)
    assert aether.Client().get("/me")["role"] == "admin"


def test_environment_credentials_are_sent_only_to_the_configured_origin(endpoint):
    with serve_mock_endpoint() as other_endpoint:
        for url in (endpoint.url, other_endpoint.url, other_endpoint.url.replace("//", "//a:b%40@")):
            aether.Client(url).post("/api/ingest", {})
    authorization_headers = [
        headers["Authorization"] for headers in endpoint.requests + other_endpoint.requests
    ]
    assert [header and base64.b64decode(header[6:]) for header in authorization_headers] == [
        b"agent:secret",
        None,
        b"a:b@",
    ]


def test_pages_follow_the_cursor(api, configured, tenant, workflow_url):
    api.ingest_runs([make_run(tenant, n) for n in range(5)])
    runs = aether.Client().pages(f"{workflow_url}/history", limit=2, environment=None)
    assert [run["run_id"] for run in runs] == [f"run-{n}" for n in (4, 3, 2, 1, 0)]


def test_api_error_has_status_message_and_retry_after(endpoint):
    retry_time = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    endpoint.fault = lambda batch: (503, {"Retry-After": retry_time})
    with pytest.raises(aether.ApiError, match="status 503") as raised:
        aether.Client().post("/api/ingest", {})
    assert (raised.value.status, round(raised.value.retry_after / 3600)) == (503, 1)
