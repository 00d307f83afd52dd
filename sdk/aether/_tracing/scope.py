"""The base class of runs and steps. No method raises."""

from time import perf_counter, time
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json

from aether.normalization.status import get_exception_outcome
lazy from aether._sharing.message_table import MessageTable


class Scope:
    """A run or step. Its fields are encoded as JSON when they are set. Times are seconds since the epoch."""

    __slots__ = (
        "__weakref__",
        "_field_names",
        "_started_at",
        "closed",
        "json",
        "message_table",
        "outer_scope",
        "start_counter",
    )
    json: bytes
    message_table: MessageTable | None
    """Expands the placeholders in `json`, even after the run has released the table."""
    closed: bool
    outer_scope: Scope | None
    """The scope that becomes current again when this one closes."""
    start_counter: float
    """`perf_counter()` at the start."""
    _field_names: set[str]
    _started_at: float

    if TYPE_CHECKING:

        @property
        def run(self) -> Any:
            """The `Run` that this is or belongs to. Untyped, because that class derives from this one."""

    def set(self, /, **fields: Any) -> None:
        """Add or replace fields, such as `output_payload`. Does nothing once this is closed."""
        if not self.closed:
            self._update_fields(fields)

    def get(self, name: str) -> Any:
        """Return the recorded value of the field `name`, or None."""
        value = from_json(self.json).get(name)
        if self.message_table and isinstance(value, (str, list, dict)):
            return from_json(self.message_table.expand_json(to_json(value)))
        return value

    def _record_start(self, fields: dict[str, Any]) -> None:
        self._started_at, self.start_counter = time(), perf_counter()
        if fields.get("started_at") is None:
            fields["started_at"] = self._started_at
        self._field_names = set(fields)
        run = self.run
        self.json, self.message_table = run.encode_fields(fields), run.message_table

    def _update_fields(self, fields: dict[str, Any]) -> None:
        run = self.run
        encoded = run.encode_fields(fields)
        self.message_table = run.message_table or self.message_table
        if encoded == b"{}":
            return
        if self._field_names.isdisjoint(fields) and self.json != b"{}":
            self.json = b"%b,%b" % (self.json[:-1], encoded[1:])
        else:
            self.json = to_json(from_json(self.json) | from_json(encoded))
        self._field_names.update(fields)

    def _record_end(self, error: object, fields: dict[str, Any]) -> None:
        # The monotonic clock keeps a latency correct when the system clock is adjusted.
        finished_at = self._started_at + (perf_counter() - self.start_counter)
        if error is not None:
            fields = get_exception_outcome(error) | fields
        if fields:
            self._update_fields(fields)
        if "finished_at" not in self._field_names:
            self.json = b'%b,"finished_at":%b}' % (self.json[:-1], to_json(finished_at))
        elif self.get("finished_at") is None:
            self._update_fields({"finished_at": finished_at})
