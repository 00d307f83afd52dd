"""A tenant's archive setting and status."""

from pydantic import Field

from aether.wire.response import ResponseModel, Timestamp

MAX_COUNTED_BACKLOG = 1_000_000


class ArchiveStatus(ResponseModel):
    tenant_id: str
    days: int | None = Field(description="The age at which runs are archived; null if archiving is off.")
    is_configured: bool = Field(description="Whether the deployment has an AETHER_ARCHIVE_URL.")
    run_count: int = Field(description="Runs in the archive, earlier attempts included.")
    byte_count: int = Field(description="The size of the tenant's objects.")
    backlog_run_count: int = Field(description="Runs that are due and not archived yet, up to 1,000,000.")
    pending_erasure_count: int = Field(description="Objects that still have the bytes of a deleted run.")
    unverified_object_count: int = Field(
        description="Objects that were written to another AETHER_ARCHIVE_URL, and not found at this one yet."
    )
    last_error: str | None
    last_error_at: Timestamp | None
