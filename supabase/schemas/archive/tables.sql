-- Tables and indexes for the archive: run content in object storage.

create table aether.archive_settings (
    tenant_id text primary key,
    days integer not null check (days > 0),
    last_error text, -- kept until an upload succeeds, because a failed upload's own row is deleted
    failed_at timestamptz
);

-- The row is written before the object, and deleted after it. Its column is not named `workflow`, so that deleting a
-- tenant keeps the row until the object is gone.
create table aether.archive_objects (
    id uuid primary key default gen_random_uuid(),
    workflow_key bigint not null,
    location text not null, -- the AETHER_ARCHIVE_URL, and the endpoint, where it was last written or verified
    key text not null,
    run_count integer not null default 0,
    byte_count bigint not null default 0,
    lease uuid,
    leased_until timestamptz not null default '-infinity',
    error text, -- why the last upload or erasure failed
    failed_at timestamptz
);
create index archive_objects_by_workflow on aether.archive_objects (workflow_key);
create index archive_objects_by_location on aether.archive_objects (location);

-- The zstd frame of one archived run. Its offset never changes.
create table aether.archive_frames (
    id bigint generated always as identity primary key,
    object_id uuid not null,
    byte_offset integer not null,
    byte_count integer not null,
    body_bytes integer not null, -- before compression
    digest uuid not null, -- see compute_body_digest
    restored_at timestamptz,
    call_steps json, -- the steps, with only the arguments that guardrail rules read from a body; null if there are none
    restored_body json -- a temporary copy, for comparison with a resent run
);
alter table aether.archive_frames
alter column call_steps set compression lz4, alter column restored_body set compression lz4;
create index archive_frames_by_object on aether.archive_frames (object_id);
create index archive_frames_restored on aether.archive_frames (restored_at) where restored_at is not null;

-- Each row says that an object may have bytes outside its frames: of a deleted run, or of an uncommitted upload.
create table aether.archive_erasures (
    object_id uuid not null,
    id bigint generated always as identity,
    primary key (object_id, id)
);

create index runs_unarchived on aether.runs (workflow, started_at) where archive_frame is null;
