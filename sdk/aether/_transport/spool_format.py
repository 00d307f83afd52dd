"""A spool line is one record: its kind (the name of its list in `/api/ingest`), a tab, and its masked JSON.

Processes read lines that other versions of the SDK wrote, so this format must not change.
"""

from typing import Any

from pydantic_core import from_json, to_json

from aether.settings import RECORDER_FIELD

_MAX_LEADING_BYTES = 2_000


def encode_line(kind: str, encoded_record: bytes) -> bytes:
    return b"%b\t%b\n" % (kind.encode(), encoded_record)


def add_recorder(encoded_record: bytes, username: str | None) -> bytes:
    """Name the key that recorded a record without a tenant, since another key may deliver it."""
    return b'{"%b":%b,%b' % (RECORDER_FIELD.encode(), to_json(username or ""), encoded_record[1:])


def group_records_by_kind(lines: list[bytes]) -> dict[bytes, list[bytes]]:
    records_by_kind: dict[bytes, list[bytes]] = {}
    for line in lines:
        kind, _, encoded_record = line.partition(b"\t")
        records_by_kind.setdefault(kind, []).append(encoded_record.removesuffix(b"\n"))
    return records_by_kind


def build_request_body(lines: list[bytes]) -> bytes:
    members = (
        b'"%b":[%b]' % (kind, b",".join(records)) for kind, records in group_records_by_kind(lines).items()
    )
    return b"{%b}" % b",".join(members)


def parse_leading_fields(line: bytes) -> dict[str, Any]:
    """Return the first fields of a record, which include its ids, without parsing all of it."""
    try:
        fields = from_json(line[:_MAX_LEADING_BYTES].partition(b"\t")[2], allow_partial=True)
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}
