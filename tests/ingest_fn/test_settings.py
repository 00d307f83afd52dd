"""Reading the function's settings from the environment."""

import traceback

import pytest

from aether.settings import ConfigurationError
from aether_ingest.settings import Settings
from support import ROOT

SECRETS = {"AETHER_ADMIN_PASSWORD": "admin-secret", "SUPABASE_SECRET_KEY": "supabase-secret"}


@pytest.fixture(autouse=True)
def _hosted_environment(monkeypatch):
    for name, value in (SECRETS | {"SUPABASE_URL": "https://project.supabase.co"}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("path", ["/", "/rest/v1", "/rest/v1/"])
def test_supabase_url_may_include_the_data_api_path(monkeypatch, path):
    monkeypatch.setenv("SUPABASE_URL", f"https://project.supabase.co{path}")
    assert Settings.from_env().supabase_url == "https://project.supabase.co"


@pytest.mark.parametrize(
    ("name", "value"),
    [("AETHER_UI_URL", "dashboard.example.com"), ("SUPABASE_URL", "postgresql://postgres:secret@host/db")],
)
def test_invalid_url_error_names_the_variable_but_not_its_value(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=f"{name} must be a URL") as raised:
        Settings.from_env()
    assert value not in str(raised.value)


@pytest.mark.parametrize("value", ["many", "0", "-1", "1.5", "1000000000"])
def test_invalid_rate_limit_error_names_the_variable_and_no_secret(monkeypatch, value):
    monkeypatch.setenv("AETHER_RATE_LIMIT", value)
    with pytest.raises(ConfigurationError, match="AETHER_RATE_LIMIT") as raised:
        Settings.from_env()
    output = "".join(traceback.format_exception(raised.value))
    assert not [secret for secret in SECRETS.values() if secret in output]


@pytest.mark.parametrize("name", ["AETHER_ADMIN_PASSWORD", "SUPABASE_URL", "SUPABASE_SECRET_KEY"])
def test_missing_required_variable_is_named(monkeypatch, name):
    monkeypatch.delenv(name)
    with pytest.raises(ConfigurationError, match=name):
        Settings.from_env()


def test_quotes_and_spaces_are_stripped_and_blank_variables_use_defaults(monkeypatch):
    monkeypatch.setenv("AETHER_RATE_LIMIT", ' "12" ')
    monkeypatch.setenv("AETHER_ADMIN_PASSWORD", "'null'")
    monkeypatch.setenv("AETHER_UI_URL", '""')
    monkeypatch.setenv("AETHER_DATABASE_URL", " ")
    settings = Settings.from_env(admin_password="default", ui_url="http://localhost:8080")
    assert (settings.rate_limit, settings.admin_password) == (12, "null")
    assert (settings.ui_url, settings.database_url) == ("http://localhost:8080", None)


@pytest.mark.parametrize(
    ("value", "expected"), [("TRUE", True), ("1", True), ("yes", False), ("typo", False)]
)
def test_only_true_or_1_allows_private_webhooks(monkeypatch, value, expected):
    monkeypatch.setenv("AETHER_ALLOW_PRIVATE_WEBHOOKS", value)
    assert Settings.from_env().allow_private_webhooks is expected


def test_constructor_ignores_the_environment():
    settings = Settings(admin_password="argument", database_url="postgresql://")
    assert (settings.admin_password, settings.supabase_url) == ("argument", None)


def test_repr_contains_no_secret():
    assert "secret" not in repr(Settings.from_env(database_url="postgresql://user:secret@host"))


def test_every_variable_is_documented():
    documentation = (ROOT / "HOSTED_MONITORING.md").read_text("utf-8")
    variables = [field.validation_alias for field in Settings.model_fields.values()]
    assert [name for name in variables if f"`{name}`" not in documentation] == []
