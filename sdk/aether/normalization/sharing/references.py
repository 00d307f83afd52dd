"""The syntax of references. docs/conversations.md describes the shared form."""

import re
from collections.abc import Iterable
from typing import Any

DEFAULT_MARKER = "@shared:"
MARKER_PATTERN = re.compile(r"@shared[0-9a-z]{0,32}:")

VALUES, TEXT, MEMBER, PARSED_MEMBER = "v", "t", "p", "j"
RUN_PAYLOAD_FIELDS = ("input_payload", "output_payload")
STEP_PAYLOAD_FIELDS = (*RUN_PAYLOAD_FIELDS, "prompt_text", "metadata")


def is_shared_run(record: Any) -> bool:
    """`steps` is an object in the shared form, so that a function that predates the form rejects the run."""
    return isinstance(record, dict) and isinstance(steps := record.get("steps"), dict) and "marker" in steps


def format_ranges(ranges: Iterable[tuple[int, int]]) -> str:
    """Format (first index, last index) pairs as `0-5,9`, merging adjacent ones."""
    merged: list[tuple[int, int]] = []
    for first, last in ranges:
        merged.append((merged.pop()[0] if merged and merged[-1][1] + 1 == first else first, last))
    return ",".join([f"{first}-{last}" if first < last else str(first) for first, last in merged])
