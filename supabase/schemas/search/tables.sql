-- The previews and the text index of each run. text_index.py builds them, and describes the encoding.

create table aether.run_texts (
    workflow bigint not null,
    started_at timestamptz not null,
    run_id text collate "C" not null,
    input_preview text,
    output_preview text,
    user_message_count integer,
    turn_count integer, -- the user messages that are new in this run, without the history that it received
    segment_ids bigint[] -- null until the run is indexed
);
alter table aether.run_texts add primary key (workflow, run_id);
-- The predicate keeps a lookup of one run from choosing this index before the table has statistics.
create index run_texts_by_start on aether.run_texts (workflow, started_at, run_id) where segment_ids is not null;
create index run_texts_unindexed on aether.run_texts (started_at) where segment_ids is null;
-- Search and deletion probe it once per segment, so it has no pending list to scan.
create index run_texts_by_segment on aether.run_texts using gin (segment_ids) with (fastupdate = off);

-- The index of one part of a transcript. The runs of a workflow share equal segments, and a segment never changes.
create table aether.text_segments (
    workflow bigint not null,
    id bigint generated always as identity,
    digest bigint not null, -- a hash of workflow, word_hashes and word_sequence
    signature bigint[] not null, -- a Bloom filter of the adjacent word pairs
    word_hashes integer[] not null, -- the distinct words
    word_sequence text not null, -- one character for each word of the text, derived from its position in word_hashes
    primary key (workflow, id)
) with (toast_tuple_target = 1800);
-- A phrase search reads the signature of many segments, and the last two columns only for those that it admits.
alter table aether.text_segments
alter column signature set storage plain, alter column word_hashes set storage external,
alter column word_sequence set compression lz4;
create index text_segments_by_digest on aether.text_segments (digest);
-- The workflow is indexed as one more word. A longer pending list would make ingest cheaper, but every search reads it.
create index text_segments_by_word on aether.text_segments
using gin ((word_hashes || (workflow % 2147483647)::integer)) with (gin_pending_list_limit = 1024);

-- One row: how far the backfill has read the primary key of runs.
create table aether.text_backfill_progress (
    is_singleton boolean primary key default true check (is_singleton),
    last_workflow bigint not null,
    last_run_id text collate "C" not null,
    is_complete boolean not null
);
