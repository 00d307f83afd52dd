"""Validation errors become sentences that name the form's field."""

import pytest
from pydantic import BaseModel, Field, HttpUrl, ValidationError

from aether.client import ApiError, Client
from aether.wire.fields import Id
from aether_dashboard.components.error_messages import describe_error
from support.deployment import ADMIN


class Submission(BaseModel):
    name: str = Field("a", min_length=1, max_length=3)
    tenant_id: Id = "acme"
    days: int = Field(1, ge=1, le=9)
    daily_budget: float = Field(1, gt=0)
    url: HttpUrl | None = None
    labels: list[Id] = Field([], max_length=2)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"name": ""}, "Name is required."),
        ({"name": "long"}, "Name must have at most 3 characters."),
        ({"tenant_id": " "}, "Tenant is required."),
        ({"tenant_id": ".."}, "Tenant: '..' cannot be a URL path segment."),
        ({"days": 0}, "Days to keep must be at least 1."),
        ({"days": 1.5}, "Days to keep must be a whole number."),
        ({"daily_budget": 0}, "Daily budget must be greater than 0."),
        ({"url": "ftp://a"}, "URL must start with https:// or http:// and a host."),
        ({"labels": ["a", "b\x00c"]}, "Labels, item 2 must not contain control characters."),
        ({"labels": ["a", "b", "c"]}, "Labels must have at most 2 items."),
        ({"name": "", "days": 10}, "Name is required. Days to keep must be at most 9."),
    ],
)
def test_model_error_names_the_field(fields, expected):
    with pytest.raises(ValidationError) as raised:
        Submission(**fields)
    assert describe_error(raised.value, {"days": "Days to keep"}) == expected


def test_api_error_names_the_field(api):
    with Client(api.url, *ADMIN) as client, pytest.raises(ApiError) as raised:
        client.post("/keys", {"name": "", "role": "viewer"})
    assert describe_error(raised.value) == "Name is required."
