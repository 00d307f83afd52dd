"""Settings from the environment."""

from aether import settings
from aether.client import ApiError


def get_api_url() -> str:
    if not (url := settings.get_variable("AETHER_API_URL")):
        raise ApiError(None, "AETHER_API_URL is not set: the dashboard requires the API's base URL")
    try:
        return settings.parse_base_url(url, "AETHER_API_URL")
    except settings.ConfigurationError as error:
        raise ApiError(None, str(error)) from None
