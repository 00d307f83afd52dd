-- Types, tables and indexes for shift detection.

-- The dimensions that shift detection monitors. Models, prompts, datasets and inputs are candidate causes instead,
-- and argument values are excluded because dates and ids change every day.
create table aether.feature_dimensions (
    dimension text primary key,
    weight float8 not null, -- ranks the changes in a report; a weight of 2 or more ranks before all lower weights
    -- omitted from a report if it duplicates a higher-ranked feature, as an action does its tool
    drop_if_redundant boolean not null,
    template text not null -- for format(), with the subject and the value
);

-- The features of a sequence of runs. A feature is a binary property of a run: a fact, an attribute of the answer's
-- wording, or a measure at a level. Each feature has a bitmap with one bit per run, so counting over a window is one
-- bit_count(). The last three arrays are parallel.
create type aether.feature_history as (
    positions bigint [], -- of the runs, oldest first
    features text [] collate "C", -- formatted as facts; a measure has the dimension 'measure'
    levels integer [], -- a measure at level L is in [2 ^ (L / 3), 2 ^ ((L + 1) / 3)); 0 for other features
    bitmaps varbit []
);

-- The monitored features of some runs, and their variants as get_run_variants defines them.
create type aether.run_features as (history aether.feature_history, variant_history aether.feature_history);

-- A feature's frequency in the last `window_size` runs of a history (k1 of n1 runs) and before them (k0 of n0).
create type aether.feature_contrast as (
    feature text collate "C",
    level integer, -- a measure is a hit at this level or above
    window_size integer,
    k0 float8,
    n0 float8,
    k1 float8,
    n1 float8,
    hit_bits varbit, -- the runs that have the feature
    observed_bits varbit, -- the runs in the sample, which excludes those with an unknown measure
    evidence float8 -- the G statistic
);

-- The description of a shift that is written to its alert.
create type aether.shift_report as (
    window_size integer,
    is_input_driven boolean, -- the input mix explains the shift; null if inconclusive
    severity text,
    description text,
    changes jsonb,
    causes jsonb,
    leading_change aether.feature_contrast
);

-- The shift detector's state for each baseline. Test positions depend only on earlier runs, so alerts are independent
-- of batching.
create table aether.shift_detector_state (
    workflow bigint not null,
    baseline bigint not null,
    last_check_position bigint not null default 0, -- the position of the last test
    last_check_at timestamptz, -- the start time of the run at last_check_position
    block_size integer not null default 5, -- the number of runs sampled between tests
    stride integer not null default 1, -- one run in this many is sampled
    threshold_offset float8 not null default 0, -- added to the G threshold in a high-volume workflow
    sample_count bigint not null default 0,
    latest_alert bigint,
    recent_history aether.feature_history, -- the runs since the last shift
    previous_history aether.feature_history, -- the runs before latest_alert, restored when it is resolved
    reference_history aether.feature_history, -- the first runs since the last shift
    primary key (workflow, baseline)
);
alter table aether.shift_detector_state
alter column recent_history set compression lz4, alter column previous_history set compression lz4,
alter column reference_history set compression lz4;

-- The reference period that an operator has pinned for a baseline. It stores the features of its runs, so it remains
-- usable after retention deletes them.
create table aether.pinned_references (
    workflow bigint not null,
    baseline bigint not null,
    environment text not null,
    since timestamptz not null,
    until timestamptz not null,
    runs bigint not null,
    pinned_by text not null,
    pinned_at timestamptz not null default now(),
    history aether.feature_history not null,
    primary key (workflow, baseline)
);

-- One row per workflow version, model or prompt version of a baseline. A variant that appears in an established
-- baseline is a candidate: its runs are compared with those of the variant that it replaces.
create table aether.variants (
    workflow bigint not null,
    baseline bigint not null,
    key bigint not null, -- a hash of kind, subject and value
    kind text not null, -- workflow_version, model or prompt
    subject text not null, -- a prompt's name; otherwise empty
    value text not null,
    first_position bigint not null,
    positions bigint[], -- of a candidate's latest sampled runs, oldest first; null if it is not a candidate
    run_count bigint not null default 0, -- sampled runs since it became a candidate
    alert bigint, -- its latest alert
    control_name text, -- the variant that this alert compared it with
    closed_position bigint, -- the position at which this alert was found closed
    primary key (workflow, baseline, key)
);
create index variants_with_alert on aether.variants (workflow, baseline, closed_position) where alert is not null;
