-- Types, tables and indexes for per-run signals.

-- Maps each fact dimension to a signal kind. The surprisal of a new value depends on the rate of new values, and
-- rarity_basis is the denominator of that rate:
-- - runs: all runs.
-- - uses: the runs that had the subject. A new subject is no evidence here, because the fact that names it
--   (the tool or the function) is already reported.
-- - declared: all runs. Used for configuration, whose changes are reported regardless of other variance.
-- Side effects and targets have four times the weight of the other behavioural dimensions.
create table aether.dimensions (
    dimension text primary key,
    kind text not null,
    rarity_basis text not null check (rarity_basis in ('runs', 'uses', 'declared')),
    weight double precision not null,
    pseudocount double precision not null, -- added to the count of new values; higher where a subject has few uses
    is_contract boolean not null, -- other code depends on it, so its first change is always flagged
    alert_group_by text check (alert_group_by in ('subject', 'value')), -- the part that alerts are grouped by
    is_digest boolean not null, -- the fact contains a digest, which is not human-readable
    template text not null -- for format(): %1$s is the subject, %2$s the value and %3$s both combined
);

-- A measure is a regression only if it exceeds earlier runs by both `ratio` and `margin`.
create table aether.regression_thresholds (
    measure text primary key,
    kind text not null,
    ratio double precision not null,
    margin double precision not null,
    template text not null
);

-- One row per distinct fact of a baseline. A position is a run's 1-based index in its baseline.
create table aether.facts (
    workflow bigint not null,
    baseline bigint not null,
    group_key bigint not null, -- a hash of dimension and subject
    key bigint not null, -- a hash of the whole fact
    run_count bigint not null,
    first_position bigint not null,
    first_seen timestamptz not null,
    last_seen timestamptz not null,
    recent_positions bigint[] not null, -- of the last three runs that had the fact, oldest first
    dimension text collate "C" not null,
    subject text collate "C" not null,
    value text collate "C" not null,
    first_run_id text,
    step_id text,
    primary key (workflow, baseline, group_key, key)
) with (fillfactor = 70);

-- Tracks the rate of new values for each (dimension, subject) pair. Time is measured in ticks: one per use of the
-- subject if the dimension's rarity_basis is 'uses', otherwise one per run.
create table aether.fact_groups (
    workflow bigint not null,
    baseline bigint not null,
    group_key bigint not null,
    use_count bigint not null,
    novelty_ticks bigint[] not null, -- the ticks of the last four new values, oldest first
    primary key (workflow, baseline, group_key)
) with (fillfactor = 70);

-- An occurrence of a fact that few preceding runs had.
create type aether.rare_fact_occurrence as (
    position bigint,
    dimension text,
    subject text,
    value text,
    step_id text,
    previous_positions bigint [], -- up to three
    is_recurrence boolean, -- it reappeared after a gap that is improbable at its earlier rate
    tick bigint,
    novelty_ticks bigint [] -- of its fact group, up to four, before this run
);

-- The latest values of each measure and of the runs' total evidence, in position order. Null means unknown.
create table aether.recent_values (
    workflow bigint not null,
    baseline bigint not null,
    series text not null,
    samples double precision[] not null,
    primary key (workflow, baseline, series)
) with (fillfactor = 50);
alter table aether.recent_values alter column samples set compression lz4;

-- Compares the run at `run_index` in a batch with the `window_size` runs before it. A run that overrides the baseline
-- settings has two comparisons: one with its own window, which is reported, and one with the default window, which
-- calibrates the threshold for later runs.
create type aether.baseline_comparison as (
    run_index integer, window_size integer, is_warm boolean, is_reported boolean, is_default_window boolean
);

-- The evidence from one fact or measure in one comparison.
create type aether.finding as (
    run_index integer,
    window_size integer,
    kind text,
    evidence double precision,
    min_risk double precision, -- a lower bound on the run's risk score
    is_configuration boolean, -- if true, it contributes only min_risk
    source text, -- a dimension or a measure
    subject text,
    value text,
    step_id text,
    match_count integer, -- earlier runs that had this fact or a comparable value of this measure
    sample_size integer, -- the number of earlier runs or uses in the sample
    novelty_count integer, -- new values in the sample
    mean double precision, -- of the measure
    is_unprecedented boolean, -- the baseline never had this fact, or the measure is far above all earlier samples
    is_explained boolean -- the user's request or a field of a result accounts for the fact
);

-- The findings of one signal kind for one run.
create type aether.signal as (findings aether.finding [], score double precision);
