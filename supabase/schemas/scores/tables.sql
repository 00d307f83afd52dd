-- Tables and indexes for people's feedback, and for filtering runs by score. aether.scores is in runs/tables.sql.

-- One person's scores and comment for one stored attempt.
create table aether.feedback (
    workflow bigint not null,
    run_id text collate "C" not null,
    author text collate "C" not null, -- the username of the authenticated key
    author_name text not null,
    scores jsonb not null, -- a number, boolean or label by score name
    comment text,
    scored_at timestamptz not null,
    primary key (workflow, run_id, author)
);

-- The predicates keep the planner from choosing these indexes for a lookup by run. Labels are cut to fit an entry.
create index scores_by_value on aether.scores (workflow, name, value) where value is not null;
create index scores_by_label on aether.scores (workflow, name, left(label, 100)) where label is not null;

-- A run matches if its score is a number from low to high, or equals label, or is any label with matches_any_label.
create type aether.score_condition as (
    name text,
    low double precision,
    high double precision,
    label text,
    matches_any_label boolean,
    is_negated boolean
);

-- Which values of a score are better. A score without a row gets the defaults of scores/directions.sql.
create table aether.score_directions (
    workflow bigint not null,
    name text not null,
    direction text not null check (direction in ('higher', 'lower', 'neutral')),
    good_labels text[] not null, -- in lower case, like bad_labels
    bad_labels text[] not null,
    primary key (workflow, name)
);
