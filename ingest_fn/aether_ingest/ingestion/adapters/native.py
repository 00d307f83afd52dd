"""Aether's own run format."""

from typing import Any


def to_runs(documents: list[Any], tenant_id: str | None) -> list[Any]:
    return documents
