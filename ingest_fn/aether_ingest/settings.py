"""The function's settings."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, field_validator
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from aether.settings import ConfigurationError, get_variable, parse_base_url

_S3_URL = re.compile(r"s3://[\w.-]+(/(?!\.+(/|$))[\w.=-]+)*/?", re.ASCII)


class _UnquotedEnvironmentSource(EnvSettingsSource):
    """Reads variables as the SDK does: without surrounding spaces and quotes, and a blank one as unset."""

    def get_field_value(self, field: Any, field_name: str) -> tuple[str | None, str, bool]:
        return get_variable(field.validation_alias), field.validation_alias, False


class Settings(BaseSettings):
    """`Settings(...)` uses only its keyword arguments, and `Settings.from_env()` reads the environment.

    Both raise ConfigurationError, with a message that names the variable and never contains its value.
    """

    model_config = SettingsConfigDict(frozen=True, case_sensitive=True, validate_by_name=True)

    admin_password: str = Field(default="", validation_alias="AETHER_ADMIN_PASSWORD", repr=False)
    database_url: str | None = Field(default=None, validation_alias="AETHER_DATABASE_URL", repr=False)
    supabase_url: str | None = Field(default=None, validation_alias="SUPABASE_URL")
    supabase_key: str | None = Field(default=None, validation_alias="SUPABASE_SECRET_KEY", repr=False)
    ui_url: str | None = Field(default=None, validation_alias="AETHER_UI_URL")
    rate_limit: int = Field(default=60_000, gt=0, lt=10**9, validation_alias="AETHER_RATE_LIMIT")
    """Requests per minute for each key."""
    allow_private_webhooks: bool = Field(default=False, validation_alias="AETHER_ALLOW_PRIVATE_WEBHOOKS")
    llm_base_url: str | None = Field(default=None, validation_alias="AETHER_LLM_BASE_URL")
    llm_api_key: str | None = Field(
        default=None, pattern=r"^[!-~]+$", validation_alias="AETHER_LLM_API_KEY", repr=False
    )
    llm_model: str | None = Field(default=None, validation_alias="AETHER_LLM_MODEL")
    llm_timeout_seconds: float = Field(default=25, gt=0, le=600, validation_alias="AETHER_LLM_TIMEOUT")
    """With the default, the jobs' budget and one last call fit Lambda's 60 seconds."""
    embedding_model: str | None = Field(default=None, validation_alias="AETHER_EMBEDDING_MODEL")
    archive_url: str | None = Field(default=None, validation_alias="AETHER_ARCHIVE_URL")
    """`s3://bucket/prefix`, or the absolute path of a directory."""
    archive_endpoint_url: str | None = Field(default=None, validation_alias="AETHER_ARCHIVE_ENDPOINT_URL")
    archive_region: str | None = Field(
        default=None, pattern=r"^[\w-]+$", validation_alias="AETHER_ARCHIVE_REGION"
    )
    archive_access_key_id: str | None = Field(
        default=None, pattern=r"^[!-~]+$", validation_alias="AETHER_ARCHIVE_ACCESS_KEY_ID", repr=False
    )
    archive_secret_access_key: str | None = Field(
        default=None, validation_alias="AETHER_ARCHIVE_SECRET_ACCESS_KEY", repr=False
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            # Not chained: a ValidationError prints its input, which contains secrets.
            raise ConfigurationError("; ".join(map(_describe_problem, error.errors()))) from None
        if not self.admin_password:
            raise ConfigurationError("AETHER_ADMIN_PASSWORD is not set, and there is no default password")
        if not self.database_url and not (self.supabase_url and self.supabase_key):
            raise ConfigurationError("set SUPABASE_URL and SUPABASE_SECRET_KEY, or AETHER_DATABASE_URL")
        archive_keys = (self.archive_access_key_id, self.archive_secret_access_key)
        if (self.archive_endpoint_url or any(archive_keys)) and not all(archive_keys):
            raise ConfigurationError(
                "set both AETHER_ARCHIVE_ACCESS_KEY_ID and AETHER_ARCHIVE_SECRET_ACCESS_KEY; "
                "only AWS's own S3 works without them"
            )

    @classmethod
    def from_env(
        cls, *, database_url: str | None = None, admin_password: str = "", ui_url: str | None = None
    ) -> Self:
        """The arguments are the defaults for variables that are not set."""
        defaults = {
            "AETHER_DATABASE_URL": database_url,
            "AETHER_ADMIN_PASSWORD": admin_password,
            "AETHER_UI_URL": ui_url,
        }
        return cls(**defaults | _UnquotedEnvironmentSource(cls)())

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)

    @field_validator("supabase_url")
    @classmethod
    def _parse_supabase_url(cls, url: str | None) -> str | None:
        # Supabase's Data API page shows the URL with this path, which the client appends itself.
        return url and parse_base_url(url, "SUPABASE_URL").removesuffix("/rest/v1")

    @field_validator("ui_url")
    @classmethod
    def _parse_ui_url(cls, url: str | None) -> str | None:
        return url and parse_base_url(url, "AETHER_UI_URL")

    @field_validator("llm_base_url")
    @classmethod
    def _parse_llm_base_url(cls, url: str | None) -> str | None:
        url = url and parse_base_url(url, "AETHER_LLM_BASE_URL").removesuffix("/chat/completions")
        if url and "@" in url.split("/")[2]:  # httpx logs each request's URL
            raise ConfigurationError("AETHER_LLM_BASE_URL must not have credentials; use AETHER_LLM_API_KEY")
        return url

    @field_validator("archive_url")
    @classmethod
    def _parse_archive_url(cls, url: str | None) -> str | None:
        if not url:
            return None
        if _S3_URL.fullmatch(url):
            return url.rstrip("/")
        if ":" in (directory := url.removeprefix("file://")).partition("/")[0]:
            raise ConfigurationError(
                "AETHER_ARCHIVE_URL must be a directory, or s3://bucket/prefix with only letters, digits and "
                "`._=-` in the prefix; a server's address belongs in AETHER_ARCHIVE_ENDPOINT_URL"
            )
        return str(Path(directory).expanduser().absolute())

    @field_validator("archive_endpoint_url")
    @classmethod
    def _parse_archive_endpoint_url(cls, url: str | None) -> str | None:
        url = url and parse_base_url(url, "AETHER_ARCHIVE_ENDPOINT_URL")
        if url and "@" in url.split("/")[2]:  # it is stored with each object, and shown in errors
            raise ConfigurationError("AETHER_ARCHIVE_ENDPOINT_URL must not have credentials")
        return url

    @field_validator("allow_private_webhooks", mode="before")
    @classmethod
    def _parse_opt_in(cls, value: object) -> bool:
        """Only `true` and `1` enable it; pydantic would also accept `yes` and `on`, and reject other text."""
        return str(value).lower() in ("true", "1")


def _describe_problem(problem: ErrorDetails) -> str:
    if isinstance(cause := problem.get("ctx", {}).get("error"), ConfigurationError):
        return str(cause)
    return f"{problem['loc'][0]}: {problem['msg']}"
