-- Tables and indexes for the values that runs share: messages, system prompts and tool definitions.

-- The values that were new in one run, stored together because Postgres compresses only large rows. A system prompt or
-- a list of tool definitions is a block of its own. A block never grows, and its positions never change.
create table aether.message_blocks (
    workflow bigint not null,
    id bigint generated always as identity,
    scope_key bigint, -- a hash of the session_id, or of a workflow-wide value; null if only one run can use the block
    text_hashes integer[] not null, -- of texts, to skip a block without decompressing it
    texts text[] not null, -- JSON texts; one that no run uses any more is null, as is its hash
    primary key (workflow, id)
);
alter table aether.message_blocks alter column texts set compression lz4;
create index message_blocks_by_scope on aether.message_blocks (workflow, scope_key, id) where scope_key is not null;

-- Blocks and text segments that a deletion could not prune because ingest was reading them.
create table aether.released_blocks (
    workflow bigint not null,
    id bigint generated always as identity,
    block_id bigint not null,
    released_at timestamptz not null default now(),
    primary key (workflow, id)
);

-- The runs that use a block. Deletion probes it once per block, so it has no pending list to scan.
create index runs_by_block on aether.runs using gin (block_ids) with (fastupdate = off) where block_ids is not null;
