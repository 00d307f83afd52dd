"""Parsing JSON request bodies."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from pydantic_core import from_json, to_json

from aether.limits import MAX_NESTING
from aether.wire.error_codes import ErrorCode
from aether_ingest.errors import ApiException
from aether_ingest.history_parsing import has_histories, parse_histories, parse_with_nesting_limit

_BATCH_DECODER = msgspec.json.Decoder(dict[str, list[msgspec.Raw] | None])
_SPLIT_ERRORS = (ValueError, RecursionError)


def parse_json(body: bytes) -> Any:
    """Parse `body`, or raise 422 if it is invalid or nested more than MAX_NESTING levels deep.

    The rest of the parser's own limit is reserved for responses, which nest a stored record further.
    """
    with suppress(ValueError):
        return parse_with_nesting_limit(body, MAX_NESTING)
    try:
        from_json(body)  # without the padding, so that the error has the correct line and column
    except ValueError as error:
        if "recursion" not in str(error):  # the parser has one exception type for every error
            raise ApiException(422, ErrorCode.INVALID_REQUEST, f"body: not JSON: {error}") from None
    raise ApiException(422, ErrorCode.INVALID_REQUEST, f"body: nested more than {MAX_NESTING} deep")


class LazyRecordList(Sequence[Any]):
    """One list of a batch, parsed on access. A record that fails to parse is returned as its ApiException.

    A fully parsed batch takes several times the memory of its JSON, and would not fit in the CPU cache.
    """

    def __init__(self, raw_records: list[msgspec.Raw]) -> None:
        self._raw_records = raw_records

    def __len__(self) -> int:
        return len(self._raw_records)

    def __getitem__(self, index: Any) -> Any:
        return _parse_record(bytes(self._raw_records[index]))[0]

    def count_bytes(self) -> int:
        return sum(map(len, self._raw_records))

    def iterate_groups(self, max_records: int, max_bytes: int) -> Iterator[list[Any]]:
        """Yield the records in order. A group ends at `max_records`, or once it has parsed `max_bytes`."""
        group, group_bytes = [], 0
        for number, raw_record in enumerate(self._raw_records, 1):
            record, parsed_bytes = _parse_record(bytes(raw_record))
            group.append(record)
            group_bytes += parsed_bytes
            if group_bytes >= max_bytes or len(group) == max_records or number == len(self._raw_records):
                yield group
                group, group_bytes, record = [], 0, None  # Free them before the next record is parsed.


def _parse_record(raw_record: bytes) -> tuple[Any, int]:
    """Return the record or its ApiException, and the size of the JSON that was parsed and not repeated."""
    if has_histories(raw_record):
        with suppress(*_SPLIT_ERRORS):
            return parse_histories(raw_record)
    try:
        return parse_json(raw_record), len(raw_record)
    except ApiException as error:
        return error, 0


def parse_batch(body: bytes) -> Any:
    """Like `parse_json`, but each list of a well-formed batch is a LazyRecordList."""
    with suppress(*_SPLIT_ERRORS):  # another shape, a NaN literal, or an error that `parse_json` reports
        return _split_batch(body)
    try:
        return parse_json(body)
    except ApiException:
        # In a batch with a NaN literal, a record that is nested too deeply must still be rejected alone.
        with suppress(*_SPLIT_ERRORS):
            return _split_batch(to_json(from_json(body), inf_nan_mode="strings"))
        raise


def _split_batch(body: bytes) -> dict[str, LazyRecordList]:
    lists = _BATCH_DECODER.decode(body)
    return {name: LazyRecordList(records) for name, records in lists.items() if records is not None}
