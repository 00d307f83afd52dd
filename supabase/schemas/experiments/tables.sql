-- Tables for datasets and experiments. No other subject reads them, so an experiment's runs cannot reach a baseline, an
-- alert, a limit or a rollup. None has a run_id column, because retention must not delete their rows.

-- The content of a case, which never changes: an edit adds a version. Datasets and experiments refer to it, and it is
-- deleted when the last of them stops doing so.
create table aether.case_versions (
    workflow bigint not null,
    id bigint generated always as identity,
    source_started_at timestamptz,
    source_run_ids text[] not null,
    source_user_ids text[] not null,
    digest uuid not null, -- of all the content
    input_preview text not null,
    input json,
    expected_output json,
    turns json not null,
    metadata json not null,
    source json,
    recording json,
    primary key (workflow, id)
);
alter table aether.case_versions alter column recording set compression lz4;
create index case_versions_by_run on aether.case_versions using gin (source_run_ids);
create index case_versions_by_user on aether.case_versions using gin (source_user_ids);

create table aether.datasets (
    workflow bigint not null,
    id bigint generated always as identity,
    created_at timestamptz not null default now(),
    updated_at timestamptz not null default now(),
    name text not null,
    description text,
    primary key (workflow, id),
    unique (workflow, name)
);

create table aether.dataset_cases (
    workflow bigint not null,
    dataset bigint not null,
    position bigint generated always as identity,
    version bigint not null,
    case_id text collate "C" not null,
    primary key (workflow, dataset, case_id),
    foreign key (workflow, dataset) references aether.datasets on delete cascade,
    foreign key (workflow, version) references aether.case_versions on delete cascade
);
create index dataset_cases_by_version on aether.dataset_cases (version);

create table aether.experiments (
    workflow bigint not null,
    id bigint generated always as identity,
    baseline_experiment bigint, -- null if the baseline is the recorded runs of its cases
    created_at timestamptz not null default now(),
    trials integer not null,
    name text not null,
    dataset text, -- a name, which outlives the dataset
    created_by text,
    metadata jsonb not null,
    gate_options jsonb not null,
    primary key (workflow, id),
    unique (workflow, name)
);

create table aether.experiment_cases (
    workflow bigint not null,
    experiment bigint not null,
    position bigint generated always as identity,
    version bigint not null,
    case_id text collate "C" not null,
    primary key (workflow, experiment, case_id),
    foreign key (workflow, experiment) references aether.experiments on delete cascade,
    foreign key (workflow, version) references aether.case_versions on delete cascade
);
create index experiment_cases_by_version on aether.experiment_cases (version);

create table aether.experiment_results (
    workflow bigint not null,
    experiment bigint not null,
    case_id text collate "C" not null,
    is_recorded boolean not null, -- the outcome of the case's source runs, as trial 0
    trial integer not null,
    status text not null,
    latency_ms double precision,
    input_tokens bigint,
    output_tokens bigint,
    cost_usd double precision,
    error text,
    diverged_step_id text,
    output json,
    recording json, -- null if is_recorded, because the case has it
    step_count integer,
    primary key (workflow, experiment, case_id, is_recorded, trial),
    foreign key (workflow, experiment, case_id) references aether.experiment_cases on delete cascade
);
alter table aether.experiment_results alter column recording set compression lz4;

-- Exactly one of value (true and false count as 1 and 0), label and error is set.
create table aether.experiment_scores (
    workflow bigint not null,
    experiment bigint not null,
    case_id text collate "C" not null,
    is_recorded boolean not null,
    trial integer not null,
    name text not null,
    is_production boolean not null default false, -- copied from the source run, not given by the experiment's scorers
    value double precision,
    label text,
    reason text,
    error text,
    primary key (workflow, experiment, case_id, is_recorded, trial, name),
    foreign key (workflow, experiment, case_id, is_recorded, trial)
    references aether.experiment_results on delete cascade
);
