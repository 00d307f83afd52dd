-- Types and tables for degradation detection. See docs/degradations.md.

-- The kinds of sequential test. Each counts hits: observations with a bad outcome, or with a value above a cutoff.
create table aether.degradation_kinds (
    kind text primary key,
    family text not null, -- tests with the same family and subject describe one fault
    rank integer not null, -- the order in a report
    severity text not null,
    is_symptom boolean not null, -- can be an effect of another fault in the same runs
    is_seasonal boolean not null, -- a rate that recurs at the same time of day is expected
    max_initial_rate float8, -- the highest acceptable hit rate in a new workflow; null if any rate is
    quantile float8, -- of earlier values, for the cutoff; null if the values are 0 and 1
    quantile_ratio float8, -- the cutoff is this multiple of the quantile
    min_median_ratio float8, -- but at least this multiple of the median
    min_median_excess float8, -- and exceeds the median by at least this much
    material_ratio float8, -- an alert needs a typical value of this multiple of the earlier one
    material_excess float8, -- or one that exceeds it by this much
    measure text, -- the name under which shift detection reports the same values
    template text not null -- for format(), with the subject and the label or cutoff
);

create type aether.observation as (
    kind text,
    subject text, -- a tool or a score; empty for a property of the run
    label text, -- a score's label; otherwise empty
    sequence_number bigint, -- the order of processing, which the observations of one run share
    position bigint,
    started_at timestamptz,
    session_hash integer,
    value real -- higher is worse
);

-- The observations since the CUSUM statistic was last zero.
create type aether.excursion as (
    observation_count integer,
    hit_count integer,
    repeat_count integer, -- hits that directly follow a hit
    sample_count integer, -- the values that it added to cusum_state.samples
    onset_position bigint,
    hit_positions bigint [], -- this array and the next two hold only the latest entries
    hit_sessions integer [],
    latest_values real []
);

-- Hit rates by time of day, in slots of three hours.
create type aether.daily_profile as (
    day integer, -- since the epoch
    counts integer [],
    hit_counts integer [],
    last_rates real [], -- on the last earlier day with observations in the slot
    recurring_rates real [], -- the lower of the rates on the last two such days
    last_day_count integer
);

create type aether.cusum_state as (
    statistic float8, -- while is_degraded, the evidence of recovery
    is_degraded boolean,
    was_hit boolean,
    reference_count float8, -- decayed totals of the observations outside degradations
    reference_hits float8,
    reference_repeats float8,
    excursion aether.excursion,
    degraded_day integer, -- the day on which the degradation was detected
    profile aether.daily_profile,
    samples real [], -- earlier values, from which the cutoff is computed
    sampled_at timestamptz,
    new_sample_count integer, -- since the cutoff was computed
    cutoff real,
    cutoff_rate float8 -- the share of samples above the cutoff
);

create table aether.degradation_tests (
    workflow bigint not null,
    baseline bigint not null,
    kind text not null,
    subject text not null,
    label text not null, -- the test of a label score with an empty label has no hits, and initializes new labels
    is_initial boolean not null, -- created in the baseline's first runs, so max_initial_rate applies
    state aether.cusum_state not null,
    alert bigint, -- set while state.is_degraded
    last_position bigint not null default 0,
    updated_at timestamptz not null default now(),
    primary key (workflow, baseline, kind, subject, label)
) with (fillfactor = 50);

-- Scores that arrived after their run was assessed, and that no test has observed yet.
create table aether.late_scores (
    workflow bigint not null,
    baseline bigint not null,
    position bigint not null,
    name text not null,
    scored_at timestamptz not null,
    primary key (workflow, baseline, position, name)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
