"""Create the API client of a command, page through lists, and classify errors."""

from collections.abc import Callable
from itertools import islice

from aether import settings
from aether.client import ApiError, Client
from aether.typed_client import iterate_items
from aether.wire.error_codes import get_default_error_code
from aether.wire.response import Page
from aether_stack import output

MAX_PAGE_SIZE = 200


def describe_local_database() -> str:
    """Name the database that is used when no API URL is set, without its credentials."""
    if settings.get_variable("AETHER_DATABASE_URL"):
        return "the database at AETHER_DATABASE_URL"
    return f"the embedded database in {settings.get_data_directory()}"


def create_client(timeout: float = 30) -> Client:
    # Without this note, a user whose variables are unset could mistake a local change for a production one.
    if settings.load_settings().embedded:
        output.print_note(
            f"{settings.DASHBOARD_URL_VARIABLE} is not set, so this uses {describe_local_database()}"
        )
    return Client(timeout=timeout)


def fetch_items[**Parameters, Item](
    max_items: int,
    list_method: Callable[Parameters, Page[Item]],
    /,
    *args: Parameters.args,
    **kwargs: Parameters.kwargs,
) -> list[Item]:
    """Return the first `max_items` items of a paginated list."""
    kwargs["limit"] = min(max_items, MAX_PAGE_SIZE)
    return list(islice(iterate_items(list_method, *args, **kwargs), max_items))


def get_error_code(error: ApiError) -> str | None:
    """Return the API's code, or derive one from the status: a proxy or an older server sends none."""
    return error.code or (get_default_error_code(error.status) if error.status else None)
