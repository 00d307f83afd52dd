select aether.begin_migration();

SET local check_function_bodies = off;

DROP INDEX "aether"."incidents_by_verdict";

ALTER TABLE "aether"."alerts"
  DROP CONSTRAINT "alerts_compared_with_check";

ALTER TABLE "aether"."alerts"
  DROP CONSTRAINT "alerts_type_check";

ALTER TABLE "aether"."incidents"
  DROP CONSTRAINT "incidents_pkey";

ALTER TABLE "aether"."webhooks"
  DROP CONSTRAINT "webhooks_format_check";

DROP FUNCTION "aether"."api_store_trace_parts"(json);

DROP FUNCTION "aether"."api_usage"(jsonb);

DROP FUNCTION "aether"."describe_finding"(aether.finding);

DROP FUNCTION "aether"."enqueue_alert_event"(aether.alerts);

DROP FUNCTION "aether"."extend_run"(bigint, jsonb, json);

DROP FUNCTION "aether"."find_sdk_run"(aether.traces, boolean);

DROP FUNCTION "aether"."find_variant_runs"(bigint, text, text, text, text, integer);

DROP FUNCTION "aether"."format_shift_summary"(text, text, text, jsonb);

DROP FUNCTION "aether"."get_prior_charges"(bigint, aether.rule[], aether.subject[], aether.limit_charge[], jsonb);

DROP FUNCTION "aether"."get_silence_reason"(tstzmultirange, timestamp WITH time zone);

DROP FUNCTION "aether"."has_runs_for_traces"(text[]);

DROP FUNCTION "aether"."join_trace"(aether.assembled_trace, jsonb, json);

DROP FUNCTION "aether"."parse_batch_bodies"(text);

DROP FUNCTION "aether"."parse_batch_records"(text);

DROP FUNCTION "aether"."reject_stored_attempt"(bigint, text, timestamp WITH time zone, text, integer);

DROP FUNCTION "aether"."serialize_webhook"(aether.webhooks);

DROP FUNCTION "public"."aether_compare"(text, text, text, text, text, text, double precision, double precision, text[], integer);

ALTER TABLE "aether"."regression_thresholds"
  DROP COLUMN "decimals";

CREATE TABLE "aether"."alert_actions" (
  "workflow"      bigint                   NOT NULL,
  "alert"         bigint                   NOT NULL,
  "id"            bigint                   GENERATED ALWAYS AS IDENTITY NOT NULL,
  "created_at"    timestamp with time zone NOT NULL DEFAULT now(),
  "snoozed_until" timestamp with time zone,
  "action"        text                     NOT NULL,
  "actor"         text,
  "note"          text,
  CONSTRAINT "alert_actions_pkey" PRIMARY KEY (workflow, alert, id)
);

CREATE TABLE "aether"."alert_recipients" (
  "workflow"    bigint                   NOT NULL,
  "alert"       bigint                   NOT NULL,
  "webhook"     bigint                   NOT NULL,
  "severity"    text                     NOT NULL,
  "notified_at" timestamp with time zone NOT NULL DEFAULT now(),
  CONSTRAINT "alert_recipients_pkey" PRIMARY KEY (workflow, alert, webhook)
);

CREATE TABLE "aether"."alert_snapshots" (
  "workflow"          bigint                 NOT NULL,
  "alert"             bigint                 NOT NULL,
  "last_alert"        bigint                 NOT NULL,
  "recent_history"    aether.feature_history,
  "previous_history"  aether.feature_history,
  "reference_history" aether.feature_history,
  "variant_key"       bigint,
  "variant_positions" bigint[],
  "variant_run_count" bigint,
  "pinned_period"     jsonb,
  "pinned_history"    aether.feature_history,
  CONSTRAINT "alert_snapshots_pkey" PRIMARY KEY (workflow, alert)
);

CREATE TABLE "aether"."alert_test_snapshots" (
  "workflow"    bigint  NOT NULL,
  "alert"       bigint  NOT NULL,
  "test_digest" uuid    NOT NULL,
  "is_initial"  boolean NOT NULL,
  "has_alert"   boolean NOT NULL,
  CONSTRAINT "alert_test_snapshots_pkey" PRIMARY KEY (workflow, alert, test_digest)
);

CREATE TABLE "aether"."archive_erasures" (
  "object_id" uuid   NOT NULL,
  "id"        bigint GENERATED ALWAYS AS IDENTITY NOT NULL,
  CONSTRAINT "archive_erasures_pkey" PRIMARY KEY (object_id, id)
);

CREATE TABLE "aether"."archive_frames" (
  "id"            bigint                   GENERATED ALWAYS AS IDENTITY NOT NULL,
  "object_id"     uuid                     NOT NULL,
  "byte_offset"   integer                  NOT NULL,
  "byte_count"    integer                  NOT NULL,
  "body_bytes"    integer                  NOT NULL,
  "digest"        uuid                     NOT NULL,
  "restored_at"   timestamp with time zone,
  "call_steps"    json,
  "restored_body" json,
  CONSTRAINT "archive_frames_pkey" PRIMARY KEY (id)
);

CREATE TABLE "aether"."archive_objects" (
  "id"           uuid                     NOT NULL DEFAULT gen_random_uuid(),
  "workflow_key" bigint                   NOT NULL,
  "location"     text                     NOT NULL,
  "key"          text                     NOT NULL,
  "run_count"    integer                  NOT NULL DEFAULT 0,
  "byte_count"   bigint                   NOT NULL DEFAULT 0,
  "lease"        uuid,
  "leased_until" timestamp with time zone NOT NULL DEFAULT '-infinity'::timestamp WITH time zone,
  "error"        text,
  "failed_at"    timestamp with time zone,
  CONSTRAINT "archive_objects_pkey" PRIMARY KEY (id)
);

CREATE TABLE "aether"."archive_settings" (
  "tenant_id"  text                     NOT NULL,
  "days"       integer                  NOT NULL,
  "last_error" text,
  "failed_at"  timestamp with time zone,
  CONSTRAINT "archive_settings_days_check" CHECK ((days > 0)),
  CONSTRAINT "archive_settings_pkey" PRIMARY KEY (tenant_id)
);

CREATE TABLE "aether"."case_versions" (
  "workflow"          bigint                   NOT NULL,
  "id"                bigint                   GENERATED ALWAYS AS IDENTITY NOT NULL,
  "source_started_at" timestamp with time zone,
  "source_run_ids"    text[]                   NOT NULL,
  "source_user_ids"   text[]                   NOT NULL,
  "digest"            uuid                     NOT NULL,
  "input_preview"     text                     NOT NULL,
  "input"             json,
  "expected_output"   json,
  "turns"             json                     NOT NULL,
  "metadata"          json                     NOT NULL,
  "source"            json,
  "recording"         json,
  CONSTRAINT "case_versions_pkey" PRIMARY KEY (workflow, id)
);

CREATE TABLE "aether"."counted_scores" (
  "workflow"    bigint                   NOT NULL,
  "minute"      timestamp with time zone NOT NULL,
  "value"       double precision,
  "run_id"      text                     COLLATE pg_catalog."C" NOT NULL,
  "name"        text                     NOT NULL,
  "label"       text,
  "environment" text                     NOT NULL,
  "version"     text,
  "models"      text[]                   NOT NULL,
  "given_at"    timestamp with time zone,
  CONSTRAINT "counted_scores_pkey" PRIMARY KEY (workflow, run_id, name)
);

CREATE TABLE "aether"."counters" (
  "workflow"       bigint NOT NULL,
  "environment"    text   NOT NULL,
  "totals"         jsonb  NOT NULL,
  "calls_by_tool"  jsonb  NOT NULL,
  "errors_by_tool" jsonb  NOT NULL,
  CONSTRAINT "counters_pkey" PRIMARY KEY (workflow, environment)
);

ALTER TABLE "aether"."counters"
  SET (fillfactor=50);

CREATE TABLE "aether"."dataset_cases" (
  "workflow" bigint NOT NULL,
  "dataset"  bigint NOT NULL,
  "position" bigint GENERATED ALWAYS AS IDENTITY NOT NULL,
  "version"  bigint NOT NULL,
  "case_id"  text   COLLATE pg_catalog."C" NOT NULL,
  CONSTRAINT "dataset_cases_pkey" PRIMARY KEY (workflow, dataset, case_id)
);

CREATE TABLE "aether"."datasets" (
  "workflow"    bigint                   NOT NULL,
  "id"          bigint                   GENERATED ALWAYS AS IDENTITY NOT NULL,
  "created_at"  timestamp with time zone NOT NULL DEFAULT now(),
  "updated_at"  timestamp with time zone NOT NULL DEFAULT now(),
  "name"        text                     NOT NULL,
  "description" text,
  CONSTRAINT "datasets_pkey" PRIMARY KEY (workflow, id),
  CONSTRAINT "datasets_workflow_name_key" UNIQUE (workflow, name)
);

CREATE TABLE "aether"."degradation_kinds" (
  "kind"              text             NOT NULL,
  "family"            text             NOT NULL,
  "rank"              integer          NOT NULL,
  "severity"          text             NOT NULL,
  "is_symptom"        boolean          NOT NULL,
  "is_seasonal"       boolean          NOT NULL,
  "max_initial_rate"  double precision,
  "quantile"          double precision,
  "quantile_ratio"    double precision,
  "min_median_ratio"  double precision,
  "min_median_excess" double precision,
  "material_ratio"    double precision,
  "material_excess"   double precision,
  "measure"           text,
  "template"          text             NOT NULL,
  CONSTRAINT "degradation_kinds_pkey" PRIMARY KEY (kind)
);

CREATE TABLE "aether"."degradation_tests" (
  "workflow"   bigint  NOT NULL,
  "baseline"   bigint  NOT NULL,
  "kind"       text    NOT NULL,
  "subject"    text    NOT NULL,
  "label"      text    NOT NULL,
  "is_initial" boolean NOT NULL,
  CONSTRAINT "degradation_tests_pkey" PRIMARY KEY (workflow, baseline, kind, subject, label)
);

ALTER TABLE "aether"."degradation_tests"
  SET (fillfactor=50);

CREATE TABLE "aether"."evaluations" (
  "workflow"      bigint                   NOT NULL,
  "evaluator"     bigint                   NOT NULL,
  "id"            bigint                   GENERATED ALWAYS AS IDENTITY NOT NULL,
  "run_id"        text                     COLLATE pg_catalog."C" NOT NULL,
  "state"         text                     NOT NULL DEFAULT 'pending'::text,
  "attempt_count" integer                  NOT NULL DEFAULT 0,
  "lease"         uuid,
  "due_at"        timestamp with time zone NOT NULL DEFAULT now(),
  "judge_version" integer,
  "value"         jsonb,
  "reason"        text,
  "error"         text,
  "updated_at"    timestamp with time zone NOT NULL DEFAULT now(),
  CONSTRAINT "evaluations_pkey" PRIMARY KEY (workflow, evaluator, id) INCLUDE (state, updated_at),
  CONSTRAINT "evaluations_state_check" CHECK ((state = ANY (ARRAY['pending'::text, 'scored'::text, 'failed'::text, 'skipped'::text]))),
  CONSTRAINT "evaluations_workflow_run_id_evaluator_key" UNIQUE (workflow, run_id, evaluator)
);

CREATE TABLE "aether"."evaluator_cursors" (
  "workflow"  bigint NOT NULL,
  "evaluator" bigint NOT NULL,
  "baseline"  bigint NOT NULL,
  "position"  bigint NOT NULL,
  CONSTRAINT "evaluator_cursors_pkey" PRIMARY KEY (workflow, evaluator, baseline)
);

ALTER TABLE "aether"."evaluator_cursors"
  SET (fillfactor=50);

CREATE TABLE "aether"."evaluators" (
  "workflow"      bigint                   NOT NULL,
  "id"            bigint                   GENERATED ALWAYS AS IDENTITY NOT NULL,
  "name"          text                     COLLATE pg_catalog."C" NOT NULL,
  "definition"    jsonb                    NOT NULL,
  "judge_version" integer                  NOT NULL DEFAULT 1,
  "exhausted_on"  date,
  "updated_by"    text                     NOT NULL,
  "updated_at"    timestamp with time zone NOT NULL DEFAULT now(),
  CONSTRAINT "evaluators_id_key" UNIQUE (id),
  CONSTRAINT "evaluators_pkey" PRIMARY KEY (workflow, name)
);

CREATE TABLE "aether"."experiment_cases" (
  "workflow"   bigint NOT NULL,
  "experiment" bigint NOT NULL,
  "position"   bigint GENERATED ALWAYS AS IDENTITY NOT NULL,
  "version"    bigint NOT NULL,
  "case_id"    text   COLLATE pg_catalog."C" NOT NULL,
  CONSTRAINT "experiment_cases_pkey" PRIMARY KEY (workflow, experiment, case_id)
);

CREATE TABLE "aether"."experiment_results" (
  "workflow"         bigint           NOT NULL,
  "experiment"       bigint           NOT NULL,
  "case_id"          text             COLLATE pg_catalog."C" NOT NULL,
  "is_recorded"      boolean          NOT NULL,
  "trial"            integer          NOT NULL,
  "status"           text             NOT NULL,
  "latency_ms"       double precision,
  "input_tokens"     bigint,
  "output_tokens"    bigint,
  "cost_usd"         double precision,
  "error"            text,
  "diverged_step_id" text,
  "output"           json,
  "recording"        json,
  "step_count"       integer,
  CONSTRAINT "experiment_results_pkey" PRIMARY KEY (workflow, experiment, case_id, is_recorded, trial)
);

CREATE TABLE "aether"."experiment_scores" (
  "workflow"      bigint           NOT NULL,
  "experiment"    bigint           NOT NULL,
  "case_id"       text             COLLATE pg_catalog."C" NOT NULL,
  "is_recorded"   boolean          NOT NULL,
  "trial"         integer          NOT NULL,
  "name"          text             NOT NULL,
  "is_production" boolean          NOT NULL DEFAULT false,
  "value"         double precision,
  "label"         text,
  "reason"        text,
  "error"         text,
  CONSTRAINT "experiment_scores_pkey" PRIMARY KEY (workflow, experiment, case_id, is_recorded, trial, name)
);

CREATE TABLE "aether"."experiments" (
  "workflow"            bigint                   NOT NULL,
  "id"                  bigint                   GENERATED ALWAYS AS IDENTITY NOT NULL,
  "baseline_experiment" bigint,
  "created_at"          timestamp with time zone NOT NULL DEFAULT now(),
  "trials"              integer                  NOT NULL,
  "name"                text                     NOT NULL,
  "dataset"             text,
  "created_by"          text,
  "metadata"            jsonb                    NOT NULL,
  "gate_options"        jsonb                    NOT NULL,
  CONSTRAINT "experiments_pkey" PRIMARY KEY (workflow, id),
  CONSTRAINT "experiments_workflow_name_key" UNIQUE (workflow, name)
);

CREATE TABLE "aether"."fact_embeddings" (
  "workflow"  bigint NOT NULL,
  "baseline"  bigint NOT NULL,
  "group_key" bigint NOT NULL,
  "key"       bigint NOT NULL,
  "model"     text   NOT NULL,
  "vector"    real[] NOT NULL,
  CONSTRAINT "fact_embeddings_pkey" PRIMARY KEY (workflow, baseline, group_key, key)
);

CREATE TABLE "aether"."feedback" (
  "workflow"    bigint                   NOT NULL,
  "run_id"      text                     COLLATE pg_catalog."C" NOT NULL,
  "author"      text                     COLLATE pg_catalog."C" NOT NULL,
  "author_name" text                     NOT NULL,
  "scores"      jsonb                    NOT NULL,
  "comment"     text,
  "scored_at"   timestamp with time zone NOT NULL,
  CONSTRAINT "feedback_pkey" PRIMARY KEY (workflow, run_id, author)
);

CREATE TABLE "aether"."late_scores" (
  "workflow"  bigint                   NOT NULL,
  "baseline"  bigint                   NOT NULL,
  "position"  bigint                   NOT NULL,
  "name"      text                     NOT NULL,
  "scored_at" timestamp with time zone NOT NULL,
  CONSTRAINT "late_scores_pkey" PRIMARY KEY (workflow, baseline, "position", name)
);

ALTER TABLE "aether"."late_scores"
  SET (autovacuum_vacuum_scale_factor=0, autovacuum_vacuum_threshold=2000);

CREATE TABLE "aether"."message_blocks" (
  "workflow"    bigint    NOT NULL,
  "id"          bigint    GENERATED ALWAYS AS IDENTITY NOT NULL,
  "scope_key"   bigint,
  "text_hashes" integer[] NOT NULL,
  "texts"       text[]    NOT NULL,
  CONSTRAINT "message_blocks_pkey" PRIMARY KEY (workflow, id)
);

CREATE TABLE "aether"."minute_rollups" (
  "workflow"       bigint                   NOT NULL,
  "minute"         timestamp with time zone NOT NULL,
  "series"         bigint                   NOT NULL,
  "runs"           integer                  NOT NULL,
  "failures"       integer                  NOT NULL,
  "tool_calls"     bigint                   NOT NULL,
  "tool_errors"    bigint                   NOT NULL,
  "environment"    text                     NOT NULL,
  "version"        text,
  "models"         text[]                   NOT NULL,
  "cost_by_model"  jsonb                    NOT NULL,
  "calls_by_tool"  jsonb                    NOT NULL,
  "errors_by_tool" jsonb                    NOT NULL,
  CONSTRAINT "minute_rollups_pkey" PRIMARY KEY (workflow, minute, series)
);

ALTER TABLE "aether"."minute_rollups"
  SET (fillfactor=90);

CREATE TABLE "aether"."model_spending" (
  "workflow"     bigint  NOT NULL,
  "account"      text    COLLATE pg_catalog."C" NOT NULL,
  "day"          date    NOT NULL,
  "spent_usd"    numeric NOT NULL DEFAULT 0,
  "reserved_usd" numeric NOT NULL DEFAULT 0,
  CONSTRAINT "model_spending_pkey" PRIMARY KEY (workflow, account, day)
);

ALTER TABLE "aether"."model_spending"
  SET (fillfactor=50);

CREATE TABLE "aether"."monitors" (
  "workflow"       bigint                   NOT NULL,
  "id"             bigint                   GENERATED ALWAYS AS IDENTITY NOT NULL,
  "name"           text                     NOT NULL,
  "metric"         text                     NOT NULL,
  "operator"       text                     NOT NULL,
  "threshold"      double precision         NOT NULL,
  "window_seconds" integer                  NOT NULL,
  "min_count"      integer                  NOT NULL,
  "severity"       text                     NOT NULL,
  "environment"    text,
  "version"        text,
  "model"          text,
  "tool"           text,
  "label"          text,
  "paused"         boolean                  NOT NULL,
  "created_at"     timestamp with time zone NOT NULL DEFAULT now(),
  "evaluated_at"   timestamp with time zone,
  "value"          double precision,
  "sample_count"   bigint,
  "breached_at"    timestamp with time zone,
  "alert"          bigint,
  CONSTRAINT "monitors_id_key" UNIQUE (id),
  CONSTRAINT "monitors_operator_check" CHECK ((operator = ANY (ARRAY['>'::text, '<'::text]))),
  CONSTRAINT "monitors_pkey" PRIMARY KEY (workflow, id),
  CONSTRAINT "monitors_workflow_name_key" UNIQUE (workflow, name)
);

ALTER TABLE "aether"."monitors"
  SET (fillfactor=50);

CREATE TABLE "aether"."released_blocks" (
  "workflow"    bigint                   NOT NULL,
  "id"          bigint                   GENERATED ALWAYS AS IDENTITY NOT NULL,
  "block_id"    bigint                   NOT NULL,
  "released_at" timestamp with time zone NOT NULL DEFAULT now(),
  CONSTRAINT "released_blocks_pkey" PRIMARY KEY (workflow, id)
);

CREATE TABLE "aether"."rollup_backfills" (
  "workflow"      bigint                   NOT NULL,
  "counted_since" timestamp with time zone NOT NULL DEFAULT 'infinity'::timestamp WITH time zone,
  CONSTRAINT "rollup_backfills_pkey" PRIMARY KEY (workflow)
);

CREATE TABLE "aether"."run_texts" (
  "workflow"           bigint                   NOT NULL,
  "started_at"         timestamp with time zone NOT NULL,
  "run_id"             text                     COLLATE pg_catalog."C" NOT NULL,
  "input_preview"      text,
  "output_preview"     text,
  "user_message_count" integer,
  "turn_count"         integer,
  "segment_ids"        bigint[],
  CONSTRAINT "run_texts_pkey" PRIMARY KEY (workflow, run_id)
);

CREATE TABLE "aether"."score_directions" (
  "workflow"    bigint NOT NULL,
  "name"        text   NOT NULL,
  "direction"   text   NOT NULL,
  "good_labels" text[] NOT NULL,
  "bad_labels"  text[] NOT NULL,
  CONSTRAINT "score_directions_direction_check" CHECK ((direction = ANY (ARRAY['higher'::text, 'lower'::text, 'neutral'::text]))),
  CONSTRAINT "score_directions_pkey" PRIMARY KEY (workflow, name)
);

CREATE TABLE "aether"."score_rollups" (
  "workflow"    bigint                   NOT NULL,
  "minute"      timestamp with time zone NOT NULL,
  "series"      bigint                   NOT NULL,
  "score_count" integer                  NOT NULL,
  "name"        text                     NOT NULL,
  "total"       numeric                  NOT NULL,
  "label"       text,
  "environment" text                     NOT NULL,
  "version"     text,
  "models"      text[]                   NOT NULL,
  CONSTRAINT "score_rollups_pkey" PRIMARY KEY (workflow, name, minute, series)
);

ALTER TABLE "aether"."score_rollups"
  SET (fillfactor=90);

CREATE TABLE "aether"."stale_scores" (
  "workflow" bigint NOT NULL,
  "id"       bigint GENERATED ALWAYS AS IDENTITY NOT NULL,
  "run_id"   text   COLLATE pg_catalog."C" NOT NULL,
  CONSTRAINT "stale_scores_pkey" PRIMARY KEY (id)
);

ALTER TABLE "aether"."stale_scores"
  SET (autovacuum_vacuum_scale_factor=0, autovacuum_vacuum_threshold=2000);

CREATE TABLE "aether"."text_backfill_progress" (
  "is_singleton"  boolean NOT NULL DEFAULT true,
  "last_workflow" bigint  NOT NULL,
  "last_run_id"   text    COLLATE pg_catalog."C" NOT NULL,
  "is_complete"   boolean NOT NULL,
  CONSTRAINT "text_backfill_progress_is_singleton_check" CHECK (is_singleton),
  CONSTRAINT "text_backfill_progress_pkey" PRIMARY KEY (is_singleton)
);

CREATE TABLE "aether"."text_segments" (
  "workflow"      bigint    NOT NULL,
  "id"            bigint    GENERATED ALWAYS AS IDENTITY NOT NULL,
  "digest"        bigint    NOT NULL,
  "signature"     bigint[]  NOT NULL,
  "word_hashes"   integer[] NOT NULL,
  "word_sequence" text      NOT NULL,
  CONSTRAINT "text_segments_pkey" PRIMARY KEY (workflow, id)
);

ALTER TABLE "aether"."text_segments"
  SET (toast_tuple_target=1800);

CREATE TABLE "aether"."trace_values" (
  "workflow"      bigint  NOT NULL,
  "run_id"        text    COLLATE pg_catalog."C" NOT NULL,
  "arrival"       bigint  GENERATED ALWAYS AS IDENTITY NOT NULL,
  "bytes"         integer NOT NULL,
  "digests"       text[]  NOT NULL,
  "shared_values" json    NOT NULL,
  CONSTRAINT "trace_values_pkey" PRIMARY KEY (workflow, run_id, arrival)
);

ALTER TABLE "aether"."trace_values"
  SET (autovacuum_vacuum_scale_factor=0, autovacuum_vacuum_threshold=2000);

CREATE TABLE "aether"."variants" (
  "workflow"        bigint   NOT NULL,
  "baseline"        bigint   NOT NULL,
  "key"             bigint   NOT NULL,
  "kind"            text     NOT NULL,
  "subject"         text     NOT NULL,
  "value"           text     NOT NULL,
  "first_position"  bigint   NOT NULL,
  "positions"       bigint[],
  "run_count"       bigint   NOT NULL DEFAULT 0,
  "alert"           bigint,
  "control_name"    text,
  "closed_position" bigint,
  CONSTRAINT "variants_pkey" PRIMARY KEY (workflow, baseline, key)
);

ALTER TABLE "aether"."alerts"
  ADD COLUMN "monitor_id" bigint;

ALTER TABLE "aether"."approvals"
  ADD COLUMN "reason" text;

ALTER TABLE "aether"."approvals"
  ADD COLUMN "max_expires_at" timestamp WITH time zone;

ALTER TABLE "aether"."deliveries"
  ADD COLUMN "alert_ids" bigint[] NOT NULL DEFAULT '{}'::bigint[];

ALTER TABLE "aether"."runs"
  ADD COLUMN "marker" text;

ALTER TABLE "aether"."runs"
  ADD COLUMN "block_ids" bigint[];

ALTER TABLE "aether"."runs"
  ADD COLUMN "slice_starts" integer[];

ALTER TABLE "aether"."runs"
  ADD COLUMN "slice_ends" integer[];

ALTER TABLE "aether"."runs"
  ADD COLUMN "outcomes" jsonb;

ALTER TABLE "aether"."runs"
  ADD COLUMN "provenance" jsonb;

ALTER TABLE "aether"."runs"
  ADD COLUMN "archive_frame" bigint;

ALTER TABLE "aether"."waivers"
  ADD COLUMN "rule_digest" text;

ALTER TABLE "aether"."webhooks"
  ADD COLUMN "name" text;

ALTER TABLE "aether"."webhooks"
  ADD COLUMN "min_severity" text NOT NULL DEFAULT 'low'::text;

ALTER TABLE "aether"."webhooks"
  ADD COLUMN "environments" text[];

ALTER TABLE "aether"."webhooks"
  ADD COLUMN "headers" jsonb NOT NULL DEFAULT '{}'::jsonb;

ALTER TABLE "aether"."webhooks"
  ADD COLUMN "routing_key" text;

ALTER TABLE "aether"."webhooks"
  ALTER COLUMN "events" DROP NOT NULL;

CREATE TYPE "aether"."compared_trial" AS (
  "is_b"       boolean,
  "case_key"   text,
  "is_success" boolean,
  "step_count" double precision,
  "latency_ms" double precision,
  "tokens"     double precision,
  "cost_usd"   double precision,
  "scores"     jsonb,
  "facts"      text[],
  "measures"   jsonb
);

CREATE TYPE "aether"."control_comparison" AS (
  "control_name" text,
  "history"      aether.feature_history,
  "report"       aether.shift_report
);

CREATE TYPE "aether"."daily_profile" AS (
  "day"             integer,
  "counts"          integer[],
  "hit_counts"      integer[],
  "last_rates"      real[],
  "recurring_rates" real[],
  "last_day_count"  integer
);

CREATE TYPE "aether"."excursion" AS (
  "observation_count" integer,
  "hit_count"         integer,
  "repeat_count"      integer,
  "sample_count"      integer,
  "onset_position"    bigint,
  "hit_positions"     bigint[],
  "hit_sessions"      integer[],
  "latest_values"     real[]
);

CREATE TYPE "aether"."cusum_state" AS (
  "statistic"         double precision,
  "is_degraded"       boolean,
  "was_hit"           boolean,
  "reference_count"   double precision,
  "reference_hits"    double precision,
  "reference_repeats" double precision,
  "excursion"         aether.excursion,
  "degraded_day"      integer,
  "profile"           aether.daily_profile,
  "samples"           real[],
  "sampled_at"        timestamp WITH time zone,
  "new_sample_count"  integer,
  "cutoff"            real,
  "cutoff_rate"       double precision
);

ALTER TABLE "aether"."alert_test_snapshots"
  ADD COLUMN "state" aether.cusum_state NOT NULL;

ALTER TABLE "aether"."degradation_tests"
  ADD COLUMN "state" aether.cusum_state NOT NULL;

ALTER TABLE "aether"."degradation_tests"
  ADD COLUMN "alert" bigint;

ALTER TABLE "aether"."degradation_tests"
  ADD COLUMN "last_position" bigint NOT NULL DEFAULT 0;

ALTER TABLE "aether"."degradation_tests"
  ADD COLUMN "updated_at" timestamp WITH time zone NOT NULL DEFAULT now();

CREATE TYPE "aether"."latency_histogram" AS (
  "bounds"            integer[],
  "cumulative_counts" integer[]
);

ALTER TABLE "aether"."minute_rollups"
  ADD COLUMN "latencies" aether.latency_histogram NOT NULL;

CREATE TYPE "aether"."metric_comparison" AS (
  "group"                 text,
  "metric"                text,
  "unit"                  text,
  "runs_a"                bigint,
  "runs_b"                bigint,
  "value_a"               double precision,
  "value_b"               double precision,
  "difference"            double precision,
  "low"                   double precision,
  "high"                  double precision,
  "p_value"               double precision,
  "verdict"               text,
  "gate"                  text,
  "paired_cases"          bigint,
  "detectable_difference" double precision,
  "threshold"             double precision
);

CREATE TYPE "aether"."metric_summary" AS (
  "group"          text,
  "metric"         text,
  "direction"      integer,
  "is_share"       boolean,
  "runs_a"         bigint,
  "runs_b"         bigint,
  "n_a"            bigint,
  "n_b"            bigint,
  "mean_a"         double precision,
  "mean_b"         double precision,
  "variance_a"     double precision,
  "variance_b"     double precision,
  "covariance"     double precision,
  "overall_mean_b" double precision,
  "is_missing"     boolean
);

CREATE TYPE "aether"."observation" AS (
  "kind"            text,
  "subject"         text,
  "label"           text,
  "sequence_number" bigint,
  "position"        bigint,
  "started_at"      timestamp WITH time zone,
  "session_hash"    integer,
  "value"           real
);

CREATE TYPE "aether"."cusum_result" AS (
  "state"            aether.cusum_state,
  "event"            text,
  "last_observation" aether.observation
);

CREATE TYPE "aether"."run_features" AS (
  "history"         aether.feature_history,
  "variant_history" aether.feature_history
);

CREATE TYPE "aether"."score_condition" AS (
  "name"              text,
  "low"               double precision,
  "high"              double precision,
  "label"             text,
  "matches_any_label" boolean,
  "is_negated"        boolean
);

CREATE TYPE "aether"."submitted_trace_part" AS (
  "index"            integer,
  "tenant_id"        text     COLLATE pg_catalog."C",
  "run_id"           text     COLLATE pg_catalog."C",
  "digest"           uuid,
  "quiet"            interval,
  "span_count"       integer,
  "bytes"            integer,
  "body"             json,
  "value_digests"    text[],
  "shared_values"    json,
  "staging_workflow" bigint
);

ALTER TYPE "aether"."finding" ADD ATTRIBUTE "is_unprecedented" boolean CASCADE;

ALTER TYPE "aether"."finding" ADD ATTRIBUTE "is_explained" boolean CASCADE;

CREATE OR REPLACE FUNCTION aether.add_alert_changes (
  p_alert_id  bigint,
  new_changes jsonb
)
  RETURNS aether.alerts
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.alerts set (changes, shift_description, summary) = (
        select merged, description,
            aether.format_shift_summary(compared_with, onset_run_id, description, causes, severity)
        from aether.merge_alert_changes(new_changes, changes) as merged,
            aether.describe_degradation(merged) as description
    )
    where id = p_alert_id
    returning alerts;
$function$;

CREATE OR REPLACE FUNCTION aether.add_histograms (
  existing aether.latency_histogram,
  added    aether.latency_histogram
)
  RETURNS aether.latency_histogram
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select row(array_agg(bound order by bound), array_agg(cumulative_count order by bound))
            ::aether.latency_histogram
        from (
            select bound, (sum(sum(bucket_count)) over (order by bound))::integer as cumulative_count
            from (
                select * from aether.list_histogram_buckets(existing)
                union all
                select * from aether.list_histogram_buckets(added)
            ) as buckets
            group by bound having sum(bucket_count) <> 0
        ) as merged
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.add_skipped_tools (
  history       aether.feature_history,
  skipped_tools text[]
)
  RETURNS aether.feature_history
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select history.positions, history.features || array_agg(skipped_tool collate "C"), history.levels || array_agg(0),
        history.bitmaps || array_agg(skip_bits)
    from unnest(skipped_tools) as skipped_tool, string_to_array(skipped_tool, e'\t') as part, lateral (
        select (bit_or(bitmap) filter (where feature <> e'tool\t\t' || part[3]) & ~coalesce(
            bit_or(bitmap) filter (where feature = e'tool\t\t' || part[3]),
            repeat('0', aether.get_history_length(history))::varbit
        ))::varbit
        from unnest(history.features, history.bitmaps) as stored (feature, bitmap)
        where feature ^@ e'tool\t' and substring(feature from 7) = any(string_to_array(part[2], ' or ') || part[3])
    ) as derived (skip_bits)
    where skip_bits is not null;
$function$;

CREATE OR REPLACE FUNCTION aether.add_totals (
  existing jsonb,
  added    jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    max_keys constant integer := 200;
begin
    if added = '{}' then
        return existing;
    end if;
    return (
        select coalesce(jsonb_object_agg(key, total), '{}') from (
            select key, sum(value::numeric) as total
            from (
                select *, true as is_existing from jsonb_each(existing)
                union all
                select *, false from jsonb_each(added)
            ) as entries
            group by key order by bool_or(is_existing) desc, key limit max_keys
        ) as totals
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.adopt_span_mapping (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS aether.baselines
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    -- A measure is evidence until more than 10 of the last 100 runs are comparable, and a fact until it occurs 3 times.
    muted_run_count constant integer := 20;
    last_outdated_position bigint;
begin
    select baseline_row.assessed_runs + min(batch_run.run_index) - 1 into last_outdated_position
    from unnest(run_ids) with ordinality as batch_run (id, run_index), lateral (
        select body from aether.runs where workflow = baseline_row.workflow and run_id = batch_run.id offset 0
    ) as run
    where (run.body -> 'otel_mapping_version')::jsonb > to_jsonb(baseline_row.outdated_mapping_version);
    if last_outdated_position is null then
        return baseline_row;
    end if;
    update aether.shift_detector_state set
        last_check_position = last_outdated_position, latest_alert = null, recent_history = null,
        previous_history = null, reference_history = null
    where workflow = baseline_row.workflow and baseline = baseline_row.id;
    delete from aether.degradation_tests
    where workflow = baseline_row.workflow and baseline = baseline_row.id and kind in ('cost', 'call_cost')
        and alert is null;
    update aether.baselines
    set outdated_mapping_version = null, muted_through_position = last_outdated_position + muted_run_count
    where id = baseline_row.id
    returning * into baseline_row;
    return baseline_row;
end $function$;

CREATE OR REPLACE FUNCTION aether.advance_cusum (
  test_kind    aether.degradation_kinds,
  is_initial   boolean,
  observations aether.observation[],
  state        aether.cusum_state
)
  RETURNS aether.cusum_result
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    warm_up_count constant integer := 20;
    initial_run_count constant integer := 50; -- after which a steady rate is the workflow's normal one
    min_acceptable_rate constant float8 := 0.01;
    max_acceptable_rate constant float8 := 0.9; -- at this rate hits are normal, and nothing is tested
    tolerated_odds_ratio constant float8 := 1.25; -- between the acceptable rate and the reference rate
    degraded_odds_ratio constant float8 := 6; -- between the degraded rate and the acceptable rate
    min_degraded_rate constant float8 := 0.15;
    min_threshold constant float8 := 8.5;
    days_per_month constant float8 := 30;
    max_autocorrelation constant float8 := 0.7;
    min_hit_count constant integer := 4;
    max_evidence_per_recovery constant float8 := 1; -- so that a few good observations resolve nothing
    repeated_session_weight constant float8 := 0.3;
    max_immaterial_count constant integer := 40; -- after which an immaterial change joins the reference
    revision_counts constant integer[] := array[20, 40, 80];
    max_latest_entries constant integer := 50;
    max_samples constant integer := 300;
    sampling_interval constant interval := interval '10 minutes'; -- once max_samples is reached
    min_count_for_decay constant integer := 1000;
    daily_decay constant float8 := 0.85;
    excursion aether.excursion := state.excursion;
    profile aether.daily_profile := state.profile;
    empty_excursion constant aether.excursion := row(0, 0, 0, 0, null, '{}', '{}', '{}')::aether.excursion;
    is_measure constant boolean := test_kind.quantile is not null;
    observed aether.observation;
    event text;
    epoch_hours integer;
    slot integer;
    is_hit boolean;
    initial_rate float8;
    acceptable_rate float8;
    degraded_rate float8;
    evidence float8;
    threshold float8;
    autocorrelation float8;
begin
    foreach observed in array observations loop
        epoch_hours := floor(date_part('epoch', observed.started_at) / 3600);
        if epoch_hours / 24 > profile.day then
            profile := aether.start_profile_day(profile, epoch_hours / 24);
            if state.reference_count > min_count_for_decay and not state.is_degraded then
                state.reference_count := state.reference_count * daily_decay;
                -- Rounded, because repeated multiplication would end in an underflow error.
                state.reference_hits := round((state.reference_hits * daily_decay)::numeric, 6);
                state.reference_repeats := round((state.reference_repeats * daily_decay)::numeric, 6);
            end if;
        end if;
        is_hit := coalesce(observed.value > case when is_measure then state.cutoff else 0 end, false);
        slot := abs(epoch_hours) % 24 / 3 + 1;
        profile.counts[slot] := profile.counts[slot] + 1;
        if is_hit then
            profile.hit_counts[slot] := profile.hit_counts[slot] + 1;
        end if;
        if is_measure and not state.is_degraded and (
            cardinality(state.samples) < max_samples or observed.started_at >= state.sampled_at + sampling_interval
        ) then
            state.samples := state.samples || observed.value;
            state.sampled_at := observed.started_at;
            state.new_sample_count := state.new_sample_count + 1;
            excursion.sample_count := excursion.sample_count + 1;
        end if;

        if is_hit or excursion.observation_count > 0 then
            initial_rate := case
                when is_initial and state.reference_count < warm_up_count
                    and (state.is_degraded or observed.position <= initial_run_count) then test_kind.max_initial_rate
            end;
            -- One standard error above the reference rate, which covers the uncertainty of a young reference.
            acceptable_rate := least(1, greatest(
                (state.reference_hits + 1 + sqrt(state.reference_hits + 1)) / (state.reference_count + 2),
                state.cutoff_rate,
                case when test_kind.is_seasonal and not state.is_degraded then profile.recurring_rates[slot] end
            ));
            acceptable_rate := least(
                greatest(
                    tolerated_odds_ratio * acceptable_rate / (1 + (tolerated_odds_ratio - 1) * acceptable_rate),
                    min_acceptable_rate
                ),
                max_acceptable_rate, initial_rate
            );
            degraded_rate := greatest(
                degraded_odds_ratio * acceptable_rate / (1 + (degraded_odds_ratio - 1) * acceptable_rate),
                min_degraded_rate,
                -- A severe degradation recovers sooner, because fewer good observations contradict it.
                case when state.is_degraded then 0.8 * excursion.hit_count / (excursion.observation_count + 5) end
            );
            evidence := case
                when is_hit then ln(degraded_rate / acceptable_rate)
                else ln((1 - degraded_rate) / (1 - acceptable_rate))
            end;
            if state.is_degraded then
                evidence := least(-evidence, max_evidence_per_recovery);
            elsif acceptable_rate = max_acceptable_rate
                or state.reference_count < warm_up_count and initial_rate is null then
                evidence := -state.statistic;
            elsif observed.session_hash = any(excursion.hit_sessions) then
                evidence := evidence * repeated_session_weight; -- the turns of a session are not independent
            end if;
            state.statistic := greatest(0, state.statistic + evidence);

            -- The observations of a recovery do not dilute the degradation's rate.
            if is_hit or not state.is_degraded or state.statistic < min_threshold / 2 then
                excursion.observation_count := excursion.observation_count + 1;
                if is_measure then
                    excursion.latest_values := observed.value || excursion.latest_values[:max_latest_entries - 1];
                end if;
                if state.is_degraded and excursion.observation_count = any(revision_counts) then
                    event := 'revised';
                end if;
            end if;
            if is_hit then
                excursion.hit_count := excursion.hit_count + 1;
                excursion.repeat_count := excursion.repeat_count + state.was_hit::integer;
                excursion.onset_position := least(excursion.onset_position, observed.position);
                excursion.hit_positions := observed.position || excursion.hit_positions[:max_latest_entries - 1];
                excursion.hit_sessions := observed.session_hash || excursion.hit_sessions[:max_latest_entries - 1];
            end if;
        elsif is_measure then
            excursion.observation_count := 1;
        else -- the most frequent case, in which the statistic stays zero
            state.reference_count := state.reference_count + 1;
            state.was_hit := false;
            continue;
        end if;
        state.was_hit := is_hit;

        if state.statistic >= min_threshold then
            -- The logarithm of a month's observations, so that false detections scale with time and not with volume.
            threshold := greatest(min_threshold, ln(days_per_month * greatest(
                profile.last_day_count, (select sum(slot_count) from unnest(profile.counts) as slot_count)
            )));
            -- Hits that come in bursts carry less information, by the variance inflation factor (1 + r) / (1 - r).
            autocorrelation := least(max_autocorrelation, greatest(
                0, (state.reference_repeats - state.reference_hits ^ 2 / (state.reference_count + 1))
                / (state.reference_hits + 10)
            ));
            if state.statistic >= threshold * (1 + autocorrelation) / (1 - autocorrelation) then
                if state.is_degraded then
                    event := 'recovered';
                    -- A degradation of several days is no daily cycle, and must not mask a relapse.
                    if profile.day > state.degraded_day + 1 then
                        profile := aether.create_daily_profile();
                    end if;
                elsif (
                    select after_value < test_kind.material_ratio * before_value
                        and (after_value < before_value + test_kind.material_excess) is not false
                    from aether.compute_typical_values(test_kind, state, excursion)
                ) then
                    state.statistic := case
                        when excursion.observation_count < max_immaterial_count then state.statistic else 0
                    end;
                elsif excursion.hit_count >= min_hit_count then
                    event := 'degraded';
                    state.is_degraded := true;
                    state.degraded_day := profile.day;
                    state.statistic := 0;
                end if;
            end if;
        end if;
        if state.statistic = 0 and not state.is_degraded then
            state.reference_count := state.reference_count + excursion.observation_count;
            state.reference_hits := state.reference_hits + excursion.hit_count;
            state.reference_repeats := state.reference_repeats + excursion.repeat_count;
            excursion := empty_excursion;
            if state.new_sample_count >= warm_up_count then
                state.samples := state.samples[cardinality(state.samples) - max_samples + 1:];
                state.new_sample_count := 0;
                select cutoff, cutoff_rate into state.cutoff, state.cutoff_rate
                from aether.compute_cutoff(test_kind, state.samples);
            end if;
        end if;
        exit when event is not null;
    end loop;
    state.excursion := excursion;
    state.profile := profile;
    if event = 'recovered' then
        state := aether.discard_excursion(state);
    end if;
    return row(state, event, observed)::aether.cusum_result;
end $function$;

CREATE OR REPLACE FUNCTION aether.advance_degradation_tests (
  baseline_row aether.baselines,
  observations aether.observation[],
  first_number bigint,
  last_number  bigint,
  OUT          event_number bigint,
  OUT          events jsonb
)
  RETURNS record
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    with series as (
        select (observed).kind, (observed).subject, array_agg(observed order by (observed).sequence_number) as items
        from (select unnest(observations) as observed) as listed
        where (observed).sequence_number between first_number and last_number
        group by 1, 2
    ),
    advanced as materialized (
        select test.ctid as test_row, series.kind, series.subject, test.label, test_kind.rank, result.*
        from series inner join aether.degradation_kinds as test_kind using (kind),
            lateral (
                select ctid, label, is_initial, state, alert from aether.degradation_tests
                where workflow = baseline_row.workflow and baseline = baseline_row.id and kind = series.kind
                    and subject = series.subject offset 0
            ) as test,
            aether.advance_cusum(test_kind, test.is_initial, case when kind <> 'score_label' then items else array(
                select row(
                    item.kind, item.subject, item.label, item.sequence_number, item.position, item.started_at,
                    item.session_hash, (item.label = test.label and test.label <> '')::integer
                )::aether.observation
                from unnest(items) as item
            ) end, test.state) as result
        -- While a score is degraded its other tests pause, or they would detect its recovery.
        where test.alert is not null or test_kind.family <> 'score' or series.subject not in (
            select subject from aether.degradation_tests
            where workflow = baseline_row.workflow and baseline = baseline_row.id and alert is not null
                and kind like 'score%'
        )
    ),
    first_event as (
        select min((last_observation).sequence_number) as sequence_number from advanced where event is not null
    ),
    updated_tests as (
        update aether.degradation_tests as test
        set state = advanced.state, last_position = (last_observation).position, updated_at = now()
        from advanced
        -- By ctid, because a join by key is planned as a nested loop over all pairs of tests.
        where test.ctid = advanced.test_row
            and (select coalesce(sequence_number = last_number, true) from first_event)
    )
    select (select sequence_number from first_event), jsonb_agg(jsonb_build_object(
        'kind', kind, 'subject', subject, 'label', label, 'event', event, 'position', (last_observation).position
    ) order by event = 'recovered', rank, subject, label)
    into event_number, events
    from advanced where event is not null;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_accept_incident (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    incident aether.incidents;
    accepted_facts text[];
begin
    perform aether.acquire_advisory_lock(v_workflow, 'learning');
    select * into incident from aether.incidents where workflow = v_workflow and id = (args ->> 'id')::bigint;
    if not found then
        perform aether.raise_api_error(404, 'not_found', 'incident_id: no such incident');
    end if;
    update aether.incidents set accepted_at = now(), accepted_by = args ->> 'actor', note = args ->> 'note'
    where workflow = v_workflow and (id = incident.id or run_id = incident.run_id);
    -- The violations' facts are included because the run may never have been ingested.
    accepted_facts := aether.to_text_array(jsonb_path_query_array(incident.violations, '$[*].fact'))
        || (select facts from aether.runs where workflow = v_workflow and run_id = incident.run_id);
    update aether.learned_allowlists set last_seen_by_fact = last_seen_by_fact || (
        select coalesce(jsonb_object_agg(fact, jsonb_build_array(training_run_count, extract(epoch from now()))), '{}')
        from unnest(accepted_facts) as fact where starts_with(fact, dimension || e'\t')
    )
    where workflow = v_workflow;
    perform aether.write_audit_log(
        args, 'incident.accept',
        jsonb_build_object('id', incident.id, 'run_id', incident.run_id, 'note', args -> 'note')
    );
    return (
        select to_jsonb(view_row) || aether.serialize_checked_run(v_workflow, run_id)
        from public.aether_incidents as view_row
        where (tenant_id, workflow_id, id) = (args ->> 'tenant_id', args ->> 'workflow_id', incident.id)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_add_cases (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    scope constant jsonb := args - 'cases';
    is_dataset constant boolean := args ->> 'collection' = 'dataset';
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    collection_id bigint;
    case_count bigint;
    item jsonb;
    content aether.case_versions;
    stored aether.case_versions;
    counts jsonb := '{"added": 0, "updated": 0, "unchanged": 0}'::jsonb;
    outcome text;
    skipped jsonb[] := array[]::jsonb[];
begin
    perform aether.lock_collections(v_workflow);
    if is_dataset and args ->> 'must_exist' is null then
        insert into aether.datasets (workflow, name) values (v_workflow, args ->> 'name') on conflict do nothing;
    end if;
    collection_id := aether.get_collection_id(scope);
    select count(*) into case_count from aether.select_collection_cases(scope, collection_id);
    for item in select jsonb_array_elements(args -> 'cases') loop
        content := aether.parse_case_version(v_workflow, item);
        select v.* into stored
        from aether.select_collection_cases(scope, collection_id, item ->> 'case_id') as member
        inner join aether.case_versions as v on v.workflow = member.workflow and v.id = member.version;
        -- A CSV file has no source and no recording, so importing an edited export keeps the stored ones.
        if is_dataset and content.source is null and stored.source is not null then
            content := aether.parse_case_version(
                v_workflow,
                item || jsonb_build_object('source', stored.source::text, 'recording', stored.recording::text)
            );
        end if;
        content.digest := left(encode(sha256(convert_to(json_build_array(
            content.input, content.expected_output, content.turns, content.metadata, content.source, content.recording
        )::text, 'utf8')), 'hex'), 32)::uuid;
        outcome := case
            when stored.id is null then 'added' when stored.digest = content.digest then 'unchanged' else 'updated'
        end;
        if aether.is_source_deleted(scope, content) then
            skipped := skipped || aether.describe_skipped_case(item, 'record_deleted', 'its run or user was deleted');
            continue;
        elsif outcome = 'added' and args ->> 'must_exist' is not null then
            perform aether.raise_case_not_found(scope || jsonb_build_object('case_id', item -> 'case_id'));
        elsif outcome = 'added' and case_count >= (args ->> 'max_cases')::integer then
            perform aether.raise_api_error(
                413, 'payload_too_large',
                format('cases: %s would have more than %s cases', args -> 'name', args -> 'max_cases')
            );
        elsif outcome <> 'unchanged' then
            perform aether.store_case(is_dataset, collection_id, item ->> 'case_id', content);
        end if;
        case_count := case_count + (outcome = 'added')::integer;
        counts := counts || jsonb_build_object(outcome, (counts ->> outcome)::integer + 1);
    end loop;
    if not is_dataset then
        perform aether.store_recorded_results(v_workflow, collection_id);
    elsif counts -> 'added' <> '0' or counts -> 'updated' <> '0' then
        update aether.datasets set updated_at = now() where workflow = v_workflow and id = collection_id;
    end if;
    return counts || jsonb_build_object('skipped', skipped);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_add_results (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    experiment_row constant aether.experiments := aether.get_experiment(args - 'results');
    item jsonb;
    result aether.experiment_results;
    skipped jsonb[] := array[]::jsonb[];
begin
    perform aether.lock_collections(experiment_row.workflow);
    for item in select jsonb_array_elements(args -> 'results') loop
        result := jsonb_populate_record(null::aether.experiment_results, item - 'output' - 'recording');
        select
            experiment_row.workflow, experiment_row.id, false, (item ->> 'output')::json, (item ->> 'recording')::json
        into result.workflow, result.experiment, result.is_recorded, result.output, result.recording;
        perform from aether.experiment_cases
        where workflow = result.workflow and experiment = result.experiment and case_id = result.case_id for key share;
        if not found then
            skipped := skipped || aether.describe_skipped_case(item, 'not_found', 'the experiment has no such case');
        elsif result.trial >= experiment_row.trials then
            skipped := skipped || aether.describe_skipped_case(
                item, 'invalid_request', format('trial: must be less than %s', experiment_row.trials)
            );
        else
            delete from aether.experiment_results
            where workflow = result.workflow and experiment = result.experiment and case_id = result.case_id
                and not is_recorded and trial = result.trial;
            insert into aether.experiment_results select (result).*;
            perform aether.store_result_scores(result, item -> 'scores');
            select true, 0 into result.is_recorded, result.trial;
            perform aether.store_result_scores(result, item -> 'recorded_scores');
        end if;
    end loop;
    return jsonb_build_object(
        'stored', jsonb_array_length(args -> 'results') - cardinality(skipped), 'skipped', skipped
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_adjacent_runs (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.require_stored_run(args, false);
    run_cursor constant text := aether.build_run_cursor(v_workflow, args ->> 'run_id');
begin
    return jsonb_build_object(
        'previous', aether.find_newer_run(v_workflow, args, args ->> 'run_id'),
        'next', (aether.find_scored_runs(v_workflow, args || jsonb_build_object('cursor', run_cursor), 1))[1]
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_alerts (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    fetch_limit constant integer := (args -> 'limit')::integer + 1;
    time_range constant tstzrange := aether.get_time_range(args);
    cursor_row record;
begin
    select detected_at, detected_position, id into cursor_row from aether.alerts where id = (args ->> 'cursor')::bigint;
    if args ->> 'cursor' is null then
        select 'infinity'::timestamptz as detected_at, 0::bigint as detected_position, 0::bigint as id into cursor_row;
    end if;
    return aether.build_page(array(
        select aether.api_alert(to_jsonb(page_rows))
        from (
            select w.tenant_id, w.workflow_id, matching.*
            from aether.workflows as w, lateral (
                select detected_at, detected_position, a.id from aether.alerts as a
                where a.workflow = w.id
                    and (detected_at, detected_position, a.id)
                    < (cursor_row.detected_at, cursor_row.detected_position, cursor_row.id)
                    and type = coalesce(args ->> 'type', type)
                    and environment = coalesce(args ->> 'environment', environment)
                    and coalesce(args ->> 'state', state) in (state, case when closed_at is null then 'live' end)
                    and time_range && tstzrange(onset_at, case
                        when type = 'run' or closed_at is not null then greatest(onset_at, detected_at, last_seen_at)
                    end, '[]')
                order by 1 desc, 2 desc, 3 desc limit fetch_limit
            ) as matching
            where w.tenant_id = coalesce(args ->> 'tenant_id', w.tenant_id)
                and w.workflow_id = coalesce(args ->> 'workflow_id', w.workflow_id)
            order by detected_at desc, detected_position desc, matching.id desc limit fetch_limit
        ) as page_rows
        order by detected_at desc, detected_position desc, id desc
    ), args);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_approvals (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    fetch_limit constant integer := (args ->> 'limit')::integer + 1;
    state_filter constant text := args ->> 'state';
    id_filter constant bigint[] := aether.to_text_array(nullif(args -> 'ids', 'null'))::bigint[];
begin
    return aether.build_page(array(
        select aether.serialize_approval(approval) from (
            select approval from unnest(aether.list_workflow_keys(args)) as matching_workflow, lateral (
                select approval, id from aether.approvals as approval
                where workflow = matching_workflow and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
                    and (id_filter is null or id = any(id_filter))
                    and requested_at <@ (select aether.get_time_range(args))
                    and ((state = 'pending' and expires_at > now()) <> (args ->> 'pending')::boolean) is not true
                    and case
                        when state_filter is null then true
                        when state_filter = 'expired' then state in ('pending', 'approved') and expires_at <= now()
                        when state_filter in ('pending', 'approved') then state = state_filter and expires_at > now()
                        else state = state_filter
                    end
                order by id desc limit fetch_limit
            ) as workflow_page
            order by id desc limit fetch_limit
        ) as page_rows
    ), args);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_archivable_bodies (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_bytes constant integer := 4000000;
    v_workflow constant bigint := (args -> 'workflow')::bigint;
    requested record;
    body text;
    bodies text[] := array[]::text[];
    total_bytes bigint := 0;
begin
    for requested in select * from jsonb_to_recordset(args -> 'runs') as (run_id text, version text) loop
        body := (
            select aether.read_run_body(workflow, run_id)::text from aether.runs
            where workflow = v_workflow and run_id = requested.run_id and xmin::text = requested.version
        );
        bodies := array_append(bodies, body);
        total_bytes := total_bytes + coalesce(octet_length(body), 0);
        exit when total_bytes > max_bytes;
    end loop;
    return to_json(bodies);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_archive_status (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with tenant_workflows as (select id from aether.workflows where tenant_id = args ->> 'tenant_id'),
    objects as (select * from aether.archive_objects where workflow_key in (select id from tenant_workflows)),
    setting as (select * from aether.archive_settings where tenant_id = args ->> 'tenant_id'),
    last_failure as (
        select error, failed_at from objects where error is not null
        union all
        select last_error, failed_at from setting where last_error is not null
        order by failed_at desc limit 1
    )
    select jsonb_build_object(
        'tenant_id', args -> 'tenant_id', 'days', (select days from setting),
        'is_configured', args ->> 'location' is not null,
        'run_count', coalesce(sum(run_count), 0), 'byte_count', coalesce(sum(byte_count), 0),
        'backlog_run_count', (
            select count(*) from (
                select from setting, tenant_workflows as w, lateral (
                    select from aether.runs
                    where workflow = w.id and archive_frame is null
                        and started_at < aether.compute_retention_cutoff(setting.days)
                    offset 0
                ) as due_runs
                limit (args -> 'max_backlog')::integer
            ) as backlog
        ),
        'pending_erasure_count',
        count(*) filter (where run_count > 0 and id in (select object_id from aether.archive_erasures)),
        'unverified_object_count', count(*) filter (where location is distinct from args ->> 'location'),
        'last_error', (select error from last_failure), 'last_error_at', (select failed_at from last_failure)
    )
    from objects;
$function$;

CREATE OR REPLACE FUNCTION aether.api_attempt_content (
  args jsonb
)
  RETURNS json
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.read_run_content(aether.find_workflow(args), args ->> 'run_id');
$function$;

CREATE OR REPLACE FUNCTION aether.api_attempt_contents (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_bytes constant integer := 4000000;
    v_workflow constant bigint := aether.find_workflow(args);
    attempt record;
    block record;
    runs json[] := array[]::json[];
    blocks text[] := array[]::text[];
    returned_block_ids bigint[] := array[]::bigint[];
    byte_count bigint := 0;
begin
    for attempt in
        select requested.attempt_id, stored.*
        from jsonb_array_elements_text(args -> 'attempt_ids') with ordinality as requested (attempt_id, position)
        left join lateral (
            select coalesce(aether.serialize_archive_pointer(archive_frame), body) as body, marker, block_ids,
                slice_starts, slice_ends
            from aether.runs
            where workflow = v_workflow and run_id = requested.attempt_id collate "C" offset 0
        ) as stored on true
        order by requested.position
    loop
        runs := array_append(runs, to_json(attempt));
        byte_count := byte_count + coalesce(octet_length(attempt.body::text), 0);
        for block in
            select id, array_to_string(texts, ',', 'null') as joined_texts from aether.message_blocks
            where workflow = v_workflow
                and id = any(array(select unnest(attempt.block_ids) except select unnest(returned_block_ids)))
        loop
            blocks := array_append(blocks, '"' || block.id || '":[' || block.joined_texts || ']');
            returned_block_ids := array_append(returned_block_ids, block.id);
            byte_count := byte_count + octet_length(block.joined_texts);
        end loop;
        exit when byte_count >= max_bytes;
    end loop;
    return json_build_object('runs', runs, 'blocks', ('{' || array_to_string(blocks, ',') || '}')::json);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_audit_log (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.build_page(array(
        select to_jsonb(entry) from aether.audit_log as entry
        where (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
            and created_at <@ (select aether.get_time_range(args))
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_backtest (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    mode constant text := args #>> '{policy,mode}';
    run_ids text[];
    since timestamptz;
    until timestamptz;
    rules aether.rule[];
begin
    select coalesce(array_agg(run_id order by started_at, run_id), '{}'), min(started_at), max(started_at)
    into run_ids, since, until
    from (
        select run_id, started_at from aether.runs
        where workflow = v_workflow and (args ->> 'environment' is null or environment = args ->> 'environment')
            and started_at >= coalesce((args ->> 'since')::timestamptz, '-infinity')
            and started_at < coalesce((args ->> 'until')::timestamptz, 'infinity')
        order by started_at desc, run_id desc limit (args ->> 'runs')::integer
    ) as latest_runs;
    rules := aether.build_backtest_rules(v_workflow, args -> 'policy', run_ids);
    return (
        with chunks as materialized (select * from aether.backtest_all_partitions(v_workflow, rules, run_ids)),
        all_violations as (
            select rule_index, subject_index + run_offset as subject_index, summary from chunks, unnest(violations)
            where fact is distinct from 'untraced'
            union all
            select rule_index, subject_index, summary from aether.find_limit_violations(rules, array(
                select (
                    subject_index + run_offset, rule_index, call_index, step_id, scope_id, called_at, amount,
                    is_consumed
                )::aether.limit_charge
                from chunks, unnest(period_charges)
            ))
        ),
        violating_runs as materialized (
            select (rules[rule_index]).id, subject_index, min(summary collate "C") as summary from all_violations
            group by 1, subject_index
        ),
        rule_counts as (
            select id, count(*) as run_count,
                (array_agg(subject_index order by subject_index desc))[:5] as latest_indexes
            from violating_runs group by id
        ),
        examples as (
            select id, run_count,
                jsonb_agg(
                    jsonb_build_object('run_id', run_ids[subject_index], 'summary', summary) order by subject_index desc
                ) as examples
            from (
                select id, run_count, unnest(latest_indexes) as subject_index from rule_counts
            ) as example_runs inner join violating_runs using (id, subject_index)
            group by id, run_count
        )
        select jsonb_build_object(
            'mode', mode, 'runs', cardinality(run_ids), 'since', since, 'until', until, 'violating', violating_count,
            'warned', case mode when 'warn' then violating_count else 0 end,
            'blocked', case mode when 'block' then violating_count else 0 end,
            'untraced', (
                select count(distinct subject_index + run_offset) from chunks, unnest(violations)
                where fact = 'untraced'
            ),
            'rules', array(
                select jsonb_build_object(
                    'rule', id, 'kind', kind, 'runs', coalesce(run_count, 0), 'examples', coalesce(examples, '[]')
                )
                from (select distinct id, kind from unnest(rules)) as distinct_rules left join examples using (id)
                order by run_count desc nulls last, id
            )
        )
        from (select count(distinct subject_index) from violating_runs) as total (violating_count)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_begin_archive_upload (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := (args -> 'workflow')::bigint;
    created aether.archive_objects;
begin
    perform from aether.archive_settings where tenant_id = args ->> 'tenant_id' for no key update;
    if not found or exists (
        select from aether.archive_erasures as e inner join aether.archive_objects as o on e.object_id = o.id
        where o.workflow_key = v_workflow and o.location = args ->> 'location'
    ) then
        return null;
    end if;
    insert into aether.archive_objects (workflow_key, location, key, lease, leased_until)
    values (
        v_workflow, args ->> 'location', args ->> 'key', gen_random_uuid(), now() + aether.get_archive_lease_duration()
    )
    returning * into created;
    insert into aether.archive_erasures (object_id) values (created.id);
    return json_build_object('id', created.id, 'lease', created.lease);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_case (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    item json;
begin
    select aether.serialize_case(member.case_id, v, true) into item
    from aether.select_collection_cases(args, aether.get_collection_id(args), args ->> 'case_id') as member
    inner join aether.case_versions as v on v.workflow = member.workflow and v.id = member.version;
    if not found then
        perform aether.raise_case_not_found(args);
    end if;
    return item;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_case_changes (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  SET enable_nestloop TO 'off'
  AS $function$
declare
    experiment_row constant aether.experiments := aether.get_experiment(args);
    first_index constant integer := coalesce((args ->> 'cursor')::integer, 0);
    end_index constant integer := first_index + (args ->> 'limit')::integer;
begin
    return (
        with results as (
            select
                r.case_id,
                coalesce(array_agg(status order by trial) filter (where side = 'a'), '{}') as baseline_statuses,
                coalesce(array_agg(status order by trial) filter (where side = 'b'), '{}') as statuses,
                avg((status = 'success')::integer) filter (where side = 'a') as baseline_success,
                avg((status = 'success')::integer) filter (where side = 'b') as success,
                array_agg(md5(coalesce(output::text, 'null'))) filter (where side = 'b')
                <@ array_agg(md5(coalesce(output::text, 'null'))) filter (where side = 'a') as has_same_output
            from aether.list_experiment_sides(experiment_row)
            inner join aether.experiment_results as r using (workflow, experiment, is_recorded)
            group by r.case_id
        ),
        stored_scores as (
            select side, s.*, coalesce(s.label, '') as label_key from aether.list_experiment_sides(experiment_row)
            inner join aether.experiment_scores as s using (workflow, experiment, is_recorded)
        ),
        -- The oriented value of each label, and of the number 1.
        factors as materialized (
            select name, label_key, aether.orient_score(
                experiment_row.workflow, name, case label_key when '' then 1 end, nullif(label_key, '')
            ) as factor
            from stored_scores group by name, label_key
        ),
        scores as (
            select *, (factor * case when label is null then value else 1 end)::numeric as oriented
            from stored_scores inner join factors using (name, label_key)
        ),
        score_means as (
            select
                case_id, name,
                avg(oriented) filter (where side = 'b') - avg(oriented) filter (where side = 'a') as gain,
                avg(oriented) filter (where side = 'b') - min(min(oriented)) over by_name as level,
                nullif(max(max(oriented)) over by_name - min(min(oriented)) over by_name, 0) as span,
                coalesce(
                    to_json(avg(value) filter (where side = 'a')),
                    to_json(mode() within group (order by label) filter (where side = 'a'))
                ) as baseline,
                coalesce(
                    to_json(avg(value) filter (where side = 'b')),
                    to_json(mode() within group (order by label) filter (where side = 'b'))
                ) as candidate,
                count(error) filter (where side = 'b') as error_count,
                bool_or(bool_or(side = 'b')) over by_name as is_scored
            from scores
            group by case_id, name
            window by_name as (partition by name)
        ),
        score_changes as (
            select
                case_id, sum(least(gain / span, 0)) as loss, sum(greatest(gain / span, 0)) as gain,
                avg(level / span) as level,
                bool_or(error_count > 0 or baseline::text <> candidate::text) as has_changed,
                json_agg(json_build_object(
                    'name', name, 'baseline', baseline, 'candidate', candidate, 'error_count', error_count,
                    'direction', coalesce(sign(gain), 0)::integer
                ) order by name) as scores
            from score_means where is_scored group by case_id
        ),
        changes as (
            select
                c.case_id, c.position, c.version, r.success, s.level, totals.*, coalesce(s.scores, '[]') as scores,
                coalesce(r.statuses, '{}') as statuses, coalesce(r.baseline_statuses, '{}') as baseline_statuses,
                case
                    when r.success is null then 'pending'
                    when r.baseline_success is null then 'unpaired'
                    when totals.loss < 0 then 'regressed'
                    when totals.gain > 0 then 'improved'
                    when s.has_changed or not r.has_same_output then 'changed'
                    else 'unchanged'
                end as outcome
            from aether.experiment_cases as c
            left join results as r using (case_id)
            left join score_changes as s using (case_id)
            cross join lateral (
                select
                    least(r.success - r.baseline_success, 0) + coalesce(s.loss, 0) as loss,
                    greatest(r.success - r.baseline_success, 0) + coalesce(s.gain, 0) as gain
            ) as totals
            where c.workflow = experiment_row.workflow and c.experiment = experiment_row.id
        ),
        ranked as (
            select *, row_number() over (
                order by
                    array_position('{regressed,unpaired,changed,improved,unchanged,pending}', outcome),
                    loss, gain desc, success, level, position
            ) as rank
            from changes where outcome = coalesce(args ->> 'outcome', outcome)
        )
        select json_build_object(
            'items', array(
                select json_build_object(
                    'case_id', case_id, 'outcome', outcome, 'statuses', statuses,
                    'baseline_statuses', baseline_statuses, 'scores', scores,
                    'input_preview', (
                        select input_preview from aether.case_versions
                        where workflow = experiment_row.workflow and id = version
                    )
                )
                from ranked where rank > first_index and rank <= end_index order by rank
            ),
            'next', case when count(*) > end_index then end_index::text end,
            'total', count(*),
            'outcome_counts', (
                select coalesce(json_object_agg(outcome, case_count), '{}')
                from (select outcome, count(*) as case_count from changes group by outcome) as by_outcome
            )
        )
        from ranked
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_case_detail (
  args jsonb
)
  RETURNS json
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with experiment_row as (select aether.get_experiment(args) as e),
    results as (
        select side, r.trial, aether.serialize_result(
            r, row_number() over (partition by side order by abs(r.trial - (args ->> 'trial')::integer), r.trial) = 1
        ) as item
        from experiment_row, aether.list_experiment_sides(e)
        inner join aether.experiment_results as r using (workflow, experiment, is_recorded)
        where r.case_id = args ->> 'case_id'
    )
    select json_build_object(
        'case', aether.api_case(args || '{"collection": "experiment"}'),
        'results', array(select item from results where side = 'b' order by trial),
        'baseline_results', array(select item from results where side = 'a' order by trial),
        'is_case_changed', (
            select count(distinct v.digest) > 1
            from experiment_row, aether.list_experiment_sides(e)
            inner join aether.experiment_cases as c using (workflow, experiment)
            inner join aether.case_versions as v on v.workflow = c.workflow and v.id = c.version
            where c.case_id = args ->> 'case_id'
        )
    );
$function$;

CREATE OR REPLACE FUNCTION aether.api_case_sources (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    collection_id constant bigint := case args ->> 'collection'
        when 'dataset' then (select id from aether.datasets where workflow = v_workflow and name = args ->> 'name')
        else (aether.get_experiment(args)).id
    end;
begin
    return to_json(array(
        select json_build_object(
            'attempt_id', requested.id,
            'is_case', exists (select from aether.select_collection_cases(args, collection_id, requested.id)),
            'is_in_case', exists (
                select from aether.case_versions as v
                where v.workflow = v_workflow and v.source_run_ids @> array[aether.get_run_id(requested.id)] and case
                    when args ->> 'collection' = 'dataset' then exists (
                        select from aether.dataset_cases where version = v.id and dataset = collection_id
                    )
                    else exists (
                        select from aether.experiment_cases where version = v.id and experiment = collection_id
                    )
                end
            ),
            'source', case when last_run.run_id is not null then json_build_object(
                'run_ids', totals.run_ids, 'user_ids', coalesce(totals.user_ids, '{}'),
                'session_id', last_run.session_id, 'started_at', totals.started_at, 'status', last_run.status,
                'scores', aether.serialize_scores(v_workflow, last_run.run_id), 'step_count', totals.step_count,
                'latency_ms', totals.latency_ms, 'input_tokens', totals.input_tokens,
                'output_tokens', totals.output_tokens, 'cost_usd', totals.cost_usd
            ) end
        )
        from jsonb_array_elements_text(args -> 'run_ids') with ordinality as requested (id, n)
        left join lateral (
            select * from aether.runs where workflow = v_workflow and run_id = requested.id offset 0
        ) as last_run on true
        cross join lateral (
            select
                array_agg(r.run_id order by r.started_at, r.run_id) as run_ids, min(r.started_at) as started_at,
                array_agg(distinct r.user_id) filter (where r.user_id is not null) as user_ids,
                sum(r.step_count) as step_count, sum(r.latency_ms) as latency_ms, sum(r.input_tokens) as input_tokens,
                sum(r.output_tokens) as output_tokens, sum(r.cost_usd) as cost_usd
            from (
                select last_run.*
                union all (
                    select * from aether.runs as earlier
                    where (args ->> 'include_session')::boolean and earlier.workflow = v_workflow
                        and earlier.session_id = last_run.session_id
                        and (earlier.started_at, earlier.run_id) < (last_run.started_at, last_run.run_id)
                        and earlier.run_id = aether.get_run_id(earlier.run_id)
                        and earlier.run_id <> aether.get_run_id(last_run.run_id)
                    limit (args ->> 'max_runs')::integer
                )
            ) as r
        ) as totals
        order by requested.n
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_cases (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_page_bytes constant integer := 3000000;
    collection_id constant bigint := aether.get_collection_id(args);
    member record;
    item json;
    items json[] := array[]::json[];
    page_bytes bigint := 0;
    last_position bigint;
    next_cursor text;
begin
    for member in
        select * from aether.select_collection_cases(args, collection_id) as c
        where c.position > coalesce((args ->> 'cursor')::bigint, 0)
        order by c.position limit (args ->> 'limit')::integer + 1
    loop
        select aether.serialize_case(member.case_id, v, (args ->> 'recordings')::boolean) into item
        from aether.case_versions as v where v.workflow = member.workflow and v.id = member.version;
        page_bytes := page_bytes + octet_length(item::text);
        if cardinality(items) = (args ->> 'limit')::integer
            or page_bytes > max_page_bytes and cardinality(items) > 0
        then
            next_cursor := last_position::text;
            exit;
        end if;
        items := array_append(items, item);
        last_position := member.position;
    end loop;
    return json_build_object(
        'items', items, 'next', next_cursor,
        'total', (select count(*) from aether.select_collection_cases(args, collection_id))
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_change_alert (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    new_state constant text := args ->> 'state';
    alert_row aether.alerts := aether.lock_alert(args);
    conflict_reason text;
begin
    if (args ->> 'expected_history_length')::integer <> (
        select count(*) from aether.alert_actions where workflow = alert_row.workflow and alert = alert_row.id
    ) then
        perform aether.raise_api_error(409, 'conflict', format(
            'alert %s was changed by %s in the meantime, and is %s',
            alert_row.id, coalesce(alert_row.changed_by, 'Aether'), alert_row.state
        ));
    elsif alert_row.closed_at is not null then
        if new_state = alert_row.state then
            return aether.api_alert(args);
        elsif new_state <> 'open' then
            perform aether.raise_api_error(
                409, 'conflict', format('alert_id: alert %s is already %s', alert_row.id, alert_row.state)
            );
        end if;
        conflict_reason := aether.get_reopen_conflict(alert_row);
        if conflict_reason is not null then
            perform aether.raise_api_error(
                409, 'conflict', format('alert %s stays %s: %s', alert_row.id, alert_row.state, conflict_reason)
            );
        end if;
        perform aether.restore_alert_snapshot(alert_row, args);
    end if;

    update aether.alerts set
        state = new_state, changed_by = args ->> 'actor', note = args ->> 'note',
        snoozed_until = case new_state when 'snoozed' then now() + (args -> 'hours')::float8 * interval '1 hour' end,
        closed_at = case when new_state in ('resolved', 'accepted') then now() end,
        -- Otherwise expire_alerts could resolve a reopened run alert immediately.
        updated_at = case when closed_at is null then updated_at else now() end
    where workflow = alert_row.workflow and id = alert_row.id
    returning * into alert_row;
    perform aether.record_alert_action(alert_row, args ->> 'action');
    perform aether.write_audit_log(args, 'alert.' || (args ->> 'action'), jsonb_strip_nulls(
        jsonb_build_object('alert_id', alert_row.id, 'note', args -> 'note', 'snoozed_until', alert_row.snoozed_until)
    ));
    if alert_row.closed_at is not null then
        perform aether.enqueue_alert_event(alert_row);
    elsif new_state = 'acknowledged' then
        perform aether.enqueue_alert_acknowledgement(alert_row);
    elsif new_state = 'open' then
        -- It may have escalated while it was snoozed, or its recipients have received a resolution.
        perform aether.enqueue_alert_triggers(alert_row);
    end if;
    if alert_row.closed_at is not null and alert_row.type = 'shift' then
        perform aether.store_alert_snapshot(alert_row);
        if new_state = 'accepted' then
            -- A reference period that stayed pinned would raise the same alert again.
            perform aether.api_unpin_reference(args || jsonb_build_object('environment', alert_row.environment));
        end if;
    end if;
    return aether.api_alert(args);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_check (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
#variable_conflict use_variable
declare
    v_workflow constant bigint := case
        when args ->> 'guardrail_policy' is null then aether.find_workflow(args)
        else aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id')
    end;
    subject_row aether.subject := jsonb_populate_record(null::aether.subject, args);
    names constant text[] := aether.to_text_array(jsonb_path_query_array(subject_row.calls, '$[*].names[*]'));
    policies constant aether.policy[] := aether.omit_inapplicable_rules(
        aether.get_effective_policies(v_workflow, args -> 'guardrail_policy', args -> 'settings', actions => names),
        names, args
    );
    rules constant aether.rule[] := array(
        select unnest(compiled_policy.rules) from unnest(policies) as compiled_policy
    );
    run_started_at constant timestamptz := (args ->> 'run_started_at')::timestamptz;
    has_source_rules constant boolean := exists (select from unnest(rules) where rule_type = 'source');
    is_contended boolean;
    evaluated_subject aether.subject;
    is_preview constant boolean := (args -> 'preview')::boolean;
    violations jsonb;
    approvals jsonb := '[]'::jsonb;
    denial_violations jsonb;
    has_new_request boolean := false;
    response jsonb;
begin
    if policies = '{}' then
        return '{"mode": "none", "stored_mode": "none", "verdict": "pass"}'::jsonb;
    end if;
    if has_source_rules and args ? 'can_trace' then
        return aether.build_guardrail_result(policies, '[]') || jsonb_build_object(
            'verdict', 'block', 'needs_sources', true,
            'stored_mode', case when (policies[1]).source = 'stored' then (policies[1]).mode else 'none' end
        );
    end if;
    -- Each attempt of a run has its own incidents, approvals and per-run limits.
    subject_row.run_id := aether.resolve_attempt(v_workflow, subject_row.run_id, run_started_at);
    if subject_row.run_id <> args ->> 'run_id' then
        args := args || jsonb_build_object('run_id', subject_row.run_id);
    end if;
    -- Serialise checks of an action that has a limit or requires approval, so that none reads stale usage. Locks are
    -- acquired in name order to avoid deadlocks.
    perform aether.acquire_advisory_lock(v_workflow, 'action ' || name) from (
        select distinct name from unnest(names) as name, unnest(rules) as rule_row
        where (rule_row.rule_type = 'limit' or rule_row.spec -> 'require_approval' = 'true') and rule_row.target = name
            or rule_row.rule_type = 'approval' and rule_row.spec -> 'pinned' ? name order by name
    ) as contended;
    is_contended := found;

    -- A resumed run inherits the call order and limit usage of the paused runs.
    if args ->> 'resumes_run_id' is not null then
        select resume_chain.resumed, subject_row.succeeded || resume_chain.succeeded
        into subject_row.resumed, subject_row.succeeded
        from aether.get_resumed_runs(v_workflow, args ->> 'resumes_run_id') as resume_chain;
    end if;
    if has_source_rules and is_contended then
        subject_row.started_at := clock_timestamp();
        args := args || jsonb_build_object(
            'proposals', aether.mark_source_approvals(v_workflow, policies, subject_row, args -> 'proposals')
        );
    end if;
    -- Evaluate as if approved, so that no approval is requested for a call that another rule blocks.
    subject_row.approved := (
        select jsonb_object_agg(name, requirement.proposal -> 'names')
        from aether.select_calls_requiring_approval(v_workflow, policies, args -> 'proposals') as requirement,
            jsonb_array_elements_text(requirement.proposal -> 'names') as name
    );
    perform aether.compact_limit_usage(v_workflow, rules, array[subject_row]);
    subject_row.started_at := clock_timestamp();
    evaluated_subject := subject_row;
    if args ? 'standalone' then -- the run is one call, so a limit per run cannot be evaluated
        evaluated_subject.run_id := null;
    end if;
    violations := coalesce(
        (
            select evaluation.violations
            from aether.evaluate_policies(
                v_workflow, policies, array[evaluated_subject], args -> 'reported', is_preview
            ) as evaluation
        ), '[]'
    );
    if is_contended or violations <> '[]' then -- any other check writes nothing
        perform aether.register_attempt(v_workflow, subject_row.run_id, run_started_at);
    end if;
    -- The earlier check of a counted call consumed the approval of its action, but not one under another name.
    if subject_row.approved is not null and not violations @> '[{"verdict": "block"}]' and exists (
        select from unnest(names) as name, unnest(rules) as rule_row
        where (
                rule_row.rule_type = 'approval' and rule_row.spec -> 'pinned' ? name
                or args -> 'proposals' @> jsonb_build_array(
                    jsonb_build_object('source_approval', jsonb_build_object('action', name))
                )
            )
            and name is distinct from args ->> 'counted_action'
    ) then
        select * into approvals, denial_violations, has_new_request
        from aether.resolve_approvals(v_workflow, policies, args);
        violations := aether.rank_violations(denial_violations || violations);
    end if;

    if violations <> '[]' then
        violations := to_jsonb(array(
            select violation || jsonb_build_object('stopped', violations @> '[{"verdict": "block"}]')
            from jsonb_array_elements(violations) as violation
        ));
    end if;

    response := aether.build_guardrail_result(policies, violations) || jsonb_build_object(
        'stored_mode', case when (policies[1]).source = 'stored' then (policies[1]).mode else 'none' end,
        'approvals', approvals, 'requested', has_new_request
    );
    if response ->> 'verdict' = 'block' then
        perform aether.record_incident(
            v_workflow, args ->> 'environment', subject_row, policies, violations, jsonb_array_length(subject_row.calls)
        );
    elsif approvals @> '[{"state": "pending"}]' then
        return response || '{"verdict": "block", "pending": true}';
    elsif not is_preview then
        if args ? 'counted_action' and subject_row.approved is not null then
            perform aether.extend_used_approval(v_workflow, args);
        end if;
        perform aether.record_limit_usage(v_workflow, rules, array[subject_row], args -> 'reported');
        if violations <> '[]' then
            perform aether.record_incident(v_workflow, args ->> 'environment', subject_row, policies, violations, 0);
        end if;
    end if;
    return response;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_claim_archive_erasure (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    v_location constant text := args ->> 'location';
    claimed aether.archive_objects;
begin
    update aether.archive_frames set restored_body = null, restored_at = null
    where id = any(array(
        select id from aether.archive_frames where restored_at < now() - interval '5 minutes' for update skip locked
    ));
    select * into claimed from aether.archive_objects
    where leased_until <= now() and id = any(array(
        select object_id from aether.archive_erasures
        union
        select id from aether.archive_objects where location < v_location or location > v_location
    ))
    order by location <> v_location, leased_until limit 1 for no key update skip locked;
    if not found then
        return null;
    end if;
    update aether.archive_objects
    set lease = gen_random_uuid(), leased_until = now() + aether.get_archive_lease_duration()
    where id = claimed.id returning * into claimed;
    return json_build_object(
        'id', claimed.id, 'lease', claimed.lease, 'workflow', claimed.workflow_key, 'location', claimed.location,
        'key', claimed.key, 'byte_count', claimed.byte_count,
        'erasure_ids', array(select id from aether.archive_erasures where object_id = claimed.id),
        'frames', array(
            select json_build_object('byte_offset', byte_offset, 'byte_count', byte_count, 'digest', digest)
            from aether.archive_frames where object_id = claimed.id order by byte_offset
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_claim_deliveries (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    batch_size constant integer := 8;
    first_retry_delay constant interval := interval '30 seconds';
    max_retry_delay constant interval := interval '1 hour';
    items jsonb;
begin
    with claimed_deliveries as (
        update aether.deliveries set
            attempts = attempts + 1,
            next_attempt_at = now() + least(first_retry_delay * 2 ^ least(attempts, 7), max_retry_delay)
        where id = any(array(
            select id from aether.deliveries as delivery
            where state = 'pending' and next_attempt_at <= now() and id = coalesce((args -> 'id')::bigint, id) and (
                not args ? 'workflow_id'
                or (workflow, kind, attempts) = ((select aether.find_workflow(args)), 'approval_request', 0)
            ) and aether.is_delivery_claimable(delivery, args)
            order by attempts, kind <> 'approval_request', id limit batch_size for update skip locked
        ))
        returning *
    )
    select jsonb_agg(to_jsonb(claimed_deliveries) || jsonb_build_object(
        'url', endpoint.url, 'format', endpoint.format, 'secret', endpoint.secret, 'tenant_id', endpoint.tenant_id,
        'workflow_id', coalesce(w.workflow_id, endpoint.workflow_id, '*'), 'headers', endpoint.headers,
        'routing_key', endpoint.routing_key
    )) into items
    from claimed_deliveries
    inner join aether.webhooks as endpoint on endpoint.id = claimed_deliveries.webhook
    left join aether.workflows as w on w.id = claimed_deliveries.workflow;
    return jsonb_build_object(
        'items', coalesce(items, '[]'),
        'remaining', (
            select count(*) from aether.deliveries as delivery
            where state = 'pending' and next_attempt_at <= now() and (
                aether.is_delivery_claimable(delivery, args)
                or items @> jsonb_build_array(jsonb_build_object('webhook', webhook, 'alert_ids', alert_ids[1:1]))
            )
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_claim_evaluations (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_items constant integer := (args -> 'limit')::integer;
    max_sampled_evaluators constant integer := 20;
    evaluator_row aether.evaluators;
    has_remaining boolean := false;
    items jsonb;
begin
    for evaluator_row in
        select * from aether.evaluators as e
        where not (definition -> 'paused')::boolean and exists (
            select from aether.baselines as b
            left join aether.evaluator_cursors as c
                on b.workflow = c.workflow and c.evaluator = e.id and b.id = c.baseline
            where b.workflow = e.workflow and b.assessed_runs > coalesce(c.position, 0)
        )
        order by random() limit max_sampled_evaluators for no key update skip locked
    loop
        has_remaining := aether.sample_runs(evaluator_row) or has_remaining;
    end loop;
    with due_evaluations as materialized (
        select
            e.workflow, e.id as evaluator, due.id, e.definition, e.judge_version, w.tenant_id, w.workflow_id,
            due.attempt_count >= aether.get_max_evaluation_attempts() as is_abandoned
        from aether.evaluators as e
        inner join aether.workflows as w on e.workflow = w.id
        cross join lateral (
            -- Newest first, so that a judge that cannot keep up still scores current traffic.
            select id, attempt_count, due_at from aether.evaluations
            where evaluator = e.id and state = 'pending' and due_at <= now()
            order by due_at desc limit max_items for no key update skip locked
        ) as due
        where not (e.definition -> 'paused')::boolean
        order by row_number() over (partition by e.id order by due.due_at desc), random() limit max_items
    ),
    abandoned as (
        update aether.evaluations as evaluation
        set state = 'failed', lease = null, updated_at = now(), error = 'every attempt was interrupted'
        from due_evaluations as due
        where (evaluation.workflow, evaluation.evaluator, evaluation.id) = (due.workflow, due.evaluator, due.id)
            and is_abandoned
    ),
    leased as (
        update aether.evaluations as evaluation set
            lease = gen_random_uuid(), attempt_count = attempt_count + 1, judge_version = due.judge_version,
            due_at = now() + make_interval(secs => (args -> 'lease_seconds')::float8)
        from due_evaluations as due
        where (evaluation.workflow, evaluation.evaluator, evaluation.id) = (due.workflow, due.evaluator, due.id)
            and not is_abandoned
        returning due.tenant_id, due.workflow_id, due.definition, due.id, evaluation.run_id, evaluation.lease
    )
    select coalesce(jsonb_agg(leased), '[]') into items from leased;
    return jsonb_build_object('items', items, 'has_remaining', has_remaining);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_claim_traces()
  RETURNS json
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    max_bytes constant integer := 4000000;
    max_traces constant integer := 100;
    max_attempts constant integer := 5;
    lease_duration constant interval := interval '1 minute';
    min_retry_delay constant interval := interval '10 seconds';
    trace aether.traces;
    due_traces aether.traces[];
    trace_ids_with_runs text[];
    sdk_run json;
    stored_body json;
    item json;
    items json[] := '{}'::json[];
    claimed_bytes bigint := 0;
begin
    due_traces := array(
        select t from aether.traces as t where error is null and due_at <= now() and leased_until <= now()
        order by due_at limit max_traces for update skip locked
    );
    trace_ids_with_runs := aether.list_trace_ids_with_runs(due_traces);
    foreach trace in array due_traces loop
        exit when claimed_bytes > max_bytes or (claimed_bytes > 0 and trace.attempts > 0);
        sdk_run := null;
        stored_body := null;
        if trace.run_id = any(trace_ids_with_runs) then
            sdk_run := aether.find_sdk_run(trace);
            stored_body := aether.read_run_body(
                aether.find_trace_workflow(trace.tenant_id, trace.run_id), trace.run_id collate "default"
            );
        end if;
        if sdk_run is null and aether.is_sdk_run_expected(trace) then
            update aether.traces set due_at = now() + greatest(min_retry_delay, (now() - received_at) / 10)
            where workflow = trace.workflow and run_id = trace.run_id;
            continue;
        end if;
        update aether.traces set
            attempts = attempts + 1, lease = gen_random_uuid(), leased_until = now() + lease_duration,
            error = case when attempts >= max_attempts then format('not stored after %s attempts', attempts) end
        where workflow = trace.workflow and run_id = trace.run_id
        returning * into trace;
        continue when trace.error is not null;
        item := (
            select json_build_object(
                'home', trace.workflow, 'tenant_id', trace.tenant_id, 'run_id', trace.run_id, 'lease', trace.lease,
                'stored', stored_body, 'sdk_run', sdk_run, 'digests', coalesce(json_agg(digest), '[]'),
                'parts', coalesce(json_agg(body order by arrival), '[]'), 'shared_values', array(
                    select shared_values from aether.trace_values
                    where workflow = trace.workflow and run_id = trace.run_id
                )
            )
            from aether.trace_parts where workflow = trace.workflow and run_id = trace.run_id
        );
        items := items || item; -- in place; with the query as its operand, `||` would copy all items
        claimed_bytes := claimed_bytes + trace.bytes + coalesce(octet_length(stored_body::text), 0)
            + coalesce(octet_length(sdk_run::text), 0);
        exit when trace.attempts > 1;
    end loop;
    return json_build_object('items', items, 'remaining', (
        select count(*) from (
            select from aether.traces where error is null and due_at <= now() and leased_until <= now() limit 100000
        ) as remaining_traces
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_commit_archive_upload (
  args jsonb
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    v_workflow constant bigint := (args -> 'workflow')::bigint;
    v_object_id constant uuid := (args ->> 'id')::uuid;
    frame record;
    stored_run record;
    frame_id bigint;
    used_block_ids bigint[];
    archived_count integer := 0;
begin
    if not aether.release_archive_lease(args) then
        return 0;
    end if;
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    for frame in
        select * from jsonb_to_recordset(args -> 'frames')
            as (run_id text, version text, byte_offset integer, byte_count integer, body_bytes integer, digest uuid)
    loop
        select body, calls, block_ids into stored_run from aether.runs
        where workflow = v_workflow and run_id = frame.run_id and xmin::text = frame.version
        for no key update skip locked;
        continue when not found;
        insert into aether.archive_frames (object_id, byte_offset, byte_count, body_bytes, digest, call_steps)
        values (
            v_object_id, frame.byte_offset, frame.byte_count, frame.body_bytes, frame.digest,
            aether.extract_call_steps(stored_run.body, stored_run.calls)
        )
        returning id into frame_id;
        update aether.runs set
            archive_frame = frame_id, body = aether.build_archived_body(body), marker = null, block_ids = null,
            slice_starts = null, slice_ends = null
        where workflow = v_workflow and run_id = frame.run_id;
        used_block_ids := used_block_ids || stored_run.block_ids;
        archived_count := archived_count + 1;
    end loop;
    perform aether.prune_blocks(v_workflow, used_block_ids);
    update aether.archive_objects set run_count = archived_count, byte_count = (args -> 'byte_count')::bigint
    where id = v_object_id;
    if archived_count > 0 and archived_count = jsonb_array_length(args -> 'frames') then
        delete from aether.archive_erasures where object_id = v_object_id;
    end if;
    update aether.archive_settings set last_error = null, failed_at = null
    where tenant_id = (select tenant_id from aether.workflows where id = v_workflow) and last_error is not null;
    return archived_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_compare (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select coalesce(jsonb_agg(metric_row), '[]') from aether.compare_variants(args) as metric_row;
$function$;

CREATE OR REPLACE FUNCTION aether.api_compare_experiment (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    min_recorded_cases constant integer := 10;
    -- Concurrent cases share a machine, so a task that takes milliseconds varies by far more than the allowance.
    latency_floor_ms constant integer := 250;
    experiment_row constant aether.experiments := aether.get_experiment(args);
    trials aether.compared_trial[] := array(select aether.list_experiment_trials(experiment_row));
    case_count constant integer := (
        select count(*) from aether.experiment_cases
        where workflow = experiment_row.workflow and experiment = experiment_row.id
    );
    baseline_trial_count constant integer := (select count(*) from unnest(trials) where not is_b);
    options constant jsonb := args -> 'options';
    baseline_name text;
begin
    if experiment_row.baseline_experiment is not null then
        select name into baseline_name from aether.experiments
        where workflow = experiment_row.workflow and id = experiment_row.baseline_experiment;
    elsif baseline_trial_count >= least(min_recorded_cases, greatest(case_count, 1) / 2.0) then
        baseline_name := 'the recorded runs';
        -- A replay skips the tools and runs on another machine, so its latency is not comparable.
        if not options -> 'gate_on' ? 'latency_ms' then
            trials := array(select jsonb_populate_record(trial, '{"latency_ms": null}') from unnest(trials) as trial);
        end if;
    else
        trials := array(select trial from unnest(trials) as trial where trial.is_b);
    end if;
    return jsonb_build_object(
        'baseline', baseline_name,
        'pending_count', case_count * experiment_row.trials - (select count(*) from unnest(trials) where is_b),
        'metrics', array(select to_jsonb(aether.compare_trials(experiment_row.workflow, trials, options
            || jsonb_build_object(
                'is_experiment', true, 'has_baseline', baseline_name is not null, 'latency_floor_ms', latency_floor_ms
            )
        )))
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_create_dataset (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.datasets as d (workflow, name, description)
    values (
        aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id'), args ->> 'name', args ->> 'description'
    )
    on conflict (workflow, name) do update set description = coalesce(excluded.description, d.description)
    returning aether.serialize_dataset(d);
$function$;

CREATE OR REPLACE FUNCTION aether.api_create_evaluator (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_evaluators constant integer := 20;
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    evaluator_row aether.evaluators;
begin
    perform from aether.workflows where id = v_workflow for no key update;
    insert into aether.evaluators (workflow, name, definition, updated_by)
    values (v_workflow, args ->> 'name', args -> 'definition', args ->> 'actor')
    on conflict do nothing returning * into evaluator_row;
    if not found then
        perform aether.raise_api_error(
            409, 'already_exists', format('this workflow already has an evaluator %s', args -> 'name')
        );
    elsif (select count(*) from aether.evaluators where workflow = v_workflow) > max_evaluators then
        perform aether.raise_api_error(
            409, 'conflict', format('a workflow can have at most %s evaluators', max_evaluators)
        );
    end if;
    perform aether.reset_evaluator_cursors(evaluator_row);
    perform aether.write_audit_log(args, 'evaluator.create', args -> 'definition');
    return aether.serialize_evaluator(evaluator_row);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_create_experiment (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    baseline_id bigint;
    dataset_id bigint;
    experiment_row aether.experiments;
    is_resumed boolean;
begin
    perform aether.lock_collections(v_workflow);
    if args ->> 'staged_name' is not null then
        perform aether.promote_staged_experiment(args);
    end if;
    if args ->> 'baseline' = args ->> 'name' then
        perform aether.raise_api_error(422, 'invalid_request', 'baseline: an experiment cannot be its own baseline');
    elsif args ->> 'baseline' is not null then
        -- An import can have an experiment before its baseline. That gets a placeholder, which has no trials.
        insert into aether.experiments (workflow, trials, name, metadata, gate_options)
        select v_workflow, 0, args ->> 'baseline', '{}', '{}' where args ->> 'created_at' is not null
        on conflict do nothing;
        select id into baseline_id from aether.experiments where workflow = v_workflow and name = args ->> 'baseline';
        if not found then
            perform aether.raise_api_error(
                404, 'not_found', format('baseline: this workflow has no experiment %s', args -> 'baseline')
            );
        end if;
    end if;
    select * into experiment_row from aether.experiments where workflow = v_workflow and name = args ->> 'name';
    is_resumed := found and experiment_row.trials > 0 and not (args ->> 'restart')::boolean;
    if is_resumed and (
        (experiment_row.dataset, experiment_row.baseline_experiment) is distinct from (args ->> 'dataset', baseline_id)
        or experiment_row.trials > (args ->> 'trials')::integer
    ) then
        perform aether.raise_api_error(409, 'conflict', format(
            'name: experiment %s exists with another dataset or baseline, or more trials; restart it or use a new name',
            args -> 'name'
        ));
    end if;
    insert into aether.experiments as e (
        workflow, baseline_experiment, created_at, trials, name, dataset, created_by, metadata, gate_options
    )
    values (
        v_workflow, baseline_id, coalesce((args ->> 'created_at')::timestamptz, now()), (args ->> 'trials')::integer,
        args ->> 'name', args ->> 'dataset', args ->> 'created_by', args -> 'metadata', args -> 'gate_options'
    )
    on conflict (workflow, name) do update set
        baseline_experiment = excluded.baseline_experiment, dataset = excluded.dataset, trials = excluded.trials,
        metadata = excluded.metadata, gate_options = excluded.gate_options,
        created_at = case when is_resumed then e.created_at else excluded.created_at end,
        created_by = case when is_resumed then e.created_by else excluded.created_by end
    returning * into experiment_row;
    if not is_resumed then
        delete from aether.experiment_cases where workflow = v_workflow and experiment = experiment_row.id;
    end if;
    if args ->> 'dataset' is not null and args ->> 'created_at' is null and not exists (
        select from aether.experiment_cases where workflow = v_workflow and experiment = experiment_row.id
    ) then
        dataset_id := (aether.get_dataset(args || jsonb_build_object('name', args -> 'dataset'))).id;
        insert into aether.experiment_cases (workflow, experiment, version, case_id)
        select v_workflow, experiment_row.id, version, case_id from aether.dataset_cases
        where workflow = v_workflow and dataset = dataset_id order by position;
        perform aether.store_recorded_results(v_workflow, experiment_row.id);
    end if;
    return aether.serialize_experiment(experiment_row);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_create_monitor (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_monitors constant integer := 100;
    monitor aether.monitors := jsonb_populate_record(null::aether.monitors, args -> 'definition');
begin
    monitor.workflow := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    perform aether.require_unique_monitor_name(monitor);
    if (select count(*) from aether.monitors where workflow = monitor.workflow) >= max_monitors then
        perform aether.raise_api_error(
            409, 'conflict', format('this workflow has %s monitors, which is the limit', max_monitors)
        );
    end if;
    insert into aether.monitors (
        workflow, name, metric, operator, threshold, window_seconds, min_count, severity, environment, version, model,
        tool, label, paused
    ) values (
        monitor.workflow, monitor.name, monitor.metric, monitor.operator, monitor.threshold, monitor.window_seconds,
        monitor.min_count, monitor.severity, monitor.environment, monitor.version, monitor.model, monitor.tool,
        monitor.label, monitor.paused
    )
    returning * into monitor;
    return aether.finish_monitor_change(args, 'monitor.create', monitor);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_create_waiver (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    rules constant aether.rule[] := aether.compile_policy(aether.api_policy(args));
    waiver aether.waivers;
begin
    if not exists (select from unnest(rules) as rule_row where aether.is_rule_covered(rule_row, args ->> 'rule', null))
    then
        perform aether.raise_api_error(
            422, 'invalid_request',
            'rule: the policy has no such rule; it has '
            || array_to_string(array(select id from unnest(rules[:30])), ', ')
        );
    elsif (args ->> 'expires_at')::timestamptz <= now() then
        perform aether.raise_api_error(422, 'invalid_request', 'expires_at: must be in the future');
    end if;
    insert into aether.waivers (workflow, rule, reason, expires_at, created_by, rule_digest)
    values (
        v_workflow, args ->> 'rule', args ->> 'reason', (args ->> 'expires_at')::timestamptz, args ->> 'actor',
        (select aether.compute_rule_digest(spec) from unnest(rules) where id = args ->> 'rule' limit 1)
    )
    returning * into waiver;
    perform aether.write_audit_log(args, 'waiver.create', aether.serialize_waiver(waiver));
    return aether.serialize_waiver(waiver);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_create_webhook (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    endpoint aether.webhooks := jsonb_populate_record(null::aether.webhooks, args);
begin
    if not args ? 'message_version' and (select count(distinct kind) from unnest(endpoint.events) as kind) = 6 then
        endpoint.events := null;
    end if;
    insert into aether.webhooks (
        tenant_id, workflow_id, url, format, events, secret, created_by, name, min_severity, environments, headers,
        routing_key
    ) values (
        endpoint.tenant_id, endpoint.workflow_id, endpoint.url, endpoint.format, endpoint.events, endpoint.secret,
        args ->> 'actor', endpoint.name, coalesce(endpoint.min_severity, 'low'), endpoint.environments,
        coalesce(endpoint.headers, '{}'), endpoint.routing_key
    )
    returning * into endpoint;
    perform aether.write_audit_log(args, 'webhook.create', aether.serialize_webhook(endpoint, args));
    return aether.serialize_webhook(endpoint, args);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_dataset (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.serialize_dataset(aether.get_dataset(args));
$function$;

CREATE OR REPLACE FUNCTION aether.api_datasets (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.build_page(array(
        select aether.serialize_dataset(d) from aether.datasets as d
        where workflow = v_workflow and (args ->> 'cursor' is null or name > args ->> 'cursor')
        order by name limit (args ->> 'limit')::integer + 1
    ), args, 'name') || jsonb_build_object('total', (select count(*) from aether.datasets where workflow = v_workflow))
    from aether.find_workflow(args) as v_workflow;
$function$;

CREATE OR REPLACE FUNCTION aether.api_decide_approval (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    decision constant text := args ->> 'state';
    approval aether.approvals;
begin
    select * into approval from aether.approvals
    where workflow = any(aether.list_workflow_keys(args)) and id = (args ->> 'id')::bigint for update;
    if not found then
        perform aether.raise_api_error(404, 'not_found', 'approval_id: no such request');
    elsif approval.expires_at <= now()
        or not (approval.state = 'pending' or (approval.state, decision) = ('approved', 'denied')) then
        perform aether.raise_api_error(
            409, 'conflict', format(
                'approval_id: request %s is already %s', approval.id, aether.serialize_approval(approval) ->> 'state'
            )
        );
    end if;
    update aether.approvals
    set state = decision, decided_at = now(), decided_by = args ->> 'actor', note = args ->> 'note',
        expires_at = now() + (coalesce(max_expires_at, expires_at) - coalesce(decided_at, requested_at)),
        max_expires_at = null
    where workflow = approval.workflow and id = approval.id;
    perform aether.write_audit_log(
        args || aether.serialize_approval(approval),
        case decision when 'approved' then 'approval.approve' else 'approval.deny' end,
        jsonb_build_object(
            'id', approval.id, 'action', approval.action, 'run_id', approval.run_id, 'note', args -> 'note'
        )
    );
    return aether.serialize_approval(approval);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_decision (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    d constant aether.decisions := aether.find_decision(args);
    run_workflow constant bigint := (
        select case when workflow_id = '' then aether.find_run_workflow(tenant_id, d.run_id) else id end
        from aether.workflows where id = d.workflow
    );
    attempt_id constant text := aether.find_attempt_at(run_workflow, d.run_id, d.decided_at);
    run_body constant json := aether.read_run_body(run_workflow, attempt_id);
begin
    return json_build_object(
        'decision', aether.serialize_decision(d),
        'steps', run_body -> 'steps',
        'archived_run', case when aether.is_archive_pointer(run_body) then run_body end,
        'replays', array(
            select aether.serialize_replay(replay) from aether.replays as replay
            where workflow = d.workflow and decision = d.id order by replayed_at desc limit 20
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_decisions (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    fetch_count constant integer := (args -> 'limit')::integer + 1;
    v_run_id constant text := args ->> 'run_id';
    v_name constant text := args ->> 'name';
    v_action constant text := args ->> 'action';
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    before_time constant timestamptz := split_part(args ->> 'cursor', '_', 1)::timestamptz;
    before_id constant bigint := split_part(args ->> 'cursor', '_', 2)::bigint;
begin
    return aether.build_page(array(
        select aether.serialize_decision(d) - 'replay_payload'
            || jsonb_build_object('cursor', concat(to_char(d.decided_at, 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"_'), d.id))
        from (
            select workflow_page.* from aether.select_workflows(args) as w, lateral (
                select workflow, id, decided_at from aether.decisions
                where workflow = w.id and (v_run_id is null or run_id = v_run_id) and (v_name is null or name = v_name)
                    and (v_action is null or chosen_action = v_action) and decided_at >= since and decided_at < until
                    and (before_id is null or (decided_at, id) < (before_time, before_id))
                order by decided_at desc, id desc limit fetch_count
            ) as workflow_page
            order by workflow_page.decided_at desc, workflow_page.id desc limit fetch_count
        ) as page
        inner join aether.decisions as d using (workflow, id)
        order by d.decided_at desc, d.id desc
    ), args, 'cursor');
end $function$;

CREATE OR REPLACE FUNCTION aether.api_delete_case (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    dataset_row constant aether.datasets := aether.get_dataset(args);
begin
    perform aether.lock_collections(dataset_row.workflow);
    delete from aether.dataset_cases
    where workflow = dataset_row.workflow and dataset = dataset_row.id and case_id = args ->> 'case_id';
    if not found then
        perform aether.raise_case_not_found(args);
    end if;
    update aether.datasets set updated_at = now() where workflow = dataset_row.workflow and id = dataset_row.id;
    return '{}'::jsonb;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_delete_dataset (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    dataset_row constant aether.datasets := aether.get_dataset(args);
begin
    perform aether.lock_collections(dataset_row.workflow);
    delete from aether.datasets where workflow = dataset_row.workflow and id = dataset_row.id;
    perform aether.write_audit_log(args, 'dataset.delete', jsonb_build_object('name', args -> 'name'));
    return '{}'::jsonb;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_delete_evaluator (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    evaluator_row constant aether.evaluators := aether.require_evaluator(args);
begin
    delete from aether.evaluators where id = evaluator_row.id;
    delete from aether.evaluator_cursors where workflow = evaluator_row.workflow and evaluator = evaluator_row.id;
    delete from aether.evaluations where workflow = evaluator_row.workflow and evaluator = evaluator_row.id;
    perform aether.write_audit_log(args, 'evaluator.delete', jsonb_build_object('name', evaluator_row.name));
    return '{}'::jsonb;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_delete_experiment (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    experiment_row constant aether.experiments := aether.get_experiment(args);
    dependent_name text;
begin
    perform aether.lock_collections(experiment_row.workflow);
    select name into dependent_name from aether.experiments
    where workflow = experiment_row.workflow and baseline_experiment = experiment_row.id order by id limit 1;
    if found then
        perform aether.raise_api_error(409, 'conflict', format(
            'name: %s is the baseline of experiment %s; delete that first', args -> 'name', to_json(dependent_name)
        ));
    end if;
    delete from aether.experiments where workflow = experiment_row.workflow and id = experiment_row.id;
    perform aether.write_audit_log(args, 'experiment.delete', jsonb_build_object('name', args -> 'name'));
    return '{}'::jsonb;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_delete_feedback (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.require_stored_run(args, true);
begin
    delete from aether.feedback
    where workflow = v_workflow and run_id = args ->> 'run_id' and author = args ->> 'author';
    return '{}'::jsonb;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_delete_monitor (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    monitor aether.monitors := aether.get_monitor(args);
begin
    perform aether.write_audit_log(
        args, 'monitor.delete', jsonb_build_object('monitor_id', monitor.id, 'name', monitor.name)
    );
    with deleted as (delete from aether.monitors where id = monitor.id returning alert)
    select alert into monitor.alert from deleted;
    perform aether.resolve_alert(monitor.workflow, monitor.alert);
    return aether.serialize_monitor(monitor);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_delete_score_direction (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
begin
    delete from aether.score_directions where workflow = v_workflow and name = args ->> 'name';
    if found then
        perform aether.write_audit_log(args, 'score_direction.reset', jsonb_build_object('name', args -> 'name'));
    end if;
    return aether.serialize_score_direction(v_workflow, args ->> 'name', array[]::text[]);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_delete_webhook (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    serialized constant jsonb := aether.serialize_webhook(aether.get_accessible_webhook(args), args);
begin
    delete from aether.webhooks where id = (serialized -> 'id')::bigint;
    perform aether.write_audit_log(args || serialized, 'webhook.delete', serialized);
    return serialized;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_deliveries (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    endpoint constant aether.webhooks := aether.get_accessible_webhook(args);
begin
    return aether.build_page(array(
        select to_jsonb(d) - 'workflow' - 'alert_ids' || jsonb_build_object('workflow_id', w.workflow_id)
        from aether.deliveries as d left join aether.workflows as w on w.id = d.workflow
        where d.webhook = endpoint.id and (args ->> 'cursor' is null or d.id < (args ->> 'cursor')::bigint)
        order by d.id desc limit (args -> 'limit')::integer + 1
    ), args);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_dry_run (
  batch text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    dry_run constant jsonb := aether.parse_batch_records(batch) -> 0;
    dry_run_id constant text := dry_run ->> 'run_id';
    v_workflow constant bigint := aether.find_workflow(dry_run);
    replaced aether.assessments;
    assessment jsonb;
begin
    replaced := aether.replace_stored_run(
        v_workflow,
        aether.find_attempt(v_workflow, dry_run ->> 'sent_run_id', (dry_run ->> 'started_at')::timestamptz), dry_run_id
    );
    assessment := aether.api_observe(batch);
    if replaced.position is not null and assessment -> 'assessed' = 'true'
        and replaced.baseline = (select baseline from aether.runs where workflow = v_workflow and run_id = dry_run_id)
    then
        assessment := assessment || aether.detect_signals_at_position(replaced, dry_run_id);
    end if;
    raise sqlstate 'AEDRY';
exception when sqlstate 'AEDRY' then
    return assessment;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_evaluations (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    evaluator_row constant aether.evaluators := aether.require_evaluator(args);
    state_filter constant text := args ->> 'state';
    time_range constant tstzrange := aether.get_time_range(args);
begin
    return aether.build_page(array(
        select to_jsonb(evaluation) - array['workflow', 'evaluator', 'lease', 'due_at', 'judge_version']
            || jsonb_build_object('feedback', aether.serialize_feedback_scores(workflow, run_id))
        from aether.evaluations as evaluation
        where workflow = evaluator_row.workflow and evaluator = evaluator_row.id and id = any(array(
            select id from aether.evaluations
            where workflow = evaluator_row.workflow and evaluator = evaluator_row.id
                and state = coalesce(state_filter, state) and updated_at <@ time_range
                and id < coalesce((args ->> 'cursor')::bigint, 9223372036854775807)
            order by id desc limit (args -> 'limit')::integer + 1
        ))
        order by id desc
    ), args);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_evaluator (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.serialize_evaluator(aether.require_evaluator(args));
$function$;

CREATE OR REPLACE FUNCTION aether.api_evaluator_definition (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select (aether.require_evaluator(args)).definition;
$function$;

CREATE OR REPLACE FUNCTION aether.api_evaluators (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_object('next', null, 'items', array(
        select aether.serialize_evaluator(evaluator_row, aether.get_time_range(args))
        from aether.evaluators as evaluator_row
        where workflow = (select aether.find_workflow(args)) order by name
    ));
$function$;

CREATE OR REPLACE FUNCTION aether.api_experiment (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.serialize_experiment(aether.get_experiment(args));
$function$;

CREATE OR REPLACE FUNCTION aether.api_experiments (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with matching as (
        select e.id, e as experiment_row from aether.experiments as e
        where workflow = (select aether.find_workflow(args))
            and created_at <@ (select aether.get_time_range(args))
            and (args ->> 'dataset' is null or dataset = args ->> 'dataset')
    ),
    page as (
        select *, row_number() over (order by id desc) as n from matching
        where args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint
    )
    select jsonb_build_object(
        'items', array(
            select aether.serialize_experiment(experiment_row) from page where n <= page_size order by n
        ),
        'next', (select id::text from page where n = page_size and exists (select from page where n > page_size)),
        'total', (select count(*) from matching)
    )
    from cast(args ->> 'limit' as integer) as page_size;
$function$;

CREATE OR REPLACE FUNCTION aether.api_export (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_records constant integer := 500;
    max_collection_records constant integer := 50; -- these are built before the page's size is known
    max_page_bytes constant integer := 3000000;
    cursor_key constant jsonb := coalesce(args ->> 'cursor', '[0]')::jsonb;
    workflow_row aether.workflows;
    record_cursor refcursor;
    item record;
    items json[] := array[]::json[];
    page_bytes bigint := 0;
    last_key jsonb;
begin
    select * into workflow_row from aether.workflows
    where tenant_id = args ->> 'tenant_id' and workflow_id = coalesce(args ->> 'workflow_id', workflow_id)
        and id >= (cursor_key -> 0)::bigint
    order by id limit 1;
    if not found then
        return json_build_object('items', items, 'next', null);
    elsif args ->> 'list' = 'runs' then
        open record_cursor for
        select jsonb_build_array(run_id) as key, aether.read_run_body(workflow, run_id) as body from aether.runs
        where workflow = workflow_row.id and run_id > coalesce(cursor_key ->> 1, '') order by run_id limit max_records;
    elsif args ->> 'list' = 'scores' then
        open record_cursor for
        select jsonb_build_array(run_id, name) as key, json_strip_nulls(json_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
            'run_id', aether.get_run_id(run_id),
            'run_started_at', aether.get_attempt_start(workflow, run_id),
            'name', name, 'value', coalesce(to_json(label), to_json(value)), 'scored_at', scored_at, 'comment', comment
        )) as body
        from aether.scores
        where workflow = workflow_row.id
            and (run_id, name) > (coalesce(cursor_key ->> 1, ''), coalesce(cursor_key ->> 2, ''))
        order by run_id, name limit max_records;
    elsif args ->> 'list' = 'feedback' then
        open record_cursor for select * from aether.export_feedback(workflow_row, cursor_key, max_records);
    elsif args ->> 'list' = 'approvals' then
        open record_cursor for
        select * from aether.export_approvals(workflow_row, (cursor_key ->> 1)::bigint, max_records);
    elsif args ->> 'list' = 'waived_rules' then
        open record_cursor for
        select * from aether.export_waived_rules(workflow_row, (cursor_key ->> 1)::bigint, max_records);
    elsif args ->> 'list' = 'replays' then
        open record_cursor for select * from aether.export_replays(workflow_row, cursor_key, max_records);
    elsif args ->> 'list' ~ '^(dataset|experiment)' then
        open record_cursor for
        select * from aether.export_collections(workflow_row, args ->> 'list', cursor_key, max_collection_records);
    else
        open record_cursor for
        select jsonb_build_array(id) as key, (
            jsonb_build_object('timestamp', extract(epoch from decided_at)) || body
            || jsonb_build_object('tenant_id', tenant_id)
        )::json as body
        from aether.decisions
        where workflow = workflow_row.id and id > coalesce((cursor_key ->> 1)::bigint, 0) order by id limit max_records;
    end if;
    loop
        fetch record_cursor into item;
        exit when not found;
        page_bytes := page_bytes + case args ->> 'list'
            when 'runs' then aether.measure_resolved_body(item.body) else octet_length(item.body::text)
        end;
        exit when page_bytes > max_page_bytes and last_key is not null;
        items := items || item.body;
        last_key := item.key;
    end loop;
    close record_cursor;
    return json_build_object(
        'items', items,
        'next', coalesce(jsonb_build_array(workflow_row.id) || last_key, jsonb_build_array(workflow_row.id + 1))::text
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_facts (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    query constant tsquery := (
        select string_agg(array_to_tsvector(array[lexeme])::text || ':*', ' & ')::tsquery
        from unnest(aether.tokenize_search_text(args ->> 'query'))
    );
begin
    return aether.build_page(array(
        select aether.serialize_fact(fact_row::public.aether_facts)
        from (
            select fact_row.* from aether.select_facts(args) as fact_row
            inner join aether.dimensions as dimension_rule using (dimension)
            where (not dimension_rule.is_digest or args -> 'dimensions' <> 'null') and (
                args ->> 'cursor' is null or (first_seen, fact_id)
                < (split_part(args ->> 'cursor', ' ', 1)::timestamptz, split_part(args ->> 'cursor', ' ', 2)::bigint)
            )
            -- Sorted before the text match, so that matching stops when the page is full.
            order by first_seen desc, fact_id desc offset 0
        ) as fact_row
        where args ->> 'query' = ''
            or query @@ aether.tokenize_search_text(dimension || ' ' || aether.describe_fact(dimension, subject, value))
        limit (args -> 'limit')::integer + 1
    ), args, 'cursor') || jsonb_build_object('counted_in_range', aether.is_counted_in_range(args));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_fail_archive_task (
  args jsonb
)
  RETURNS boolean
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    if not aether.release_archive_lease(args) then
        return false;
    end if;
    update aether.archive_objects
    set error = args ->> 'error', failed_at = now(), leased_until = now() + interval '30 seconds'
    where id = (args ->> 'id')::uuid;
    update aether.archive_settings set last_error = args ->> 'error', failed_at = now()
    where tenant_id = (select tenant_id from aether.workflows where id = (args -> 'workflow')::bigint)
        and (select byte_count = 0 from aether.archive_objects where id = (args ->> 'id')::uuid);
    return true;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_feedback (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.require_stored_run(args, false);
begin
    return jsonb_build_object('next', null, 'items', array(
        select aether.serialize_feedback(entry) from aether.feedback as entry
        where workflow = v_workflow and run_id = args ->> 'run_id' order by scored_at desc, author
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_find_archivable_runs (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    candidate record;
    batch json;
begin
    for candidate in
        select w.id, w.tenant_id, w.workflow_id, cutoff
        from aether.archive_settings as s inner join aether.workflows as w using (tenant_id),
            aether.compute_retention_cutoff(s.days) as cutoff, lateral (
                select from aether.runs
                where workflow = w.id and archive_frame is null and started_at < cutoff order by started_at limit 1
            ) as due_run
        order by random()
    loop
        select json_build_object(
            'workflow', candidate.id, 'tenant_id', candidate.tenant_id, 'workflow_id', candidate.workflow_id,
            'day', min(day), 'runs', json_agg(json_build_object('run_id', run_id, 'version', version))
        ) into batch
        from aether.list_archivable_runs(candidate.id, candidate.cutoff, args ->> 'location') having count(*) > 0;
        exit when batch is not null;
    end loop;
    return batch;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_finish_archive_erasure (
  args jsonb
)
  RETURNS boolean
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_object_id constant uuid := (args ->> 'id')::uuid;
begin
    if not aether.release_archive_lease(args) then
        return false;
    end if;
    delete from aether.archive_erasures
    where object_id = v_object_id and id = any(aether.to_text_array(args -> 'erasure_ids')::bigint[]);
    update aether.archive_objects set run_count = (args -> 'run_count')::integer, location = args ->> 'location'
    where id = v_object_id;
    delete from aether.archive_objects where id = v_object_id and run_count = 0;
    return true;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_finish_delivery (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.deliveries set
        log = log || jsonb_build_array(args -> 'outcome' || jsonb_build_object('at', now())),
        state = case
            when (args #> '{outcome,delivered}')::boolean then 'delivered'
            when attempts >= 30 or kind = 'test' then 'failed'
            when args #> '{outcome,status}' = '400'
                and (select format from aether.webhooks where id = deliveries.webhook) = 'pagerduty' then 'failed'
            else state
        end
    where id = (args -> 'id')::bigint
    returning to_jsonb(state);
$function$;

CREATE OR REPLACE FUNCTION aether.api_finish_evaluation (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    first_backoff constant interval := interval '30 seconds';
    v_workflow constant bigint := aether.find_workflow(args);
    outcome constant text := args ->> 'outcome';
    evaluator_row aether.evaluators;
    evaluation aether.evaluations;
begin
    -- With this lock, the run is neither deleted nor superseded by a retry until its score is stored.
    perform from aether.baselines where workflow = v_workflow order by id for share;
    select * into evaluator_row from aether.evaluators
    where workflow = v_workflow and name = args ->> 'name' for no key update;
    update aether.evaluations set
        state = case
            when outcome in ('scored', 'failed') then outcome
            when outcome = 'over_budget' then 'skipped'
            when attempt_count < aether.get_max_evaluation_attempts() then 'pending'
            else 'failed'
        end,
        due_at = now() + first_backoff * 4 ^ (attempt_count - 1), lease = null, updated_at = now(),
        value = nullif(args -> 'value', 'null'), reason = args ->> 'reason', error = args ->> 'error'
    where workflow = v_workflow and evaluator = evaluator_row.id and id = (args -> 'id')::bigint
        and lease = (args ->> 'lease')::uuid
    returning * into evaluation;
    if not found then
        return '{}'::jsonb;
    elsif not exists (select from aether.runs where workflow = v_workflow and run_id = evaluation.run_id) then
        delete from aether.evaluations where workflow = v_workflow and run_id = evaluation.run_id;
    elsif outcome = 'scored' then
        perform aether.api_store_scores(jsonb_build_array(jsonb_build_object(
            'tenant_id', args -> 'tenant_id', 'workflow_id', args -> 'workflow_id', 'run_id', evaluation.run_id,
            'name', evaluator_row.name, 'comment', evaluation.reason,
            case jsonb_typeof(evaluation.value) when 'string' then 'label' else 'value' end,
            case jsonb_typeof(evaluation.value)
                when 'boolean' then to_jsonb(evaluation.value::boolean::integer) else evaluation.value
            end
        )));
    elsif outcome = 'over_budget' then
        -- A backlog would use up the next day's budget on old runs, so it is skipped too.
        update aether.evaluators set exhausted_on = current_date where id = evaluator_row.id;
        update aether.evaluations set state = 'skipped', error = null, updated_at = now()
        where evaluator = evaluator_row.id and state = 'pending' and lease is null;
    end if;
    return '{}'::jsonb;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_gate_options (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select (aether.get_experiment(args)).gate_options;
$function$;

CREATE OR REPLACE FUNCTION aether.api_graph (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    node_dimension constant text := args ->> 'of';
    max_edges constant integer := (args -> 'limit')::integer;
    baseline_row aether.baselines;
begin
    select * into baseline_row from aether.baselines
    where workflow = (select aether.find_workflow(args)) and environment = coalesce(args ->> 'environment', environment)
    order by assessed_runs desc, id limit 1;
    return (
        with graph_facts as materialized (
            select dimension, subject, value, run_count, jsonb_build_object(
                'run_count', run_count, 'first_seen', first_seen, 'last_seen', last_seen, 'valid_until', valid_until,
                'state', state, 'first_run_id', first_run_id
            ) as attributes
            from aether.select_facts(args || jsonb_build_object(
                'environment', baseline_row.environment,
                'dimensions', array[node_dimension, node_dimension || '_transition']
            ))
            where baseline_row.id is not null
        ),
        edges as (
            select * from graph_facts where dimension <> node_dimension order by run_count desc, subject, value
            limit max_edges
        ),
        endpoints as (
            select
                id, sum(run_count) as edge_run_count,
                min(attributes ->> 'first_seen') as first_seen, max(attributes ->> 'last_seen') as last_seen
            from edges, unnest(array[subject, value]) as id group by id
        )
        select jsonb_build_object(
            'environment', coalesce(baseline_row.environment, args ->> 'environment'), 'of', node_dimension,
            'runs', coalesce(baseline_row.assessed_runs, 0), 'counted_in_range', aether.is_counted_in_range(args),
            'truncated', (select count(*) > max_edges from graph_facts where dimension <> node_dimension),
            'edges', array(
                select attributes || jsonb_build_object('source', subject, 'target', value) from edges
                order by run_count desc, subject, value
            ),
            -- (start) and (end) have no facts, so their attributes are derived from their edges.
            'nodes', array(
                select jsonb_build_object('id', id) || coalesce(attributes, jsonb_build_object(
                    'run_count', edge_run_count, 'first_seen', first_seen, 'last_seen', last_seen, 'valid_until', null,
                    'state', 'established', 'first_run_id', null
                ))
                from endpoints left join graph_facts on dimension = node_dimension and value = id
                order by coalesce(run_count, edge_run_count) desc, id
            )
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_health()
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_queued_count constant integer := 100000;
    queued_count integer;
    first_enqueued_at timestamptz;
begin
    select count(*), min(enqueued_at) into queued_count, first_enqueued_at
    from (select enqueued_at from aether.assessment_queue limit max_queued_count) as capped_queue;
    return jsonb_build_object(
        'schema_version', (select max(version) from supabase_migrations.schema_migrations),
        'jobs', jsonb_build_object(
            'seconds_since_run', (
                select round(extract(epoch from now() - max(last_run_at))) from aether.jobs
                where last_run_at > '2000-01-01Z'
            ),
            'failing', array(select name from aether.jobs where last_error is not null order by name),
            'waiting_runs', queued_count
        ),
        'is_read_only', current_setting('transaction_read_only')::boolean,
        'disk_error', aether.probe_disk(),
        'seconds_waited', jsonb_build_object(
            'runs', round(extract(epoch from now() - first_enqueued_at)),
            'webhooks', (
                select round(extract(epoch from now() - min(next_attempt_at))) from aether.deliveries as delivery
                where state = 'pending' and next_attempt_at <= now() and not aether.is_delivery_blocked(delivery)
            ),
            'traces', (
                select round(extract(epoch from now() - due_at)) from aether.traces
                where error is null and due_at <= now() order by due_at limit 1
            )
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_history (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    page_size constant integer := (args -> 'limit')::integer;
    v_workflow constant bigint := aether.find_workflow(args);
    run_ids constant text[] := aether.find_scored_runs(v_workflow, args, page_size + 1);
begin
    return json_build_object(
        'items', (
            select coalesce(json_agg(item order by started_at desc, attempt_id desc), '[]') from (
                select
                    aether.get_run_id(r.run_id) as run_id, r.run_id as attempt_id,
                    r.started_at, r.environment, r.status, r.agent_name, r.workflow_version, r.session_id,
                    r.user_id, r.tags, r.step_count, r.latency_ms, r.input_tokens, r.output_tokens, r.cost_usd,
                    r.incomplete, r.simulated, a.position is not null as assessed, a.risk_score, a.severity,
                    coalesce(a.signal_kinds, '{}') as signal_kinds, a.guardrail_verdict, a.guardrail_stopped,
                    t.input_preview, t.output_preview, null as snippet,
                    aether.serialize_scores(r.workflow, r.run_id) as scores
                from unnest(run_ids[:page_size]) as matched (id)
                cross join lateral (
                    select * from aether.runs where workflow = v_workflow and run_id = matched.id offset 0
                ) as r
                left join lateral (
                    select * from aether.assessments where workflow = r.workflow and run_id = r.run_id offset 0
                ) as a on true
                left join lateral (
                    select * from aether.run_texts where workflow = r.workflow and run_id = r.run_id offset 0
                ) as t on true
            ) as item
        ),
        'next', case
            when cardinality(run_ids) > page_size then aether.build_run_cursor(v_workflow, run_ids[page_size])
        end
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_history_totals (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_runs constant integer := 10000;
    v_workflow constant bigint := aether.find_workflow(args);
    run_ids constant text[] := aether.find_scored_runs(v_workflow, args, max_runs + 1);
begin
    return (
        select to_json(totals) from (
            select
                count(*) as runs, cardinality(run_ids) > max_runs as capped,
                count(*) filter (where status = 'success') as successes,
                count(*) filter (where severity in ('medium', 'high', 'critical')) as flagged,
                count(*) filter (where guardrail_verdict <> 'pass') as violating,
                count(*) filter (where guardrail_verdict <> 'pass' and guardrail_stopped) as stopped,
                percentile_cont(0.5) within group (order by latency_ms) as median_latency_ms,
                percentile_cont(0.95) within group (order by latency_ms) as p95_latency_ms,
                sum(coalesce(cost_usd, aether.sum_priced_calls(model_usage))) as cost_usd,
                count(cost_usd) as priced_runs,
                coalesce(sum(aether.count_unpriced_calls(model_usage)) filter (where cost_usd is null), 0)
                    as unpriced_calls
            from unnest(run_ids[:max_runs]) as matched (id)
            cross join lateral (
                select * from aether.runs where workflow = v_workflow and run_id = matched.id offset 0
            ) as r
            left join lateral (
                select severity, guardrail_verdict, guardrail_stopped from aether.assessments
                where workflow = r.workflow and run_id = r.run_id offset 0
            ) as a on true
        ) as totals
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_import_approvals (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    item jsonb;
    approval aether.approvals;
    rejections jsonb := '[]'::jsonb;
begin
    for item in select jsonb_array_elements(batch) loop
        approval := jsonb_populate_record(null::aether.approvals, item);
        if exists (
            select from unnest(array[approval.run_id, approval.outcome_run_id]) as run_id
            where aether.is_tombstoned(
                item ->> 'tenant_id', item ->> 'workflow_id', run_id, approval.user_id, approval.requested_at
            )
        ) then
            rejections := rejections
                || aether.build_rejection((item -> 'index')::integer, 'record_deleted', aether.get_tombstone_message());
            continue;
        end if;
        approval.workflow := aether.ensure_workflow(item ->> 'tenant_id', item ->> 'workflow_id');
        insert into aether.approvals (
            workflow, imported_id, requested_at, expires_at, decided_at, used_at, notified_at, policy_version, state,
            run_id, outcome_run_id, environment, user_id, action, digest, arguments, used_arguments, decided_by, note,
            reason
        )
        select
            approval.workflow, approval.id, approval.requested_at,
            case
                when approval.state in ('pending', 'approved') then least(approval.expires_at, now())
                else approval.expires_at
            end,
            approval.decided_at, approval.used_at, approval.notified_at, approval.policy_version, approval.state,
            aether.register_imported_attempt(
                approval.workflow, approval.run_id, (item ->> 'run_started_at')::timestamptz
            ),
            aether.register_imported_attempt(
                approval.workflow, approval.outcome_run_id, (item ->> 'outcome_run_started_at')::timestamptz
            ),
            approval.environment, approval.user_id, approval.action, '', approval.arguments, approval.used_arguments,
            approval.decided_by, approval.note, approval.reason
        -- The deployment that exported the approval still has the original.
        where not exists (
            select from aether.approvals
            where workflow = approval.workflow and id = approval.id and requested_at = approval.requested_at
                and imported_id is null
        )
        on conflict do nothing;
        if found then
            perform aether.write_audit_log(
                item, 'approval.import',
                jsonb_build_object('action', approval.action, 'run_id', approval.run_id, 'state', approval.state)
            );
        else
            rejections := rejections || aether.build_rejection((item -> 'index')::integer, null, null);
        end if;
    end loop;
    return rejections;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_import_feedback (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    fields jsonb;
    v_workflow bigint;
    attempt_id text;
    rejections jsonb := '[]'::jsonb;
begin
    for fields in select jsonb_array_elements(batch) loop
        v_workflow := aether.find_workflow(fields);
        perform from aether.baselines where workflow = v_workflow order by id for share;
        attempt_id := aether.find_attempt(v_workflow, fields ->> 'run_id', (fields ->> 'run_started_at')::timestamptz);
        if exists (select from aether.runs where workflow = v_workflow and run_id = attempt_id) then
            perform aether.store_feedback(v_workflow, attempt_id, fields, (fields ->> 'scored_at')::timestamptz);
        else
            rejections := rejections || jsonb_build_object(
                'index', fields -> 'index', 'code', 'not_found',
                'reason', 'run_id: the run of this feedback is not stored'
            );
        end if;
    end loop;
    perform aether.write_audit_log(scope, 'feedback.import', jsonb_build_object('records', count(*)))
    from jsonb_to_recordset(batch) as imported (index integer, tenant_id text, workflow_id text, actor text),
        lateral (select to_jsonb(imported) - 'index') as audit (scope)
    where not rejections @> jsonb_build_array(jsonb_build_object('index', index))
    group by scope;
    return rejections;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_incidents (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    fetch_limit constant integer := (args ->> 'limit')::integer + 1;
begin
    return aether.build_page(array(
        select (
            select to_jsonb(view_row) || aether.serialize_checked_run(w.id, run_id)
            from public.aether_incidents as view_row
            where (view_row.tenant_id, view_row.workflow_id, view_row.id) = (w.tenant_id, w.workflow_id, page_rows.id)
        )
        from (
            select i.* from unnest(aether.list_workflow_keys(args)) as matching_workflow, lateral (
                select workflow, id from aether.incidents
                where workflow = matching_workflow and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
                    and created_at <@ (select aether.get_time_range(args))
                    and (args ->> 'verdict' is null or verdict = args ->> 'verdict')
                    and (args ->> 'run_id' is null or run_id = any(array(
                        select args ->> 'run_id'
                        union select attempt_id from aether.list_attempts(matching_workflow, args ->> 'run_id')
                    )))
                order by id desc limit fetch_limit
            ) as i
            order by id desc limit fetch_limit
        ) as page_rows
        inner join aether.workflows as w on page_rows.workflow = w.id
        order by page_rows.id desc
    ), args);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_matching_values (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_values constant integer := 12;
    max_bytes_per_run constant integer := 4000000 / greatest(jsonb_array_length(args -> 'run_ids'), 1);
    v_workflow constant bigint := aether.find_workflow(args);
    patterns constant text[] := array(select '%' || jsonb_array_elements_text(args -> 'words') || '%');
begin
    return to_json(array(
        select to_json(array(
            select value from (
                select value, sum(octet_length(value)) over (rows unbounded preceding) as total_bytes
                from unnest((
                    select shared_values from aether.run_contents where workflow = v_workflow and run_id = id
                )) as value
                where lower(value collate "C") like any(patterns) limit max_values
            ) as matching
            where total_bytes <= max_bytes_per_run
        ))
        from unnest(aether.to_text_array(args -> 'run_ids')) as id
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_metrics (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_queued_count constant integer := 100000;
    max_score_series constant integer := 200;
    score_window_start constant timestamptz := date_bin('1 minute', now(), 'epoch') - interval '59 minutes';
begin
    return to_jsonb(array(
        select jsonb_build_object(
            'tenant_id', w.tenant_id, 'workflow_id', w.workflow_id,
            'counters', array(select to_jsonb(c) from aether.counters as c where workflow = w.id order by environment),
            'scores', array(
                select jsonb_build_object(
                    'name', name, 'environment', environment, 'label', label, 'count', sum(score_count),
                    'mean', case when label is null then (sum(total) / sum(score_count))::float8 end
                )
                from aether.list_counted_score_names(w.id) as score_name, lateral (
                    select * from aether.score_rollups
                    where workflow = w.id and name = score_name and minute >= score_window_start offset 0
                ) as recent
                group by name, environment, label order by sum(score_count) desc, name, environment, label
                limit max_score_series
            ),
            'alerts', array(
                select jsonb_build_object('type', type, 'severity', severity, 'count', count(*))
                from aether.alerts where workflow = w.id and closed_at is null group by type, severity
            ),
            'queued_runs', queue.run_count, 'queue_lag_seconds', coalesce(queue.lag_seconds, 0)
        )
        from aether.select_workflows(args) as w, lateral (
            select count(*), extract(epoch from now() - min(enqueued_at)) from (
                select enqueued_at from aether.assessment_queue where workflow = w.id limit max_queued_count
            ) as capped_queue
        ) as queue (run_count, lag_seconds)
        where w.workflow_id <> '' order by w.tenant_id, w.workflow_id
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_monitor (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.serialize_monitor(aether.get_monitor(args));
$function$;

CREATE OR REPLACE FUNCTION aether.api_monitors (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.build_page(array(
        select aether.serialize_monitor(monitor) from aether.monitors as monitor
        where workflow = aether.find_workflow(args) and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_open_runs (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with unfinished_runs as materialized (
        select w.tenant_id, w.workflow_id, open_run.*
        from aether.select_workflows(args) as w inner join aether.open_runs as open_run on w.id = open_run.workflow
        where not aether.has_finished(open_run)
    )

    select aether.build_ranking_page(array(
        select to_jsonb(unfinished_runs) - 'workflow' from unfinished_runs order by started_at desc, workflow, run_id
        offset aether.get_page_offset(args) limit (args -> 'limit')::integer
    ), args, (select count(*) from unfinished_runs));
$function$;

CREATE OR REPLACE FUNCTION aether.api_opportunity_costs (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  SET enable_nestloop TO 'off'
  AS $function$
declare
    workflow_keys constant bigint[] := array(select id from aether.select_workflows(args));
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    time_zone constant text := aether.get_period_zone(args, 'day');
    max_local_days constant integer := 14; -- before the latest day, outside UTC
begin
    return (
        with period_totals as materialized (
            select * from aether.list_range_decision_totals(workflow_keys, since, until)
        ),
        choices as materialized (
            select
                workflow, name, chosen_action, sum(decisions) as decisions, sum(priced_decisions) as priced_decisions,
                sum(chosen_cost) filter (where priced_decisions > 0) as chosen_cost,
                sum(left_on_table) filter (where priced_decisions > 0) as left_on_table
            from period_totals group by 1, 2, 3
        ),
        top_choices as (
            select * from choices order by left_on_table desc nulls last, decisions desc, 1, 2, 3
            offset aether.get_page_offset(args) limit (args -> 'limit')::integer
        ),
        -- Only the returned choices need daily totals.
        top_choice_totals as materialized (
            select * from period_totals
            where (workflow, name, chosen_action) in (select workflow, name, chosen_action from top_choices)
        ),
        best_alternatives as (
            select distinct on (1, 2, 3) workflow, name, chosen_action, cheapest_alternative
            from top_choice_totals where left_on_table > 0 group by 1, 2, 3, 4
            order by 1, 2, 3, sum(left_on_table) desc, 4
        ),
        series_start as materialized (
            select case time_zone when 'UTC' then '-infinity' else max(day) - max_local_days end as first_day
            from top_choice_totals
        ),
        local_totals as (
            select * from top_choice_totals
            union all
            select correction.* from (
                select distinct workflow, day from top_choice_totals
                where time_zone <> 'UTC' and day + 1 >= (select first_day from series_start)
            ) as utc_days,
                aether.list_day_corrections(utc_days.workflow, utc_days.day, since, until, time_zone) as correction
        ),
        daily_series as (
            select workflow, name, chosen_action, jsonb_agg(day_totals order by day) as days
            from (
                select workflow, name, chosen_action, day, jsonb_build_object(
                    'day', day, 'decisions', sum(decisions),
                    'left_on_table', case when sum(priced_decisions) > 0 then sum(left_on_table) end
                ) as day_totals
                from local_totals where day >= (select first_day from series_start)
                group by 1, 2, 3, 4 having sum(decisions) > 0
            ) as choice_days
            group by 1, 2, 3
        )
        select aether.build_ranking_page(array(
            select (to_jsonb(item) - 'workflow') || jsonb_build_object('days', coalesce(days, '[]')) from (
                select * from top_choices
                inner join (
                    select id as workflow, tenant_id, nullif(workflow_id, '') as workflow_id from aether.workflows
                ) as workflow_names using (workflow)
                left join daily_series using (workflow, name, chosen_action)
                left join best_alternatives using (workflow, name, chosen_action)
            ) as item
            order by left_on_table desc nulls last, decisions desc, workflow, name, chosen_action
        ), args, (select count(*) from choices))
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_policy_rules (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select jsonb_build_object('items', coalesce(jsonb_agg(
        jsonb_build_object('rule', rule_row.id, 'kind', rule_row.kind) || case
            when rule_row.rule_type in ('condition', 'source', 'limit') then jsonb_build_object(
                'settings',
                rule_row.spec - '{pattern,compiled_path}'::text[] || jsonb_build_object('action', rule_row.target)
            )
            when rule_row.spec ? 'learns' then jsonb_build_object(
                'warming_up', not rule_row.spec ? 'armed', 'learned', aether.get_learned_names(rule_row)
            )
            else '{}'
        end
    ), '[]'), 'next', null)
    from unnest(aether.get_effective_policies(aether.find_workflow(args), null, null)) as compiled_policy,
        unnest(compiled_policy.rules) as rule_row;
$function$;

CREATE OR REPLACE FUNCTION aether.api_postpone_trace (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.traces
    set attempts = attempts - 1, lease = null,
        leased_until = now() + make_interval(secs => (args -> 'delay_seconds')::integer)
    where workflow = (args -> 'home')::bigint and run_id = args ->> 'run_id' and lease = (args ->> 'lease')::uuid;
    select '{}'::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.api_preview_monitor (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    monitor constant aether.monitors := jsonb_populate_record(
        null::aether.monitors, args -> 'definition' || jsonb_build_object('workflow', aether.find_workflow(args))
    );
    recovery_period constant interval := aether.get_recovery_period(monitor);
    max_points constant integer := 168;
    range_end constant timestamptz := least((args ->> 'until')::timestamptz, now());
    range_start constant timestamptz := greatest((args ->> 'since')::timestamptz, now() - interval '336 hours');
    period constant interval := greatest(aether.get_monitor_window(monitor), make_interval(
        mins => ceil(extract(epoch from range_end - range_start) / 60 / max_points)::integer
    ));
    -- A range that ends now includes the current minute's window, which is incomplete.
    last_end constant timestamptz := date_bin('1 minute', range_end, 'epoch')
        + case when range_end = now() then interval '1 minute' else interval '0' end;
    first_end timestamptz := date_bin('1 minute', range_start, 'epoch') + interval '1 minute';
begin
    if aether.is_shortfall_monitor(monitor) then
        -- The time before a workflow's first run is no outage.
        first_end := greatest(first_end, aether.get_monitor_window(monitor) + (
            select date_bin('1 minute', min(started_at), 'epoch') from aether.runs where workflow = monitor.workflow
        ));
    end if;
    return (
        with windows as materialized (
            select *, measure * case monitor.operator when '>' then 1 else -1 end as badness
            from aether.list_monitor_windows(monitor, first_end, last_end)
            where window_end <= range_end or not aether.is_shortfall_monitor(monitor)
        ),
        breaches as (
            select window_end, window_end - lag(window_end) over (order by window_end) as gap
            from windows where is_breached
        ),
        firings as (
            select least(min(window_end), range_end) as fired_at,
                case
                    when max(window_end) + recovery_period <= range_end then max(window_end) + recovery_period
                end as resolved_at
            from (
                select window_end, count(*) filter (where gap > recovery_period) over (order by window_end) as episode
                from breaches
            ) as numbered_breaches
            group by episode
        ),
        points as (
            select least(window_end, range_end) as at,
                aether.compute_window_value(monitor, window_end, measure) as value
            from (
                select distinct on (date_bin(period, window_end, 'epoch')) window_end, measure from windows
                where measure is not null and sample_count >= monitor.min_count
                order by date_bin(period, window_end, 'epoch'), badness desc, sample_count desc, window_end
            ) as worst_windows
        )
        select jsonb_build_object(
            'since', least(first_end, range_end), 'until', range_end,
            'firings', array(select to_jsonb(firings) from firings order by fired_at desc),
            'points', array(select to_jsonb(points) from points order by at)
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_preview_retention (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_object(
        'cutoff', cutoff, 'run_count', expired.run_count,
        'is_count_capped', expired.run_count = (args ->> 'max_runs')::integer,
        -- The job's next run, or else when the oldest run expires. Null if there is no run.
        'first_deletion_at', case
            when expired.run_count > 0 then greatest(now(), job.last_run_at + job.run_interval)
            else date_trunc('hour', oldest.started_at) + make_interval(days => days, hours => 1)
        end
    )
    from cast(args ->> 'days' as integer) as days, aether.compute_retention_cutoff(days) as cutoff,
        aether.jobs as job, lateral (
            select count(*) from (
                select from aether.workflows as w inner join aether.runs as r on r.workflow = w.id
                where w.tenant_id = args ->> 'tenant_id' and r.started_at < cutoff
                limit (args ->> 'max_runs')::integer
            ) as expired_runs
        ) as expired (run_count), lateral (
            select min((select min(started_at) from aether.runs where workflow = w.id))
            from aether.workflows as w where w.tenant_id = args ->> 'tenant_id'
        ) as oldest (started_at)
    where job.name = 'apply_retention';
$function$;

CREATE OR REPLACE FUNCTION aether.api_put_feedback (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.store_feedback(aether.require_stored_run(args, true), args ->> 'run_id', args, null::timestamptz);
$function$;

CREATE OR REPLACE FUNCTION aether.api_put_policy (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    backfill_batch_size constant integer := 500;
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    rules constant aether.rule[] := aether.compile_and_validate_policy(args -> 'policy');
    policy_row aether.policies;
    old_rules aether.rule[];
    new_limits aether.rule[];
    recent_run_ids text[];
begin
    perform aether.acquire_advisory_lock(v_workflow, 'learning');
    policy_row := aether.get_current_policy(v_workflow);
    if policy_row.document = args -> 'policy' then
        return aether.serialize_policy(policy_row);
    elsif (args ->> 'expected_version')::integer <> coalesce(policy_row.version, 0) then
        perform aether.raise_api_error(
            409, 'conflict', concat(
                'expected_version: the current version is ', coalesce(policy_row.version, 0),
                ', stored by ' || policy_row.created_by
            )
        );
    end if;
    old_rules := aether.compile_policy(policy_row.document);
    insert into aether.policies (workflow, version, document, created_by)
    values (v_workflow, coalesce(policy_row.version, 0) + 1, args -> 'policy', args ->> 'actor')
    returning * into policy_row;

    -- An allowlist that only inline policies trained is controlled by the agent, so it is retrained.
    delete from aether.learned_allowlists where workflow = v_workflow and dimension in (
        select target from unnest(rules) where spec ? 'learns'
        except select target from unnest(old_rules) where spec ? 'learns'
    );
    perform aether.initialize_allowlists(v_workflow, policy_row.document, rules, '{}');

    -- Backfill each new period limit with the calls already made in its period.
    new_limits := array(
        select rule_row from (select unnest(rules)) as compiled (rule_row)
        where (rule_row).spec ? 'period_seconds' and (rule_row).id not in (select id from unnest(old_rules))
    );
    recent_run_ids := array(
        select run_id from aether.runs
        where workflow = v_workflow and started_at > now() - (
            select make_interval(secs => max((spec -> 'period_seconds')::integer)) from unnest(new_limits)
        ) and exists (select from aether.assessments as a where a.workflow = v_workflow and a.run_id = runs.run_id)
        order by started_at desc limit 20000
    );
    for i in 1..cardinality(recent_run_ids) by backfill_batch_size loop
        perform aether.record_limit_usage(
            v_workflow, new_limits, aether.load_subjects(v_workflow, recent_run_ids[i:i + backfill_batch_size - 1]),
            null
        );
    end loop;

    perform aether.write_audit_log(
        args, 'policy.put', jsonb_build_object('version', policy_row.version, 'mode', policy_row.document -> 'mode')
    );
    return aether.serialize_policy(policy_row);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_put_score_direction (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
begin
    insert into aether.score_directions (workflow, name, direction, good_labels, bad_labels)
    values (
        v_workflow, args ->> 'name', args ->> 'direction',
        array(select lower(trim(jsonb_array_elements_text(args -> 'good_labels')))),
        array(select lower(trim(jsonb_array_elements_text(args -> 'bad_labels'))))
    )
    on conflict (workflow, name) do update
    set direction = excluded.direction, good_labels = excluded.good_labels, bad_labels = excluded.bad_labels;
    perform aether.write_audit_log(args, 'score_direction.set', args - array['tenant_id', 'workflow_id', 'actor']);
    return aether.serialize_score_direction(v_workflow, args ->> 'name', array[]::text[]);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_replace_monitor (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    monitor aether.monitors;
begin
    perform from aether.monitors where id = (select id from aether.get_monitor(args)) for update;
    monitor := aether.get_monitor(args);
    if not to_jsonb(monitor) @> ((args -> 'definition') - 'name') then
        perform aether.resolve_alert(monitor.workflow, monitor.alert);
        monitor := jsonb_populate_record(
            monitor, '{"evaluated_at": null, "value": null, "sample_count": null, "breached_at": null, "alert": null}'
        );
    end if;
    monitor := jsonb_populate_record(monitor, args -> 'definition');
    perform aether.require_unique_monitor_name(monitor);
    update aether.monitors set
        name = monitor.name, metric = monitor.metric, operator = monitor.operator, threshold = monitor.threshold,
        window_seconds = monitor.window_seconds, min_count = monitor.min_count, severity = monitor.severity,
        environment = monitor.environment, version = monitor.version, model = monitor.model, tool = monitor.tool,
        label = monitor.label, paused = monitor.paused, evaluated_at = monitor.evaluated_at, value = monitor.value,
        sample_count = monitor.sample_count, breached_at = monitor.breached_at, alert = monitor.alert
    where id = monitor.id;
    return aether.finish_monitor_change(args, 'monitor.update', monitor);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_replays (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    d constant aether.decisions := aether.find_decision(args);
begin
    return (
        with matching_replays as materialized (
            select replay_id, replayed_at from aether.replays
            where workflow = d.workflow and decision = d.id
                and (args ->> 'index' is null or body -> 'index' = args -> 'index')
        )
        select aether.build_ranking_page(array(
            select aether.serialize_replay(replay)
            from (
                select replay_id from matching_replays order by replayed_at desc, replay_id
                offset aether.get_page_offset(args) limit (args -> 'limit')::integer
            ) as page
            inner join aether.replays as replay using (replay_id)
            where workflow = d.workflow and decision = d.id order by replayed_at desc, replay_id
        ), args, count(*))
        from matching_replays
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_request_deletion (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_tenant_id constant text := args ->> 'tenant_id';
    v_user_id constant text := args ->> 'user_id';
    deletion_id bigint;
begin
    insert into aether.tombstones
    values (aether.compute_tombstone_digest(variadic array_remove(array[v_tenant_id, v_user_id], null)), now())
    on conflict (digest) do update set cutoff = excluded.cutoff;
    insert into aether.deletions (tenant_id, user_id) values (v_tenant_id, v_user_id) returning id into deletion_id;
    if v_user_id is null then
        update aether.keys set revoked_at = coalesce(revoked_at, now()) where tenant_id = v_tenant_id;
        with deleted_workflows as (delete from aether.workflows where tenant_id = v_tenant_id returning id)
        update aether.deletions set workflows = array(select id from deleted_workflows) where id = deletion_id;
        delete from aether.webhooks where tenant_id = v_tenant_id;
        delete from aether.members where tenant_id = v_tenant_id;
        delete from aether.retention where tenant_id = v_tenant_id;
        delete from aether.archive_settings where tenant_id = v_tenant_id;
        delete from aether.audit_log where tenant_id = v_tenant_id;
    end if;
    -- The audit log must not contain the deleted user_id.
    perform aether.write_audit_log(args, case when v_user_id is null then 'tenant.delete' else 'user.delete' end);
    return to_jsonb(deletion_id);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_reserve_model_cost (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    retained_days constant integer := 30;
    v_workflow constant bigint := aether.find_workflow(args);
    v_account constant text := args ->> 'account';
    amount constant numeric := (args -> 'amount_usd')::numeric;
    budget constant numeric := (args -> 'budget_usd')::numeric;
    spending aether.model_spending;
begin
    if v_workflow is null then
        perform aether.raise_api_error(
            404, 'not_found', format('workflow_id: there is no workflow %s', args -> 'workflow_id')
        );
    end if;
    insert into aether.model_spending values (v_workflow, v_account, current_date) on conflict do nothing;
    if found then
        delete from aether.model_spending where workflow = v_workflow and day < current_date - retained_days;
    end if;
    select * into spending from aether.model_spending
    where workflow = v_workflow and account = v_account and day = current_date for no key update;
    if spending.spent_usd + spending.reserved_usd + amount > budget then
        return jsonb_build_object('day', null, 'is_exhausted', spending.spent_usd + amount > budget);
    end if;
    update aether.model_spending set reserved_usd = reserved_usd + amount
    where workflow = v_workflow and account = v_account and day = current_date;
    return jsonb_build_object('day', current_date, 'is_exhausted', false);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_restore_archived_body (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.archive_frames set restored_body = (args ->> 'body')::json, restored_at = now()
    where id = (args -> 'id')::bigint;
    select '{}'::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.api_results (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_page_bytes constant integer := 3000000;
    experiment_row constant aether.experiments := aether.get_experiment(args);
    cursor_key constant jsonb := coalesce(args ->> 'cursor', '["", 0]')::jsonb;
    result aether.experiment_results;
    items json[] := array[]::json[];
    page_bytes bigint := 0;
    last_key text;
begin
    for result in
        select * from aether.experiment_results
        where workflow = experiment_row.workflow and experiment = experiment_row.id and not is_recorded
            and (case_id, trial) > (cursor_key ->> 0, (cursor_key ->> 1)::integer)
        order by case_id, trial limit (args ->> 'limit')::integer + 1
    loop
        if cardinality(items) = (args ->> 'limit')::integer or page_bytes > max_page_bytes then
            return json_build_object('items', items, 'next', last_key);
        end if;
        items := array_append(items, aether.serialize_result(result, false));
        page_bytes := page_bytes + octet_length(items[cardinality(items)]::text);
        last_key := jsonb_build_array(result.case_id, result.trial)::text;
    end loop;
    return json_build_object('items', items, 'next', null);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_retry_evaluations (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_runs constant integer := 1000;
    evaluator_row constant aether.evaluators := aether.require_evaluator(args);
    queued_count integer;
begin
    update aether.evaluations set state = 'pending', attempt_count = 0, due_at = now(), error = null, updated_at = now()
    where workflow = evaluator_row.workflow and evaluator = evaluator_row.id and state in ('failed', 'skipped')
        and id = any(array(
            select id from aether.evaluations
            where workflow = evaluator_row.workflow and evaluator = evaluator_row.id and state in ('failed', 'skipped')
            order by id desc limit max_runs
        ));
    get diagnostics queued_count = row_count;
    perform aether.write_audit_log(args, 'evaluator.retry', jsonb_build_object('name', evaluator_row.name));
    return jsonb_build_object('queued', queued_count);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_revoke_waiver (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    waiver aether.waivers;
    covered_rules aether.rule[];
begin
    update aether.waivers set expires_at = now(), revoked_by = args ->> 'actor'
    where workflow = aether.find_workflow(args) and id = (args ->> 'id')::bigint and expires_at > now()
    returning * into waiver;
    if not found then
        perform aether.raise_api_error(404, 'not_found', 'waiver_id: no active waiver has this id');
    end if;
    perform aether.write_audit_log(args, 'waiver.revoke', aether.serialize_waiver(waiver));
    covered_rules := array(
        select rule_row
        from unnest(aether.compile_policy((aether.get_current_policy(waiver.workflow)).document)) as rule_row
        where aether.is_rule_covered(rule_row, waiver.rule, waiver.rule_digest)
    );
    return aether.serialize_waiver(waiver) || (
        with remaining as materialized (
            select other as other_waiver, rule_row.id as rule_id
            from aether.waivers as other, unnest(covered_rules) as rule_row
            -- The transaction of a concurrent revocation may have a later now().
            where other.workflow = waiver.workflow and other.expires_at > now() and other.revoked_by is null
                and aether.is_rule_covered(rule_row, other.rule, other.rule_digest)
        )
        select jsonb_build_object(
            'restored_rules', array(select id from unnest(covered_rules) except select rule_id from remaining),
            'remaining_waivers', array(
                select aether.serialize_waiver(other_waiver) from remaining
                group by other_waiver order by (other_waiver).expires_at desc
            )
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_run (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    stored_run aether.runs;
begin
    select * into stored_run from aether.runs
    where workflow = aether.find_workflow(args) and run_id = args ->> 'run_id';
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('run_id: this workflow has no run %s', args -> 'run_id')
        );
    end if;
    return json_build_object(
        'run', case
            when args ->> 'payloads' = 'false' and stored_run.archive_frame is null then stored_run.body
            else aether.read_run_body(stored_run.workflow, stored_run.run_id)
        end,
        'attempt_id', stored_run.run_id,
        'attempts', aether.serialize_attempts(stored_run.workflow, aether.get_run_id(stored_run.run_id)),
        'assessment', aether.get_assessment(stored_run.workflow, stored_run.run_id),
        'decisions', aether.list_run_decisions(stored_run.workflow, stored_run.run_id),
        'scores', aether.serialize_scores(stored_run.workflow, stored_run.run_id),
        'score_comments', (
            select coalesce(json_object_agg(name, comment), '{}') from public.aether_scores
            where workflow_key = stored_run.workflow and run_id = stored_run.run_id and comment is not null
        ),
        'measures', json_build_object(
            'step_count', stored_run.step_count, 'latency_ms', stored_run.latency_ms,
            'payload_bytes', stored_run.payload_bytes, 'input_tokens', stored_run.input_tokens,
            'output_tokens', stored_run.output_tokens, 'cost_usd', stored_run.cost_usd,
            'step_costs', stored_run.step_costs, 'model_usage', coalesce(stored_run.model_usage, '[]')
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_run_contents (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_bytes constant integer := 4000000;
    v_workflow constant bigint := aether.find_workflow(args);
    contents text[] := array[]::text[];
    total_bytes bigint := 0;
    id text;
begin
    foreach id in array aether.to_text_array(args -> 'run_ids') loop
        contents := contents || coalesce(aether.read_run_content(v_workflow, id)::text, 'null');
        total_bytes := total_bytes + octet_length(contents[cardinality(contents)]);
        exit when total_bytes > max_bytes;
    end loop;
    return ('[' || array_to_string(contents, ',') || ']')::json;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_score_directions (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with score_labels (name, label) as (
        select s.name, s.label
        from (
            select workflow, run_id from aether.runs where workflow = (select aether.find_workflow(args))
            order by started_at desc limit 1000
        ) as r, lateral (
            select name, label from public.aether_scores where workflow_key = r.workflow and run_id = r.run_id offset 0
        ) as s
        union
        select name, null from aether.score_directions where workflow = (select aether.find_workflow(args))
    )
    select jsonb_build_object('next', null, 'items', array(
        select aether.serialize_score_direction(aether.find_workflow(args), name, array_remove(array_agg(label), null))
        from score_labels group by name order by name
    ));
$function$;

CREATE OR REPLACE FUNCTION aether.api_score_timelines (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    time_zone constant text := aether.get_period_zone(args, args ->> 'grain');
    -- The minutes that the range cuts are read from the scores themselves.
    split_minutes constant timestamptz[] := array(
        select date_trunc('minute', bound) from unnest(array[since, until]) as bound
        where bound <> date_trunc('minute', bound)
    );
begin
    return aether.build_page(array(
        select jsonb_build_object('name', score_name, 'points', points)
        from aether.list_counted_score_names(v_workflow) as score_name, lateral (
            select jsonb_agg(point order by period, label) as points from (
                select date_trunc(args ->> 'grain', minute, time_zone) as period, label, sum(score_count) as count,
                    case when label is null then (sum(total) / sum(score_count))::float8 end as mean
                from (
                    select minute, label, environment, score_count, total from aether.score_rollups
                    where workflow = v_workflow and name = score_name and minute >= since and minute < until
                        and minute <> all(split_minutes)
                    union all
                    select minute, label, environment, 1, aether.clamp_score(value) from aether.counted_scores
                    where workflow = v_workflow and name = score_name and minute = any(split_minutes)
                        and coalesce(given_at, minute) >= since and coalesce(given_at, minute) < until
                ) as range_totals
                where environment = coalesce(args ->> 'environment', environment)
                    and score_name > coalesce(args ->> 'cursor', '')
                group by 1, 2
            ) as point
        ) as timeline
        where points is not null limit (args -> 'limit')::integer + 1
    ), args, 'name');
end $function$;

CREATE OR REPLACE FUNCTION aether.api_session_attempts (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    v_session_id constant text := args ->> 'session_id';
begin
    if not exists (select from aether.runs where workflow = v_workflow and session_id = v_session_id) then
        perform aether.raise_api_error(
            404, 'not_found', format('session_id: this workflow has no session %s', args -> 'session_id')
        );
    end if;
    return to_json(array(
        select run_id from aether.runs
        where workflow = v_workflow and session_id = v_session_id
            and started_at >= coalesce((args ->> 'since')::timestamptz, '-infinity')
            and started_at < coalesce((args ->> 'until')::timestamptz, 'infinity')
        order by started_at, run_id
        limit (args ->> 'limit')::integer
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_set_archive (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    delete from aether.archive_settings where tenant_id = args ->> 'tenant_id' and args ->> 'days' is null;
    insert into aether.archive_settings (tenant_id, days)
    select args ->> 'tenant_id', (args ->> 'days')::integer where args ->> 'days' is not null
    on conflict (tenant_id) do update set days = excluded.days;
    select aether.write_audit_log(args, 'archive.set', jsonb_build_object('days', args -> 'days'));
    select aether.api_archive_status(args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_settle_model_cost (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.model_spending set
        reserved_usd = reserved_usd - (args -> 'amount_usd')::numeric,
        spent_usd = spent_usd + (args -> 'cost_usd')::numeric
    where workflow = (select aether.find_workflow(args)) and account = args ->> 'account'
        and day = (args ->> 'day')::date;
    select '{}'::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.api_similar_facts (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    min_similarity constant float8 := 0.25;
    query_vector constant real[] := array(select jsonb_array_elements(args -> 'vector')::real);
begin
    return to_jsonb(array(
        with similarities as materialized (
            select fact, (select sum(x::float8 * y) from unnest(vector, query_vector) as pair (x, y)) as similarity
            from aether.select_embeddable_facts(args - 'vector') where cardinality(vector) = cardinality(query_vector)
        )
        select aether.serialize_fact(fact) || jsonb_build_object('similarity', round(similarity::numeric, 3))
        from similarities
        where similarity >= (
            select greatest(
                min_similarity, (max(similarity) + percentile_cont(0.5) within group (order by similarity)) / 2
            )
            from similarities
        )
        order by similarity desc, (fact).fact_id limit (args -> 'limit')::integer
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_fact_embeddings (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.fact_embeddings
    select
        workflow, baseline, group_key, key, args ->> 'model',
        array(select jsonb_array_elements(args -> 'vectors' -> int8xor(key, baseline)::text)::real)
    from aether.facts
    where workflow = (select aether.find_workflow(args))
        and int8xor(key, baseline) = any(array(select jsonb_object_keys(args -> 'vectors')::bigint))
    order by baseline, group_key, key for key share skip locked
    on conflict (workflow, baseline, group_key, key) do update set model = excluded.model, vector = excluded.vector;
    select '{}'::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.api_store_run_texts (
  batch jsonb
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    item record;
begin
    for item in
        select * from jsonb_to_recordset(batch)
            as (workflow bigint, run_id text, version text, text_index jsonb, terms text[])
    loop
        perform from aether.runs where workflow = item.workflow and run_id = item.run_id for no key update skip locked;
        -- A row can outlive its run while a tenant is being deleted.
        continue when not found
            and exists (select from aether.runs where workflow = item.workflow and run_id = item.run_id);
        perform from aether.run_texts
        where workflow = item.workflow and run_id = item.run_id and xmin::text = item.version
        for no key update skip locked;
        continue when not found;
        update aether.run_texts set (input_preview, output_preview, user_message_count, turn_count, segment_ids) = (
            select t.input_preview, t.output_preview, t.user_message_count, t.turn_count,
                aether.store_segments(item.workflow, item.text_index -> 'segments')
            from jsonb_populate_record(null::aether.run_texts, item.text_index) as t
        )
        where workflow = item.workflow and run_id = item.run_id;
        update aether.runs set terms = terms || array_to_tsvector(item.terms)
        where workflow = item.workflow and run_id = item.run_id and not tsvector_to_array(terms) @> item.terms;
    end loop;
    return (select count(*) from (select from aether.run_texts where segment_ids is null limit 100000) as unindexed);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_trace_parts (
  batch text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    max_spans constant integer := 10000;
    max_bytes constant integer := 32000000;
    -- A trace with a longer idle timeout is still waiting for its root span.
    max_rooted_idle_timeout constant interval := interval '10 seconds';
    rejections jsonb;
    traces_without_root aether.traces[];
begin
    with incoming as materialized (
        select submitted.*, value_bytes,
            coalesce(t.span_count, 0) + sum(submitted.span_count) over preceding_parts <= max_spans
            and coalesce(t.bytes, 0) + sum(submitted.bytes + value_bytes) over preceding_parts <= max_bytes
                as is_within_limits
        from aether.read_trace_parts(batch) as submitted
        cross join coalesce(octet_length(submitted.shared_values::text), 0) as value_bytes
        left join lateral (
            select span_count, bytes from aether.traces
            where workflow = staging_workflow and run_id = submitted.run_id offset 0
        ) as t on true
        where not exists (
            select from aether.trace_parts
            where workflow = staging_workflow and run_id = submitted.run_id and digest = submitted.digest offset 0
        )
        window preceding_parts as (partition by submitted.tenant_id, submitted.run_id order by submitted.index)
    ),
    inserted_parts as (
        insert into aether.trace_parts (workflow, run_id, digest, span_count, bytes, body)
        select staging_workflow, run_id, digest, span_count, bytes, body from incoming where is_within_limits
        order by tenant_id, run_id, digest
        on conflict do nothing
        returning workflow as staging_workflow, run_id, digest
    ),
    inserted_values as (
        insert into aether.trace_values (workflow, run_id, bytes, digests, shared_values)
        select staging_workflow, run_id, value_bytes, value_digests, shared_values
        from inserted_parts inner join incoming using (staging_workflow, run_id, digest)
        where value_digests is not null
    ),
    upserted_traces as (
        insert into aether.traces as t (workflow, tenant_id, run_id, idle_timeout, due_at, span_count, bytes)
        select staging_workflow, tenant_id, run_id, min(quiet), now() + min(quiet), sum(span_count),
            sum(bytes + value_bytes)
        from inserted_parts inner join incoming using (staging_workflow, run_id, digest)
        group by 1, 2, 3 order by 2, 3
        on conflict (workflow, run_id) do update set
            idle_timeout = least(t.idle_timeout, excluded.idle_timeout),
            due_at = now() + least(t.idle_timeout, excluded.idle_timeout),
            span_count = t.span_count + excluded.span_count,
            bytes = t.bytes + excluded.bytes
        returning t
    )
    select
        array(select t from upserted_traces where (t).idle_timeout > max_rooted_idle_timeout),
        (
            select jsonb_agg(aether.build_rejection(index, 'payload_too_large', format(
                'trace %s: more than %s spans or %s bytes', run_id, max_spans, max_bytes
            )))
            from incoming where not is_within_limits
        )
    into traces_without_root, rejections;

    -- Late spans have no root span to wait for. A separate statement, so that its snapshot includes a run that has just
    -- been committed.
    update aether.traces as t set idle_timeout = '0', due_at = now()
    from unnest(traces_without_root) as late_trace
    where t.workflow = late_trace.workflow and t.run_id = late_trace.run_id
        and aether.find_trace_workflow(late_trace.tenant_id, late_trace.run_id) is not null;
    return coalesce(rejections, '[]'::jsonb);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_traces (
  batch text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    records jsonb := aether.parse_batch_records(batch);
    bodies text[] := aether.parse_batch_bodies(batch);
    submitted_traces constant aether.assembled_trace[] := array(
        -- In the operation's JSON, the staging workflow has the key `home`.
        select (index, home, tenant_id, coalesce(trace_id, run_id), lease, change, digests)::aether.assembled_trace
        from jsonb_to_recordset(records) as (
            index integer, home bigint, tenant_id text, run_id text, trace_id text, lease uuid, change text,
            digests uuid[]
        )
    );
    leased_traces aether.assembled_trace[] := array(
        select candidate from unnest(submitted_traces) as candidate, lateral (
            select from aether.traces
            where workflow = candidate.staging_workflow and run_id = candidate.run_id and lease = candidate.lease
            for update
        ) as locked_trace
    );
    indexes constant integer[] := array(select index from unnest(submitted_traces));
    record_number integer;
    new_run_numbers integer[];
    trace aether.assembled_trace;
    rejections jsonb := '[]'::jsonb;
begin
    for trace in select * from unnest(leased_traces) where change in ('extended', 'joined') loop
        record_number := array_position(indexes, trace.index);
        begin
            if trace.change = 'extended' then
                perform aether.extend_run(
                    aether.find_trace_workflow(trace.tenant_id, trace.run_id), records -> (record_number - 1),
                    bodies[record_number]
                );
            elsif not aether.join_trace(trace, records -> (record_number - 1), bodies[record_number]) then
                -- The spans stay staged, and are joined to the run as it is now.
                update aether.traces set attempts = 0, lease = null, leased_until = '-infinity'
                where workflow = trace.staging_workflow and run_id = trace.run_id;
                leased_traces := array_remove(leased_traces, trace);
            end if;
        exception
            -- Transient database errors are not caused by the trace, so it is retried.
            when transaction_rollback or insufficient_resources or lock_not_available or system_error then
                raise;
            when others then
                rejections := rejections || aether.build_rejection(trace.index, 'invalid_request', sqlerrm);
        end;
    end loop;
    new_run_numbers := array(select array_position(indexes, index) from unnest(leased_traces) where change = 'new');
    if cardinality(new_run_numbers) < cardinality(indexes) then
        select coalesce(jsonb_agg(records -> (run_number - 1)), '[]'), array_agg(bodies[run_number])
        into records, bodies from unnest(new_run_numbers) as run_number;
    end if;
    rejections := rejections || aether.store_runs(records, bodies);

    leased_traces := array(
        select candidate from unnest(leased_traces) as candidate where candidate.index not in (
            select index from jsonb_to_recordset(rejections) as rejection (index integer, reason text)
            where reason is not null
        )
    );
    foreach trace in array leased_traces loop
        delete from aether.trace_parts
        where workflow = trace.staging_workflow and run_id = trace.run_id and digest = any(trace.digests);
        delete from aether.traces
        where workflow = trace.staging_workflow and run_id = trace.run_id and not exists (
            select from aether.trace_parts where workflow = trace.staging_workflow and run_id = trace.run_id
        );
        continue when found;
        -- Spans that arrived during assembly are now late spans.
        update aether.traces set
            span_count = remaining_parts.span_count, idle_timeout = '0', due_at = now(),
            attempts = 0, lease = null, leased_until = '-infinity', bytes = remaining_parts.bytes + (
                select coalesce(sum(bytes), 0) from aether.trace_values
                where workflow = trace.staging_workflow and run_id = trace.run_id
            )
        from (
            select sum(span_count) as span_count, sum(bytes) as bytes from aether.trace_parts
            where workflow = trace.staging_workflow and run_id = trace.run_id
        ) as remaining_parts
        where workflow = trace.staging_workflow and run_id = trace.run_id;
    end loop;
    return rejections;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_suggest_policy (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    min_runs constant integer := 5;
    max_runs constant integer := 2000;
    v_workflow constant bigint := aether.find_workflow(args);
    subjects constant aether.subject[] := aether.load_subjects(v_workflow, aether.select_clean_run_ids(
        v_workflow, args ->> 'environment', coalesce((args ->> 'until')::timestamptz, 'infinity'), max_runs, true
    ));
begin
    if cardinality(subjects) < min_runs then
        perform aether.raise_api_error(
            409, 'conflict', format(
                'a suggestion needs %s stable runs, and there are %s', min_runs, cardinality(subjects)
            )
        );
    end if;
    return jsonb_strip_nulls(aether.suggest_lists(subjects) || aether.suggest_call_rules(subjects)
        || aether.suggest_source_rules(v_workflow, subjects) || (
        select jsonb_build_object(
            'mode', 'warn', 'description', format('Suggested from %s stable runs.', count(*)),
            'max_step_count', nullif(2 * max(step_count), 0),
            'max_latency_ms', case
                when count(latency_ms) = count(*) then greatest(aether.compute_suggested_maximum(max(latency_ms)), 1000)
            end,
            'max_tokens', case
                when count(tokens) = count(*) then nullif(aether.compute_suggested_maximum(max(tokens)), 0)
            end,
            'max_cost_usd', case
                when count(cost_usd) = count(*) then nullif(aether.compute_suggested_maximum(max(cost_usd)), 0)
            end
        )
        from unnest(subjects)
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_test_webhook (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    delivery_id bigint;
    claimed jsonb;
begin
    insert into aether.deliveries (workflow, webhook, kind, events, next_attempt_at)
    select 0, id, 'test', jsonb_build_array(jsonb_build_object(
        'summary', 'Aether can reach this webhook.', 'run_id', null, 'detail', '{"severity": "info"}'::jsonb,
        'occurred_at', now()
    )), now()
    from aether.get_accessible_webhook(args)
    returning id into delivery_id;
    claimed := aether.api_claim_deliveries(args || jsonb_build_object('id', delivery_id)) #> '{items,0}';
    if claimed is null then
        perform aether.raise_api_error(409, 'conflict', 'webhook_id: redeploy the function to use this webhook');
    end if;
    return claimed;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_timeline (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    max_periods constant integer := 1000;
    max_days_at_hourly_grain constant integer := 7;
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    v_grain constant text := coalesce(args ->> 'grain', (
        select case when count(distinct period) > max_days_at_hourly_grain then 'day' else 'hour' end
        from aether.rollups
        where workflow = v_workflow and grain = 'day' and period >= since and period < until
    ));
    time_zone constant text := aether.get_period_zone(args, v_grain);
begin
    return jsonb_build_object('grain', v_grain, 'items', array(
        select to_jsonb(period_totals) from (
            select
                date_trunc(v_grain, period, time_zone) as period, sum(runs) as runs, sum(successes) as successes,
                sum(failures) as failures, sum(flagged) as flagged, sum(warned) as warned, sum(blocked) as blocked,
                sum(stopped) as stopped, sum(steps)::float8 / sum(runs) as mean_steps,
                sum(latency_ms) / nullif(sum(runs_with_latency), 0) as mean_latency_ms,
                sum(tokens)::float8 / nullif(sum(runs_with_tokens), 0) as mean_tokens,
                sum(cost_usd) / nullif(sum(priced_runs), 0) as mean_cost_usd
            from aether.list_range_rollups(v_workflow, since, until, v_grain, time_zone)
            where runs > 0 and (args ->> 'environment' is null or environment = args ->> 'environment')
            group by 1 order by 1 desc limit max_periods
        ) as period_totals order by period
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_trial_runs (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    max_runs constant integer := (args -> 'limit')::integer;
begin
    return to_jsonb(array(
        with candidates as (
            (
                select run_id, started_at, true as has_feedback
                from aether.feedback inner join aether.runs using (workflow, run_id)
                where workflow = v_workflow and environment = coalesce(args ->> 'environment', environment)
                group by run_id, started_at order by max(scored_at) desc limit max_runs
            )
            union all
            (
                select run_id, started_at, false from aether.runs
                where workflow = v_workflow and environment = coalesce(args ->> 'environment', environment)
                order by started_at desc limit max_runs
            )
        )
        select jsonb_build_object('run_id', run_id, 'feedback', aether.serialize_feedback_scores(v_workflow, run_id))
        from candidates group by run_id order by bool_or(has_feedback) desc, max(started_at) desc limit max_runs
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_unembedded_facts (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select coalesce(jsonb_agg(jsonb_build_object(
        'fact_id', (fact).fact_id::text, 'text', aether.describe_fact((fact).dimension, (fact).subject, (fact).value)
    )), '[]')
    from aether.select_embeddable_facts(args) where vector is null;
$function$;

CREATE OR REPLACE FUNCTION aether.api_unindexed_runs()
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_runs constant integer := 100;
    max_bytes constant integer := 4000000;
    pending record;
    items json[] := array[]::json[];
    total_bytes bigint := 0;
begin
    for pending in
        select workflow, run_id, xmin::text as version from aether.run_texts where segment_ids is null
        order by started_at desc limit max_runs
    loop
        items := items || json_build_object(
            'workflow', pending.workflow, 'run_id', pending.run_id, 'version', pending.version,
            'content', aether.read_run_content(pending.workflow, pending.run_id)
        );
        total_bytes := total_bytes + octet_length(items[cardinality(items)]::text);
        exit when total_bytes > max_bytes;
    end loop;
    return to_json(items);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_update_evaluator (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    sampling_keys constant text[] := array['sample_rate', 'environment', 'daily_budget_usd', 'paused'];
    previous constant aether.evaluators := aether.require_evaluator(args);
    evaluator_row aether.evaluators;
begin
    update aether.evaluators set
        judge_version = judge_version + (definition - sampling_keys <> (args -> 'definition') - sampling_keys)::integer,
        definition = args -> 'definition', exhausted_on = null, updated_by = args ->> 'actor', updated_at = now()
    where id = previous.id returning * into evaluator_row;
    if not found then -- deleted concurrently
        perform aether.require_evaluator(args);
    end if;
    if (previous.definition -> 'paused')::boolean then
        perform aether.reset_evaluator_cursors(evaluator_row);
    end if;
    perform aether.write_audit_log(args, 'evaluator.update', args -> 'definition');
    return aether.serialize_evaluator(evaluator_row);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_usage (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.build_usage_report(aether.find_workflow(args), args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_variants (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with recent_runs as (
        select terms, facts, started_at from aether.runs where workflow = (select aether.find_workflow(args))
        order by started_at desc limit 5000
    ),
    prompts as (
        select fact, started_at from recent_runs, unnest(facts) as fact where fact ^@ E'prompt\t' and fact !~ '\t$'
    ),
    run_terms (term, started_at) as (
        select term, started_at from recent_runs, unnest(tsvector_to_array(terms)) as term where not term ^@ 'prompt='
        union all
        select 'prompt=' || case
            when (select count(distinct split_part(fact, E'\t', 2)) > 1 from prompts)
                then aether.format_prompt_fact(fact)
            else split_part(fact, E'\t', 3)
        end collate "default", started_at
        from prompts
    ),
    variant_counts as (
        select split_part(term, '=', 1) as by, substring(term from '=(.*)') as value, count(*) as runs,
            min(started_at) as first_seen, max(started_at) as last_seen
        from run_terms
        group by term
        having split_part(term, '=', 1) in ('version', 'model', 'prompt', 'environment', 'tag')
        order by 3 desc, term limit 500
    )
    select jsonb_build_object('items', coalesce(jsonb_agg(variant_counts order by first_seen, value), '[]'))
    from variant_counts;
$function$;

CREATE OR REPLACE FUNCTION aether.api_webhook (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.serialize_webhook(endpoint, args) || jsonb_build_object(
        'delivery_count', (select count(*) from aether.deliveries where webhook = endpoint.id)
    )
    from aether.get_accessible_webhook(args) as endpoint;
$function$;

CREATE OR REPLACE FUNCTION aether.api_webhooks (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.build_page(array(
        select aether.serialize_webhook(endpoint, args) from aether.webhooks as endpoint
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_workflow_sessions (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    page_size constant integer := (args -> 'limit')::integer;
    v_workflow constant bigint := aether.find_workflow(args);
begin
    return (
        with sessions as materialized (
            select * from aether.find_sessions(v_workflow, args, page_size + 1) with ordinality
        )
        select json_build_object(
            'items', (
                select coalesce(json_agg(aether.serialize_session(v_workflow, id) order by ordinality), '[]')
                from sessions where ordinality <= page_size
            ),
            'next', (
                select (to_json(matched_at) #>> '{}') || ' ' || id from sessions
                where ordinality = page_size and (select count(*) from sessions) > page_size
            ),
            'total', total, 'total_capped', is_capped
        )
        from aether.count_sessions(v_workflow, args)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_workflows (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return aether.build_page(array(
        select (to_jsonb(workflow_totals) - 'workflow_key') || jsonb_build_object(
            'id', w.id,
            'environments', array(select environment from aether.baselines where workflow = w.id order by id),
            'waiting_runs', (
                select count(*)
                from (select from aether.assessment_queue where workflow = w.id limit 10000) as capped_queue
            ),
            'set_aside_runs', (select count(*) from aether.assessments where workflow = w.id and error is not null),
            'lost_records', (
                select coalesce(jsonb_object_agg(reason, dropped_count), '{}')
                from (
                    select reason, sum(count) as dropped_count from aether.drop_reports where workflow = w.id group by 1
                ) as drops_by_reason
            ),
            'open_runs', array(
                select to_jsonb(open_run) - 'workflow' from aether.open_runs as open_run
                where workflow = w.id and not aether.has_finished(open_run)
                order by started_at desc limit 20
            ),
            'trend', aether.list_trend_points(w.id, args),
            'usage', case when args ->> 'usage' = 'true' then
                aether.build_usage_report(w.id, args || '{"by": "model", "cursor": null}') -> 'totals'
            end
        ) || case
            when coalesce(args ->> 'since', args ->> 'until') is null then '{}'
            else aether.sum_workflow_range(w.id, args)
        end
        from aether.workflows as w, lateral (
            select * from public.aether_experiments as e
            where e.tenant_id = w.tenant_id and e.workflow_id = w.workflow_id offset 0
        ) as workflow_totals
        where (args ->> 'tenant_id' is null or w.tenant_id = args ->> 'tenant_id')
            and (args ->> 'workflow_id' is null or w.workflow_id = args ->> 'workflow_id')
            and (args ->> 'cursor' is null or w.id < (args ->> 'cursor')::bigint)
        order by w.id desc limit (args -> 'limit')::integer + 1
    ), args);
end $function$;

CREATE OR REPLACE FUNCTION aether.apply_access_rules()
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    -- Plain Postgres has none of these roles, and there only the owner has access.
    api_roles constant text[] := array(
        select rolname from pg_roles where rolname in ('anon', 'authenticated', 'service_role')
    );
    grantees constant text := array_to_string('public'::text || api_roles, ', ');
    views constant regclass[] := array(
        select view_oid from aether.list_view_sources()
        union
        select oid from pg_class where relnamespace = 'aether'::regnamespace and relkind = 'v'
    );
    public_functions constant text := (
        select string_agg(oid::regprocedure::text, ', ') from pg_proc
        where pronamespace = 'public'::regnamespace and proname ~ '^aether_'
            and case when prokind = 'f' then pg_get_functiondef(oid) ~ '\maether\.' end
    );
    relation regclass;
begin
    execute format('revoke all on all tables in schema aether from %s', grantees);
    execute format('revoke all on all sequences in schema aether from %s', grantees);
    execute format('revoke all on all routines in schema aether from %s', grantees);
    execute format('revoke all on function %s from %s', public_functions, grantees);
    execute format('revoke all on %s from %s', array_to_string(views, ', '), grantees);
    for relation in select * from aether.list_tables_without_row_security() loop
        execute format('alter table %s enable row level security', relation);
    end loop;
    for relation in
        select oid from pg_class
        where oid = any(views) and not coalesce('security_invoker=true' = any(reloptions), false)
    loop
        execute format('alter view %s set (security_invoker = true)', relation);
    end loop;
    if cardinality(api_roles) = 3 then
        execute format('grant execute on function %s to service_role', public_functions);
        grant execute on function public.aether_search, aether.search_workflow to authenticated, service_role;
        perform aether.grant_view_access(views);
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.apply_retention()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    run_batch_size constant integer := 1000;
    record_batch_size constant integer := 2000;
    relation text;
    time_column text;
    deleted_count bigint;
    unfinished_table_count integer := 0;
begin
    perform aether.delete_runs(workflow, aether.list_expired_runs(workflow, cutoff, run_batch_size), false)
    from (
        select * from aether.list_retention_cutoffs() as cutoffs
        where aether.list_expired_runs(workflow, cutoff, 1) <> '{}'
        order by random() limit 1
    ) as selected_workflow;
    if found then
        return 1;
    end if;
    for relation, time_column in
        values ('scores', 'scored_at'), ('decisions', 'decided_at'), ('open_runs', 'reported_at'),
            ('drop_reports', 'reported_at'), ('incidents', 'created_at'), ('approvals', 'expires_at'),
            ('deliveries', 'next_attempt_at'), ('alerts', 'closed_at'), ('traces', 'due_at'),
            ('checked_attempts', 'started_at')
    loop
        -- The tables have different keys, and (tableoid, ctid) identifies a row of any of them within a statement.
        -- `is true` makes the subquery a hashed filter. As a join, it could be planned as a quadratic nested loop.
        execute format($q$
            with batch as materialized (
                select expired.tableoid, expired.ctid
                from aether.list_retention_cutoffs() as cutoffs inner join aether.%1$I as expired using (workflow)
                where expired.%2$I < cutoff and %3$s limit $1
            )
            delete from aether.%1$I
            where ctid = any(array(select ctid from batch)) and ((tableoid, ctid) in (select * from batch)) is true
        $q$, relation, time_column, case
            when format('aether.%I', relation)::regclass in (select aether.list_tables_with_column('run_id')) then
                'not exists (select from aether.runs where workflow = expired.workflow and run_id = expired.run_id)'
            else 'true'
        end) using record_batch_size;
        get diagnostics deleted_count = row_count;
        unfinished_table_count := unfinished_table_count + (deleted_count = record_batch_size)::integer;
        if relation = 'traces' and deleted_count > 0 then
            delete from aether.trace_parts as part
            where not exists (select from aether.traces where workflow = part.workflow and run_id = part.run_id);
        end if;
    end loop;
    return unfinished_table_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.are_runs_imported (
  baseline_row aether.baselines,
  positions    bigint[]
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select mode() within group (order by (
        select aether.is_imported(coalesce(r.finished_at, r.started_at), r.received_at)
        from aether.runs as r where r.workflow = baseline_row.workflow and r.run_id = requested_run.run_id
    ))
    from aether.get_runs_at_positions(baseline_row, positions) as requested_run;
$function$;

CREATE OR REPLACE FUNCTION aether.assess_late_scores()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    baseline_row aether.baselines;
begin
    select * into baseline_row from aether.baselines
    where id in (select baseline from aether.late_scores limit 10000)
    order by assessed_at limit 1 for no key update skip locked;
    if not found then
        return 0;
    end if;
    perform aether.detect_degradations(baseline_row, array[]::text[]);
    return 1;
end $function$;

CREATE OR REPLACE FUNCTION aether.assess_run_batch (
  baseline_row aether.baselines,
  run_ids      text[],
  p_lag        integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    perform aether.subtract_approval_wait_time(baseline_row.workflow, run_ids);
    with verdicts as materialized (select * from aether.evaluate_runs(baseline_row, run_ids)),
    run_signals as materialized (select * from aether.detect_signals(baseline_row, run_ids))
    insert into aether.assessments (
        workflow, baseline, position, started_at, run_id, lag, risk_score, severity, baseline_run_count,
        signal_kinds, signals, explanations, guardrail_verdict, guardrail_result, guardrail_stopped
    )
    select
        baseline_row.workflow, baseline_row.id, baseline_row.assessed_runs + batch_run.run_number,
        (
            select started_at from aether.runs
            where runs.workflow = baseline_row.workflow and runs.run_id = batch_run.run_id
        ),
        run_id, p_lag, run_signals.risk_score, run_signals.severity, run_signals.baseline_run_count,
        array(select distinct signal ->> 'kind' from jsonb_array_elements(run_signals.signals) as signal order by 1),
        nullif(run_signals.signals, '[]'), nullif(run_signals.explanations, '[]'), verdicts.verdict, verdicts.result,
        (verdicts.result ->> 'stopped')::boolean
    from unnest(run_ids) with ordinality as batch_run (run_id, run_number)
    left join run_signals using (run_id)
    left join verdicts using (run_id);

    if baseline_row.outdated_mapping_version is not null then
        baseline_row := aether.adopt_span_mapping(baseline_row, run_ids);
    end if;
    perform aether.detect_degradations(baseline_row, run_ids);
    perform aether.detect_shifts(baseline_row, run_ids);
    perform aether.raise_run_alerts(baseline_row, run_ids);
    perform aether.update_rollups(baseline_row.workflow, run_ids, 1);
    perform aether.increment_counters(baseline_row, run_ids);
    perform aether.link_run_decisions(baseline_row.workflow, run_ids);
    update aether.baselines
    set assessed_runs = assessed_runs + cardinality(run_ids), assessed_at = clock_timestamp(),
        backoff_level = greatest(backoff_level - 1, 0)
    where id = baseline_row.id;
end $function$;

CREATE OR REPLACE FUNCTION aether.assign_clusters (
  trials aether.compared_trial[]
)
  RETURNS TABLE (
    trial      aether.compared_trial,
    cluster_id bigint,
    is_paired  boolean
  )
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    with thresholds (min_case_coverage, min_input_coverage, min_input_count) as (values (0.5, 0.8, 10)),
    keys as materialized (
        select is_b, case_key collate "C" as case_key, ordinality as trial_index, case_key ^@ 'case:' as has_case_id,
            case_key is not null and bool_or(is_b) over same_case and bool_or(not is_b) over same_case as is_common
        from unnest(trials) with ordinality window same_case as (partition by case_key collate "C")
    ),
    coverage as (
        select avg((is_common and has_case_id)::integer) >= min_case_coverage
            or avg(is_common::integer) >= min_input_coverage
                and count(distinct case_key) filter (where is_common) >= min_input_count as is_sufficient
        from keys, thresholds group by is_b, min_case_coverage, min_input_coverage, min_input_count
    ),
    clusters as (
        select trial_index, is_paired,
            dense_rank() over (
                order by coalesce(case when is_paired or has_case_id then case_key end, trial_index::text)
            ) as cluster_id
        from keys, (select bool_or(is_sufficient) from coverage) as pairing (is_paired)
    )
    select trial, cluster_id, is_paired
    from (select unnest(trials), generate_subscripts(trials, 1)) as indexed (trial, trial_index)
    inner join clusters using (trial_index);
$function$;

CREATE OR REPLACE FUNCTION aether.backfill_minute_rollups()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    batch_size constant integer := 500;
    backfill aether.rollup_backfills;
    batch_start timestamptz;
begin
    select * into backfill from aether.rollup_backfills order by counted_since desc limit 1;
    if not found then
        return 0;
    end if;
    perform from aether.baselines where workflow = backfill.workflow order by id for no key update;
    batch_start := coalesce((
        select started_at from aether.runs where workflow = backfill.workflow and started_at < backfill.counted_since
        order by started_at desc offset batch_size limit 1
    ), '-infinity');
    update aether.rollup_backfills set counted_since = batch_start where workflow = backfill.workflow;
    perform aether.update_minute_rollups(backfill.workflow, array(
        select run_id from aether.runs
        where workflow = backfill.workflow and started_at >= batch_start and started_at < backfill.counted_since
    ), 1);
    delete from aether.rollup_backfills where workflow = backfill.workflow and counted_since = '-infinity';
    return 1;
end $function$;

CREATE OR REPLACE FUNCTION aether.backfill_run_texts()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    batch_size constant integer := 2000;
    progress aether.text_backfill_progress;
    v_workflow bigint;
begin
    insert into aether.text_backfill_progress values (true, 0, '', false) on conflict do nothing;
    select * into progress from aether.text_backfill_progress;
    select workflow into v_workflow from aether.runs
    where not progress.is_complete and (workflow, run_id) > (progress.last_workflow, progress.last_run_id)
    order by workflow, run_id limit 1;
    if not found then
        update aether.text_backfill_progress set is_complete = true, last_run_id = '' where not is_complete;
        return 0;
    end if;
    -- Deleting, renaming and extending a run take the same locks. A tenant's deletion removes its baselines first.
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    with batch as materialized (
        select workflow, baseline, started_at, run_id from aether.runs
        where workflow = v_workflow
            and run_id > case when v_workflow = progress.last_workflow then progress.last_run_id else '' end
        order by run_id limit batch_size
    ),
    inserted_rows as (
        insert into aether.run_texts (workflow, started_at, run_id)
        select workflow, started_at, run_id from batch
        where baseline in (select id from aether.baselines where workflow = v_workflow)
        on conflict do nothing
    )
    update aether.text_backfill_progress
    set last_workflow = v_workflow, last_run_id = coalesce((select max(run_id) from batch), '')
    where is_singleton;
    return 1;
end $function$;

CREATE OR REPLACE FUNCTION aether.build_archived_body (
  body json
)
  RETURNS json
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select json_object_agg(key, value) from (
        select key, value from json_each(body) where key not in ('steps', 'input_payload', 'output_payload')
        union all
        values ('archived', 'true'::json), ('aether.case_key', to_json(aether.get_case_key(body)))
    ) as fields;
$function$;

CREATE OR REPLACE FUNCTION aether.build_degradation_change (
  test       aether.degradation_tests,
  error_text text
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_object(
        'dimension', test.kind, 'subject', test.subject, 'value', coalesce(test_kind.measure, test.label),
        'level', null, 'error_text', error_text,
        'label', format(test_kind.template, test.subject, case
            when test.kind = 'score_label' then test.label
            when state.samples || excursion.latest_values <@ '{-1,0,1}'
                and (test.kind, state.cutoff) in (('score_low', -1), ('score_high', 0))
                then (test.kind = 'score_high')::text
            when test.kind = 'score_low' then 'below ' || aether.format_number(-state.cutoff)
            when test.kind = 'score_high' then 'above ' || aether.format_number(state.cutoff)
        end),
        'before', state.reference_hits / greatest(state.reference_count, 1),
        'before_runs', round(state.reference_count),
        'after', excursion.hit_count::float8 / excursion.observation_count, 'after_runs', excursion.observation_count,
        'before_value', typical.before_value, 'after_value', typical.after_value,
        'p_value', 2 * aether.compute_normal_tail(sqrt(aether.compute_g_statistic(
            state.reference_hits, state.reference_count, excursion.hit_count, excursion.observation_count
        )))
    )
    from aether.degradation_kinds as test_kind, unnest(array[test.state]) as state,
        unnest(array[state.excursion]) as excursion,
        aether.compute_typical_values(test_kind, state, excursion) as typical
    where test_kind.kind = test.kind;
$function$;

CREATE OR REPLACE FUNCTION aether.build_feature_history (
  baseline_row aether.baselines,
  positions    bigint[]
)
  RETURNS aether.feature_history
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return (aether.read_run_features(baseline_row, positions)).history;
end $function$;

CREATE OR REPLACE FUNCTION aether.build_phrase_predicate (
  phrase jsonb
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select format(
        'case when %s then exists (select from (select word_hashes[:] as hashes offset 0) as fetched where %s) end',
        aether.build_signature_predicate(phrase),
        format(case when count(*) = 1 then '%s is not null' else 'strpos(word_sequence, %s) > 0' end, string_agg(
            format('chr(1 + array_position(hashes, %L::integer) %% 55000)', word_hash), ' || ' order by word_index
        ))
    )
    from aether.list_phrase_words(phrase);
$function$;

CREATE OR REPLACE FUNCTION aether.build_ranking_page (
  items jsonb[],
  args  jsonb,
  total bigint
)
  RETURNS jsonb
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_object('items', items, 'total', total, 'next', case when page_end < total then page_end::text end)
    from cast(aether.get_page_offset(args)::bigint + cardinality(items) as bigint) as page_end;
$function$;

CREATE OR REPLACE FUNCTION aether.build_run_cursor (
  p_workflow bigint,
  attempt_id text
)
  RETURNS text
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select (to_json(started_at) #>> '{}') || ' ' || run_id from aether.runs
        where workflow = p_workflow and run_id = attempt_id
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.build_run_predicate (
  phrases jsonb
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select string_agg(format($q$
        (select true from unnest(candidate.segment_ids) as segment_id, lateral (
            select * from aether.text_segments where workflow = candidate.workflow and id = segment_id offset 0
        ) as segment where %s limit 1)
    $q$, aether.build_phrase_predicate(phrase)), ' and ')
    from jsonb_array_elements(phrases) as phrase;
$function$;

CREATE OR REPLACE FUNCTION aether.build_shift_report (
  baseline_row  aether.baselines,
  history       aether.feature_history,
  p_window_size integer,
  threshold     double precision,
  is_abrupt     boolean
)
  RETURNS aether.shift_report
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    abrupt_lookback_runs constant integer := 60;
    min_earlier_runs constant integer := 10; -- undeleted runs before the window, to attribute a cause
    run_count constant integer := aether.get_history_length(history);
    measure_labels constant jsonb := '{
        "steps": "number of steps", "model_turns": "number of model turns", "tool_calls": "number of tool calls",
        "repeated_calls": "number of repeated calls", "failed_steps": "number of failed steps",
        "calls_per_turn": "number of calls per turn", "turns_with_text": "share of tool turns with text",
        "answer_lines": "number of lines in the answer", "latency_ms": "latency", "cost_usd": "cost of a run",
        "input_tokens": "number of input tokens", "output_tokens": "number of output tokens"
    }'::jsonb;
    report aether.shift_report;
    shifted_features aether.feature_contrast[];
    clauses text[];
    input_cause jsonb;
    has_more_failures boolean;
    has_earlier_runs boolean;
begin
    with sampled_runs as materialized (
        select run_index, measures from aether.get_runs_at_positions(baseline_row, history.positions)
    ),
    material_changes as materialized (
        select
            contrast, part[1] as dimension, part[2] as subject, part[3] as value, has_increased, amounts.*,
            drop_if_redundant,
            case
                when part[1] = 'measure' then coalesce(measure_labels ->> part[3], replace(part[3], '_', ' '))
                when part[1] = 'opening' then format(template, '', coalesce((
                    select substring(key from 10) from sampled_runs, jsonb_object_keys(measures) as key
                    where key like e'opening\t%' and left(md5(key), 8) = part[3] limit 1
                ), '(words from deleted runs)'))
                else format(template, part[2], part[3])
            end as label,
            row_number() over (
                order by weight >= 2 desc,
                    -- What an operator can act on ranks before wording.
                    case
                        when part[1] = 'measure' and part[3] in ('cost_usd', 'latency_ms') then 1
                        when part[1] in ('opening', 'ending', 'mark') then 3
                        when part[1] = 'measure' and part[3] = 'answer_length' then 3
                        when part[1] = 'measure' and part[3] ~ '_length$|^answer_lines$|^turns_with_text$' then 4
                        else 2
                    end,
                    round((weight * contrast.evidence)::numeric, 6) desc, has_increased desc, contrast.feature
            ) as rank
        from aether.find_significant_features(history, array[p_window_size], threshold) as contrast
        cross join string_to_array(contrast.feature, e'\t') as part
        cross join lateral (select contrast.k1 * contrast.n0 > contrast.k0 * contrast.n1) as direction (has_increased)
        inner join aether.feature_dimensions on dimension = part[1]
        left join lateral (
            select change.* from (
                select
                    array_agg((measures -> part[3])::float8)
                        filter (where run_index <= run_count - p_window_size) as values_before,
                    array_agg((measures -> part[3])::float8)
                        filter (where run_index > run_count - p_window_size) as values_after
                from sampled_runs where part[1] = 'measure'
            ) as measured, aether.compute_material_change(part[3], values_before, values_after, has_increased) as change
        ) as amounts on true
        where part[1] <> 'measure' or amounts.after_value is not null
    ),
    reported_changes as (
        select *, first_value(dimension) over (order by rank) as leading_dimension from material_changes as candidate
        where not (drop_if_redundant and exists (
            select from material_changes as higher_ranked
            where higher_ranked.rank < candidate.rank and higher_ranked.dimension <> 'measure'
                and (higher_ranked.contrast).hit_bits in ((candidate.contrast).hit_bits, ~(candidate.contrast).hit_bits)
        ))
        order by rank limit 8
    )
    select
        array_agg(contrast order by rank),
        array_agg(case
            when dimension = 'measure' then format(
                'the typical %s is %s (was %s)', label, aether.format_measure(value, after_value),
                aether.format_measure(value, before_value)
            )
            else label || ' ' || aether.format_rate_change((contrast).k0, (contrast).n0, (contrast).k1, (contrast).n1)
        end order by rank) filter (where rank = 1 or dimension <> leading_dimension),
        bool_or(has_increased and (
            dimension = 'tool_failure' or (contrast).feature in (e'status\t\tfailed', e'measure\t\tfailed_steps')
        )),
        jsonb_agg(jsonb_build_object(
            'dimension', dimension, 'subject', subject, 'value', value, 'level', (contrast).level,
            'label', label || case
                when dimension = 'measure'
                    then ' at least ' || aether.format_measure(value, 2 ^ ((contrast).level / 3::float8))
                else ''
            end,
            'before', (contrast).k0 / (contrast).n0, 'after', (contrast).k1 / (contrast).n1,
            'before_runs', (contrast).n0, 'after_runs', (contrast).n1,
            'before_value', before_value, 'after_value', after_value,
            'p_value', 2 * aether.compute_normal_tail(sqrt((contrast).evidence))
        ) order by rank),
        (select count(*) >= min_earlier_runs from sampled_runs where run_index <= run_count - p_window_size)
    into shifted_features, clauses, has_more_failures, report.changes, has_earlier_runs
    from reported_changes;
    if shifted_features is null then
        return null;
    end if;

    -- A change long before an abrupt onset is not a candidate cause.
    report.causes := aether.find_shift_causes(
        baseline_row, history.positions, p_window_size, case when is_abrupt then abrupt_lookback_runs else run_count end
    );
    if report.causes = '[]' and aether.has_new_tool(report.changes) then
        -- In its first few runs, a new topic's word is significant only against the whole history.
        report.causes := jsonb_path_query_array(
            aether.find_shift_causes(baseline_row, history.positions, p_window_size, run_count),
            '$[*] ? (@.kind == "input_mix")'
        );
    end if;
    if has_more_failures then
        -- A run that fails early skips its later models and prompts, so their absence is not a cause.
        report.causes := jsonb_path_query_array(report.causes, '$[*] ? (@.kind == "input_mix" || @.after > 0)');
    end if;
    input_cause := jsonb_path_query_first(report.causes, '$[*] ? (@.kind == "input_mix")');
    report.is_input_driven := has_earlier_runs
        and not report.causes @? '$[*] ? (@.kind != "input_mix" && @.first_run_id != null)'
        and aether.is_explained_by_inputs(
            baseline_row, history.positions, shifted_features, input_cause ->> 'name', threshold
        );
    if report.is_input_driven then
        report.causes := coalesce(
            input_cause,
            '{"kind": "input_mix", "name": null, "before": null, "after": null, "first_run_id": null,
              "summary": "The mix of inputs changed."}'
        ) || jsonb_path_query_array(report.causes, '$[*] ? (@.kind != "input_mix")');
    end if;
    report.window_size := p_window_size;
    report.leading_change := shifted_features[1];
    report.severity := case when has_more_failures then 'high' when report.is_input_driven then 'low' else 'medium' end;
    report.description := array_to_string(clauses[:2], ', and ') || '. ' || case
        when report.causes <> '[]' then ''
        when has_earlier_runs
            then 'Nothing recorded changed with it: no model, prompt, dataset, workflow version or mix of inputs.'
        else 'The earlier runs have been deleted, so the cause is unknown.'
    end;
    return report;
end $function$;

CREATE OR REPLACE FUNCTION aether.build_signature_predicate (
  phrase jsonb
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    with pairs as (
        select aether.hash_word(lag(word) over (order by word_index) || word) as hash
        from aether.list_phrase_words(phrase)
    )
    select coalesce(string_agg(
        format('signature[1 + %s %% cardinality(signature)] & %2$L::bigint = %2$L::bigint', hash >> 12, mask), ' and '
    ), 'true')
    from pairs, lateral (
        select bit_or(1::bigint << (((hash & 4095) + 1) * multiplier % 65521 % 64)::integer) as mask
        from unnest(array[40503, 30011, 20929, 51787, 11689]) as multiplier
    ) as pattern
    where hash is not null;
$function$;

CREATE OR REPLACE FUNCTION aether.build_usage_report (
  p_workflow bigint,
  args       jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    page_size constant integer := coalesce((args ->> 'limit')::integer, 1000);
    group_by constant text := args ->> 'by';
    v_environment constant text := args ->> 'environment';
begin
    return (
        with usage_groups as materialized (
            select
                nullif(case group_by when 'model' then model when 'user' then user_id else day::text end, '') as key,
                sum(calls) as calls, sum(unpriced_calls) as unpriced_calls, sum(input_tokens) as input_tokens,
                sum(output_tokens) as output_tokens, sum(cached_input_tokens) as cached_input_tokens,
                -- Summed as numeric, so that the order of rows cannot change a group's rank between two pages.
                case when sum(calls) > sum(unpriced_calls) then sum(cost_usd::numeric)::float8 end as cost_usd
            from aether.list_range_usage(
                p_workflow, aether.get_range_start(args), aether.get_range_end(args),
                aether.get_period_zone(args, group_by)
            )
            where v_environment is null or environment = v_environment
            group by 1
        )
        select aether.build_ranking_page(array(
            select to_jsonb(usage_groups) from usage_groups
            order by case when group_by = 'day' then key end desc, cost_usd desc nulls last, input_tokens desc, key
            offset aether.get_page_offset(args) limit page_size
        ), args, count(*)) || jsonb_build_object('by', group_by, 'totals', jsonb_build_object(
            'key', null, 'calls', coalesce(sum(calls), 0), 'unpriced_calls', coalesce(sum(unpriced_calls), 0),
            'input_tokens', coalesce(sum(input_tokens), 0), 'output_tokens', coalesce(sum(output_tokens), 0),
            'cached_input_tokens', coalesce(sum(cached_input_tokens), 0), 'cost_usd', sum(cost_usd)
        ))
        from usage_groups
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.build_word_predicate (
  p_workflow bigint,
  phrase     jsonb
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select format(
        '(word_hashes || (workflow %% 2147483647)::integer) @> %L::integer[]',
        array_agg(word_hash) || (p_workflow % 2147483647)::integer
    )
    from aether.list_phrase_words(phrase);
$function$;

CREATE OR REPLACE FUNCTION aether.clamp_score (
  value double precision
)
  RETURNS numeric
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select trim_scale(round(least(greatest(coalesce(value, 0), -1e300), 1e300)::numeric, 30));
$function$;

CREATE OR REPLACE FUNCTION aether.clamp_to_real (
  x double precision
)
  RETURNS real
  LANGUAGE plpgsql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
begin
    return case when abs(x) < 1e-30 then 0 else least(greatest(x, -1e30), 1e30) end;
end $function$;

CREATE OR REPLACE FUNCTION aether.close_canary_alerts (
  baseline_row     aether.baselines,
  history          aether.feature_history,
  current_position bigint
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    min_idle_gaps constant integer := 10;
    min_idle_runs constant integer := 20;
    gap_sample_size constant integer := 20;
    min_evidence constant float8 := 6;
    candidate aether.variants;
    alert_row aether.alerts;
    latest_positions bigint[];
    last_position bigint;
begin
    for candidate in
        select * from aether.variants
        where workflow = baseline_row.workflow and baseline = baseline_row.id and alert is not null
            and closed_position is null
    loop
        select * into alert_row from aether.alerts where workflow = baseline_row.workflow and id = candidate.alert;
        if found and alert_row.closed_at is null then
            latest_positions := candidate.positions[cardinality(candidate.positions) - gap_sample_size:];
            last_position := latest_positions[cardinality(latest_positions)];
            continue when current_position - last_position < greatest(
                min_idle_runs,
                min_idle_gaps * (last_position - latest_positions[1]) / (cardinality(latest_positions) - 1)
            );
            alert_row.detected_position := last_position;
            continue when (aether.compute_canary_recovery(alert_row, history) >= min_evidence) is not true;
            perform aether.resolve_alert(baseline_row.workflow, alert_row.id);
        end if;
        update aether.variants set
            positions = case when alert_row.state is distinct from 'accepted' then '{}'::bigint[] end,
            run_count = 0, closed_position = current_position
        where workflow = baseline_row.workflow and baseline = baseline_row.id and key = candidate.key;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.compare_trials (
  p_workflow bigint,
  trials     aether.compared_trial[],
  options    jsonb
)
  RETURNS SETOF aether.metric_comparison
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  SET jit TO 'off'
  SET work_mem TO '32MB'
  AS $function$
    -- A variant's runs share a provider's load at one time, which moves their mean latency however many there are.
    -- latency_drift is the standard deviation that is assumed for that, relative to the mean.
    with settings as materialized (
        select 0.05 as latency_drift, 1 - coalesce(confidence, 0.95) as error_rate,
            coalesce(tolerance, 0.02) as tolerance,
            coalesce(allowance, 0.2) as allowance, coalesce(latency_floor_ms, 5) as latency_floor_ms, min_score,
            array(select aether.parse_metric_name(unnest(gate_on))) as selected_metrics,
            array(select aether.parse_metric_name(unnest(ignore))) as ignored_metrics,
            "strict" is true as is_strict, has_baseline is not false as has_baseline, is_experiment and exists (
                select case_key from unnest(trials) where is_b and not is_success
                except select case_key from unnest(trials) where not is_b
            ) as has_unpaired_failure
        from jsonb_to_record(options) as given (
            confidence float8, tolerance float8, allowance float8, latency_floor_ms float8, min_score text[],
            gate_on text[], ignore text[], is_experiment boolean, has_baseline boolean,
            "strict" boolean
        )
    ),
    score_thresholds (metric, threshold) as (
        select aether.parse_metric_name(substring(entry from '^(.*)=')), max(substring(entry from '[^=]*$')::float8)
        from settings, unnest(min_score) as entry group by 1
    ),
    required_metrics (metric) as (
        select metric from score_thresholds union select unnest(selected_metrics) from settings
    ),
    summaries as materialized (
        select s as summary, s.*, is_gating, metric in (select metric from required_metrics) as is_required,
            metric in ('steps', 'latency_ms', 'tokens', 'cost_usd') as has_allowance,
            coalesce(threshold, case when is_strict and is_gating and is_share then (1 + direction) / 2 end)
                as threshold
        from aether.summarize_trials(p_workflow, trials, options, array(select metric from required_metrics)) as s
        left join score_thresholds using (metric)
        cross join settings
        cross join cast("group" = 'outcome' and direction <> 0 and metric <> all(ignored_metrics) and case
            when cardinality(selected_metrics) = 0 then metric <> 'steps' else metric = any(selected_metrics)
        end as boolean) as is_gating
    ),
    estimates as (
        select summaries.*, estimate.*,
            count(estimate.centre) over (partition by is_gating) * case when is_gating then 1 else 2 end as tail_count
        from summaries left join aether.estimate_difference(summary, 1) as estimate on true
    ),
    test_results as materialized (
        select estimates.*, critical_value,
            tail_count * aether.compute_student_tail(abs(centre) / standard_error, degrees_of_freedom) as p,
            -- A proportion's tolerance is relative to its rarer outcome: 99.9% to 98% is twenty times the failures.
            abs(mean_b - mean_a) <= tolerance * least(abs(mean_a), case when is_share then 1 - mean_a end)
                as is_negligible,
            coalesce(
                coalesce(nullif(direction, 0), 1) * (threshold - overall_mean_b) > 1e-9,
                metric = 'success_rate' and is_gating and has_unpaired_failure
            ) as is_below_minimum,
            not has_allowance or (
                select excess.centre - case when metric = 'latency_ms' then latency_floor_ms else 0 end
                    > sqrt(excess.standard_error ^ 2 + case
                        when metric = 'latency_ms' then least((latency_drift * mean_a) ^ 2, variance_a) else 0
                    end)
                    * aether.compute_student_quantile(error_rate / nullif(tail_count, 0), excess.degrees_of_freedom)
                from aether.estimate_difference(summary, 1 + allowance) as excess
            ) as exceeds_allowance
        from estimates, settings,
            aether.compute_student_quantile(error_rate / nullif(tail_count, 0), degrees_of_freedom) as critical_value
    )
    select "group", metric, case when is_share then 'share' else 'mean' end, runs_a, runs_b, mean_a,
        case when is_below_minimum then overall_mean_b else mean_b end,
        mean_b - mean_a,
        -- A difference of two proportions is from -1 to 1, which the approximate interval can exceed.
        case when is_share and centre - margin < -1 then -1 else centre - margin end,
        case when is_share and centre + margin > 1 then 1 else centre + margin end,
        case when p > 1 then 1 else p end, verdict,
        case
            when verdict = 'worse' then 'regressed'
            when is_below_minimum then 'below_minimum'
            when not (is_gating or is_required) then null
            when is_missing or is_required and runs_b = 0 then 'missing'
            when p is not null or threshold is not null then 'passed'
            -- Without a test, the success rate is judged only if a minimum shows that the user expects no test.
            when metric = 'success_rate' and overall_mean_b = 1
                and (not has_baseline or exists (select from score_thresholds)) then 'passed'
            when has_baseline and (metric = 'success_rate' or is_required) then 'too_few_runs'
        end,
        case when covariance is not null then n_a end,
        -- The difference that the test finds with 80% power. The observed variance of a share understates that under
        -- the alternative when few cases differ, so the second term is the bound for a sample with no noise.
        case when is_share and power_factor is not null then least(1, greatest(
            power_factor * standard_error, power_factor ^ 2 / (least(n_a, n_b) + power_factor ^ 2)
        )) else power_factor * standard_error end,
        threshold
    from test_results, settings,
        cast(critical_value * standard_error as float8) as margin,
        cast(critical_value + aether.compute_student_quantile(0.2, degrees_of_freedom) as float8) as power_factor,
        cast(case
            when p is null then 'too_few_runs'
            when p >= error_rate then 'no_difference'
            when is_negligible then 'negligible'
            when direction * centre > 0 then 'better'
            when is_gating and exceeds_allowance then 'worse'
            else 'changed'
        end as text) as verdict
    order by "group" desc, metric <> 'success_rate', has_allowance, case when "group" = 'behaviour' then p end, metric;
$function$;

CREATE OR REPLACE FUNCTION aether.compare_variants (
  args jsonb
)
  RETURNS SETOF aether.metric_comparison
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.compare_trials(workflow_key, array(
        select (
            side.is_b, aether.get_case_key(r.body), r.status = 'success', r.step_count, r.latency_ms,
            r.input_tokens + r.output_tokens, r.cost_usd, aether.serialize_scores(workflow_key, id), r.facts, r.measures
        )::aether.compared_trial
        from (values (false, query.a, query.b), (true, query.b, query.a)) as side (is_b, variant, other_variant),
            unnest(aether.find_variant_runs(
                workflow_key, query.by, side.variant, side.other_variant, query.environment, query.max_runs,
                aether.get_time_range(args)
            )) as matched (id),
            lateral (select * from aether.runs where workflow = workflow_key and run_id = matched.id offset 0) as r
    ), args)
    from aether.find_workflow(args) as workflow_key,
        jsonb_to_record(args) as query (by text, a text, b text, environment text, max_runs integer);
$function$;

CREATE OR REPLACE FUNCTION aether.compare_with_control (
  baseline_row     aether.baselines,
  candidate        aether.variants,
  recent_positions bigint[],
  threshold        double precision
)
  RETURNS aether.control_comparison
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_candidate_runs constant integer := 120;
    candidate_positions constant bigint[] :=
        candidate.positions[cardinality(candidate.positions) - max_candidate_runs + 1:];
    control_name text;
    control_positions bigint[];
    history aether.feature_history;
    report aether.shift_report;
    window_size integer;
    shifted_features aether.feature_contrast[];
    input_marker text;
begin
    select * into control_name, control_positions
    from aether.select_control_runs(baseline_row, candidate, candidate_positions, recent_positions);
    if control_positions is null then
        return null;
    end if;
    history := aether.build_feature_history(baseline_row, candidate_positions);
    window_size := aether.get_history_length(history);
    history := aether.concat_histories(
        aether.build_feature_history(baseline_row, control_positions), history,
        cardinality(control_positions) + window_size
    );
    history := aether.add_skipped_tools(history, aether.find_skipped_tools(history, window_size));
    shifted_features := array(
        select contrast from aether.find_significant_features(history, array[window_size], threshold) as contrast
    );
    if cardinality(shifted_features) = 0 then
        return null;
    end if;

    report := aether.build_shift_report(baseline_row, history, window_size, threshold, false);
    input_marker := jsonb_path_query_first(report.causes, '$[*] ? (@.kind == "input_mix")') ->> 'name';
    if input_marker is not null
        and aether.is_explained_by_inputs(baseline_row, history.positions, shifted_features, input_marker, threshold)
    then
        report := null;
    elsif report.window_size is not null then
        report.description := format(
            '%s %s differs from %s: %s', replace(candidate.kind, '_', ' '),
            aether.prefix_with_noun(candidate.subject, candidate.value),
            coalesce(nullif(control_name, ''), 'runs without a version'), report.description
        );
    end if;
    return row(control_name, history, report)::aether.control_comparison;
end $function$;

CREATE OR REPLACE FUNCTION aether.compare_with_earlier_runs (
  history   aether.feature_history,
  report    aether.shift_report,
  threshold double precision,
  OUT       remains_significant boolean,
  OUT       is_repeated boolean
)
  RETURNS record
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    with earlier_rates as (
        select change.*, coalesce(k, 0) as k,
            case dimension when 'measure' then measured_runs else cardinality(history.positions) end as n
        from jsonb_to_recordset(report.changes) as change (
            dimension text, subject text, value text, level integer, before float8, after float8, before_runs float8,
            after_runs float8
        ), lateral (
            select sum(bit_count(bitmap)) filter (where stored.level >= change.level)::float8,
                sum(bit_count(bitmap))::float8
            from unnest(history.features, history.levels, history.bitmaps) as stored (feature, level, bitmap)
            where feature = concat_ws(e'\t', dimension, subject, value)
        ) as counts (k, measured_runs)
    )
    select
        bool_or(
            explained_share < 1 and aether.compute_g_statistic(after * after_runs, after_runs, k, n) >= 0.75 * threshold
        ),
        avg(explained_share) >= min_explained_share and bool_or(
            explained_share > 0 and aether.compute_g_statistic(before * before_runs, before_runs, k, n) > min_g
        )
    from earlier_rates, lateral (select least((k / n - before) / (after - before), 1)) as attribution (explained_share),
        (values (0.4, 3.84)) as thresholds (min_explained_share, min_g) -- p = 0.05
    where n > 0
    group by min_explained_share;
$function$;

CREATE OR REPLACE FUNCTION aether.compile_policy (
  document jsonb,
  actions  text[] DEFAULT NULL::text[]
)
  RETURNS aether.rule[]
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    policy_json constant jsonb := jsonb_strip_nulls(document);
    run_rules aether.rule[];
    call_rules aether.rule[];
begin
    run_rules := array(
        select (id, kind, rule_type, target, null, null, jsonb_strip_nulls(spec))::aether.rule
        from (
            values
            ('allowed_decisions', 'decision_guardrail_violation', 'allow', 'decision'),
            ('allowed_actions', 'action_guardrail_violation', 'allow', 'action'),
            ('blocked_actions', 'blocked_action', 'deny', 'action'),
            ('require_approval_actions', 'approval_required_action', 'approval', 'action'),
            ('allowed_functions', 'function_guardrail_violation', 'allow', 'function'),
            ('blocked_functions', 'blocked_function', 'deny', 'function'),
            ('allowed_tools', 'tool_guardrail_violation', 'allow', 'tool'),
            ('blocked_tools', 'blocked_tool', 'deny', 'tool'),
            ('allowed_models', 'model_guardrail_violation', 'allow', 'model'),
            ('allowed_prompts', 'prompt_guardrail_violation', 'allow', 'prompt'),
            ('dataset_version_policies', 'dataset_version_violation', 'allow', 'dataset'),
            ('max_step_count', 'step_count_guardrail_violation', 'budget', 'steps'),
            ('max_latency_ms', 'latency_guardrail_violation', 'budget', 'ms'),
            ('max_tokens', 'token_budget_violation', 'budget', 'tokens'),
            ('max_cost_usd', 'cost_budget_violation', 'budget', 'USD')
        ) as catalog (id, kind, rule_type, target),
        lateral (
            select rule_type = 'allow' and (policy_json -> 'dynamic_baseline' -> (target || 's_from_history')) = 'true'
        ) as learning (learns),
        jsonb_build_object('learns', nullif(learns, false), 'pinned', case
            when learns and policy_json -> id = '[]' then null
            -- A tool that requires approval is not also reported as missing from allowed_tools.
            when id = 'allowed_tools'
                then (policy_json -> id) || coalesce(policy_json -> 'require_approval_actions', '[]')
            else policy_json -> id
        end) as spec
        where policy_json ? id or learns
    );
    call_rules := array(
        select (
            'function_contracts.' || key, 'function_contract_violation', 'contract', key,
            case when not coalesce((value -> 'allow_additional_keys')::boolean, not value ? 'allowed_keys') then
                aether.to_text_array(
                    coalesce(value -> 'allowed_keys', '[]') || coalesce(value -> 'required_keys', '[]')
                )
            end,
            coalesce(aether.to_text_array(value -> 'required_keys'), '{}'), value
        )::aether.rule
        from jsonb_each(policy_json -> 'function_contracts') where actions is null or key = any(actions)
        union all
        select (
            concat_ws(
                '.', 'argument_conditions', condition_spec ->> 'action', condition_spec ->> 'argument',
                left(md5(condition_spec ->> 'path'), 8)
            ),
            'argument_condition_violation', 'condition', condition_spec ->> 'action', null, null,
            case
                when condition_spec ?| '{matches,path}' then aether.prepare_condition(condition_spec)
                else condition_spec
            end
        )::aether.rule
        from jsonb_array_elements(policy_json -> 'argument_conditions') as condition_spec
        where actions is null or condition_spec ->> 'action' = any(actions)
        union all
        select (
            concat_ws('.', 'argument_sources', source_spec ->> 'action', source_spec ->> 'argument'),
            'argument_source_violation', 'source', source_spec ->> 'action',
            aether.to_text_array(source_spec -> 'allowed_sources'), null, source_spec
        )::aether.rule
        from jsonb_array_elements(policy_json -> 'argument_sources') as source_spec
        where actions is null or source_spec ->> 'action' = any(actions)
        union all
        select (
            concat_ws('.', 'required_order', order_spec ->> 'action', order_spec ->> 'after'),
            'required_order_violation', 'order',
            order_spec ->> 'action', null, array[order_spec ->> 'after'], order_spec
        )::aether.rule
        from jsonb_array_elements(policy_json -> 'required_order') as order_spec
        where actions is null or order_spec ->> 'action' = any(actions)
        union all
        select (
            concat_ws(
                '.', 'limits', limit_spec ->> 'action', coalesce(argument, 'calls'), per,
                limit_spec ->> 'period_seconds'
            ),
            kind, 'limit', limit_spec ->> 'action', null, null,
            jsonb_strip_nulls(jsonb_build_object(
                'argument', argument, 'max', maximum, 'per', per, 'period_seconds', limit_spec -> 'period_seconds'
            ))
        )::aether.rule
        from jsonb_array_elements(policy_json -> 'limits') as limit_spec, coalesce(limit_spec ->> 'per', 'run') as per,
        lateral (
            values
            ('call_limit_violation', null, limit_spec -> 'max_calls'),
            ('sum_limit_violation', limit_spec ->> 'argument', limit_spec -> 'max_sum')
        ) as measures (kind, argument, maximum)
        where maximum is not null and (actions is null or limit_spec ->> 'action' = any(actions))
    );
    if cardinality(call_rules) > 1 then -- a separate test, so that a check of one rule runs no further query
        if exists (select from unnest(call_rules) group by id having count(*) > 1) then
            call_rules := aether.disambiguate_rule_names(call_rules);
        end if;
    end if;
    return run_rules || call_rules;
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_agreements (
  evaluator_row aether.evaluators,
  time_range    tstzrange
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_runs constant integer := 2000;
    definition constant jsonb := evaluator_row.definition;
    direction constant integer := aether.get_score_direction(evaluator_row.workflow, evaluator_row.name);
    midpoint constant numeric := case definition ->> 'output_type'
        when 'number' then ((definition -> 'min_value')::numeric + (definition -> 'max_value')::numeric) / 2
        else 0.5
    end;
    labels constant text[] := array(select lower(jsonb_array_elements_text(definition -> 'labels')));
begin
    return to_jsonb(array(
        with rated_runs as materialized (
            select
                run_id, case when labels <> '{}' then value #>> '{}' end as judge_label,
                case jsonb_typeof(value)
                    when 'boolean' then sign(value::boolean::integer - midpoint)::integer
                    when 'number' then sign(value::numeric - midpoint)::integer
                end as judge_side
            from aether.evaluations
            where workflow = evaluator_row.workflow and evaluator = evaluator_row.id and state = 'scored'
                and judge_version = evaluator_row.judge_version and updated_at <@ time_range
                and run_id in (select run_id from aether.feedback where workflow = evaluator_row.workflow)
            order by id desc limit max_runs
        ),
        answers as (
            select
                score.key as feedback_name,
                case
                    when score.key = 'thumbs' then coalesce(
                        judge_side * direction,
                        aether.get_label_direction(evaluator_row.workflow, evaluator_row.name, judge_label)
                    )::text
                    else coalesce(lower(judge_label), judge_side::text)
                end as judge_answer,
                case
                    when score.key <> 'thumbs' and labels <> '{}' then (
                        select label from unnest(labels) as label where label = lower(score.value #>> '{}') limit 1
                    )
                    when jsonb_typeof(score.value) <> 'number' or score.key = 'label' then null
                    when score.key = 'thumbs' then sign(score.value::numeric - 0.5)::integer::text
                    else sign(score.value::numeric - midpoint)::integer::text
                end as people_answer
            from rated_runs, jsonb_each(aether.serialize_feedback_scores(evaluator_row.workflow, run_id)) as score
            where score.key in ('thumbs', 'label', evaluator_row.name)
        ),
        pairs as (
            select * from answers
            where judge_answer is not null and people_answer is not null
                and ('0' not in (judge_answer, people_answer) or labels <> '{}' and feedback_name <> 'thumbs')
        ),
        people_counts as (select feedback_name, people_answer, count(*) as run_count from pairs group by 1, 2),
        totals as (
            select
                pairs.feedback_name, count(*) as run_count,
                count(*) filter (where judge_answer = pairs.people_answer) as agreed_count,
                coalesce(sum(people_counts.run_count), 0) / count(*) as expected_count
            from pairs left join people_counts
                on pairs.feedback_name = people_counts.feedback_name and judge_answer = people_counts.people_answer
            group by 1
        )
        select jsonb_build_object(
            'feedback_name', feedback_name, 'run_count', run_count, 'agreed_count', agreed_count,
            'kappa', ((agreed_count - expected_count) / nullif(run_count - expected_count, 0))::float8
        )
        from totals order by run_count desc, feedback_name
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_body_digest (
  body text
)
  RETURNS uuid
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select left(encode(sha256(convert_to(body, 'utf8')), 'hex'), 32)::uuid;
$function$;

CREATE OR REPLACE FUNCTION aether.compute_canary_recovery (
  alert_row aether.alerts,
  history   aether.feature_history
)
  RETURNS double precision
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select evidence from aether.compute_recovery_evidence(alert_row, aether.add_skipped_tools(history, array(
        select concat_ws(e'\t', dimension, subject, value)
        from jsonb_to_recordset(alert_row.changes) as change (dimension text, subject text, value text)
        where dimension = 'skipped_tool'
    )), '{}');
$function$;

CREATE OR REPLACE FUNCTION aether.compute_cutoff (
  test_kind aether.degradation_kinds,
  samples   real[],
  OUT       cutoff real,
  OUT       cutoff_rate double precision
)
  RETURNS record
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    sorted constant real[] := array(select sample from unnest(samples) as sample order by sample);
    sample_count constant integer := cardinality(sorted);
    median constant real := sorted[(sample_count + 1) / 2];
begin
    cutoff := sorted[ceil(test_kind.quantile * sample_count)];
    if test_kind.min_median_ratio is not null then
        cutoff := greatest(
            test_kind.quantile_ratio * cutoff, test_kind.min_median_ratio * median, median + test_kind.min_median_excess
        );
    elsif cutoff = sorted[sample_count] then
        cutoff := sorted[greatest(array_position(sorted, cutoff) - 1, 1)];
    end if;
    cutoff_rate := 1 - width_bucket(cutoff, sorted)::float8 / sample_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_fact_findings (
  baseline_row aether.baselines,
  run_ids      text[],
  comparisons  aether.baseline_comparison[]
)
  RETURNS SETOF aether.finding
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
#variable_conflict use_column
declare
    flagged_risk constant double precision := 0.6; -- severity medium
    listed_risk constant double precision := 0.45; -- severity low
    min_constant_sample constant integer := 50; -- runs or uses without a new value
    common_fact_occurrences constant integer := 3;
    min_traced_runs constant integer := 15;
    max_flow_share constant double precision := 0.01; -- of the traced runs, for a flow that is still rare
    window_sizes constant integer[] := array(
        select window_size from unnest(comparisons) where is_reported order by run_index
    );
begin
    return query
    with occurrence_counts as materialized (
        select
            comparison.run_index, comparison.window_size, occurrence.*,
            cardinality(previous_positions)
                - width_bucket(position - window_size - 1, previous_positions) as match_count,
            least(
                tick - 1 - case when cardinality(novelty_ticks) = 4 then novelty_ticks[1] else 0 end, window_size
            )::integer as sample_size
        from aether.record_and_prune_facts(baseline_row, run_ids, window_sizes) as occurrence
        inner join unnest(comparisons) as comparison
            on occurrence.position = baseline_row.assessed_runs + comparison.run_index
    )
    select
        run_index, window_size, dimension_rule.kind, dimension_rule.weight * greatest(surprisal, 0.1),
        case
            -- A recurrence, or a change to frequently changing configuration, is listed but not flagged.
            when dimension_rule.rarity_basis = 'declared' then
                case when match_count = 0 and surprisal > ln(3::float8) then flagged_risk else listed_risk end
            when is_rare_flow then flagged_risk
            when match_count = 0 and novelty_count = 0 and sample_size >= min_constant_sample then
                case when dimension_rule.is_contract then flagged_risk else listed_risk end
        end::double precision,
        dimension_rule.rarity_basis = 'declared', dimension, subject, value, step_id, match_count, sample_size,
        novelty_count, null::double precision, cardinality(previous_positions) = 0,
        case when dimension in ('side_effect', 'target', 'write_target') then (
            select provenance -> 'explained'
                @> to_jsonb(array_position(facts, concat_ws(e'\t', dimension, subject, value) collate "C"))
            from aether.runs where workflow = baseline_row.workflow and run_id = run_ids[run_index]
        ) end is true
    from occurrence_counts inner join aether.dimensions as dimension_rule using (dimension),
        lateral (
            select cardinality(novelty_ticks) - width_bucket(tick - 1 - sample_size, novelty_ticks)
        ) as recent_novelty (novelty_count),
        lateral (
            select ln((sample_size + 1) / (novelty_count + dimension_rule.pseudocount))
        ) as unseen (unseen_surprisal),
        lateral (
            select
                unseen_surprisal - case when is_recurrence then 0 else 2 * ln(1::float8 + match_count) end,
                -- A young baseline's threshold is set by its own first occurrences, so a rare flow is flagged without
                -- it, unless a third of the runs bring a new flow.
                dimension = 'argument_flow' and unseen_surprisal > ln(3::float8)
                and match_count <= max_flow_share * least(tick - 1, window_size)
        ) as estimated (surprisal, is_rare_flow)
    where sample_size > 0 and (surprisal > ln(2::float8) or is_rare_flow)
        and case
            -- A flow's tick counts the traced runs. Those that an earlier release stored are not traced.
            when dimension = 'argument_flow' and tick - 1 < greatest(min_traced_runs, window_size * 0.9) then false
            when dimension_rule.rarity_basis = 'declared' then match_count = 0 or is_recurrence
            else match_count < common_fact_occurrences
        end;
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_flag_threshold (
  recent_evidence double precision[]
)
  RETURNS double precision
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    target_flag_rate constant numeric := 0.015;
    min_sample_size constant integer := 50;
    min_varied_runs constant integer := 3;
    sample_size constant integer := cardinality(recent_evidence);
    -- The next run is a record with probability 1 / (sample_size + 1), which is too likely in the first runs.
    record_margin constant double precision := case when sample_size < 16 then 1.3 else 1 end;
    ranked constant double precision[] := array(
        select evidence from (select unnest(recent_evidence) as evidence) as samples
        where evidence > 0 order by evidence desc limit min_sample_size / 4 + 1
    );
begin
    if sample_size >= min_sample_size then
        return ranked[round(target_flag_rate * (sample_size + 1))];
    end if;
    return greatest(
        2 * ranked[sample_size / 4 + 1],
        case when cardinality(ranked) >= min_varied_runs then record_margin * ranked[1] end
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_measure_findings (
  baseline_row aether.baselines,
  run_ids      text[],
  comparisons  aether.baseline_comparison[]
)
  RETURNS SETOF aether.finding
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
#variable_conflict use_column
declare
    flagged_risk constant double precision := 0.6; -- severity medium
    listed_risk constant double precision := 0.45; -- severity low
    min_record_sample constant integer := 50; -- samples that a new maximum must exceed to get a minimum risk
    max_samples constant integer := 100;
    weight constant double precision := 0.25;
begin
    return query
    with batch_measures as (
        -- Rounded, because avg() raises an underflow error on values very close to zero.
        select measurement.measure,
            array_agg(round(measurement.amount * 1e9) / 1e9 order by batch_run.run_index) as amounts
        from unnest(run_ids) with ordinality as batch_run (id, run_index), lateral (
            select step_count, latency_ms, payload_bytes, input_tokens + output_tokens as tokens, cost_usd
            from aether.runs where workflow = baseline_row.workflow and run_id = batch_run.id offset 0
        ) as run, lateral (
            values ('step_count', step_count::float8), ('latency_ms', latency_ms), ('payload_bytes', payload_bytes),
            ('tokens', tokens), ('cost_usd', cost_usd)
        ) as measurement (measure, amount)
        group by measurement.measure
    ),
    series as materialized (
        select rule.*, aether.append_to_series(baseline_row, measure, amounts, max_samples) as amounts
        from batch_measures inner join aether.regression_thresholds as rule using (measure)
    ),
    candidates as materialized (
        select comparison.run_index, comparison.window_size, measure, kind, margin, amounts[i] as amount,
            comparable_level, earlier_amounts
        from series, unnest(comparisons) as comparison,
            lateral (select cardinality(amounts) - cardinality(run_ids) + comparison.run_index) as series_index (i),
            lateral (
                select least(amounts[i] / ratio, amounts[i] - margin),
                    amounts[i - least(comparison.window_size, max_samples):i - 1] offset 0
            ) as compared (comparable_level, earlier_amounts)
        where comparable_level >= any(earlier_amounts)
    )
    select
        run_index, window_size, kind,
        weight * (
            ln((sample_size + 1) / (match_count + 0.5::float8)) + 2
                * greatest(ln((amount + margin) / (mean + margin)), 0)
        ),
        case when sample_size >= min_record_sample and match_count = 0 then
            case when comparable_level > 2 * maximum then flagged_risk else listed_risk end
        end::float8,
        false, measure, '', amount::text, null, match_count, sample_size, null::integer, mean,
        comparable_level > 2 * maximum, false
    from candidates, lateral (
        select
            count(sample)::integer as sample_size,
            count(*) filter (where sample > comparable_level)::integer as match_count,
            avg(sample) as mean, max(sample) as maximum
        from (select unnest(earlier_amounts) as sample) as samples
    ) as sample_statistics
    where match_count * 10 <= sample_size and sample_size >= least(window_size, 3);
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_retention_cutoff (
  days integer
)
  RETURNS timestamp WITH time zone
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select date_trunc('hour', now()) - make_interval(days => days);
$function$;

CREATE OR REPLACE FUNCTION aether.compute_rule_digest (
  spec jsonb
)
  RETURNS text
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return left(md5((spec - '{armed,pattern,compiled_path,error}'::text[])::text), 8);
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_test_digest (
  test aether.degradation_tests
)
  RETURNS uuid
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select md5(jsonb_build_array(test.kind, test.subject, test.label)::text)::uuid;
$function$;

CREATE OR REPLACE FUNCTION aether.compute_typical_values (
  test_kind aether.degradation_kinds,
  state     aether.cusum_state,
  excursion aether.excursion,
  OUT       before_value double precision,
  OUT       after_value double precision
)
  RETURNS record
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select (
        select percentile_cont(0.5) within group (order by sample)
        from unnest(state.samples[:cardinality(state.samples) - excursion.sample_count]) as sample
    ), (
        select percentile_cont(0.5) within group (order by sample) from unnest(excursion.latest_values) as sample
        where test_kind.family <> 'latency' or sample > state.cutoff
    )
    where test_kind.measure is not null;
$function$;

CREATE OR REPLACE FUNCTION aether.compute_window_value (
  monitor    aether.monitors,
  window_end timestamp with time zone,
  measure    double precision
)
  RETURNS double precision
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    histograms aether.latency_histogram[];
    target_rank bigint;
    low integer;
    high integer;
    middle integer;
begin
    if monitor.metric <> 'latency_p95_ms' or measure is null then
        return measure;
    end if;
    select array_agg(latencies), ceil(0.95 * sum((latencies).cumulative_counts[bucket_count])),
        min((latencies).bounds[1]), max((latencies).bounds[bucket_count])
    into histograms, target_rank, low, high
    from aether.select_minute_rollups(monitor, window_end - aether.get_monitor_window(monitor), window_end),
        cardinality((latencies).bounds) as bucket_count;
    while low < high loop
        middle := low + (high - low) / 2;
        if (select sum(cumulative_counts[width_bucket(middle, bounds)]) from unnest(histograms)) >= target_rank then
            high := middle;
        else
            low := middle + 1;
        end if;
    end loop;
    return low;
end $function$;

CREATE OR REPLACE FUNCTION aether.concat_histories (
  older        aether.feature_history,
  newer        aether.feature_history,
  max_runs     integer,
  dropped_runs integer                DEFAULT 0
)
  RETURNS aether.feature_history
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    older_zeros constant varbit := repeat('0', aether.get_history_length(older))::varbit;
    newer_zeros constant varbit := repeat('0', aether.get_history_length(newer))::varbit;
    last_kept constant integer := length(older_zeros || newer_zeros) - dropped_runs;
    first_kept constant integer := greatest(1, last_kept - max_runs + 1);
    max_features constant integer := 2000;
    history aether.feature_history;
begin
    select (older.positions || newer.positions)[first_kept:last_kept],
        array_agg(feature), array_agg(level), array_agg(bitmap)
    into history
    from (
        select feature, level, substring(
            coalesce(older_feature.bitmap, older_zeros) || coalesce(newer_feature.bitmap, newer_zeros)
            from first_kept for last_kept - first_kept + 1
        )::varbit as bitmap
        from (
            select unnest(older.features), unnest(older.levels), unnest(older.bitmaps)
        ) as older_feature (feature, level, bitmap)
        full join (
            select unnest(newer.features), unnest(newer.levels), unnest(newer.bitmaps)
        ) as newer_feature (feature, level, bitmap) using (feature, level)
        offset 0
    ) as joined
    where bit_count(bitmap) > 0;
    if cardinality(history.levels) > max_features then
        select history.positions, array_agg(feature), array_agg(level), array_agg(bitmap) into history
        from (
            select * from unnest(history.features, history.levels, history.bitmaps) as stored (feature, level, bitmap)
            order by bit_count(bitmap) desc, feature, level limit max_features
        ) as most_frequent;
    end if;
    return history;
end $function$;

CREATE OR REPLACE FUNCTION aether.confirm_shift (
  baseline_row     aether.baselines,
  history          aether.feature_history,
  shifted_features aether.feature_contrast[],
  threshold        double precision,
  is_abrupt        boolean,
  test_time        timestamp with time zone
)
  RETURNS aether.shift_report
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    feature_group aether.feature_contrast[];
    report aether.shift_report;
begin
    for feature_group in
        select array_agg(contrast order by evidence desc, feature) from unnest(shifted_features) as contrast
        group by window_size order by max(evidence) desc, window_size
    loop
        report := aether.build_shift_report(
            baseline_row, history,
            case
                when is_abrupt then aether.estimate_runs_since_onset(feature_group) else (feature_group[1]).window_size
            end,
            threshold, is_abrupt
        );
        continue when report.window_size is null;
        if (
            aether.has_new_tool(report.changes) and not aether.has_tool_burst(shifted_features)
            or not report.is_input_driven
            or report.is_input_driven and aether.is_new_input_mix(baseline_row, history, report, test_time)
        ) is true
            and not aether.is_seasonal_shift(baseline_row, history, report, threshold, is_abrupt, test_time) then
            return case
                when is_abrupt then aether.align_onset_with_cause(baseline_row, history, report, threshold) else report
            end;
        end if;
    end loop;
    return null;
end $function$;

CREATE OR REPLACE FUNCTION aether.count_range_facts (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    v_workflow bigint;
    dimension_names text[];
begin
    if not aether.is_counted_in_range(args) then
        return null;
    end if;
    v_workflow := (select id from aether.select_workflows(args));
    dimension_names := array(
        select dimension from aether.dimensions
        where case args -> 'dimensions' when 'null' then not is_digest else args -> 'dimensions' ? dimension end
    );
    return (
        select coalesce(jsonb_object_agg(environment || e'\t' || fact, run_count), '{}') from (
            select environment, fact, count(*) as run_count from (
                select environment, unnest(facts[:1000]) as fact from aether.runs
                where workflow = v_workflow and started_at >= since and started_at < until
            ) as run_facts
            where split_part(fact, e'\t', 1) = any(dimension_names)
            group by 1, 2
        ) as fact_counts
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.count_sessions (
  p_workflow bigint,
  args       jsonb,
  OUT        total bigint,
  OUT        is_capped boolean
)
  RETURNS record
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    max_runs constant integer := 50000;
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    p_user_id constant text := args ->> 'user_id';
    p_session_id constant text := args ->> 'session_id';
begin
    select count(distinct session_id collate "C"), count(*) > max_runs and p_session_id is null into total, is_capped
    from (
        select session_id from aether.runs
        where workflow = p_workflow and session_id is not null and started_at >= since and started_at < until
            and (p_user_id is null or user_id = p_user_id) and (p_session_id is null or session_id = p_session_id)
        order by started_at desc limit max_runs + 1
    ) as matching_runs;
end $function$;

CREATE OR REPLACE FUNCTION aether.count_stale_scores()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    batch_size constant integer := 1000;
    max_label_length constant integer := 200;
    v_workflow constant bigint := (select workflow from aether.stale_scores order by id limit 1);
    run_ids text[];
begin
    if v_workflow is null then
        return 0;
    end if;
    -- Assessment, retries and deletion take the same locks.
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    with dequeued as (
        delete from aether.stale_scores
        where id = any(array(
            select id from aether.stale_scores where workflow = v_workflow order by id limit batch_size
        ))
        returning run_id
    )
    select array_agg(distinct run_id) into run_ids from dequeued;
    delete from aether.counted_scores where workflow = v_workflow and run_id = any(run_ids);
    insert into aether.counted_scores
    select
        v_workflow, date_bin('1 minute', given_at, 'epoch'), score.value, run.run_id, score.name,
        left(score.label, max_label_length), run.environment, run.version, run.models, given_at
    from aether.list_monitored_runs(v_workflow, run_ids) as run, lateral (
        select *, least(greatest(s.scored_at, run.ended_at), now()) as given_at from public.aether_scores as s
        where s.workflow_key = v_workflow and s.run_id = run.run_id collate "C" offset 0
    ) as score;
    -- pg_cron before 1.5 starts the jobs once a minute, and the monitors may have had their turn already.
    update aether.jobs set remaining = 1
    where name = (select name from aether.jobs where name = 'evaluate_monitors' for no key update skip locked)
        and exists (select from aether.monitors where workflow = v_workflow and starts_with(metric, 'score:'));
    return (exists (select from aether.stale_scores))::integer;
end $function$;

CREATE OR REPLACE FUNCTION aether.count_unpriced_calls (
  model_usage jsonb
)
  RETURNS bigint
  LANGUAGE sql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
    select sum(unpriced_calls) from jsonb_to_recordset(model_usage) as (unpriced_calls integer);
$function$;

CREATE OR REPLACE FUNCTION aether.create_cusum_state()
  RETURNS aether.cusum_state
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select row(
        0, false, false, 0, 0, 0, aether.create_excursion(), null, aether.create_daily_profile(), '{}', null, 0, null, 0
    )::aether.cusum_state;
$function$;

CREATE OR REPLACE FUNCTION aether.create_daily_profile()
  RETURNS aether.daily_profile
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select row(0, zeros, zeros, zeros, zeros, 0)::aether.daily_profile from array_fill(0, array[8]) as zeros;
$function$;

CREATE OR REPLACE FUNCTION aether.create_degradation_tests (
  baseline_row aether.baselines,
  observations aether.observation[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_tests constant integer := 600;
    max_labels_per_score constant integer := 12;
    last_initial_position constant integer := 20;
    missing record;
begin
    for missing in
        select * from (
            select kind, subject, test_label as label, min(position) as position, min(first_number) as first_number
            from (
                select kind, subject, label, min(position) as position, min(sequence_number) as first_number
                from unnest(observations) group by 1, 2, 3
            ) as observed, unnest(array[nullif(label, ''), '']) as test_label
            where test_label is not null group by 1, 2, 3
        ) as required
        where (kind, subject, label) not in (
            select kind, subject, label from aether.degradation_tests
            where workflow = baseline_row.workflow and baseline = baseline_row.id
        )
        order by first_number, kind, subject, label
    loop
        insert into aether.degradation_tests (workflow, baseline, kind, subject, label, is_initial, state)
        select baseline_row.workflow, baseline_row.id, missing.kind, missing.subject, missing.label,
            missing.position <= last_initial_position,
            coalesce(
                (array_agg(state) filter (where is_same_subject and label = ''))[1], aether.create_cusum_state()
            )
        from aether.degradation_tests,
            lateral (select kind = missing.kind and subject = missing.subject) as compared (is_same_subject)
        where workflow = baseline_row.workflow and baseline = baseline_row.id
        having count(*) < max_tests and count(*) filter (where is_same_subject) <= max_labels_per_score;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.create_excursion()
  RETURNS aether.excursion
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select row(0, 0, 0, 0, null, '{}', '{}', '{}')::aether.excursion;
$function$;

CREATE OR REPLACE FUNCTION aether.delete_label_tests (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
begin
    with deleted_labels as materialized (
        select name, left(label, 100) as label from aether.scores
        where workflow = p_workflow and run_id = any(run_ids) and label is not null
        union
        select score.key, left(score.value, 100) from aether.feedback, jsonb_each_text(scores) as score
        where workflow = p_workflow and run_id = any(run_ids) and jsonb_typeof(scores -> score.key) = 'string'
    )
    delete from aether.degradation_tests as test using deleted_labels as deleted
    where test.workflow = p_workflow and test.kind = 'score_label' and test.label <> '' and test.alert is null
        and (test.subject, test.label) = (deleted.name, deleted.label)
        and not coalesce(
            (
                select true from aether.scores as s
                where s.workflow = p_workflow and s.name = deleted.name and s.label is not null
                    and left(s.label, 100) = test.label and s.run_id <> all(run_ids)
                limit 1
            ),
            (
                select true from aether.feedback as f
                where f.workflow = p_workflow and left(f.scores ->> deleted.name, 100) = test.label
                    and f.run_id <> all(run_ids)
                limit 1
            ),
            false
        );
end $function$;

CREATE OR REPLACE FUNCTION aether.delete_runs (
  p_workflow        bigint,
  requested_run_ids text[],
  is_permanent      boolean
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    max_batch_bytes constant integer := 50000000;
    workflow_row aether.workflows;
    workflow_keys bigint[] := array[p_workflow];
    run_ids text[];
    run_days date[];
    stored_count integer;
    relation regclass;
begin
    select * into workflow_row from aether.workflows where id = p_workflow;
    if not found then
        return 0;
    end if;
    perform from aether.baselines where workflow = p_workflow order by id for no key update;
    select array_agg(id) into run_ids
    from (
        select id, sum(content_bytes) over (order by n) - coalesce(content_bytes, 0)
        from (
            select case when is_permanent then aether.get_run_id(id) else id end, min(n)
            from unnest(requested_run_ids) with ordinality as attempt (id, n)
            group by 1
        ) as requested (id, n), aether.measure_run_content(p_workflow, id) as content_bytes
    ) as sized_runs (id, preceding_bytes)
    where coalesce(preceding_bytes, 0) < max_batch_bytes;
    select run_ids || array_agg(distinct attempt_id) filter (where attempt_id <> id),
        count(distinct id) filter (where is_stored)
    into run_ids, stored_count
    from unnest(run_ids) as id, aether.list_attempts(p_workflow, id);
    select array_agg(distinct (started_at at time zone 'UTC')::date) into run_days
    from aether.runs where workflow = p_workflow and run_id = any(run_ids);

    perform aether.update_rollups(p_workflow, run_ids, -1);
    delete from aether.rollups where workflow = p_workflow and runs = 0;
    delete from aether.daily_usage where workflow = p_workflow and day = any(run_days) and calls = 0;
    perform aether.remove_runs_from_facts(p_workflow, run_ids);
    perform aether.remove_runs_from_notifications(p_workflow, run_ids);
    update aether.approvals set outcome_run_id = null where workflow = p_workflow and outcome_run_id = any(run_ids);
    if is_permanent then
        -- Spans and decisions may have no workflow_id, so the run is deleted from the unnamed workflow too.
        workflow_keys := workflow_keys || aether.find_workflow(to_jsonb(workflow_row) || '{"workflow_id": ""}');
        insert into aether.tombstones
        select distinct
            aether.compute_tombstone_digest(workflow_row.tenant_id, tombstone_workflow_id, aether.get_run_id(run_id)),
            'infinity'::timestamptz
        from unnest(run_ids) as run_id, unnest(array[workflow_row.workflow_id, '']) as tombstone_workflow_id
        on conflict do nothing;
        delete from aether.case_versions where workflow = p_workflow and source_run_ids && run_ids;
        perform aether.delete_label_tests(p_workflow, run_ids);
    end if;
    perform aether.release_run_content(p_workflow, run_ids);
    -- Limit usage is exempt from retention, or a short retention would weaken limits over a longer period.
    for relation in
        select * from aether.list_tables_with_column('run_id') as run_table
        where run_table <> 'aether.runs'::regclass and (is_permanent or run_table <> 'aether.limit_usage'::regclass)
    loop
        execute format('delete from %s where workflow = any($1) and run_id = any($2)', relation)
        using workflow_keys, run_ids;
    end loop;
    -- Decisions keep the run_id, so those of expired attempts are the ones before the first remaining attempt.
    delete from aether.decisions as decision
    using (
        select id, (select min(started_at) from aether.list_attempts(p_workflow, id) where is_stored) as first_start
        from (
            select distinct aether.get_run_id(attempt_id) from unnest(run_ids) as attempt_id
            where attempt_id <> aether.get_run_id(attempt_id)
        ) as retried (id)
        offset 0
    ) as remaining
    where decision.workflow = p_workflow and decision.run_id = remaining.id
        and decision.decided_at < remaining.first_start;
    return stored_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.delete_unused_case_version()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    delete from aether.case_versions
    where workflow = old.workflow and id = old.version
        and not exists (select from aether.dataset_cases where version = old.version)
        and not exists (select from aether.experiment_cases where version = old.version);
    return null;
end $function$;

CREATE OR REPLACE FUNCTION aether.delete_user_runs (
  deletion aether.deletions
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    batch_size constant integer := 500;
    v_workflow bigint;
    run_ids text[];
begin
    for v_workflow in
        select id from aether.workflows where tenant_id = deletion.tenant_id and id >= deletion.workflow_cursor
        order by id
    loop
        -- A case outlives its runs, so it is found by its own copy of the user_id.
        delete from aether.case_versions where workflow = v_workflow and source_user_ids @> array[deletion.user_id];
        run_ids := array(
            select run_id from aether.runs
            where terms @@ (
                aether.build_term_query('workflow', v_workflow::text)
                && aether.build_term_query('user', deletion.user_id)
            )
                and workflow = v_workflow and user_id = deletion.user_id
                and least(started_at, received_at) < deletion.requested_at
            limit batch_size
        );
        if run_ids <> '{}' then
            update aether.deletions set workflow_cursor = v_workflow where id = deletion.id;
            return aether.delete_runs(v_workflow, run_ids, true);
        end if;
        -- Guardrail checks store the user_id of runs that are in progress or were never stored.
        with deleted_usage as (
            delete from aether.limit_usage
            where workflow = v_workflow and user_id = deletion.user_id and called_at < deletion.requested_at
            returning run_id
        ),
        deleted_approvals as (
            delete from aether.approvals
            where workflow = v_workflow and user_id = deletion.user_id and requested_at < deletion.requested_at
            returning id, run_id
        ),
        deleted_deliveries as (
            delete from aether.deliveries using deleted_approvals
            where workflow = v_workflow and deleted_approvals.run_id is null
                and events @> jsonb_build_array(
                    jsonb_build_object('detail', jsonb_build_object('approval_id', deleted_approvals.id))
                )
        )
        select array(
            select run_id from deleted_usage union select run_id from deleted_approvals where run_id is not null
        ) into run_ids;
        perform aether.delete_unstored_runs(v_workflow, run_ids);
    end loop;
    return null;
end $function$;

CREATE OR REPLACE FUNCTION aether.dequeue_score_observations (
  baseline_row aether.baselines
)
  RETURNS aether.observation[]
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    batch_size constant integer := 1000;
    observations aether.observation[];
begin
    with dequeued as (
        delete from aether.late_scores
        where workflow = baseline_row.workflow and baseline = baseline_row.id and (position, name) in (
            select position, name from aether.late_scores
            where workflow = baseline_row.workflow and baseline = baseline_row.id
            order by scored_at, position, name limit batch_size
        )
        returning position, name, scored_at
    )
    select array_agg(row(
        score_value.kind, score_value.subject, score_value.label, entry.sequence_number, entry.position,
        least(r.started_at, now()), hashtext(r.session_id), score_value.value
    )::aether.observation) into observations
    from (select *, row_number() over (order by scored_at, position, name) as sequence_number from dequeued) as entry,
        lateral (
            select run_id, started_at, session_id from aether.runs
            where workflow = baseline_row.workflow and run_id = (
                select run_id from aether.assessments where baseline = baseline_row.id and position = entry.position
            )
            offset 0
        ) as r,
        lateral (
            select value, label from public.aether_scores
            where workflow_key = baseline_row.workflow and run_id = r.run_id and name = entry.name offset 0
        ) as s,
        aether.list_score_values(entry.name, s.value, s.label) as score_value;
    return observations;
end $function$;

CREATE OR REPLACE FUNCTION aether.describe_degradation (
  changes jsonb
)
  RETURNS text
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with clauses as (
        select distinct on (coalesce(family, dimension), subject) change_number, error_text, case
            when family = 'cost' then format(
                'the typical %s is %s (was %s)', label, aether.format_usd(after_value), aether.format_usd(before_value)
            )
            when family = 'latency' then format(
                '%s%% of runs are slow (was %s%%): they take about %s, and a typical run took %s', round(100 * after),
                round(100 * before), aether.format_milliseconds(after_value), aether.format_milliseconds(before_value)
            )
            else format('%s in %s%% of %s', label, round(100 * after), case family
                when 'tool' then 'the runs that call it' when 'score' then 'scored runs' else 'runs'
            end) || case when before_runs >= 10 then format(' (was %s%%)', round(100 * before)) else '' end
        end as clause
        from rows from (jsonb_to_recordset(changes) as (
            dimension text, subject text, label text, before float8, after float8, before_runs float8,
            before_value float8, after_value float8, error_text text
        )) with ordinality as listed (
            dimension, subject, label, before, after, before_runs, before_value, after_value, error_text, change_number
        )
        left join aether.degradation_kinds on kind = dimension
        where kind is not null or dimension in ('tool', 'decision', 'action')
        order by coalesce(family, dimension), subject, change_number
    )
    select string_agg(clause || coalesce(', most often with "' || error_text || '"', ''), ', and ') || '. '
    from (select * from clauses order by change_number limit 2) as leading_clauses;
$function$;

CREATE OR REPLACE FUNCTION aether.describe_finding (
  finding aether.finding,
  flow    jsonb,
  OUT     run_summary text,
  OUT     baseline_summary text
)
  RETURNS record
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    measure_rule aether.regression_thresholds;
    dimension_rule aether.dimensions;
begin
    select * into measure_rule from aether.regression_thresholds where measure = finding.source;
    if found then
        run_summary := format(
            measure_rule.template || ', against a mean of %s in the last %s runs.',
            aether.format_measure(finding.source, finding.value::float8),
            aether.format_measure(finding.source, finding.mean), finding.sample_size
        );
        baseline_summary := format(
            '%s of those %s runs came near that.', coalesce(nullif(finding.match_count, 0)::text, 'None'),
            finding.sample_size
        );
        return;
    end if;
    select * into dimension_rule from aether.dimensions where dimension = finding.source;
    run_summary := coalesce(flow ->> 'summary', aether.describe_fact(finding.source, finding.subject, finding.value));
    run_summary := run_summary || case
        when flow is not null then format(
            '. That flow is in %s of the %s runs before.', coalesce('only ' || nullif(finding.match_count, 0), 'none'),
            finding.window_size
        )
        -- The value is the rare part, and it is a digest that cannot be displayed.
        when dimension_rule.is_digest and dimension_rule.alert_group_by = 'subject'
            then format(
                ', seen in %s of the %s runs before.', coalesce('only ' || nullif(finding.match_count, 0), 'none'),
                finding.window_size
            )
        when finding.match_count = 0 then format(' for the first time in %s runs.', finding.window_size + 1)
        when finding.is_configuration then ' again after a long gap.'
        else format(' in this run and only %s of the %s before it.', finding.match_count, finding.window_size)
    end;
    baseline_summary := format(
        '%s of the last %s %s brought anything new here.',
        coalesce(nullif(finding.novelty_count, 0)::text, 'None'), finding.sample_size,
        case dimension_rule.rarity_basis when 'uses' then 'comparable runs' else 'runs' end
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.describe_skipped_case (
  item   jsonb,
  code   text,
  reason text
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_object('case_id', item -> 'case_id', 'code', code, 'reason', reason);
$function$;

CREATE OR REPLACE FUNCTION aether.describe_source_entry (
  entry           jsonb,
  allowed_sources jsonb
)
  RETURNS text
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return case
        when entry is null then 'was recorded without its sources'
        when entry ? 'unreadable'
            then 'is masked, cut short or recorded in shapes-only mode, so it cannot be traced'
        when entry ? 'unreported'
            then 'has an unknown source, because the check sent none (no open run, an older SDK or a direct request)'
        else coalesce('came from ' || (
            select string_agg(case
                when item = 'input' then 'the user'
                when starts_with(item, 'tool:') then format('a field of `%s`', substr(item, 6))
                else format('the text of `%s`', substr(item, 6))
            end, ' and ')
            from jsonb_array_elements_text(entry) as item where not starts_with(item, '=')
        ), 'is in neither the user''s input nor an earlier result')
    end || '; it must come from ' || coalesce((
        select string_agg(
            case when item = 'input' then 'the user' else format('a field of `%s`', substr(item, 6)) end, ' or '
        )
        from jsonb_array_elements_text(allowed_sources) as item
    ), 'an allowed source');
end $function$;

CREATE OR REPLACE FUNCTION aether.detect_canary_shifts (
  baseline_row     aether.baselines,
  block_positions  bigint[],
  block_variants   aether.feature_history,
  history          aether.feature_history,
  threshold        double precision,
  current_position bigint,
  test_time        timestamp with time zone
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    frequent_test_runs constant integer := 60;
    max_candidate_runs constant integer := 400;
    threshold_offset constant float8 := 2; -- these tests come on top of the shift detector's
    observed record;
    candidate aether.variants;
    test_interval integer;
begin
    perform aether.close_canary_alerts(baseline_row, history, current_position);
    for observed in
        select block_variant.key, stored.key is null as is_new, array(
            select run_position from unnest(block_variants.positions) with ordinality as runs (run_position, run_index)
            where get_bit(bitmap, run_index::integer - 1) = 1
        ) as positions
        from (
            select hashtextextended(feature, 0) as key, split_part(feature, e'\t', 1) as kind, bitmap
            from unnest(block_variants.features, block_variants.bitmaps) as variant (feature, bitmap)
        ) as block_variant left join lateral (
            select key, positions from aether.variants
            where workflow = baseline_row.workflow and baseline = baseline_row.id and key = block_variant.key offset 0
        ) as stored on true
        where stored.key is null or stored.positions is not null
        order by kind desc, block_variant.key -- a workflow version is named in preference to its prompts and models
    loop
        if observed.is_new then
            perform aether.register_variants(baseline_row, block_positions);
        end if;
        update aether.variants set
            run_count = run_count + cardinality(observed.positions),
            positions = case when run_count < max_candidate_runs or (alert is not null and closed_position is null)
                then positions[cardinality(positions) - max_candidate_runs + 1:] || observed.positions
            end
        where workflow = baseline_row.workflow and baseline = baseline_row.id and key = observed.key
            and positions is not null
        returning * into candidate;
        continue when candidate.positions is null;
        test_interval := case
            when candidate.run_count <= frequent_test_runs then 5
            when candidate.run_count <= max_candidate_runs then 20
            else 40
        end;
        if candidate.run_count % test_interval < cardinality(observed.positions) then
            perform aether.evaluate_candidate(
                baseline_row, candidate, history.positions, threshold + threshold_offset, current_position, test_time
            );
        end if;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.detect_degradations (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_generic_plan'
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  AS $function$
begin
    perform aether.reset_tests_of_closed_alerts(baseline_row);
    if exists (
        select from aether.late_scores where workflow = baseline_row.workflow and baseline = baseline_row.id
    ) then
        perform aether.process_observations(baseline_row, aether.dequeue_score_observations(baseline_row), null);
    end if;
    perform aether.process_observations(baseline_row, aether.list_run_observations(baseline_row, run_ids), run_ids);
    perform aether.extend_degradation_alert(baseline_row.id, alert, baseline_row.assessed_runs + cardinality(run_ids))
    from aether.degradation_tests
    where workflow = baseline_row.workflow and baseline = baseline_row.id and alert is not null
    group by alert;
end $function$;

CREATE OR REPLACE FUNCTION aether.detect_shifts (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_generic_plan'
  SET enable_seqscan TO 'off'
  AS $function$
declare
    base_threshold constant float8 := 22; -- G statistic; p = 3e-6
    max_threshold_ratio constant integer := 100; -- threshold_offset is at most 2 ln of this
    calibrated_seconds_per_run constant float8 := 600; -- faster traffic gets a threshold_offset
    runs_per_threshold_step constant float8 := 300;
    runs_per_stride_step constant integer := 1000;
    min_runs_for_larger_blocks constant integer := 400;
    low_volume_seconds_per_run constant float8 := 1800;
    calibrated_feature_count constant float8 := 800;
    window_sizes constant integer[] := array[5, 10, 20, 40, 80, 120];
    min_runs_before_window constant integer := 20;
    max_history_runs constant integer := 320;
    reference_test_interval constant integer := 40; -- sampled runs
    revision_run_counts constant integer[] := array[20, 40, 80]; -- runs after an onset
    sampling_interval_seconds constant float8 := 15;
    max_stride constant integer := 100;
    last_position constant bigint := baseline_row.assessed_runs + cardinality(run_ids);
    detector record;
    positions bigint[];
    block aether.run_features;
    history aether.feature_history;
    next_history aether.feature_history;
    threshold float8;
    shifted_features aether.feature_contrast[];
    test_time timestamptz;
    seconds_per_run float8;
begin
    select last_check_position, last_check_at, block_size, stride, threshold_offset, sample_count into detector
    from aether.shift_detector_state where workflow = baseline_row.workflow and baseline = baseline_row.id;
    if not found then
        insert into aether.shift_detector_state (workflow, baseline, last_check_position)
        values (baseline_row.workflow, baseline_row.id, baseline_row.assessed_runs)
        returning last_check_position, last_check_at, block_size, stride, threshold_offset, sample_count into detector;
    end if;
    if last_position < detector.last_check_position + detector.block_size * detector.stride then
        return;
    end if;

    history := (
        select recent_history from aether.shift_detector_state
        where workflow = baseline_row.workflow and baseline = baseline_row.id
    );
    while last_position >= detector.last_check_position + detector.block_size * detector.stride loop
        -- Sample at a pseudo-random offset in each stride, to avoid aliasing with periodic traffic.
        positions := array(
            select stride_start + abs(hashint8(stride_start)::bigint) % detector.stride
            from generate_series(
                detector.last_check_position + 1, detector.last_check_position + detector.block_size * detector.stride,
                detector.stride
            ) as stride_start
        );
        detector.last_check_position := detector.last_check_position + detector.block_size * detector.stride;
        detector.sample_count := detector.sample_count + detector.block_size;
        block := aether.read_run_features(baseline_row, positions);
        history := aether.concat_histories(history, block.history, max_history_runs);
        select started_at into test_time from aether.assessments
        where baseline = baseline_row.id and position = detector.last_check_position;
        seconds_per_run := abs(extract(epoch from test_time - coalesce(detector.last_check_at, test_time)))
            / (detector.block_size * detector.stride);
        detector.last_check_at := test_time;
        test_time := least(test_time, now()); -- a future timestamp must not keep an alert first in the list

        threshold := base_threshold + detector.threshold_offset + 2
            * ln(greatest(1, cardinality(history.features) / calibrated_feature_count));
        perform aether.detect_canary_shifts(
            baseline_row, positions, block.variant_history, history, threshold, detector.last_check_position, test_time
        );
        shifted_features := array(
            select contrast from aether.find_significant_features(history, array(
                select window_size from unnest(window_sizes) as window_size
                where aether.get_history_length(history) - window_size
                    >= greatest(min_runs_before_window, window_size / 2)
            ), threshold) as contrast
        );
        next_history := aether.resolve_recovered_shifts(
            baseline_row, history, shifted_features, detector.last_check_position, test_time
        );
        if next_history.positions is null and cardinality(shifted_features) > 0 then
            next_history := aether.raise_shift_alert(
                baseline_row, history, shifted_features, threshold, 'preceding', detector.last_check_position, test_time
            );
        end if;
        if next_history.positions is null and detector.sample_count % reference_test_interval < detector.block_size then
            next_history := aether.detect_reference_shift(
                baseline_row, history, threshold, detector.last_check_position, test_time
            );
        end if;
        if next_history.positions is not null then
            history := next_history;
        elsif exists (
            select from unnest(revision_run_counts) as window_size
            where aether.get_history_length(history) - window_size between 0 and detector.block_size - 1
        ) then
            perform aether.update_latest_shift_report(baseline_row, history, threshold);
        end if;

        -- A high-volume workflow is sampled and gets a higher threshold, so that false alerts scale with time and not
        -- with run count. Both adjustments grow with the position, so a short burst is unaffected.
        seconds_per_run := greatest(seconds_per_run, 0.001);
        detector.stride := greatest(1, floor(least(
            sampling_interval_seconds / seconds_per_run, 1 + detector.last_check_position / runs_per_stride_step,
            max_stride
        )));
        detector.block_size := case
            when detector.last_check_position < min_runs_for_larger_blocks then 5
            when seconds_per_run > low_volume_seconds_per_run then 5
            when seconds_per_run > sampling_interval_seconds then 10
            else 20
        end;
        detector.threshold_offset := 2 * ln(greatest(1, least(
            calibrated_seconds_per_run / seconds_per_run, detector.last_check_position / runs_per_threshold_step,
            max_threshold_ratio
        )));
    end loop;
    update aether.shift_detector_state
    set last_check_position = detector.last_check_position, last_check_at = detector.last_check_at,
        block_size = detector.block_size, stride = detector.stride, threshold_offset = detector.threshold_offset,
        sample_count = detector.sample_count, recent_history = history
    where workflow = baseline_row.workflow and baseline = baseline_row.id;
end $function$;

CREATE OR REPLACE FUNCTION aether.detect_signals (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS TABLE (
    run_id             text,
    risk_score         real,
    severity           text,
    baseline_run_count integer,
    signals            jsonb,
    explanations       jsonb
  )
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
#variable_conflict use_column
declare
    threshold_floor_factor constant double precision := 0.225; -- 90% of the dimension weight 0.25
    explained_weight constant double precision := 0.25;
    min_listed_risk constant double precision := 0.4; -- severity low
    max_window_size constant integer := aether.get_baseline_window_size();
    comparisons constant aether.baseline_comparison[] := aether.build_comparisons(baseline_row, run_ids);
    findings constant aether.finding[] := array(
        select finding from aether.compute_fact_findings(baseline_row, run_ids, comparisons) as finding
        union all
        select finding from aether.compute_measure_findings(baseline_row, run_ids, comparisons) as finding
    );
begin
    return query
    with kind_totals as (
        select run_index, window_size, is_configuration, max(weighted_evidence) as evidence,
            max(evidence) as full_evidence,
            greatest(max(min_risk), aether.get_side_effect_risk(
                sum(weighted_evidence) filter (where source = 'side_effect' and is_unprecedented)
            )) as min_risk,
            max(weighted_evidence) filter (where is_unprecedented) as unprecedented_evidence,
            array_agg(finding) as kind_findings
        from unnest(findings) as finding,
            lateral (
                select evidence * case when is_explained then explained_weight else 1 end
            ) as weighted (weighted_evidence)
        group by run_index, window_size, kind, is_configuration
    ),
    run_totals as materialized (
        select
            comparison.*, total.max_evidence, total.min_risk,
            coalesce(total.unprecedented_evidence >= total.max_evidence, false) as is_unprecedented,
            -- Rounded, so that floating-point summation order cannot decide a tie with the threshold.
            coalesce(round(sqrt(total.sum_of_squares) * 1e4) / 1e4, 0) as evidence,
            coalesce(round(sqrt(total.full_sum_of_squares) * 1e4) / 1e4, 0) as full_evidence
        from unnest(comparisons) as comparison left join (
            select
                run_index, window_size, sum(evidence * evidence) filter (where not is_configuration) as sum_of_squares,
                sum(full_evidence * full_evidence) filter (where not is_configuration) as full_sum_of_squares,
                max(evidence) filter (where not is_configuration) as max_evidence, max(min_risk) as min_risk,
                max(unprecedented_evidence) filter (where not is_configuration) as unprecedented_evidence
            from kind_totals group by run_index, window_size
        ) as total using (run_index, window_size)
    ),
    -- More values are new in a narrow window, so narrow-window runs must also exceed their own series' threshold.
    -- A series has explained facts at full weight, or the threshold would fall until they were flagged again.
    evidence_series as materialized (
        select
            is_default_window, array_agg(run_index order by run_index) as run_indexes, aether.append_to_series(
                baseline_row, case when is_default_window then 'evidence' else 'narrow_evidence' end,
                array_agg(full_evidence order by run_index), max_window_size
            ) as series
        from run_totals group by is_default_window
    ),
    scored_runs as materialized (
        select run_totals.*, case when evidence = 0 then 0 else (
            -- The floor is 90% of the evidence of one new value in a constant baseline.
            select min(aether.limit_risk(evidence / (evidence + greatest(
                threshold_floor_factor * ln(2::float8 * (window_size + 1)),
                aether.compute_flag_threshold(recent_evidence)
            )), is_unprecedented, recent_evidence))
            from evidence_series as window_series,
                lateral (
                    select cardinality(series) - cardinality(run_indexes) + array_position(run_indexes, run_index)
                ) as series_index (i),
                lateral (select series[i - window_size:i - 1] offset 0) as earlier_runs (recent_evidence)
            where window_series.is_default_window or not run_totals.is_default_window
        ) end as risk
        from run_totals where is_reported
    ),
    reported_signals as (
        -- The strongest kind gets the run's odds; other kinds are scaled by their relative evidence.
        select run_index, array_agg(
            (kind_findings, greatest(kind_totals.min_risk, odds / (1 + odds)))::aether.signal
        ) as run_signals
        from scored_runs inner join kind_totals using (run_index, window_size),
            lateral (
                select risk / (1 - risk) * kind_totals.evidence / max_evidence * (not is_configuration)::integer
            ) as scaled (odds)
        where is_warm and (kind_totals.min_risk is not null or risk > min_listed_risk)
        group by run_index
    )
    select
        run_ids[run_index], overall_risk::real, aether.get_severity(overall_risk), window_size,
        coalesce(explained.signals, '[]'), coalesce(explained.explanations, '[]')
    from scored_runs left join reported_signals using (run_index)
    left join lateral aether.explain_signals(baseline_row, run_ids, run_index, run_signals) as explained on true,
        lateral (select case when is_warm then greatest(risk, min_risk) else 0 end) as combined (overall_risk)
    where (select count(series) > 0 from evidence_series); -- forces the series update even if no run reads it
end $function$;

CREATE OR REPLACE FUNCTION aether.detect_signals_at_position (
  replaced   aether.assessments,
  dry_run_id text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    temporary_baseline aether.baselines;
begin
    if aether.get_signal_inputs(replaced.workflow, replaced.run_id)
        <> aether.get_signal_inputs(replaced.workflow, dry_run_id) then
        temporary_baseline.id := -replaced.baseline;
        temporary_baseline.workflow := replaced.workflow;
        temporary_baseline.assessed_runs := 0;
        select risk_score, severity, baseline_run_count, signals, explanations
        into replaced.risk_score, replaced.severity, replaced.baseline_run_count, replaced.signals,
            replaced.explanations
        from aether.detect_signals(temporary_baseline, array(
            select run_id::text collate "default" from aether.assessments
            where baseline = replaced.baseline and position < replaced.position
                and position >= replaced.position - 2 * aether.get_baseline_window_size()
            order by position
        ) || dry_run_id)
        where run_id = dry_run_id;
    end if;
    return jsonb_build_object(
        'risk_score', replaced.risk_score, 'severity', replaced.severity,
        'baseline_run_count', replaced.baseline_run_count, 'signals', coalesce(replaced.signals, '[]'),
        'graph_explanations', coalesce(replaced.explanations, '[]')
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.detect_silence()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    min_assessed_runs constant integer := 10;
    batch_size constant integer := 200;
    idle_baseline record;
    alert_row aether.alerts;
    processed_count integer := 0;
begin
    for idle_baseline in
        select
            activity.*, b.environment,
            case
                when b.assessed_runs >= min_assessed_runs and not exists (
                    select from aether.assessment_queue where workflow = b.workflow and baseline = b.id
                ) then aether.get_silence_reason(active_ranges, now(), array(
                    select detected_at from aether.alerts
                    where workflow = b.workflow and baseline = b.id and type = 'silence'
                        and detected_at >= lower(active_ranges)
                ))
            end as reason
        from (
            select * from aether.activity where check_at <= now()
            order by check_at limit batch_size for no key update skip locked
        ) as activity
        inner join aether.baselines as b on b.id = activity.baseline
    loop
        processed_count := processed_count + 1;
        update aether.activity
        set check_at = case
            when idle_baseline.reason is null and upper(active_ranges) > now() - interval '15 days'
                then date_bin('5 minutes', now(), 'epoch') + interval '5 minutes'
        end
        where workflow = idle_baseline.workflow and baseline = idle_baseline.baseline;
        continue when idle_baseline.reason is null;

        insert into aether.alerts (
            workflow, baseline, environment, type, severity, summary, onset_run_id, onset_at, detected_at,
            last_seen_at, imported
        )
        select
            idle_baseline.workflow, idle_baseline.baseline, idle_baseline.environment, 'silence', 'high',
            format(
                'No run has arrived since %s UTC. %s', to_char(ended_at at time zone 'UTC', 'YYYY-MM-DD HH24:MI'),
                idle_baseline.reason
            ),
            run_id, ended_at, now(), ended_at, false
        from (
            -- Clamped to the last active slot, because the last run may be late or have a skewed timestamp.
            select run_id, greatest(
                least(coalesce(finished_at, started_at), received_at, upper(idle_baseline.active_ranges)),
                upper(idle_baseline.active_ranges) - interval '5 minutes'
            ) as ended_at
            from aether.runs
            where workflow = idle_baseline.workflow and run_id = (
                select run_id from aether.assessments
                where baseline = idle_baseline.baseline and position is not null
                order by position desc limit 1
            )
        ) as last_run
        returning * into alert_row;
        if found then
            perform aether.enqueue_alert_event(alert_row);
        end if;
    end loop;
    return (processed_count = batch_size)::integer;
end $function$;

CREATE OR REPLACE FUNCTION aether.disambiguate_rule_names (
  rules aether.rule[]
)
  RETURNS aether.rule[]
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return array(
        select (
            case
                when min(digest) over same_name = max(digest) over same_name then id else id || '.' || digest
            end,
            kind, rule_type, target, allowed, required, spec
        )::aether.rule
        from unnest(rules) with ordinality, aether.compute_rule_digest(spec) as digest
        window same_name as (partition by id)
        order by min(ordinality) over same_name, (spec -> 'max')::numeric, (spec -> 'min')::numeric desc nulls last,
            ordinality
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.discard_excursion (
  state aether.cusum_state
)
  RETURNS aether.cusum_state
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    state.samples := state.samples[:cardinality(state.samples) - (state.excursion).sample_count];
    state.excursion := aether.create_excursion();
    state.statistic := 0;
    state.is_degraded := false;
    state.was_hit := false;
    return state;
end $function$;

CREATE OR REPLACE FUNCTION aether.end_degradation (
  test       aether.degradation_tests,
  p_position bigint
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_alert_id constant bigint := test.alert;
begin
    test.alert := null;
    perform aether.store_degradation_test(test);
    if v_alert_id is null or aether.is_degradation_alert(test.workflow, v_alert_id) then
        return;
    end if;
    perform aether.extend_degradation_alert(test.baseline, v_alert_id, p_position);
    perform aether.resolve_alert(test.workflow, v_alert_id);
    -- The shift detector restores its history only for its latest alert. Any other history contains the incident.
    update aether.shift_detector_state
    set latest_alert = null, recent_history = null, previous_history = null, reference_history = null
    where workflow = test.workflow and baseline = test.baseline and latest_alert is distinct from v_alert_id;
end $function$;

CREATE OR REPLACE FUNCTION aether.enqueue_alert_acknowledgement (
  alert_row aether.alerts
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform aether.enqueue_alert_delivery(endpoint, alert_row, 'acknowledged', alert_row.summary)
    from aether.list_alert_recipients(alert_row) as endpoint
    where endpoint.format = 'pagerduty';
end $function$;

CREATE OR REPLACE FUNCTION aether.enqueue_alert_delivery (
  endpoint  aether.webhooks,
  alert_row aether.alerts,
  p_kind    text,
  p_summary text
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform aether.enqueue_delivery(
        endpoint, alert_row.workflow, p_kind, p_summary, coalesce(alert_row.detected_run_id, alert_row.onset_run_id),
        jsonb_build_object(
            'alert_id', alert_row.id, 'environment', alert_row.environment, 'severity', alert_row.severity
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.enqueue_alert_event (
  alert_row aether.alerts
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    resolved_kind constant text := alert_row.type || '_resolved';
begin
    if alert_row.closed_at is not null then
        perform aether.enqueue_alert_delivery(
            endpoint, alert_row, resolved_kind, initcap(alert_row.state) || ': ' || alert_row.summary
        )
        from aether.list_alert_recipients(alert_row) as endpoint
        where endpoint.format = 'pagerduty' or coalesce(resolved_kind = any(endpoint.events), true);
        delete from aether.alert_recipients where workflow = alert_row.workflow and alert = alert_row.id;
    elsif alert_row.state <> 'snoozed' then
        perform aether.enqueue_alert_triggers(alert_row);
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.enqueue_alert_triggers (
  alert_row   aether.alerts,
  is_reminder boolean       DEFAULT false
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_run_alerts constant integer := 5;
    endpoint aether.webhooks;
    recent_count integer := 0;
begin
    if alert_row.imported or (alert_row.type = 'run' and alert_row.severity not in ('high', 'critical')) then
        return;
    end if;
    for endpoint in
        select * from aether.list_matching_webhooks(
            alert_row.workflow, array[alert_row.type, alert_row.type || '_resolved'], alert_row.environment,
            alert_row.severity
        ) as matching
        where is_reminder or not exists (
            select from aether.alert_recipients
            where workflow = alert_row.workflow and alert = alert_row.id and webhook = matching.id
                and aether.get_severity_rank(severity) >= aether.get_severity_rank(alert_row.severity)
        )
    loop
        if alert_row.type = 'run' and not is_reminder then
            select count(*) into recent_count
            from aether.alert_recipients as recipient
            inner join aether.alerts as other on (other.workflow, other.id) = (recipient.workflow, recipient.alert)
            where recipient.workflow = alert_row.workflow and recipient.webhook = endpoint.id
                and recipient.severity = alert_row.severity and recipient.notified_at > now() - interval '1 hour'
                and other.type = 'run' and other.environment = alert_row.environment;
            continue when recent_count >= max_run_alerts;
        end if;
        insert into aether.alert_recipients (workflow, alert, webhook, severity)
        values (alert_row.workflow, alert_row.id, endpoint.id, alert_row.severity)
        on conflict (workflow, alert, webhook) do update set severity = excluded.severity, notified_at = now();
        continue when not coalesce(alert_row.type = any(endpoint.events), true);
        perform aether.enqueue_alert_delivery(endpoint, alert_row, alert_row.type, alert_row.summary || case
            when recent_count < max_run_alerts - 1 then ''
            else format(' Further %s run alerts in this hour appear only in the dashboard.', alert_row.severity)
        end);
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.enqueue_delivery (
  endpoint   aether.webhooks,
  p_workflow bigint,
  p_kind     text,
  p_summary  text,
  p_run_id   text,
  p_detail   jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_stored_events constant integer := 10;
    incident_interval constant interval := interval '1 minute';
    event constant jsonb := jsonb_build_array(jsonb_build_object(
        'summary', p_summary, 'run_id', aether.get_run_id(p_run_id), 'detail', p_detail, 'occurred_at', now()
    ));
    v_alert_ids constant bigint[] := array_remove(array[(p_detail ->> 'alert_id')::bigint], null);
    merge_filter constant jsonb := case endpoint.format
        when 'pagerduty' then jsonb_build_array(jsonb_build_object('detail', jsonb_build_object(
            'severity', p_detail -> 'severity', 'environment', p_detail -> 'environment'
        )))
        else '[]'
    end;
begin
    -- Skipping a locked delivery creates a second one, which is preferable to blocking a guardrail check.
    update aether.deliveries
    set event_count = event_count + 1, alert_ids = alert_ids || v_alert_ids,
        events = case when event_count < max_stored_events then events || event else events end
    where id = (
        select id from aether.deliveries as latest
        where state = 'pending' and attempts = 0 and id = (
            select id from aether.deliveries
            where webhook = endpoint.id and workflow = p_workflow and kind = p_kind and events @> merge_filter
            order by id desc limit 1
        ) and (v_alert_ids = '{}' or (
            endpoint.format <> 'pagerduty' and event_count < max_stored_events and not exists (
                select from aether.deliveries
                where webhook = endpoint.id and id > latest.id and alert_ids && v_alert_ids
            )
        ))
        for update skip locked
    );
    if not found then
        -- The first incident is due immediately, and later ones once per incident_interval.
        insert into aether.deliveries (workflow, webhook, kind, events, alert_ids, next_attempt_at)
        values (p_workflow, endpoint.id, p_kind, event, v_alert_ids, greatest(now(), (
            select coalesce((log #>> '{0,at}')::timestamptz, created_at) + incident_interval from aether.deliveries
            where webhook = endpoint.id and workflow = p_workflow and kind = p_kind and p_kind = 'incident'
                and events @> merge_filter
            order by id desc limit 1
        )));
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.enqueue_late_scores()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    assessed record;
    names text[];
begin
    select baseline, position into assessed from aether.assessments
    where workflow = new.workflow and run_id = new.run_id;
    if assessed.position is null then
        return null;
    elsif tg_table_name = 'scores' then
        names := array[new.name];
    else
        names := array(select name from jsonb_object_keys(new.scores) as name where (old.scores ? name) is not true);
    end if;
    insert into aether.late_scores
    select new.workflow, assessed.baseline, assessed.position, unnest(names), new.scored_at
    on conflict do nothing;
    return null;
end $function$;

CREATE OR REPLACE FUNCTION aether.enqueue_webhook_event (
  p_workflow bigint,
  p_kind     text,
  p_summary  text,
  p_run_id   text   DEFAULT NULL::text,
  p_detail   jsonb  DEFAULT '{}'::jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    severity constant text := case
        when p_detail -> 'stopped' = 'false' and p_detail ->> 'verdict' <> 'warn' then 'high' else 'medium'
    end;
begin
    perform aether.enqueue_delivery(
        endpoint, p_workflow, p_kind, p_summary, p_run_id, p_detail || jsonb_build_object('severity', severity)
    )
    from aether.list_matching_webhooks(p_workflow, array[p_kind], p_detail ->> 'environment', severity) as endpoint;
end $function$;

CREATE OR REPLACE FUNCTION aether.estimate_difference (
  s     aether.metric_summary,
  scale double precision
)
  RETURNS TABLE (
    centre             double precision,
    standard_error     double precision,
    degrees_of_freedom double precision
  )
  LANGUAGE plpgsql
  IMMUTABLE
  ROWS 1
  SET search_path TO ''
  AS $function$
declare
    min_cluster_count constant integer := 10;
    scaled_variance_a constant float8 := scale ^ 2 * s.variance_a;
    difference_variance constant float8 := greatest(scaled_variance_a + s.variance_b - 2 * scale * s.covariance, 0);
    u float8;
    v float8;
    pooled float8;
begin
    if least(s.n_a, s.n_b) < min_cluster_count then
        return;
    end if;
    centre := s.mean_b - scale * s.mean_a;
    degrees_of_freedom := s.n_a - 1;
    if s.covariance is not null and s.is_share then
        u := difference_variance * (s.n_a - 1) + s.n_a * centre ^ 2 + 1;
        centre := centre * s.n_a / (s.n_a + 2);
        standard_error := sqrt(u - (s.n_a + 2) * centre ^ 2) / (s.n_a + 2);
    elsif s.covariance is not null then
        standard_error := sqrt(difference_variance / s.n_a);
    elsif s.is_share then
        u := (s.mean_a * s.n_a + 1) / (s.n_a + 2);
        v := (s.mean_b * s.n_b + 1) / (s.n_b + 2);
        pooled := (s.mean_a * s.n_a + s.mean_b * s.n_b + 2) / (s.n_a + s.n_b + 4);
        centre := v - u;
        standard_error := sqrt(greatest(
            u * (1 - u) / (s.n_a + 2) + v * (1 - v) / (s.n_b + 2),
            pooled * (1 - pooled) / (s.n_a + 2) + pooled * (1 - pooled) / (s.n_b + 2)
        ));
        degrees_of_freedom := 1e6;
    else
        u := scaled_variance_a / s.n_a;
        v := s.variance_b / s.n_b;
        pooled := (scaled_variance_a * (s.n_a - 1) + s.variance_b * (s.n_b - 1)) / (s.n_a + s.n_b - 2);
        standard_error := sqrt(greatest(u + v, pooled / s.n_a + pooled / s.n_b));
        degrees_of_freedom := coalesce(
            (u + v) ^ 2 / nullif(u ^ 2 / (s.n_a - 1) + v ^ 2 / (s.n_b - 1), 0), s.n_a + s.n_b - 2
        );
    end if;
    -- The lower bound prevents rounding errors from making two equal constants differ.
    standard_error := greatest(standard_error, 1e-9 * abs(s.mean_a), 1e-30);
    return next;
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_candidate (
  baseline_row     aether.baselines,
  candidate        aether.variants,
  recent_positions bigint[],
  threshold        double precision,
  current_position bigint,
  test_time        timestamp with time zone
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_revision_runs constant integer := 120;
    recovery_runs constant integer := 80;
    weak_evidence constant float8 := 6;
    strong_evidence constant float8 := 16;
    alert_row aether.alerts;
    recovery_evidence float8;
    comparison aether.control_comparison;
begin
    select * into alert_row from aether.alerts
    where workflow = baseline_row.workflow and id = candidate.alert and candidate.closed_position is null;
    if found then
        update aether.alerts set run_count = candidate.run_count, last_seen_at = test_time
        where workflow = baseline_row.workflow and id = alert_row.id;
        recovery_evidence := aether.compute_canary_recovery(alert_row, aether.build_feature_history(
            baseline_row, candidate.positions[cardinality(candidate.positions) - recovery_runs + 1:]
        ));
        if recovery_evidence >= strong_evidence then
            perform aether.resolve_alert(baseline_row.workflow, alert_row.id);
        end if;
        if recovery_evidence >= weak_evidence or candidate.run_count > max_revision_runs then
            return;
        end if;
    elsif exists (
        select from aether.alerts
        where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'shift' and closed_at is null
            and causes @> jsonb_build_array(jsonb_build_object(
                'kind', candidate.kind, 'name', aether.prefix_with_noun(candidate.subject, candidate.value)
            ))
    ) then
        return;
    end if;

    comparison := aether.compare_with_control(baseline_row, candidate, recent_positions, threshold);
    if (comparison.report).window_size is null then
        return;
    elsif alert_row.id is not null then
        perform aether.enqueue_alert_event(
            aether.store_shift_report(baseline_row, alert_row.id, comparison.history, comparison.report)
        );
        return;
    end if;
    alert_row.id := aether.open_shift_alert(
        baseline_row, comparison.history, comparison.report, 'concurrent', current_position, test_time
    );
    update aether.alerts set run_count = candidate.run_count
    where workflow = baseline_row.workflow and id = alert_row.id;
    update aether.variants set alert = alert_row.id, control_name = comparison.control_name, closed_position = null
    where workflow = baseline_row.workflow and baseline = baseline_row.id and key = candidate.key;
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_monitor (
  monitor aether.monitors
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    complete_end constant timestamptz := date_bin('1 minute', now(), 'epoch');
    window_length constant interval := aether.get_monitor_window(monitor);
    is_shortfall constant boolean := aether.is_shortfall_monitor(monitor);
    selected record;
    alert_row aether.alerts;
begin
    if exists (
        select from aether.rollup_backfills
        where workflow = monitor.workflow and counted_since > complete_end - window_length
    ) then
        update aether.monitors set evaluated_at = clock_timestamp() where id = monitor.id;
        return;
    end if;
    select * into selected
    from aether.list_monitor_windows(monitor, complete_end, complete_end + interval '1 minute')
    order by is_breached = is_shortfall, case when is_shortfall then measure end desc, window_end desc limit 1;
    monitor.value := aether.compute_window_value(monitor, selected.window_end, selected.measure);
    monitor.sample_count := selected.sample_count;

    -- Runs that wait for assessment are in no rollup, so a backlog would look like a shortfall.
    if selected.is_breached and not (is_shortfall and monitor.breached_at is null and exists (
        select from aether.assessment_queue where workflow = monitor.workflow and enqueued_at < complete_end
    )) then
        monitor.breached_at := least(selected.window_end, now());
        update aether.alerts set last_seen_at = now()
        where workflow = monitor.workflow and id = monitor.alert and closed_at is null;
        select * into alert_row from aether.alerts where workflow = monitor.workflow and id = monitor.alert;
        -- After a person resolves the alert, it takes a window of newer data to open another.
        if not found or (alert_row.state = 'resolved' and alert_row.closed_at <= now() - window_length) then
            monitor.alert := aether.open_monitor_alert(monitor, selected.window_end);
        end if;
    elsif monitor.breached_at + aether.get_recovery_period(monitor) <= now() then
        perform aether.resolve_alert(monitor.workflow, monitor.alert);
        monitor.breached_at := null;
        monitor.alert := null;
    end if;
    update aether.monitors set
        evaluated_at = clock_timestamp(), value = monitor.value, sample_count = monitor.sample_count,
        breached_at = monitor.breached_at, alert = monitor.alert
    where id = monitor.id;
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_monitors()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    deadline constant timestamptz := clock_timestamp() + interval '1 second';
    due_before constant timestamptz := now() - interval '15 seconds';
    v_id bigint;
    monitor aether.monitors;
begin
    for v_id in
        select id from aether.monitors where not paused and workflow in (select id from aether.workflows)
        order by evaluated_at nulls first
    loop
        select * into monitor from aether.monitors where id = v_id and not paused for no key update skip locked;
        continue when not found;
        if clock_timestamp() > deadline then
            return coalesce(monitor.evaluated_at < due_before, true)::integer;
        end if;
        perform aether.evaluate_monitor(monitor);
    end loop;
    return 0;
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_policies (
  p_workflow               bigint,
  policies                 aether.policy[],
  subjects                 aether.subject[],
  reported_usage           jsonb,
  ignore_missing_arguments boolean          DEFAULT false
)
  RETURNS TABLE (
    subject_index bigint,
    violations    jsonb
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
#variable_conflict use_column
declare
    max_violations_per_rule constant integer := 100;
    compiled_policy aether.policy;
    charges aether.limit_charge[];
    prior_charges aether.limit_charge[];
    policy_violations aether.violation[];
    subject_indexes bigint[] := '{}'::bigint[];
    serialized_violations jsonb[] := '{}'::jsonb[];
begin
    foreach compiled_policy in array policies loop
        policy_violations := array(
            select violation from aether.find_violations(p_workflow, compiled_policy.rules, subjects) as violation
        );
        charges := aether.compute_charges(p_workflow, compiled_policy.rules, subjects);
        if charges <> '{}' then
            prior_charges := case
                when reported_usage is null
                    then aether.get_prior_charges(p_workflow, compiled_policy.rules, subjects, charges)
                else aether.sum_usage_for_check(p_workflow, compiled_policy.rules, subjects[1], charges, reported_usage)
            end;
            policy_violations := policy_violations || array(
                select violation
                from aether.find_limit_violations(compiled_policy.rules, charges || prior_charges) as violation,
                    lateral (select compiled_policy.rules[violation.rule_index]) as limit_rule (rule_row)
                -- Skip a period limit if every call was checked: checks use the server's clock, which is more
                -- reliable.
                where reported_usage is not null or not (rule_row).spec ? 'period_seconds' or (
                    select count(*) from aether.limit_usage
                    where workflow = p_workflow and run_id = (subjects[violation.subject_index]).run_id
                        and action = (rule_row).target
                        and argument = coalesce((rule_row).spec ->> 'argument', '') and is_checked
                ) < (
                    select greatest(count(*), 1) from unnest(charges) as charge
                    where (charge.subject_index, charge.rule_index) = (violation.subject_index, violation.rule_index)
                        and charge.is_consumed
                )
            );
        end if;
        continue when policy_violations = '{}';
        -- An approved call is not a violation. If the approval overrode an allowlist, a null entry excludes the run
        -- from training.
        select
            subject_indexes || array_agg(subject_index order by rule_index, violation_index),
            serialized_violations || array_agg(
                case
                    when not is_approved then aether.serialize_violation(
                        p_workflow, compiled_policy, violation,
                        case when reported_usage is null then (subjects[subject_index]).run_id end
                    )
                end order by rule_index, violation_index
            )
        into subject_indexes, serialized_violations
        from (
            select
                violation, (violation).subject_index, (violation).rule_index, (violation).is_approved, violation_index,
                row_number() over (
                    partition by (violation).subject_index, (violation).rule_index
                    order by (violation).is_approved, violation_index
                ) as rank_in_rule
            from (
                select unnest(policy_violations), generate_subscripts(policy_violations, 1)
            ) as violation_list (violation, violation_index)
        ) as numbered
        where rank_in_rule <= max_violations_per_rule
            and not (ignore_missing_arguments and (violation).is_missing_argument)
            and not (is_approved and (compiled_policy.rules[rule_index]).rule_type in ('approval', 'source'));
    end loop;
    -- Violations are marked before they are deduplicated, so that a call that executed is kept. The caller marks them
    -- again with what the run's checks stopped.
    return query
    select violating_index,
        aether.rank_violations(aether.mark_stopped_violations(
            coalesce(jsonb_agg(violation order by violation_index) filter (where violation is not null), '[]'),
            (subjects[violating_index]).calls, '[]'
        ))
    from unnest(subject_indexes, serialized_violations)
        with ordinality as violation_list (violating_index, violation, violation_index)
    group by violating_index;
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_run_group (
  baseline_row aether.baselines,
  policies     aether.policy[],
  run_ids      text[]
)
  RETURNS TABLE (
    run_id  text,
    verdict text,
    result  jsonb
  )
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    subjects constant aether.subject[] := aether.load_subjects(baseline_row.workflow, run_ids, true);
    rules constant aether.rule[] := array(
        select unnest(compiled_policy.rules) from unnest(policies) as compiled_policy
    );
    pass_result constant jsonb := aether.build_guardrail_result(policies, '[]');
    clean_subjects aether.subject[] := '{}'::aether.subject[];
    excluded_count integer := 0;
    evaluated_run record;
    all_violations jsonb;
begin
    -- check_violations come from the run's pre-action checks, and may not be visible in its steps.
    for evaluated_run in
        select run_index, evaluation.violations, (
            select jsonb_agg(violation order by incident.id)
            from aether.incidents as incident, jsonb_array_elements(
                aether.fill_stopped_flags(incident.violations, coalesce(incident.stopped, incident.stopped_calls > 0))
            ) as violation
            where incident.workflow = baseline_row.workflow and incident.run_id = run_ids[run_index]
        ) as check_violations
        from generate_subscripts(run_ids, 1) as run_index
        left join aether.evaluate_policies(baseline_row.workflow, policies, subjects, null) as evaluation
            on evaluation.subject_index = run_index
        order by run_index
    loop
        all_violations := evaluated_run.violations;
        if evaluated_run.check_violations is not null then
            evaluated_run.violations := aether.rank_violations(aether.mark_stopped_violations(
                coalesce(evaluated_run.violations, '[]'), (subjects[evaluated_run.run_index]).calls,
                evaluated_run.check_violations
            ));
            all_violations := aether.rank_violations(evaluated_run.violations || evaluated_run.check_violations);
        end if;
        if evaluated_run.violations <> '[]' then
            -- Checks count the calls that they stop. An imported run's checks were made in another deployment.
            perform aether.record_incident(
                baseline_row.workflow, baseline_row.environment, subjects[evaluated_run.run_index], policies,
                evaluated_run.violations,
                case when evaluated_run.check_violations is null and evaluated_run.violations @> '[{"stopped": true}]'
                    then jsonb_array_length(jsonb_path_query_array(
                        (subjects[evaluated_run.run_index]).calls, '$[*] ? (@.status == "blocked")'
                    ))
                    else 0
                end
            );
        end if;
        if all_violations is null then
            result := pass_result;
        else
            result := aether.build_guardrail_result(policies, all_violations);
        end if;
        if all_violations is null and (subjects[evaluated_run.run_index]).status <> 'blocked' then
            clean_subjects := clean_subjects || subjects[evaluated_run.run_index];
        elsif (all_violations @> '[{"source": "stored"}]') is not true then
            excluded_count := excluded_count + 1;
        end if;
        run_id := run_ids[evaluated_run.run_index];
        verdict := result ->> 'verdict';
        return next;
    end loop;
    perform aether.record_limit_usage(baseline_row.workflow, rules, subjects, null);
    update aether.learned_allowlists as allowlist
    set
        (training_run_count, latest_run_epoch, last_seen_by_fact) = (
            select training_run_count, latest_run_epoch, last_seen_by_fact
            from aether.train_allowlist(allowlist, clean_subjects)
        ),
        excluded_run_count = excluded_run_count + excluded_count
    where workflow = baseline_row.workflow and cardinality(clean_subjects) + excluded_count > 0
        and dimension = any(array(select target from unnest(rules) where spec ? 'learns'));
end $function$;

CREATE OR REPLACE FUNCTION aether.expand_body_line (
  body_line text
)
  RETURNS text
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    fields constant text[] := string_to_array(body_line, chr(30));
begin
    if aether.has_references(body_line) then
        return aether.expand_references(fields[3], fields[1], fields[4:]);
    end if;
    return body_line;
end $function$;

CREATE OR REPLACE FUNCTION aether.expand_references (
  fragment      text,
  marker        text,
  shared_values text[]
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select array_to_string(array(
        select case when part_number = 1 then part else
            case
                when kind in ('v', 't') then (
                    -- Adjacent strings become one when the quotes around their separator are removed.
                    select case kind when 'v' then joined else replace(joined, '"' || separator || '"', '') end
                    from array_to_string(array(
                        select array_to_string(shared_values[
                            split_part(bounds, '-', 1)::integer + 1:split_part(bounds, '-', -1)::integer + 1
                        ], separator)
                        from string_to_table(target, ',') as bounds
                    ), separator) as joined
                )
                else (
                    select case kind when 'p' then member::text else member #>> '{}' end
                    from string_to_array(target, '/') as path,
                        json_extract_path(shared_values[path[1]::integer + 1]::json, variadic path[2:]) as member
                )
            end || substr(part, length(target) + 3)
        end
        from (
            select part, part_number, left(part, 1) as kind, substr(split_part(part, '"', 1), 2) as target,
                case when starts_with(part, 't') then chr(30) else ',' end as separator
            from string_to_table(fragment, '"' || marker) with ordinality as split (part, part_number)
        ) as parts
        order by part_number
    ), '')
$function$;

CREATE OR REPLACE FUNCTION aether.expire_alerts()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    batch_size constant integer := 500;
    alert_row aether.alerts;
    processed_count integer := 0;
begin
    for alert_row in
        select * from aether.alerts
        where closed_at is null and coalesce(
            snoozed_until, case type when 'run' then updated_at + interval '1 day' end
        ) <= now()
        limit batch_size for no key update skip locked
    loop
        processed_count := processed_count + 1;
        if alert_row.state = 'snoozed' then
            update aether.alerts set state = 'open', snoozed_until = null, changed_by = null, note = null
            where workflow = alert_row.workflow and id = alert_row.id
            returning * into alert_row;
            perform aether.record_alert_action(alert_row, 'reopen');
            perform aether.enqueue_alert_triggers(alert_row, is_reminder => true);
        else
            perform aether.resolve_alert(alert_row.workflow, alert_row.id);
        end if;
    end loop;
    return (processed_count = batch_size)::integer;
end $function$;

CREATE OR REPLACE FUNCTION aether.expire_degradation_tests()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    batch_size constant integer := 200;
    min_runs_without_observation constant integer := 200;
    expired record;
    expired_count integer := 0;
begin
    for expired in
        select test, b.assessed_runs from aether.degradation_tests as test
        inner join aether.baselines as b on b.id = test.baseline
        where test.last_position < b.assessed_runs - min_runs_without_observation
            and test.updated_at < b.assessed_at
            - case when test.alert is null then interval '30 days' else interval '1 day' end
        limit batch_size for no key update of b skip locked
    loop
        expired_count := expired_count + 1;
        perform aether.end_degradation(expired.test, expired.assessed_runs);
        delete from aether.degradation_tests
        where (workflow, baseline, kind, subject, label) = (
            (expired.test).workflow, (expired.test).baseline, (expired.test).kind, (expired.test).subject,
            (expired.test).label
        );
    end loop;
    return (expired_count = batch_size)::integer;
end $function$;

CREATE OR REPLACE FUNCTION aether.explain_signals (
  baseline_row aether.baselines,
  run_ids      text[],
  p_run_index  integer,
  run_signals  aether.signal[]
)
  RETURNS TABLE (
    signals      jsonb,
    explanations jsonb
  )
  LANGUAGE plpgsql
  STABLE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    sampled_run_count constant integer := least(20, run_signals[1].findings[1].window_size);
begin
    return query
    with ranked_findings as materialized (
        select
            signal.score, finding, finding.kind, finding.source, finding.subject, row_number() over (
                -- On a tie, write_target ranks before target, because it also identifies the tool.
                partition by finding.kind
                order by finding.is_explained, finding.evidence desc, finding.source = 'target', finding.source,
                    finding.subject collate "C", finding.value collate "C"
            ) as rank
        from unnest(run_signals) as signal, unnest(signal.findings) as finding
    ),
    described as materialized (
        select ranked_findings.*, summaries.*, flow, dimension_rule.alert_group_by, dimension_rule.is_digest,
            dimension_rule.dimension || e'\t' || subject || e'\t' as prefix
        from ranked_findings
        left join aether.dimensions as dimension_rule on ranked_findings.source = dimension_rule.dimension,
            lateral (
                select case when source = 'argument_flow' then (
                    select provenance -> 'flows' -> (finding).value from aether.runs
                    where workflow = baseline_row.workflow and run_id = run_ids[p_run_index]
                ) end
            ) as flow_detail (flow),
            aether.describe_finding(finding, flow) as summaries
        where rank <= 5
    ),
    sampled_runs as (
        select run_id as id, false as is_current from aether.assessments
        where baseline = baseline_row.id and position >= baseline_row.assessed_runs + p_run_index - sampled_run_count
        union all
        select run_ids[run_index], run_index = p_run_index
        from generate_series(greatest(p_run_index - sampled_run_count, 1), p_run_index) as run_index
    ),
    sampled_facts as materialized (
        select
            fact, split_part(fact, e'\t', 3) as value, bool_or(is_current) as is_current,
            count(*) filter (where not is_current) as run_count
        from sampled_runs, lateral (
            select unnest(facts[:1000]) as fact from aether.runs
            where workflow = baseline_row.workflow and run_id = id offset 0
        ) as run
        where fact ^@ any((select array_agg(prefix) from described where rank = 1 and not is_digest)::text[])
        group by fact
    )
    select
        jsonb_agg(jsonb_build_object(
            'kind', kind, 'severity', aether.get_severity(score), 'score', round(score::numeric, 3),
            'summary', run_summary || coalesce(' ' || (
                select string_agg(run_summary, ' ' order by rank) from described as other
                where other.kind = described.kind and rank > 1 and (other.finding).is_configuration
            ), ''),
            'step_id', (finding).step_id,
            'subject', nullif(case alert_group_by when 'subject' then subject when 'value' then (finding).value end, '')
        ) || jsonb_strip_nulls(jsonb_build_object('source_step_id', flow -> 'source_step_id')) order by score desc, kind),
        jsonb_agg(jsonb_build_object(
            'signal_kind', kind,
            'current_state', jsonb_build_object(source, case
                when prefix is null then to_jsonb((finding).value::float8)
                when is_digest then to_jsonb(array[(finding).value])
                else to_jsonb(array(
                    select value from sampled_facts where is_current and fact ^@ prefix
                    order by value <> (finding).value, fact limit 10
                ))
            end) || case when subject = '' then '{}' else jsonb_build_object('of', subject) end,
            'baseline_state', case
                when prefix is null then jsonb_build_object(
                    'runs', (finding).sample_size, 'mean', (finding).mean::real, 'runs_as_high', (finding).match_count
                )
                when is_digest then jsonb_build_object(
                    'uses', (finding).sample_size, 'uses_with_a_new_value', (finding).novelty_count
                )
                else jsonb_build_object('runs', sampled_run_count, source, (
                    select coalesce(jsonb_object_agg(value, run_count), '{}') from (
                        select * from sampled_facts where run_count > 0 and fact ^@ prefix order by run_count desc, fact
                        limit 10
                    ) as most_frequent
                ))
            end,
            'graph_facts', array[run_summary, baseline_summary] || array(
                select aether.describe_fact(source, subject, value)
                    || format(' in %s of the last %s runs.', run_count, sampled_run_count)
                from sampled_facts where run_count > 0 and fact ^@ prefix order by run_count desc, fact limit 2
            ) || array(
                select run_summary from described as other where other.kind = described.kind and rank > 1 order by rank
            )
        ) order by score desc, kind)
    from described where rank = 1;
end $function$;

CREATE OR REPLACE FUNCTION aether.export_approvals (
  workflow_row aether.workflows,
  after_id     bigint,
  max_records  integer
)
  RETURNS TABLE (
    key  jsonb,
    body json
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_array(id), (
        to_jsonb(approval) - '{workflow,digest,imported_id,max_expires_at}'::text[] || jsonb_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
            'id', coalesce(imported_id, id), 'run_id', aether.get_run_id(run_id),
            'run_started_at', aether.get_attempt_start(workflow, run_id),
            'outcome_run_id', aether.get_run_id(outcome_run_id),
            'outcome_run_started_at', aether.get_attempt_start(workflow, outcome_run_id)
        )
    )::json
    from aether.approvals as approval
    where workflow = workflow_row.id and id > coalesce(after_id, 0) order by id limit max_records;
$function$;

CREATE OR REPLACE FUNCTION aether.export_collections (
  workflow_row aether.workflows,
  list_name    text,
  cursor_key   jsonb,
  max_records  integer
)
  RETURNS TABLE (
    key  jsonb,
    body json
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    ids constant jsonb := jsonb_build_object(
        'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id
    );
    last_id constant bigint := coalesce((cursor_key ->> 1)::bigint, 0);
begin
    if list_name = 'datasets' then
        return query
        select jsonb_build_array(d.id), (ids || jsonb_build_object('name', d.name, 'description', d.description))::json
        from aether.datasets as d where d.workflow = workflow_row.id and d.id > last_id order by d.id limit max_records;
    elsif list_name = 'experiments' then
        return query
        select
            jsonb_build_array(e.id),
            (ids || aether.serialize_experiment(e) - '{case_count,result_count,status_counts,cost_usd}'::text[])::json
        from aether.experiments as e where e.workflow = workflow_row.id and e.id > last_id
        order by e.id limit max_records;
    elsif list_name = 'experiment_results' then
        return query
        select jsonb_build_array(r.experiment, r.case_id, r.trial), json_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id, 'name', e.name,
            'result', aether.serialize_result(r, true),
            'recorded_scores', (
                select aether.serialize_result_scores(recorded, false) from aether.experiment_results as recorded
                where (recorded.workflow, recorded.experiment, recorded.case_id) = (r.workflow, r.experiment, r.case_id)
                    and recorded.is_recorded
            )
        )
        from aether.experiments as e
        inner join aether.experiment_results as r on r.workflow = e.workflow and r.experiment = e.id
        where e.workflow = workflow_row.id and not r.is_recorded and (r.experiment, r.case_id, r.trial)
            > (last_id, coalesce(cursor_key ->> 2, ''), coalesce((cursor_key ->> 3)::integer, 0))
        order by r.experiment, r.case_id, r.trial limit max_records;
    else
        return query
        select jsonb_build_array(collection.id, member.position), json_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id, 'name', collection.name,
            'case', aether.serialize_case(member.case_id, v, true)
        )
        from (
            select 'dataset', id, name from aether.datasets where workflow = workflow_row.id
            union all
            select 'experiment', id, name from aether.experiments where workflow = workflow_row.id
        ) as collection (type, id, name)
        cross join aether.select_collection_cases(
            ids || jsonb_build_object('collection', collection.type), collection.id
        ) as member
        inner join aether.case_versions as v on v.workflow = member.workflow and v.id = member.version
        where list_name = collection.type || '_cases' and collection.id >= last_id
            and (collection.id, member.position) > (last_id, coalesce((cursor_key ->> 2)::bigint, 0))
        order by collection.id, member.position limit max_records;
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.export_feedback (
  workflow_row aether.workflows,
  cursor_key   jsonb,
  max_records  integer
)
  RETURNS TABLE (
    key  jsonb,
    body json
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_array(entry.run_id, entry.author), (
        aether.serialize_feedback(entry) || jsonb_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
            'run_id', aether.get_run_id(entry.run_id),
            'run_started_at',
            (select started_at from aether.runs where workflow = entry.workflow and run_id = entry.run_id)
        )
    )::json
    from aether.feedback as entry
    where entry.workflow = workflow_row.id
        and (entry.run_id, entry.author) > (coalesce(cursor_key ->> 1, ''), coalesce(cursor_key ->> 2, ''))
    order by entry.run_id, entry.author limit max_records;
$function$;

CREATE OR REPLACE FUNCTION aether.extend_degradation_alert (
  p_baseline bigint,
  p_alert_id bigint,
  p_position bigint
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.alerts set
        run_count = p_position - onset_position + 1,
        last_seen_at = least(coalesce(
            (select started_at from aether.assessments where baseline = p_baseline and position = p_position),
            last_seen_at
        ), now())
    where id = p_alert_id and closed_at is null and p_position - onset_position + 1 > run_count;
$function$;

CREATE OR REPLACE FUNCTION aether.extend_run (
  p_workflow bigint,
  run_row    jsonb,
  body_line  text
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    new_run constant aether.runs := jsonb_populate_record(null::aether.runs, run_row - 'terms');
    is_assessed boolean;
    previous_block_ids bigint[];
    content record;
begin
    perform from aether.baselines
    where id = (select baseline from aether.runs where workflow = p_workflow and run_id = new_run.run_id)
    for no key update;
    is_assessed := exists (
        select from aether.assessments where workflow = p_workflow and run_id = new_run.run_id and position is not null
    );
    perform aether.update_rollups(p_workflow, array[new_run.run_id], -1);
    select block_ids into previous_block_ids from aether.runs where workflow = p_workflow and run_id = new_run.run_id;
    select * into content from aether.store_contents(array[p_workflow], array[new_run.session_id], array[body_line]);
    update aether.runs set
        started_at = case when is_assessed then started_at else new_run.started_at end,
        facts = case when is_assessed then facts else new_run.facts end,
        fact_steps = case when is_assessed then fact_steps else new_run.fact_steps end,
        provenance = case when is_assessed then provenance else new_run.provenance end,
        measures = case when is_assessed then measures else new_run.measures end,
        finished_at = new_run.finished_at, latency_ms = new_run.latency_ms, status = new_run.status,
        incomplete = new_run.incomplete, input_tokens = new_run.input_tokens, output_tokens = new_run.output_tokens,
        cost_usd = new_run.cost_usd, model_usage = new_run.model_usage, step_costs = new_run.step_costs,
        step_count = new_run.step_count, payload_bytes = new_run.payload_bytes, agent_name = new_run.agent_name,
        workflow_version = new_run.workflow_version, session_id = new_run.session_id, user_id = new_run.user_id,
        calls = new_run.calls, outcomes = new_run.outcomes, body = coalesce(content.body, body_line::json),
        marker = content.marker, block_ids = content.block_ids, slice_starts = content.slice_starts,
        slice_ends = content.slice_ends,
        terms = array_to_tsvector(aether.to_text_array(run_row -> 'terms') || ('workflow=' || p_workflow))
    where workflow = p_workflow and run_id = new_run.run_id;
    perform aether.replace_run_text(p_workflow, new_run.run_id, run_row -> 'text_index');
    perform aether.prune_blocks(p_workflow, previous_block_ids || content.created_block_ids);
    perform aether.update_rollups(p_workflow, array[new_run.run_id], 1);
    if is_assessed then
        perform aether.evaluate_late_calls(
            p_workflow, new_run.run_id, new_run.facts, new_run.fact_steps, new_run.calls
        );
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.extract_call_steps (
  body  json,
  calls jsonb
)
  RETURNS json
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    with paths as (
        select distinct (path[1])::integer as step_index, path[2] as field
        from jsonb_path_query(calls, '$[*].at') as encoded_path,
            string_to_array(encoded_path #>> '{}', ',') as path
    )
    select json_agg((
        select json_object_agg(field, step -> field) from paths where step_index = step_number - 1
    ) order by step_number)
    from json_array_elements(body -> 'steps') with ordinality as steps (step, step_number)
    where exists (select from paths);
$function$;

CREATE OR REPLACE FUNCTION aether.filter_runs (
  p_workflow bigint,
  args       jsonb,
  run_ids    text[]
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  AS $function$
declare
    criteria constant aether.run_filter := aether.parse_run_filter(args);
begin
    return array(
        select r.run_id
        from (select distinct unnest(run_ids)) as candidate (id), lateral (
            select run_id, started_at, terms from aether.runs where workflow = p_workflow and run_id = id offset 0
        ) as r
        where r.started_at >= criteria.since and (r.started_at, r.run_id) < (criteria.until, criteria.until_run_id)
            and (criteria.terms is null or r.terms @@ criteria.terms)
            and (coalesce(criteria.severities, criteria.verdicts) is null or (
                select (criteria.severities is null or severity = any(criteria.severities))
                    and (criteria.verdicts is null or guardrail_verdict = any(criteria.verdicts))
                from aether.assessments where workflow = p_workflow and run_id = r.run_id
            ))
        order by r.started_at desc, r.run_id desc
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.filter_runs_by_scores (
  p_workflow  bigint,
  run_ids     text[],
  conditions  aether.score_condition[],
  max_results integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  AS $function$
begin
    return array(
        select id from (
            select id, exists (select from aether.feedback where workflow = p_workflow and run_id = id offset 0)
            from unnest(run_ids) as id offset 0
        ) as candidate (id, has_feedback)
        where (
            select bool_and(condition.is_negated <> coalesce((
                select s.value between condition.low and condition.high or s.label = condition.label
                    or (condition.matches_any_label and s.label is not null)
                -- The view is several times slower than the table, and differs from it only for a run with feedback.
                from (
                    select value, label from public.aether_scores
                    where has_feedback and workflow_key = p_workflow and run_id = id and name = condition.name
                    union all
                    select value, label from aether.scores
                    where not has_feedback and workflow = p_workflow and run_id = id and name = condition.name
                ) as s
            ), false))
            from unnest(conditions) as condition
        )
        limit max_results
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.filter_unused_segments (
  p_segment_ids bigint[]
)
  RETURNS bigint[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    return array(
        select segment_id from unnest(p_segment_ids) as segment_id
        where not exists (select from aether.run_texts where segment_ids @> array[segment_id] offset 0)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.find_active_waiver (
  p_workflow      bigint,
  compiled_policy aether.policy,
  rule_row        aether.rule
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select jsonb_build_object('id', id, 'reason', reason, 'expires_at', expires_at) from aether.waivers
        where compiled_policy.source = 'stored' and workflow = p_workflow and expires_at > now()
            and aether.is_rule_covered(rule_row, rule, rule_digest)
        order by expires_at desc, id desc limit 1
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.find_approval (
  p_workflow  bigint,
  args        jsonb,
  proposal    jsonb,
  claimed_ids bigint[]
)
  RETURNS aether.approvals
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    awaited_ids constant bigint[] := aether.to_text_array(args -> 'waiting_for')::bigint[];
    approval aether.approvals;
begin
    select * into approval from aether.approvals
    where workflow = p_workflow and digest = proposal ->> 'digest' and state in ('pending', 'approved', 'denied')
        and id <> all(claimed_ids) and (expires_at > now() or id = any(awaited_ids))
        and (state <> 'denied' or notified_at is null or outcome_run_id = args ->> 'run_id' or id = any(awaited_ids))
    order by expires_at <= now(), array_position('{approved,denied,pending}', state), id limit 1 for update;
    if approval.state <> 'denied' and coalesce(approval.max_expires_at, approval.expires_at) <= now() then
        approval.state := 'expired';
    end if;
    return approval;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_budget_violations (
  rules    aether.rule[],
  subjects aether.subject[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return query
    with budgets as materialized (
        select ordinality as rule_index, id, target, (spec -> 'pinned')::numeric as maximum
        from unnest(rules) with ordinality where rule_type = 'budget'
    )
    select
        subject_row.ordinality, budget.rule_index, null::text, budget.id,
        -- The use is rounded up, so that it never reads as within the budget.
        coalesce(
            'The run used ' || aether.format_budget_amount(budget.target, ceil(used / resolution) * resolution),
            'The run''s use is unknown'
        ) || '; the budget is ' || aether.format_budget_amount(budget.target, budget.maximum),
        null::text, false, false
    from budgets as budget, unnest(subjects) with ordinality as subject_row, lateral (
        select case budget.target
            when 'steps' then subject_row.step_count when 'ms' then subject_row.latency_ms
            when 'tokens' then subject_row.tokens else subject_row.cost_usd
        end
    ) as usage (used), lateral (
        select case
            when budget.target in ('steps', 'ms', 'tokens') then 1
            when used >= 0.1 then 0.01 when used >= 0.001 then 0.0001 else 0.000001
        end
    ) as rounding (resolution)
    where (used <= budget.maximum) is not true;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_incident_alert (
  test       aether.degradation_tests,
  p_position bigint
)
  RETURNS aether.alerts
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select alert_row.*
    from (
        select * from aether.alerts
        where workflow = test.workflow and baseline = test.baseline and type = 'shift' and (
            closed_at is null or test.kind like 'score%' and state = 'resolved'
        )
    ) as alert_row, unnest(array[(test.state).excursion]) as excursion, aether.degradation_kinds as test_kind
    where test_kind.kind = test.kind and case
        when alert_row.closed_at is not null then
            excursion.hit_positions[1] - alert_row.onset_position between 0 and alert_row.run_count - 1
        -- A shift's onset can be long before its detection, and a fault that begins in between is another incident.
        else p_position >= alert_row.onset_position and excursion.onset_position <= case
            when aether.is_degradation_alert(test.workflow, alert_row.id) then alert_row.detected_position
            else alert_row.onset_position
        end + greatest(20, least(p_position - excursion.onset_position, 100))
        or exists (
            select from aether.degradation_tests as member
            inner join aether.degradation_kinds as member_kind using (kind)
            where member.workflow = test.workflow and member.baseline = test.baseline and member.alert = alert_row.id
                and (
                    (member_kind.family, member.subject) = (test_kind.family, test.subject)
                    or test_kind.is_symptom and member_kind.severity = 'high'
                    and cardinality(excursion.hit_positions) <= 2 * (
                        select count(*) from unnest(excursion.hit_positions) as hit_position
                        where hit_position = any(((member.state).excursion).hit_positions)
                    )
                )
        )
    end
    order by alert_row.closed_at is null desc, alert_row.id desc limit 1;
$function$;

CREATE OR REPLACE FUNCTION aether.find_limit_violations (
  rules   aether.rule[],
  charges aether.limit_charge[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    maximums constant numeric[] := array(select (spec -> 'max')::numeric from unnest(rules));
    periods numeric[];
    candidate_rule_indexes bigint[];
    candidate_scope_ids text[];
begin
    -- Most scopes are within the limit even without a period, and need no sort.
    select array_agg(candidate.rule_index), array_agg(candidate.scope_id)
    into candidate_rule_indexes, candidate_scope_ids
    from (
        select charge.rule_index, charge.scope_id from unnest(charges) as charge
        group by charge.rule_index, charge.scope_id
        having charge.scope_id is null or sum(charge.amount) > maximums[charge.rule_index]
            or count(charge.amount) < count(*)
    ) as candidate;
    if candidate_rule_indexes is null then
        return;
    end if;
    periods := array(select (spec -> 'period_seconds')::numeric from unnest(rules));
    return query
    with running_totals as (
        select charge.*,
            case when charge.is_consumed then 0 else charge.amount end
            + sum(charge.amount) filter (where charge.is_consumed) over period as total
        from unnest(charges) as charge
        where charge.scope_id is null or (charge.rule_index, charge.scope_id) in (
            select * from unnest(candidate_rule_indexes, candidate_scope_ids)
        )
        window period as (
            partition by charge.rule_index, charge.scope_id collate "C"
            order by coalesce(round(extract(epoch from charge.called_at) / periods[charge.rule_index], 14), 0)
                + coalesce(charge.subject_index * 1e-22 + charge.call_index * 1e-30, 0)
            range 1 preceding
        )
    )
    select distinct on (running.subject_index, running.rule_index) running.subject_index, running.rule_index,
        running.step_id, (rule_row).target,
        case
            when running.scope_id is null then
                format('%s is limited per %s, but no %2$s_id was given', (rule_row).target, (rule_row).spec ->> 'per')
            when running.amount is null then
                format(
                    '%s of %s is limited, but is not a number from 0 up', (rule_row).spec ->> 'argument',
                    (rule_row).target
                )
            else format(
                '%s of %s would reach %s for this %s%s; the limit is %s',
                coalesce((rule_row).spec ->> 'argument', 'Calls'), (rule_row).target,
                aether.format_exact_number(coalesce(running.total, running.amount)), (rule_row).spec ->> 'per',
                ' in ' || aether.format_milliseconds(periods[running.rule_index] * 1000.0),
                aether.format_exact_number(maximums[running.rule_index])
            )
        end,
        null::text, false, running.scope_id is not null and running.amount is null
    from running_totals as running, lateral (select rules[running.rule_index]) as violated_rule (rule_row)
    where running.subject_index is not null
        and (
            running.scope_id is null or running.amount is null
                or coalesce(running.total, running.amount) > maximums[running.rule_index]
        )
    -- A call that executed is reported in preference to one that was stopped.
    order by running.subject_index, running.rule_index, running.is_consumed desc, running.amount is null,
        running.call_index;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_name_violations (
  rules    aether.rule[],
  subjects aether.subject[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    -- A denylist or an approval requirement matches a name in any of these dimensions.
    call_dimensions constant text[] := '{action,tool,function}'::text[];
    patterns constant text[] := array(
        select target || e'\t%' from unnest(rules) where rule_type = 'allow'
        union select unnest(call_dimensions) || e'\t%' from unnest(rules) where rule_type in ('deny', 'approval')
    );
    approval_actions constant text[] := (
        select aether.to_text_array(spec -> 'pinned') from unnest(rules) where rule_type = 'approval'
    );
    approvals constant jsonb[] := array(select approved from unnest(subjects));
begin
    return query
    with distinct_facts as materialized (
        select fact, array_agg(subject_index) as subjects, array_agg(step_id) as step_ids,
            fact like any(array['%[truncated]%', '%[invalid]%']) as is_marked
        from (
            select subject_row.ordinality as subject_index, unnest(subject_row.facts) collate "C" as fact,
                unnest(subject_row.fact_steps) as step_id
            from unnest(subjects) with ordinality as subject_row where patterns <> '{}'
        ) as all_facts
        where fact like any(patterns)
        group by fact
    ),
    violating_facts as materialized (
        select rule_row.ordinality as rule_index, distinct_facts.*, name, value,
            rule_row.rule_type <> 'deny' and dimension = any(call_dimensions || '{decision}') as is_approvable,
            case rule_row.rule_type
                when 'allow' then format('%s %s is not allowed', initcap(dimension), value)
                when 'deny' then format('%s is blocked', value)
                else format('%s needs approval', value)
            end as summary
        from distinct_facts, split_part(fact, e'\t', 1) as dimension, split_part(fact, e'\t', 2) as fact_subject,
            split_part(fact, e'\t', 3) as name, concat_ws(':', nullif(fact_subject, ''), nullif(name, '')) as value,
            unnest(rules) with ordinality as rule_row,
            -- Decisions and datasets may have a list for each name.
            lateral (
                select case jsonb_typeof(rule_row.spec -> 'pinned')
                    when 'object' then rule_row.spec -> 'pinned' -> fact_subject else rule_row.spec -> 'pinned'
                end
            ) as pinned_list (pinned)
        where case
            -- A marked name is incomplete. It matches every denied name that it could be, and no allowed name.
            when rule_row.rule_type in ('deny', 'approval') and is_marked
                then dimension = any(call_dimensions) and exists (
                    select from jsonb_array_elements_text(pinned) as denied_name,
                        btrim(split_part(split_part(name, '[truncated]', 1), '[invalid]', 1)) as prefix
                    where starts_with(denied_name, prefix) or starts_with(prefix, denied_name)
                )
            when rule_row.rule_type in ('deny', 'approval')
                then dimension = any(call_dimensions) and pinned ? btrim(name)
            -- A list without pinned values is not enforced until its warm-up ends ('armed').
            when rule_row.rule_type = 'allow' and rule_row.target = dimension
                and (pinned is not null or rule_row.spec ? 'armed') then is_marked or (
                    fact = any(rule_row.allowed) or pinned ? name
                    or dimension = 'prompt' and pinned ?| array[fact_subject, value]
                ) is not true
        end
    )
    select
        occurrence.subject_index, violating_fact.rule_index, occurrence.step_id, violating_fact.value,
        violating_fact.summary, violating_fact.fact,
        (
            violating_fact.is_approvable
                and approvals[occurrence.subject_index] -> violating_fact.name ?| approval_actions
        ) is true, false
    from violating_facts as violating_fact,
        unnest(violating_fact.subjects, violating_fact.step_ids) as occurrence (subject_index, step_id)
    -- The order of a run's violations must not depend on the other runs in `subjects`.
    order by violating_fact.fact;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_newer_run (
  p_workflow bigint,
  args       jsonb,
  attempt_id text
)
  RETURNS text
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    batch_size constant integer := 100;
    origin_time constant timestamptz := (
        select started_at from aether.runs where workflow = p_workflow and run_id = attempt_id
    );
    low timestamptz := greatest(origin_time, (args ->> 'since')::timestamptz);
    middle timestamptz;
    oldest_id text;
    oldest_time timestamptz;
    bounds jsonb := '{}'::jsonb;
    match_count integer;
    last_id text;
    last_time timestamptz;
begin
    loop
        select count(*) over (), r.run_id, r.started_at into match_count, last_id, last_time
        from unnest(aether.find_scored_runs(p_workflow, args || bounds || jsonb_build_object('since', low), batch_size))
            as id,
            lateral (
                select run_id, started_at from aether.runs where workflow = p_workflow and run_id = id offset 0
            ) as r
        where (r.started_at, r.run_id) > (origin_time, attempt_id)
        order by r.started_at, r.run_id limit 1;
        if found then
            oldest_id := last_id;
            oldest_time := last_time;
        end if;
        exit when case when found then match_count < batch_size else middle is null end;
        if not found then
            low := middle;
        end if;
        -- Steps alternate between the earlier half of the interval and all of it, which advances through equal times.
        middle := case when middle is null then low + (oldest_time - low) / 2 end;
        bounds := case
            when middle is null then jsonb_build_object('cursor', aether.build_run_cursor(p_workflow, oldest_id))
            else jsonb_build_object('until', middle)
        end;
    end loop;
    return oldest_id;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_prompt_facts (
  p_workflow bigint,
  variant    text,
  max_runs   integer
)
  RETURNS text[]
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select array(
        select fact
        from unnest(aether.find_runs(
                p_workflow, jsonb_build_object('terms', aether.build_term_query('prompt', variant)), max_runs
            )) as matched (id),
            unnest((select facts from aether.runs where workflow = p_workflow and run_id = id)) as fact
        where fact ^@ E'prompt\t' and split_part(fact, E'\t', 3) = variant
        union
        select E'prompt\t' || overlay(variant placing E'\t' from index)
        from generate_series(1, least(length(variant), 300)) as index where substr(variant, index, 1) = ':'
    );
$function$;

CREATE OR REPLACE FUNCTION aether.find_prompt_runs (
  p_workflow    bigint,
  variant       text,
  other_variant text,
  p_environment text,
  max_runs      integer,
  period        tstzrange
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    own_facts text[] := aether.find_prompt_facts(p_workflow, variant, max_runs);
    other_facts text[] := aether.find_prompt_facts(p_workflow, other_variant, max_runs);
    common_names text[] := aether.list_common_prompt_names(own_facts, other_facts);
    version_terms tsquery;
begin
    -- In the newest runs, only the unchanged prompt may still have the old version.
    if cardinality(common_names) = 0 then
        select own_facts || aether.find_prompts_with_version(p_workflow, other_facts, variant),
            other_facts || aether.find_prompts_with_version(p_workflow, own_facts, other_variant)
        into own_facts, other_facts;
        common_names := aether.list_common_prompt_names(own_facts, other_facts);
    end if;
    if cardinality(common_names) > 0 then
        own_facts := array(select f from unnest(own_facts) as f where split_part(f, E'\t', 2) = any(common_names));
        other_facts := array(select f from unnest(other_facts) as f where split_part(f, E'\t', 2) = any(common_names));
    elsif cardinality(own_facts) = 0 then
        return array[]::text[];
    end if;
    select string_agg(aether.build_term_query('prompt', split_part(fact, E'\t', 3))::text, ' | ')::tsquery
    into version_terms from unnest(own_facts) as fact;
    return array(
        select run_id from aether.runs
        where workflow = p_workflow and terms @@ version_terms and environment = coalesce(p_environment, environment)
            and facts && own_facts and not facts && other_facts and started_at <@ period
        order by started_at desc, run_id desc limit max_runs
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.find_prompts_with_version (
  p_workflow   bigint,
  prompt_facts text[],
  version      text
)
  RETURNS text[]
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select array(
        select fact
        from unnest(prompt_facts) as named, concat_ws(E'\t', 'prompt', split_part(named, E'\t', 2), version) as fact
        where exists (
            select from aether.runs
            where workflow = p_workflow and terms @@ aether.build_term_query('prompt', version) and fact = any(facts)
        )
    );
$function$;

CREATE OR REPLACE FUNCTION aether.find_rarest_phrase (
  p_workflow bigint,
  phrases    jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_count integer := 10000;
    rarest_phrase jsonb := phrases -> 0;
    phrase jsonb;
    segment_count integer;
begin
    for phrase in select jsonb_array_elements(phrases) where jsonb_array_length(phrases) > 1 loop
        execute format(
            'select count(*) from (select from aether.text_segments where %s limit $1) as matched',
            aether.build_word_predicate(p_workflow, phrase)
        )
        into segment_count using max_count;
        if segment_count < max_count then
            rarest_phrase := phrase;
            max_count := segment_count;
        end if;
    end loop;
    return rarest_phrase;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_recent_range_start (
  p_workflow bigint,
  args       jsonb,
  day_count  integer
)
  RETURNS timestamp WITH time zone
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    until constant timestamptz := aether.get_range_end(args);
    -- A day of another zone overlaps two UTC days.
    utc_day_count constant integer := day_count * case aether.get_period_zone(args, 'day') when 'UTC' then 1 else 2 end;
begin
    return greatest(aether.get_range_start(args), (
        select distinct period from aether.rollups where workflow = p_workflow and grain = 'day' and period < until
        order by period desc offset utc_day_count + 1 limit 1
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.find_runs (
  p_workflow  bigint,
  args        jsonb,
  max_results integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
begin
    if jsonb_typeof(args -> 'alternatives') = 'array' then
        return array(
            select id from (
                select distinct id collate "C"
                from jsonb_array_elements(args -> 'alternatives') as alternative,
                    unnest(aether.find_runs(p_workflow, args - 'alternatives' || alternative, max_results)) as id
            ) as matched
            order by (select started_at from aether.runs where workflow = p_workflow and run_id = id) desc, id desc
            limit max_results
        );
    elsif jsonb_typeof(args -> 'phrases') = 'array' then
        return aether.find_runs_by_text(p_workflow, args, max_results);
    end if;
    return aether.find_runs_by_fields(p_workflow, args, max_results);
end $function$;

CREATE OR REPLACE FUNCTION aether.find_runs_by_fields (
  p_workflow  bigint,
  args        jsonb,
  max_results integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    -- Terms are common, and a scan is short, if the newest sample_size runs include min_common_matches matches.
    sample_size constant integer := 1000;
    min_common_matches constant integer := 5 + max_results / 200;
    max_index_matches constant integer := greatest(3 * max_results, 5000);
    criteria aether.run_filter := aether.parse_run_filter(args);
    run_ids text[];
begin
    if args ? 'run_ids' then
        return (aether.filter_runs(p_workflow, args, aether.to_text_array(args -> 'run_ids')))[:max_results];
    end if;
    if criteria.terms is not null and cardinality(
        aether.scan_recent_runs(p_workflow, criteria, min_common_matches, sample_size)
    ) < min_common_matches then
        run_ids := aether.search_term_index(p_workflow, criteria, max_results, max_index_matches);
        if run_ids is null and cardinality(aether.scan_recent_runs(p_workflow, criteria, 1, sample_size)) = 0 then
            criteria := aether.apply_upper_bound(criteria, aether.find_last_matching_day(p_workflow, criteria), '');
        end if;
    end if;
    return case
        when run_ids is not null then run_ids
        when coalesce(criteria.severities, criteria.verdicts) is null
            then aether.scan_recent_runs(p_workflow, criteria, max_results, null)
        else aether.scan_assessments(p_workflow, criteria, max_results)
    end;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_runs_by_text (
  p_workflow  bigint,
  args        jsonb,
  max_results integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_listed_runs constant integer := greatest(1000, jsonb_array_length(args -> 'run_ids'));
    criteria aether.run_filter := aether.parse_run_filter(args);
    -- Matches are common if the newest sample_size runs include min_common_matches of them.
    sample_size constant integer := 100;
    min_common_matches constant integer := 4;
    max_scanned_runs constant integer := 60 * max_results;
    range_predicate constant text :=
        'workflow = $1 and started_at >= ($2).since and (started_at, run_id) < (($2).until, ($2).until_run_id)';
    recent_query constant text := 'select * from aether.run_texts where segment_ids is not null and '
        || range_predicate || ' order by started_at desc, run_id desc ';
    phrase_predicate constant text := aether.build_run_predicate(args -> 'phrases');
    rarest_phrase jsonb;
    filter_predicate text := 'true';
    filtered_ids text[];
    run_ids text[];
begin
    if args -> 'phrases' = '[]' then
        return array[]::text[];
    end if;
    if num_nonnulls(criteria.terms, criteria.severities, criteria.verdicts, args -> 'run_ids') > 0 then
        filtered_ids := aether.find_runs_by_fields(p_workflow, args, max_listed_runs + 1);
        if cardinality(filtered_ids) <= max_listed_runs then
            return aether.verify_text_candidates(p_workflow, criteria, filtered_ids, $q$
                select listed.* from unnest($3) as id,
                    lateral (select * from aether.run_texts where workflow = $1 and run_id = id offset 0) as listed
            $q$, 'true', phrase_predicate, max_results);
        end if;
        criteria := aether.apply_upper_bound(criteria, (
            select started_at + interval '1 microsecond' from aether.runs
            where workflow = p_workflow and run_id = filtered_ids[1]
        ), '');
        filter_predicate := $q$
            (($2).terms is null or (
                select terms @@ ($2).terms from aether.runs where workflow = $1 and run_id = candidate.run_id
            ))
            and (coalesce(($2).severities, ($2).verdicts) is null or (
                select (($2).severities is null or severity = any(($2).severities))
                    and (($2).verdicts is null or guardrail_verdict = any(($2).verdicts))
                from aether.assessments where workflow = $1 and run_id = candidate.run_id
            ))
        $q$;
    end if;
    if cardinality(aether.verify_text_candidates(
        p_workflow, criteria, null, recent_query || 'limit ' || sample_size, 'true', phrase_predicate,
        min_common_matches
    )) = min_common_matches or not aether.has_more_candidates(p_workflow, criteria, recent_query, sample_size) then
        run_ids := aether.verify_text_candidates(
            p_workflow, criteria, null, recent_query || 'limit ' || max_scanned_runs, filter_predicate,
            phrase_predicate, max_results
        );
        if cardinality(run_ids) = max_results
            or not aether.has_more_candidates(p_workflow, criteria, recent_query, max_scanned_runs) then
            return run_ids;
        end if;
    end if;
    rarest_phrase := aether.find_rarest_phrase(p_workflow, args -> 'phrases');
    -- With the range inside the subquery, the planner could choose a B-tree index instead of run_texts_by_segment.
    return aether.verify_text_candidates(p_workflow, criteria, null, format(
        $q$
            select distinct on (started_at, run_id) indexed.*
            from (select id from aether.text_segments where %s and %s offset 0) as segment, lateral (
                select workflow, started_at, run_id, segment_ids from aether.run_texts
                where segment_ids @> array[segment.id] offset 0
            ) as indexed
            where %s order by started_at desc, run_id desc
        $q$,
        aether.build_word_predicate(p_workflow, rarest_phrase), aether.build_phrase_predicate(rarest_phrase),
        range_predicate
    ), filter_predicate, phrase_predicate, max_results);
end $function$;

CREATE OR REPLACE FUNCTION aether.find_scored_runs (
  p_workflow  bigint,
  args        jsonb,
  max_results integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    -- Reading an index entry is much cheaper than reading a run and its scores.
    candidates_per_scanned_run constant integer := 4;
    conditions aether.score_condition[];
    condition aether.score_condition;
    batch_size integer := 4 * greatest(max_results, 25);
    batch text[];
    run_ids text[] := array[]::text[];
begin
    if jsonb_typeof(args -> 'scores') is distinct from 'array' then
        return aether.find_runs(p_workflow, args, max_results);
    end if;
    conditions := array(select jsonb_populate_recordset(null::aether.score_condition, args -> 'scores'));
    loop
        foreach condition in array conditions loop
            continue when condition.is_negated;
            batch := aether.list_score_candidates(p_workflow, condition, candidates_per_scanned_run * batch_size);
            if batch is not null then
                batch := aether.find_runs(p_workflow, args || jsonb_build_object('run_ids', batch), cardinality(batch));
                return run_ids
                    || aether.filter_runs_by_scores(p_workflow, batch, conditions, max_results - cardinality(run_ids));
            end if;
        end loop;
        batch := aether.find_runs(p_workflow, args, batch_size);
        run_ids := run_ids
            || aether.filter_runs_by_scores(p_workflow, batch, conditions, max_results - cardinality(run_ids));
        exit when cardinality(run_ids) = max_results or cardinality(batch) < batch_size;
        args := args || jsonb_build_object('cursor', aether.build_run_cursor(p_workflow, batch[batch_size]));
        batch_size := 2 * batch_size;
    end loop;
    return run_ids;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_sdk_run (
  trace aether.traces
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
begin
    return (
        select json_build_object(
            'workflow', workflow, 'run_id', run_id, 'step_count', step_count,
            'body', aether.read_run_body(workflow, run_id)
        )
        from (
            select r.* from aether.workflows as w, lateral (
                select workflow, run_id, started_at, step_count, body from aether.runs
                where workflow = w.id and run_id = trace.run_id offset 0
            ) as r
            where w.tenant_id = trace.tenant_id collate "default"
                and r.body #>> '{metadata,otel.trace_id}' is distinct from trace.run_id
            union all
            select workflow, run_id, started_at, step_count, body from aether.runs
            where terms @@ aether.build_term_query('trace', trace.run_id collate "default")
                and (select tenant_id from aether.workflows where id = workflow) = trace.tenant_id collate "default"
        ) as candidate
        order by case when started_at <= (
            select to_timestamp((body #>> '{spans,0,start}')::numeric / 1e9) from aether.trace_parts
            where workflow = trace.workflow and run_id = trace.run_id order by arrival limit 1
        ) then started_at end desc nulls last, started_at
        limit 1
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.find_seasonal_silence (
  active_ranges tstzmultirange,
  check_time    timestamp with time zone,
  outage_times  timestamp with time zone[]
)
  RETURNS text
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    window_minutes constant integer[] := array[50, 55, 90, 120, 180, 240, 360, 540];
    margin constant interval := interval '90 minutes';
    min_days constant integer := 3;
    min_g constant float8 := 22;
    min_same_weekday_g constant float8 := 13;
    max_short_pause_slots constant integer := 8;
    idle_time constant interval := check_time - upper(active_ranges);
    outages tstzmultirange;
begin
    if idle_time < window_minutes[1] * interval '1 minute' then
        return null;
    end if;
    select coalesce(range_agg(pause), '{}') into outages
    from unnest(multirange(range_merge(active_ranges)) - active_ranges) as pause where pause @> any(outage_times);
    return (
        with earlier_periods as materialized (
            select minutes, period, days_ago % 7 = 0 as is_same_weekday, active_ranges * multirange(period) as activity,
                period && outages and count(*) filter (where period && outages) over (partition by minutes) = 1
                    as is_single_outage
            from unnest(window_minutes) as minutes, generate_series(1, 14) as days_ago,
                lateral (select check_time - days_ago * interval '24 hours') as shifted (moment),
                tstzrange(moment - minutes * interval '1 minute' - margin, moment + margin) as period
            where minutes * interval '1 minute' <= idle_time and lower(period) >= lower(active_ranges)
                and (days_ago % 7 = 0 or not aether.is_possible_weekend(moment))
        ),
        slot_counts as (
            select minutes, is_same_weekday, extract(epoch from upper(period) - lower(period))::float8 / 300 as slots,
                extract(epoch from aether.get_longest_pause(activity, period))::float8 / 300 as pause_slots, (
                    select coalesce(sum(extract(epoch from upper(active) - lower(active))), 0)::float8 / 300
                    from unnest(activity) as active
                ) as active_slots
            from earlier_periods
            where not is_single_outage or (is_same_weekday and aether.is_possible_weekend(check_time))
        ),
        windows as (
            select minutes, minutes / 5 as idle_slots, count(*) as day_count, max(pause_slots) as pause_slots,
                sum(active_slots) as k, sum(slots) as n, aether.compute_g_statistic(
                    sum(active_slots) filter (where is_same_weekday), sum(slots) filter (where is_same_weekday),
                    0, minutes / 5
                ) as same_weekday_g
            from slot_counts group by minutes
            having count(*) >= min_days and (bool_or(is_same_weekday) or not aether.is_possible_weekend(check_time))
        )
        select format(
            'At these hours, its longest pause on %s earlier days was under %s minutes.', day_count,
            round(5 * pause_slots) + 10
        )
        from windows
        where idle_slots >= 3 * (pause_slots + 1) or (
            idle_slots >= 1.5 * pause_slots and aether.compute_g_statistic(k, n, 0, idle_slots) >= min_g
            and coalesce(same_weekday_g >= min_same_weekday_g, true)
            and (pause_slots <= max_short_pause_slots or aether.compute_g_statistic(k, n, 0, pause_slots) < min_g)
        )
        order by minutes limit 1
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.find_sessions (
  p_workflow  bigint,
  args        jsonb,
  max_results integer
)
  RETURNS TABLE (
    id         text,
    matched_at timestamp with time zone
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET enable_sort TO 'off'
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    p_user_id constant text := args ->> 'user_id';
    p_session_id constant text := args ->> 'session_id';
    -- A cursor in any other format fails the cast, including one such as `today` that Postgres could parse.
    cursor_time constant timestamptz := regexp_replace(args ->> 'cursor', '^(?:(\d{4}-\S+) )?.*', '\1')::timestamptz;
    -- The index scan skips the other runs of these sessions, so that a long session costs one lookup.
    visited_ids text[] := array[]::text[];
    result_count integer := 0;
begin
    matched_at := least(cursor_time, until);
    id := case when cursor_time < until then substring(args ->> 'cursor' from ' (.*)') else '' end;
    while result_count < max_results loop
        select started_at, session_id into matched_at, id from aether.runs
        where workflow = p_workflow and session_id is not null and started_at >= since
            and (started_at, session_id) < (matched_at, id) and session_id <> all(visited_ids)
            and (p_user_id is null or user_id = p_user_id) and (p_session_id is null or session_id = p_session_id)
        order by started_at desc, session_id desc limit 1;
        exit when not found;
        visited_ids := visited_ids || id;
        -- A session with a later matching run was on an earlier page.
        continue when cursor_time is not null and exists (
            select from aether.runs
            where workflow = p_workflow and session_id = id and started_at > matched_at and started_at < until
                and (p_user_id is null or user_id = p_user_id)
        );
        result_count := result_count + 1;
        return next;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_shifted_features (
  history      aether.feature_history,
  window_sizes integer[],
  threshold    double precision
)
  RETURNS SETOF aether.feature_contrast
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    min_run_difference constant integer := 4; -- between the observed and the expected hits in the window
    min_rate_difference constant float8 := 0.05;
    run_count constant integer := aether.get_history_length(history);
    all_runs constant varbit := repeat('1', run_count)::varbit;
begin
    return query
    with stored as (
        select *, feature ^@ e'measure\t' as is_measure
        from (
            select unnest(history.features), unnest(history.levels), unnest(history.bitmaps)
        ) as stored (feature, level, bitmap)
        where bit_count(bitmap) >= min_run_difference or feature ^@ e'measure\t'
    ),
    indicators as (
        select feature, level, bitmap as hit_bits, all_runs as observed_bits from stored where not is_measure
        union all
        select
            feature, level, bit_or(bitmap) over (partition by feature order by level desc)::varbit,
            bit_or(bitmap) over (partition by feature)::varbit
        from stored where is_measure
    ),
    varying_features as (
        select *, bit_count(hit_bits)::float8 as k, bit_count(observed_bits)::float8 as n from indicators
        where bit_count(hit_bits) between min_run_difference and bit_count(observed_bits) - min_run_difference
        offset 0
    ),
    window_counts as (
        select
            varying_features.*, window_size,
            bit_count(substring(hit_bits from run_count - window_size + 1))::float8 as k1,
            case
                when n = run_count then window_size
                else bit_count(substring(observed_bits from run_count - window_size + 1))
            end::float8 as n1
        from varying_features, unnest(window_sizes) as window_size offset 0
    ),
    -- G is at most 2 ln 2 (1.39) times Pearson's statistic, which is cheaper and eliminates almost all rows.
    prefiltered as (
        select feature, level, window_size, k - k1 as k0, n - n1 as n0, k1, n1, hit_bits, observed_bits
        from window_counts
        where 1.39::float8 * n * (k1 * n - k * n1) * (k1 * n - k * n1) > threshold * k * (n - k) * n1 * (n - n1)
            and abs(k1 * n - k * n1) >= (n - n1) * greatest(min_run_difference, min_rate_difference * n1)
        offset 0
    )
    select prefiltered.*, g from prefiltered, aether.compute_g_statistic(k0, n0, k1, n1) as g where g >= threshold;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_skipped_tools (
  history     aether.feature_history,
  window_size integer
)
  RETURNS text[]
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    with tools as materialized (
        select split_part(feature, e'\t', 3) as tool, substring(bitmap for length(bitmap) - window_size) as bits_before,
            substring(bitmap from length(bitmap) - window_size + 1) as bits_after
        from unnest(history.features, history.bitmaps) as stored (feature, bitmap)
        where feature ^@ e'tool\t' and bit_count(substring(bitmap for length(bitmap) - window_size)) >= 10
    )
    select array(
        select concat_ws(e'\t', 'skipped_tool', array_to_string(
            (array_agg(dependent.tool order by skip_count desc, dependent.tool))[:3], ' or '
        ), prerequisite.tool)
        from tools as prerequisite, tools as dependent,
            bit_count(dependent.bits_after & ~prerequisite.bits_after) as skip_count
        where skip_count > 0
            and 50 * bit_count(dependent.bits_before & ~prerequisite.bits_before) <= bit_count(dependent.bits_before)
        group by prerequisite.tool
    );
$function$;

CREATE OR REPLACE FUNCTION aether.find_source_failures (
  p_workflow bigint,
  rules      aether.rule[],
  subjects   aether.subject[]
)
  RETURNS TABLE (
    subject_index   bigint,
    rule_index      bigint,
    call_index      integer,
    step_id         text,
    status          text,
    argument_values jsonb,
    value           text,
    summary         text,
    is_traced       boolean
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET jit TO 'off'
  AS $function$
#variable_conflict use_column
begin
    return query
    with call_sources as materialized (
        select subject_row.ordinality as subject_index, jsonb_array_elements(calls) -> 'sources' as sources,
            generate_series(1, jsonb_array_length(calls)) as call_index
        from unnest(subjects) with ordinality as subject_row
    ),
    -- The two sets are combined by grouping, because the planner would join them with a quadratic nested loop.
    arguments as materialized (
        select subject_index, call_index, (array_agg(sources) filter (where sources is not null))[1] as sources,
            jsonb_agg(details) filter (where details is not null) as rule_details
        from (
            select subject_index, call_index, sources, null::jsonb as details from call_sources
            union all
            select subject_index, call_index, null, jsonb_build_object(
                'rule_index', rule_index, 'step_id', step_id, 'status', status, 'argument_values',
                coalesce(jsonb_agg(value) filter (where value <> '""'), '[]')
            )
            from aether.read_arguments(p_workflow, rules, 'source', subjects)
            group by subject_index, call_index, rule_index, step_id, status
        ) as combined
        group by subject_index, call_index
    )
    select
        subject_index, rule_index, call_index, step_id, status, argument_values, shown_value,
        concat(
            failure.path, ' of ', spec ->> 'action', ' (' || shown_value || ')', ' ',
            aether.describe_source_entry(failure.entry, spec -> 'allowed_sources')
        ),
        sources is not null
    from arguments,
        jsonb_to_recordset(rule_details) as details (
            rule_index bigint, step_id text, status text, argument_values jsonb
        ),
        lateral (select (rules[rule_index]).spec, (rules[rule_index]).spec ->> 'argument') as rule_spec (spec, argument),
        lateral (
            select argument as path, case when status = 'proposed' then '["unreported"]'::jsonb end as entry,
                1::bigint as value_index
            where sources is null and argument_values <> '[]'
            union all
            select case when is_parent then argument else key end,
                case when is_parent then '["unreadable"]'::jsonb else item.entry end, item.value_index
            from jsonb_each(sources) as path_sources (key, entries),
                -- A parent that is a scalar or is truncated may hide the argument.
                lateral (select key = '' or starts_with(argument, key || '.')) as parent (is_parent),
                jsonb_array_elements(entries) with ordinality as item (entry, value_index)
            where case
                when is_parent then true
                when not starts_with(key || '.', argument || '.') then false
                when item.entry ?| (rules[rule_index]).allowed then false
                when spec -> 'allowed_sources' ? 'input'
                    then not aether.is_in_session_input(p_workflow, subjects[subject_index], item.entry)
                else true
            end
            limit 1
        ) as failure,
        lateral (
            select left(coalesce(
                case when failure.path = argument then argument_values ->> (failure.value_index::integer - 1) end,
                argument_values ->> 0
            ), 100)
        ) as shown (shown_value);
end $function$;

CREATE OR REPLACE FUNCTION aether.find_source_violations (
  p_workflow bigint,
  rules      aether.rule[],
  subjects   aether.subject[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    if not exists (select from unnest(rules) where rule_type = 'source') then
        return;
    end if;
    return query
    select subject_index, rule_index, step_id, value, summary, case when not is_traced then 'untraced' end,
        case
            when (rules[rule_index]).spec -> 'require_approval' is distinct from 'true' then false
            when status = 'proposed' then ((subjects[subject_index]).approved ? (rules[rule_index]).target) is true
            when status in ('paused', 'blocked') then status = 'paused'
            else execution_number <= (
                select count(*) from aether.approvals as approval
                where workflow = p_workflow and outcome_run_id = (subjects[subject_index]).run_id and state = 'used'
                    and (subjects[subject_index]).calls -> (call_index - 1) -> 'names' ? approval.action
                    and aether.resolve_argument_path(
                        approval.used_arguments, string_to_array((rules[rule_index]).spec ->> 'argument', '.')
                    ) @> argument_values
            )
        end, false
    from (
        select *, count(*) filter (where (status in ('paused', 'blocked')) is not true) over (
            partition by subject_index, rule_index, argument_values order by call_index
        ) as execution_number
        from aether.find_source_failures(p_workflow, rules, subjects)
    ) as failures;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_unused_positions (
  p_workflow bigint,
  p_block_id bigint
)
  RETURNS int4multirange
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    unused_positions int4multirange;
    used_positions int4multirange;
begin
    select range_agg(int4range(position::integer, position::integer, '[]')) into unused_positions
    from aether.message_blocks, unnest(text_hashes) with ordinality as stored (hash, position)
    where workflow = p_workflow and id = p_block_id and hash is not null;
    -- Block ids are unique across workflows. A predicate on workflow could make the planner scan the primary key.
    for used_positions in
        select (
            select range_agg(int4range(slice_starts[slice_number], slice_ends[slice_number], '[]'))
            from unnest(array_positions(block_ids, p_block_id)) as slice_number
        )
        from aether.runs where block_ids @> array[p_block_id]
    loop
        unused_positions := unused_positions - used_positions;
        exit when isempty(unused_positions);
    end loop;
    return coalesce(unused_positions, '{}');
end $function$;

CREATE OR REPLACE FUNCTION aether.find_variant_runs (
  p_workflow    bigint,
  p_by          text,
  variant       text,
  other_variant text,
  p_environment text,
  max_runs      integer,
  time_range    tstzrange
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    terms tsquery := case when p_environment is not null then aether.build_term_query('environment', p_environment) end;
    period tstzrange := time_range;
begin
    if p_by = 'period' then
        period := aether.parse_period(variant);
        if period && aether.parse_period(other_variant) then
            perform aether.raise_api_error(422, 'invalid_request', 'b: the two periods overlap');
        end if;
        period := period * time_range;
    elsif p_by = 'prompt' then
        return aether.find_prompt_runs(p_workflow, variant, other_variant, p_environment, max_runs, period);
    elsif p_by in ('version', 'model', 'environment', 'tag') then
        terms := coalesce(terms, aether.build_term_query(p_by, variant))
            && aether.build_term_query(p_by, variant) && !!aether.build_term_query(p_by, other_variant);
    else
        perform aether.raise_api_error(
            422, 'invalid_request', 'by: choose version, model, prompt, environment, tag or period'
        );
    end if;
    return case when isempty(period) then '{}' else aether.find_runs(
        p_workflow, jsonb_build_object('since', lower(period), 'until', upper(period), 'terms', terms), max_runs
    ) end;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_violations (
  p_workflow bigint,
  rules      aether.rule[],
  subjects   aether.subject[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return query select * from aether.find_name_violations(rules, subjects);
    return query select * from aether.find_budget_violations(rules, subjects);
    return query select * from aether.find_call_violations(rules, subjects);
    return query select * from aether.find_condition_violations(p_workflow, rules, subjects);
    return query select * from aether.find_source_violations(p_workflow, rules, subjects);
end $function$;

CREATE OR REPLACE FUNCTION aether.finish_monitor_change (
  args    jsonb,
  action  text,
  monitor aether.monitors
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform aether.write_audit_log(args, action, jsonb_strip_nulls(
        args -> 'definition' || jsonb_build_object('monitor_id', monitor.id)
    ));
    if not monitor.paused and not exists (select from aether.assessment_queue where workflow = monitor.workflow) then
        perform aether.evaluate_monitor(monitor);
    end if;
    return aether.api_monitor(args || jsonb_build_object('id', monitor.id));
end $function$;

CREATE OR REPLACE FUNCTION aether.format_budget_amount (
  unit   text,
  amount numeric
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case
        when unit not in ('steps', 'ms', 'tokens') then aether.format_exact_usd(amount)
        else aether.format_exact_number(amount) || ' '
            || case when amount = 1 and unit <> 'ms' then rtrim(unit, 's') else unit end
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.format_exact_number (
  x numeric
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select reverse(regexp_replace(reverse(parts[1]), '\d{3}(?=\d)', '\&,', 'g')) || coalesce('.' || parts[2], '')
    from string_to_array(trim_scale(x)::text, '.') as parts;
$function$;

CREATE OR REPLACE FUNCTION aether.format_exact_usd (
  amount numeric
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select '$' || aether.format_exact_number(amount)
        || case min_scale(amount) when 0 then '.00' when 1 then '0' else '' end;
$function$;

CREATE OR REPLACE FUNCTION aether.format_measure (
  measure text,
  value   double precision
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case measure
        when 'latency_ms' then aether.format_milliseconds(value)
        when 'cost_usd' then aether.format_usd(value)
        else aether.format_number(value)
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.format_milliseconds (
  duration_ms double precision
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case
        when duration_ms < 1000 then aether.format_number(duration_ms) || ' ms'
        when duration_ms < 120000 then aether.format_number(duration_ms / 1000) || ' s'
        when duration_ms < 3600000 then aether.format_number(duration_ms / 60000) || ' min'
        else aether.format_number(duration_ms / 3600000) || ' h'
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.format_monitor_summary (
  monitor    aether.monitors,
  window_end timestamp with time zone
)
  RETURNS text
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select concat(
        monitor.name, ': ',
        case
            when monitor.metric = 'error_rate' then 'the error rate'
            when monitor.tool is not null then format('the error rate of `%s`', monitor.tool)
            when monitor.metric = 'tool_error_rate' then 'the tool error rate'
            when monitor.metric = 'latency_p95_ms' then 'p95 latency'
            when monitor.metric = 'cost_usd' then 'spend'
            when monitor.metric = 'run_count' then 'the number of runs'
            when monitor.label is not null then format('the share of "%s" in `%s`', monitor.label, score_name)
            else format('the mean of `%s`', score_name)
        end,
        ' for ' || nullif(concat_ws(' and ', 'version ' || monitor.version, 'model ' || monitor.model), ''),
        ' is ', aether.format_monitor_value(monitor, monitor.value),
        ' over the last ', aether.format_window(monitor.window_seconds),
        case when monitor.metric <> 'run_count' then format(
            ' (%s %s%s)', aether.format_quantity(monitor.sample_count),
            case
                when monitor.metric = 'tool_error_rate' then 'call' when score_name is null then 'run' else 'score'
            end,
            case when monitor.sample_count <> 1 then 's' end
        ) end,
        case monitor.operator when '>' then ', above ' else ', below ' end,
        aether.format_monitor_value(monitor, monitor.threshold), '.',
        (
            select format(' `%s` has the most errors: %s.', key, aether.format_quantity(sum(value::numeric)))
            from aether.select_minute_rollups(monitor, window_end - aether.get_monitor_window(monitor), window_end),
                jsonb_each(errors_by_tool)
            where monitor.metric = 'tool_error_rate' and monitor.tool is null and monitor.operator = '>'
            group by key order by sum(value::numeric) desc, key limit 1
        )
    )
    from substring(monitor.metric from '^score:(.*)') as score_name;
$function$;

CREATE OR REPLACE FUNCTION aether.format_monitor_value (
  monitor aether.monitors,
  value   double precision
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case
        when monitor.metric in ('error_rate', 'tool_error_rate') or monitor.label is not null
            then aether.format_quantity(round(value::numeric * 100, 4)) || '%'
        when monitor.metric = 'latency_p95_ms' then aether.format_quantity(value::numeric / 1000) || ' s'
        when monitor.metric = 'cost_usd' and value >= 1 then to_char(value::numeric, 'FM$999,999,999,999,990.00')
        when monitor.metric = 'cost_usd'
            then '$' || regexp_replace(aether.format_quantity(value::numeric), '\.\d$', '\&0')
        else aether.format_quantity(value::numeric)
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.format_number (
  x double precision
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select aether.format_exact_number(round(x::numeric, greatest(0, 2 - floor(log(greatest(abs(x), 1e-9)))::integer)));
$function$;

CREATE OR REPLACE FUNCTION aether.format_prompt_fact (
  fact text
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select concat_ws(':', nullif(split_part(fact, E'\t', 2), ''), nullif(split_part(fact, E'\t', 3), ''));
$function$;

CREATE OR REPLACE FUNCTION aether.format_quantity (
  quantity numeric
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case
        when abs(quantity) >= 1e15 then to_char(quantity, '9.99EEEE')
        when abs(quantity) >= 1000 then to_char(quantity, 'FM9,999,999,999,999,990')
        else trim_scale(round(quantity, 3 - coalesce(floor(log(nullif(abs(quantity), 0)))::integer, 0)))::text
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.format_shift_summary (
  compared_with text,
  onset_run_id  text,
  description   text,
  causes        jsonb,
  severity      text
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case when is_new_topic then cause_summary || ' ' || rtrim(finding) else finding || cause_summary end
    from concat(case
        when compared_with in ('preceding', 'concurrent')
            then 'Since ' || aether.format_run_reference(onset_run_id) || ', '
        when compared_with = 'pinned' then 'Compared with the pinned reference period, '
        else 'Compared with the reference period, '
    end, description) as finding, coalesce(causes #>> '{0,summary}', '') as cause_summary, lateral (
        select severity <> 'high' and causes @? '$[0] ? (@.kind == "input_mix" && @.after > @.before)'
    ) as lead (is_new_topic);
$function$;

CREATE OR REPLACE FUNCTION aether.format_usd (
  amount double precision
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case
        when amount >= 0.1 then aether.format_exact_usd(round(amount::numeric, 2))
        else '$' || aether.format_number(amount)
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.format_window (
  window_seconds integer
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case
        when window_seconds = 60 then 'minute'
        when window_seconds = 3600 then 'hour'
        when window_seconds % 3600 = 0 then window_seconds / 3600 || ' hours'
        else window_seconds / 60 || ' minutes'
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.get_archive_lease_duration()
  RETURNS interval
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select interval '2 minutes';
$function$;

CREATE OR REPLACE FUNCTION aether.get_case_key (
  body json
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select coalesce(
        "aether.case_key", 'case:' || nullif(coalesce(case_id, metadata ->> 'case_id'), ''),
        'input:' || encode(sha256(convert_to(nullif(nullif(input_payload, '""'), '{}')::text, 'UTF8')), 'base64')
    )
    from json_to_record(body) as run ("aether.case_key" text, case_id text, metadata json, input_payload jsonb);
$function$;

CREATE OR REPLACE FUNCTION aether.get_collection_id (
  args jsonb
)
  RETURNS bigint
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select case args ->> 'collection'
        when 'dataset' then (aether.get_dataset(args)).id else (aether.get_experiment(args)).id
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.get_dataset (
  args jsonb
)
  RETURNS aether.datasets
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    dataset_row aether.datasets;
begin
    select * into dataset_row from aether.datasets where workflow = v_workflow and name = args ->> 'name';
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('name: this workflow has no dataset %s', args -> 'name')
        );
    end if;
    return dataset_row;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_experiment (
  args jsonb
)
  RETURNS aether.experiments
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    experiment_row aether.experiments;
begin
    select * into experiment_row from aether.experiments where workflow = v_workflow and name = args ->> 'name';
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('name: this workflow has no experiment %s', args -> 'name')
        );
    end if;
    return experiment_row;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_hit_direction (
  test aether.degradation_tests
)
  RETURNS integer
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select case
        when test.kind = 'score_label' then -aether.get_label_direction(test.workflow, test.subject, test.label)
        when test.kind not in ('score_low', 'score_high') then 1
        when aether.infer_score_direction(test.subject) = 1
            and test.subject !~* (
                '(^|[\W_])(thumbs(?!.?down)|helpful|correct|accura|quality|relevan|faithful|grounded|resol|satisf|csat'
                '|nps|rating|stars|reward|success|pass|feedback|like|safe|valid|precision|recall|f1|coheren|complet)'
            )
            and not exists (
                select from aether.score_directions where workflow = test.workflow and name = test.subject
            ) then 0
        else aether.get_score_direction(test.workflow, test.subject)
            * case test.kind when 'score_low' then 1 else -1 end
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.get_label_direction (
  p_workflow  bigint,
  score_name  text,
  score_label text
)
  RETURNS integer
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select case
        when word = any(stored.good_labels) then 1
        when word = any(stored.bad_labels) then -1
        when stored.direction = 'neutral' then 0
        when word in (
            'pass', 'passed', 'ok', 'good', 'correct', 'success', 'successful', 'valid', 'safe', 'relevant', 'helpful',
            'accurate', 'factual', 'faithful', 'grounded', 'resolved', 'satisfied', 'positive', 'non-toxic', 'up'
        ) then 1
        when word in (
            'fail', 'failed', 'failure', 'error', 'bad', 'incorrect', 'wrong', 'invalid', 'unsafe', 'irrelevant',
            'unhelpful', 'inaccurate', 'hallucinated', 'unfaithful', 'ungrounded', 'unresolved', 'dissatisfied',
            'negative', 'toxic', 'harmful', 'down'
        ) then -1
        when word in ('yes', 'true') then aether.get_score_direction(p_workflow, score_name)
        when word in ('no', 'false') then -aether.get_score_direction(p_workflow, score_name)
        else 0
    end
    from lower(trim(score_label)) as word
    left join aether.score_directions as stored on stored.workflow = p_workflow and stored.name = score_name;
$function$;

CREATE OR REPLACE FUNCTION aether.get_longest_pause (
  active_ranges tstzmultirange,
  period        tstzrange
)
  RETURNS interval
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select coalesce(max(upper(pause) - lower(pause)), '0') from unnest(multirange(period) - active_ranges) as pause
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.get_max_evaluation_attempts()
  RETURNS integer
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select 4;
$function$;

CREATE OR REPLACE FUNCTION aether.get_minute_rollup_cutoff()
  RETURNS timestamp WITH time zone
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select date_bin('1 minute', now(), 'epoch') - interval '384 hours';
$function$;

CREATE OR REPLACE FUNCTION aether.get_monitor (
  args jsonb
)
  RETURNS aether.monitors
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    monitor aether.monitors;
begin
    select * into monitor from aether.monitors
    where workflow = aether.find_workflow(args) and id = (args -> 'id')::bigint;
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('monitor_id: this workflow has no monitor %s', args -> 'id')
        );
    end if;
    return monitor;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_monitor_window (
  monitor aether.monitors
)
  RETURNS interval
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select make_interval(secs => monitor.window_seconds);
$function$;

CREATE OR REPLACE FUNCTION aether.get_page_offset (
  args jsonb
)
  RETURNS integer
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select coalesce((args ->> 'cursor')::integer, 0);
$function$;

CREATE OR REPLACE FUNCTION aether.get_period_zone (
  args  jsonb,
  grain text
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select coalesce(case grain when 'day' then args ->> 'time_zone' end, 'UTC');
$function$;

CREATE OR REPLACE FUNCTION aether.get_prior_charges (
  p_workflow bigint,
  rules      aether.rule[],
  subjects   aether.subject[],
  charges    aether.limit_charge[]
)
  RETURNS aether.limit_charge[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    tick constant interval := interval '1 microsecond'; -- the resolution of a timestamp
    finished_run_ids constant text[] := array(select run_id from unnest(subjects));
begin
    return array(
        with scopes as (
            select rule_index, scope_id, min(subject_index) as subject_index, min(called_at) as earliest,
                max(called_at) as latest
            from unnest(charges) where scope_id is not null group by rule_index, scope_id
        ),
        -- The charges in [shared_start, earliest) are within the period of every new charge, so only their sum matters.
        periods as materialized (
            select scopes.*, rule_row, (subjects[subject_index]).resumed, earliest - period as first_start,
                case when period is not null then least(latest - period + tick, earliest) end as shared_start
            from scopes, lateral (select rules[rule_index]) as limit_rule (rule_row),
                make_interval(secs => ((rule_row).spec -> 'period_seconds')::integer) as period
        ),
        -- Checks already stored some calls of the finished runs, and `charges` repeats those.
        repeated_usage as materialized (
            select rule_index, scope_id, sum(amount) as total
            from (select distinct unnest(finished_run_ids)) as finished (id), lateral (
                select * from aether.limit_usage where workflow = p_workflow and run_id = finished.id offset 0
            ) as stored
            inner join periods on action = (rule_row).target and argument = coalesce((rule_row).spec ->> 'argument', '')
                and scope_id = case (rule_row).spec ->> 'per' when 'user' then user_id else session_id end
            where called_at >= shared_start and called_at < earliest
            group by rule_index, scope_id
        )
        select (null, rule_index, null, null, scope_id, charged_at, sum(amount), true)::aether.limit_charge
        from periods left join repeated_usage using (rule_index, scope_id), lateral (
            select earliest, aether.sum_scope_usage(p_workflow, rule_row, scope_id, shared_start, earliest)
                - coalesce(repeated_usage.total, 0)
            where shared_start < earliest
            union all
            select called_at, amount
            from (values (first_start, shared_start), (earliest, latest + tick)) as edges (since, until),
                aether.select_scope_usage(p_workflow, rule_row, scope_id, '{false,true}', since, until)
            where shared_start is not null and run_id <> all(finished_run_ids)
            union all
            select null, (aether.get_run_usage(p_workflow, paused_run_id, rule_row, null)).total
            from unnest(resumed) as paused_run_id where (rule_row).spec ->> 'per' = 'run'
        ) as stored_usage (charged_at, amount)
        group by rule_index, scope_id, charged_at
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.get_range_end (
  args jsonb
)
  RETURNS timestamp WITH time zone
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select coalesce((args ->> 'until')::timestamptz, 'infinity');
$function$;

CREATE OR REPLACE FUNCTION aether.get_range_start (
  args jsonb
)
  RETURNS timestamp WITH time zone
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select coalesce((args ->> 'since')::timestamptz, '-infinity');
$function$;

CREATE OR REPLACE FUNCTION aether.get_recovery_period (
  monitor aether.monitors
)
  RETURNS interval
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select least(greatest(aether.get_monitor_window(monitor), interval '5 minutes'), interval '30 minutes');
$function$;

CREATE OR REPLACE FUNCTION aether.get_reopen_conflict (
  alert_row aether.alerts
)
  RETURNS text
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select case
        when alert_row.changed_by is null then 'Aether resolved it because its condition ended'
        when successor.id is not null then format('alert %s was raised after it closed and is still live', successor.id)
        when alert_row.type = 'monitor' and not exists (
            select from aether.monitors where id = alert_row.monitor_id and alert = alert_row.id
        ) then 'its monitor has recovered, changed or been deleted since'
        when alert_row.type = 'silence' and exists (
            select from aether.activity
            where workflow = alert_row.workflow and baseline = alert_row.baseline
                and upper(active_ranges) > alert_row.detected_at
        ) then 'runs have arrived since'
        when alert_row.type = 'shift' and not exists (
            select from aether.alert_snapshots where workflow = alert_row.workflow and alert = alert_row.id
        ) then 'the release that closed it did not keep the previous baseline'
    end
    from (
        select max(id) from aether.alerts
        where workflow = alert_row.workflow and baseline = alert_row.baseline and type = alert_row.type
            and closed_at is null and (signal_kind, signal_subject, monitor_id)
                is not distinct from (alert_row.signal_kind, alert_row.signal_subject, alert_row.monitor_id)
            -- Two shifts can be live together, but at most one alert of any other type and subject.
            and (type <> 'shift' or id > (
                select last_alert from aether.alert_snapshots
                where workflow = alert_row.workflow and alert = alert_row.id
            ))
    ) as successor (id);
$function$;

CREATE OR REPLACE FUNCTION aether.get_run_variants (
  baseline_row aether.baselines,
  positions    bigint[]
)
  RETURNS TABLE (
    run_position bigint,
    key          bigint,
    kind         text,
    subject      text,
    value        text
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return query
    select positions[run.run_index], hashtextextended(fact, 0), part[1], part[2], part[3]
    from aether.get_runs_at_positions(baseline_row, positions) as run, lateral (
        select e'workflow_version\t\t' || coalesce(run.workflow_version, '')
        union all
        select fact from (select unnest(run.facts) as fact) as run_facts
        where fact ^@ e'model\t' or fact ^@ e'prompt\t'
    ) as variant_facts (fact), string_to_array(fact, e'\t') as part;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_score_direction (
  p_workflow bigint,
  score_name text
)
  RETURNS integer
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select coalesce((
        select case direction when 'higher' then 1 when 'lower' then -1 else 0 end
        from aether.score_directions where workflow = p_workflow and name = score_name
    ), aether.infer_score_direction(score_name));
$function$;

CREATE OR REPLACE FUNCTION aether.get_severity_rank (
  severity text
)
  RETURNS integer
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select array_position(array['info', 'low', 'medium', 'high', 'critical'], severity);
$function$;

CREATE OR REPLACE FUNCTION aether.get_side_effect_risk (
  surprisal double precision
)
  RETURNS double precision
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case when surprisal >= 11 then 0.85 when surprisal >= 5.5 then 0.7 end::double precision;
$function$;

CREATE OR REPLACE FUNCTION aether.get_signal_inputs (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_array(
        started_at, facts, fact_steps, provenance, step_count, latency_ms, payload_bytes, input_tokens, output_tokens,
        cost_usd, observations_before_guardrails, max_observations, sliding_window_days
    )
    from aether.runs where workflow = p_workflow and run_id = p_run_id;
$function$;

CREATE OR REPLACE FUNCTION aether.get_silence_reason (
  active_ranges tstzmultirange,
  check_time    timestamp with time zone,
  outage_times  timestamp with time zone[] DEFAULT '{}'::timestamp WITH time zone[]
)
  RETURNS text
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    min_silent_pauses constant integer := 3;
    min_history_pauses constant integer := 5;
    history_length constant interval := upper(active_ranges) - lower(active_ranges);
    longest_pause constant interval := greatest(
        aether.get_longest_pause(active_ranges, range_merge(active_ranges)), '5 minutes'
    );
begin
    if history_length < '24 hours' or aether.is_first_weekend(active_ranges, check_time, longest_pause) then
        return null;
    elsif check_time - upper(active_ranges) >= min_silent_pauses * longest_pause
        and history_length >= min_history_pauses * longest_pause then
        return format(
            'Its longest recent pause was under %s minutes.', round(extract(epoch from longest_pause) / 60) + 10
        );
    end if;
    return aether.find_seasonal_silence(active_ranges, check_time, outage_times);
end $function$;

CREATE OR REPLACE FUNCTION aether.get_time_range (
  args jsonb
)
  RETURNS tstzrange
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select case when since > until then 'empty' else tstzrange(since, until) end
    from cast(args ->> 'since' as timestamptz) as since, cast(args ->> 'until' as timestamptz) as until;
$function$;

CREATE OR REPLACE FUNCTION aether.has_more_candidates (
  p_workflow      bigint,
  criteria        aether.run_filter,
  candidate_query text,
  row_count       integer
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.verify_text_candidates(
        p_workflow, criteria, null, format('select * from (%s offset %s) as remaining', candidate_query, row_count),
        'true', 'true', 1
    ) <> '{}';
$function$;

CREATE OR REPLACE FUNCTION aether.has_new_tool (
  changes jsonb
)
  RETURNS boolean
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select changes @? '$[*] ? (
        @.dimension == "tool" && @.before == 0 && @.before_runs >= 150 && @.after < 0.8 && @.after * @.after_runs > 5.5
    )';
$function$;

CREATE OR REPLACE FUNCTION aether.has_references (
  body_line text
)
  RETURNS boolean
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return starts_with(body_line, '@');
end $function$;

CREATE OR REPLACE FUNCTION aether.has_tool_burst (
  contrasts aether.feature_contrast[]
)
  RETURNS boolean
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select exists (
        select from unnest(contrasts) as contrast
        where starts_with(contrast.feature, e'tool\t') and contrast.k0 = 0
            and contrast.k1 >= 0.8 * length(btrim(contrast.hit_bits::text, '0'))
    );
$function$;

CREATE OR REPLACE FUNCTION aether.hash_word (
  word text
)
  RETURNS bigint
  LANGUAGE plpgsql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    encoded constant bytea := convert_to(word, 'UTF8');
    checksum bigint := 4294967295;
begin
    for byte_index in 0..length(encoded) - 1 loop
        checksum := checksum # get_byte(encoded, byte_index);
        for bit_index in 1..8 loop
            checksum := (checksum >> 1) # (3988292384 * (checksum & 1));
        end loop;
    end loop;
    return checksum # 4294967295;
end $function$;

CREATE OR REPLACE FUNCTION aether.increment_counters (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    latency_bounds_ms constant integer[] :=
        array[100, 250, 500, 1000, 2500, 5000, 10000, 20000, 30000, 60000, 120000, 300000, 600000];
begin
    with batch as materialized (select * from aether.list_monitored_runs(baseline_row.workflow, run_ids)),
    totals as (
        select total.key, total.value from (
            select count(*) as runs, count(*) filter (where is_failed) as failures,
                count(latency_ms) as latency_count, coalesce(sum(latency_ms), 0) as latency_ms
            from batch
        ) as run_totals, lateral (
            select coalesce(round(sum(cost_usd), 12), 0) as cost_usd, coalesce(sum(input_tokens), 0) as input_tokens,
                coalesce(sum(output_tokens), 0) as output_tokens, coalesce(sum(unpriced_calls), 0) as unpriced_calls
            from batch, jsonb_to_recordset(model_usage) as (
                cost_usd numeric, input_tokens numeric, output_tokens numeric, unpriced_calls bigint
            )
        ) as usage_totals, jsonb_each(to_jsonb(run_totals) || to_jsonb(usage_totals)) as total
        union all
        select 'latency_le_' || bound, to_jsonb(count(*) filter (where latency_ms <= bound))
        from batch, unnest(latency_bounds_ms) as bound group by bound
    )
    insert into aether.counters as existing
    select
        baseline_row.workflow, baseline_row.environment, (select jsonb_object_agg(key, value) from totals),
        coalesce(jsonb_object_agg(tool, calls), '{}'), coalesce(jsonb_object_agg(tool, errors), '{}')
    from (
        select name as tool, sum(calls) as calls, sum(errors) as errors
        from batch, jsonb_to_recordset(tool_results) as (name text, calls integer, errors integer)
        group by name order by name limit 200
    ) as tool_totals
    on conflict (workflow, environment) do update set
        totals = aether.add_totals(existing.totals, excluded.totals),
        calls_by_tool = aether.add_totals(existing.calls_by_tool, excluded.calls_by_tool),
        errors_by_tool = aether.add_totals(existing.errors_by_tool, excluded.errors_by_tool);
end $function$;

CREATE OR REPLACE FUNCTION aether.infer_score_direction (
  score_name text
)
  RETURNS integer
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case
        when words ~ (
            '\m(hallucinat\w*|toxic\w*|errors?|fail(s|ed|ures?)?|bias(ed)?|harm(ful\w*)?|unsafe|violat\w*|refus\w*'
            '|jailbr\w*|injections?|leak\w*|pii|profan\w*|offensive\w*|hate\w*|malicious\w*|frustrat\w*|complaints?'
            '|incorrect\w*|wrong|invalid|irrelevan\w*|contradict\w*|mistakes?|defects?|risks?|loss|perplexity|distance'
            '|latency|duration|costs?|retries|escalat\w*|churn\w*|wer|cer|mse|rmse|mae)\M'
        ) and words !~ (
            '\m(no|not|non|without|free|absence|anti|handl\w*|recover\w*|resist\w*|avoid\w*|prevent\w*|robust\w*'
            '|accuracy|correct\w*|efficien\w*|sav(ed|ings?)|within|under|ok|pass\w*)\M'
        ) then -1
        else 1
    end
    from lower(regexp_replace(regexp_replace(score_name, '([a-z])([A-Z])', '\1 \2', 'g'), '[\W_]+', ' ', 'g')) as words;
$function$;

CREATE OR REPLACE FUNCTION aether.insert_runs (
  records jsonb,
  bodies  text[]
)
  RETURNS integer[]
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    stored_indexes integer[];
    unstored_contents jsonb;
begin
    with incoming as materialized (
        select * from rows from (jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, environment text, run_id text,
            started_at timestamptz, finished_at timestamptz, latency_ms float8, input_tokens bigint,
            output_tokens bigint, cost_usd float8, step_count integer, payload_bytes integer, incomplete boolean,
            simulated boolean, status text, agent_name text, workflow_version text, session_id text, user_id text,
            tags text[], observations_before_guardrails integer, max_observations integer,
            sliding_window_days float8, inline_policy jsonb, facts text[], fact_steps text[], measures jsonb,
            calls jsonb, model_usage jsonb, step_costs float8[], terms text[], scores jsonb, text_index jsonb,
            outcomes jsonb, provenance jsonb
        )) with ordinality
    ),
    target_baselines as materialized (
        select distinct_names.*, b.workflow, b.id as baseline
        from (select distinct tenant_id, workflow_id, environment from incoming order by 1, 2, 3) as distinct_names,
            aether.ensure_baseline(aether.ensure_workflow(tenant_id, workflow_id), environment) as b
    ),
    shared_contents as materialized (
        select line_number as ordinality, workflows[line_number] as content_workflow, content.*
        from (
            select array_agg(workflow order by ordinality) as workflows,
                array_agg(session_id order by ordinality) as session_ids
            from incoming inner join target_baselines using (tenant_id, workflow_id, environment)
        ) as scopes, aether.store_contents(workflows, session_ids, bodies) as content
    ),
    inserted_runs as (
        insert into aether.runs (
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs, outcomes,
            provenance, terms, body, marker, block_ids, slice_starts, slice_ends
        )
        select
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs, outcomes,
            provenance, array_to_tsvector(terms || ('workflow=' || workflow)), coalesce(body, bodies[ordinality]::json),
            marker, block_ids, slice_starts, slice_ends
        from incoming inner join target_baselines using (tenant_id, workflow_id, environment)
        left join shared_contents using (ordinality)
        where (
            select checked.started_at <> incoming.started_at from aether.checked_attempts as checked
            where checked.workflow = target_baselines.workflow and checked.run_id = incoming.run_id
        ) is not true
        order by workflow, run_id collate "C", index
        on conflict do nothing
        returning workflow, baseline, run_id, started_at, cardinality(facts) + step_count as weight
    ),
    accepted_runs as (
        select distinct on (inserted_runs.workflow, inserted_runs.run_id)
            inserted_runs.*, incoming.index, incoming.ordinality, incoming.scores, incoming.text_index
        from incoming
        inner join target_baselines using (tenant_id, workflow_id, environment)
        inner join inserted_runs
            on inserted_runs.baseline = target_baselines.baseline and inserted_runs.run_id = incoming.run_id
                and inserted_runs.started_at = incoming.started_at
        order by inserted_runs.workflow, inserted_runs.run_id, incoming.index
    ),
    inserted_queue_entries as (
        insert into aether.assessment_queue (workflow, baseline, weight, run_id)
        select workflow, baseline, weight, run_id from accepted_runs order by index
    ),
    inserted_texts as (
        insert into aether.run_texts
        select accepted_runs.workflow, accepted_runs.started_at, accepted_runs.run_id, t.input_preview,
            t.output_preview, t.user_message_count, t.turn_count,
            aether.store_segments(accepted_runs.workflow, text_index -> 'segments')
        from accepted_runs, jsonb_populate_record(null::aether.run_texts, text_index) as t
    ),
    inserted_scores as (
        -- A score that was sent separately takes precedence, whichever arrived first.
        insert into aether.scores
        select accepted_runs.workflow, accepted_runs.run_id, score.name, score.value, score.label, score.scored_at,
            score.comment
        from accepted_runs, jsonb_populate_recordset(null::aether.scores, scores) as score
        on conflict do nothing
    )
    select array(select index from accepted_runs), (
        select jsonb_agg(jsonb_build_object('workflow', content_workflow, 'block_ids', created_block_ids))
        from shared_contents
        where created_block_ids is not null and ordinality not in (select ordinality from accepted_runs)
    ) into stored_indexes, unstored_contents;
    if unstored_contents is not null then
        perform aether.prune_blocks(workflow, block_ids)
        from jsonb_to_recordset(unstored_contents) as (workflow bigint, block_ids bigint[]);
    end if;
    return stored_indexes;
end $function$;

CREATE OR REPLACE FUNCTION aether.is_archive_pointer (
  body json
)
  RETURNS boolean
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select starts_with(body::text, '{"archive_frame" :');
$function$;

CREATE OR REPLACE FUNCTION aether.is_counted_in_range (
  args jsonb
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_runs constant integer := 10000;
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    v_workflow bigint;
begin
    if not (isfinite(since) or isfinite(until)) then
        return false;
    end if;
    v_workflow := (select id from aether.select_workflows(args));
    return (
        select true from aether.runs where workflow = v_workflow and started_at >= since and started_at < until
        order by started_at offset max_runs limit 1
    ) is null;
end $function$;

CREATE OR REPLACE FUNCTION aether.is_covered_by_canary_alert (
  baseline_row aether.baselines,
  history      aether.feature_history,
  report       aether.shift_report
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select exists (
        select from aether.variants as candidate
        inner join aether.alerts as alert_row on alert_row.workflow = candidate.workflow and id = candidate.alert
        left join lateral (
            select (change -> 'after' > change -> 'before') = (leading_change -> 'after' > leading_change -> 'before')
            from jsonb_array_elements(alert_row.changes) as change,
                jsonb_array_element(report.changes, 0) as leading_change
            where (change -> 'dimension', change -> 'subject', change -> 'value')
                = (leading_change -> 'dimension', leading_change -> 'subject', leading_change -> 'value')
        ) as shared_change (has_same_direction) on true,
            jsonb_path_query_array(
                report.causes, '$[*] ? (@.kind == $kind && @.after > @.before).name',
                jsonb_build_object('kind', candidate.kind)
            ) as rising_names
        where candidate.workflow = baseline_row.workflow and candidate.baseline = baseline_row.id
            and (report.severity <> 'high' or alert_row.severity = 'high') and case
                when alert_row.state = 'accepted'
                    then rising_names ? aether.prefix_with_noun(candidate.subject, candidate.value)
                when alert_row.state = 'resolved' then (closed_position < history.positions[1]) is not true
                    and (rising_names ? control_name or not has_same_direction)
                else has_same_direction is not null
                    or rising_names ?| array[control_name, aether.prefix_with_noun(candidate.subject, candidate.value)]
            end
    );
$function$;

CREATE OR REPLACE FUNCTION aether.is_covered_by_degradation (
  baseline_row aether.baselines,
  history      aether.feature_history,
  report       aether.shift_report,
  threshold    double precision
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select is_failure and not has_increased or exists (
        select from aether.degradation_tests as test
        inner join aether.degradation_kinds as test_kind using (kind)
        inner join aether.alerts as alert_row on alert_row.id = test.alert
        inner join aether.shift_detector_state as detector
            on detector.workflow = test.workflow and detector.baseline = test.baseline
        where test.workflow = baseline_row.workflow and test.baseline = baseline_row.id and (
            history.positions[aether.get_history_length(history) - report.window_size + 1]
                <= alert_row.detected_position + 20
            or contrast.feature in (e'tool_failure\t\t' || test.subject, e'measure\t\t' || test_kind.measure)
            or contrast.feature = e'status\t\tfailed' and test.kind = 'run_failure'
            or not exists (
                select from aether.find_shifted_features(
                    aether.concat_histories(
                        detector.previous_history, aether.concat_histories(history, null, report.window_size), 480
                    ), array[report.window_size], threshold / 2
                ) as earlier
                where earlier.feature = contrast.feature
                    and (earlier.k1 * earlier.n0 > earlier.k0 * earlier.n1) = has_increased
            )
        )
    )
    from unnest(array[report.leading_change]) as contrast, lateral (
        select (contrast.k1 * contrast.n0 > contrast.k0 * contrast.n1),
            contrast.feature like e'tool\\_failure\t%' or contrast.feature = e'status\t\tfailed'
    ) as direction (has_increased, is_failure);
$function$;

CREATE OR REPLACE FUNCTION aether.is_degradation_alert (
  p_workflow bigint,
  p_alert_id bigint
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select exists (select from aether.degradation_tests where workflow = p_workflow and alert = p_alert_id);
$function$;

CREATE OR REPLACE FUNCTION aether.is_delivery_blocked (
  delivery aether.deliveries
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return delivery.alert_ids <> '{}' and exists (
        select from aether.deliveries
        where webhook = delivery.webhook and id < delivery.id and state = 'pending' and alert_ids <> '{}'
            and alert_ids && delivery.alert_ids
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.is_delivery_claimable (
  delivery aether.deliveries,
  args     jsonb
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    if not args ? 'message_version' and exists (
        select from aether.webhooks
        where id = delivery.webhook
            and (format = 'pagerduty' or headers <> '{}' or (format = 'slack' and delivery.kind ~ '^(run|monitor)'))
    ) then
        return false;
    end if;
    return not aether.is_delivery_blocked(delivery);
end $function$;

CREATE OR REPLACE FUNCTION aether.is_distinct_period (
  baseline_row     aether.baselines,
  period_history   aether.feature_history,
  recent_positions bigint[]
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select exists (
        select from aether.find_shifted_features(
            aether.concat_histories(aether.build_feature_history(baseline_row, array(
                select run_position from unnest(recent_positions) as run_position
                where run_position <> all(period_history.positions) order by run_position desc limit max_other_runs
            )), period_history, max_other_runs + period_runs),
            array[period_runs], min_g
        )
    )
    from (values (200, 16)) as thresholds (max_other_runs, min_g),
        aether.get_history_length(period_history) as period_runs;
$function$;

CREATE OR REPLACE FUNCTION aether.is_first_weekend (
  active_ranges tstzmultirange,
  check_time    timestamp with time zone,
  longest_pause interval
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select lower(active_ranges) > friday - interval '132 hours' -- noon of the previous Saturday
        and upper(active_ranges) between friday and friday + interval '33 hours'
        -- A workflow that is idle at night is not expected to resume before Saturday morning anyway.
        and check_time >= friday + case when longest_pause >= '4 hours' then interval '20 hours' else '12 hours' end
        and check_time - upper(active_ranges) < greatest(longest_pause, '16 hours') + interval '50 hours'
    from (select date_trunc('week', upper(active_ranges), 'UTC') + interval '96 hours') as week (friday);
$function$;

CREATE OR REPLACE FUNCTION aether.is_in_session_input (
  p_workflow  bigint,
  subject_row aether.subject,
  entry       jsonb
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_runs constant integer := 1000;
begin
    return subject_row.session_id is not null and exists (
        select from (
            select provenance ->> 'input' as input_tokens from aether.runs
            where workflow = p_workflow and session_id = subject_row.session_id
                and started_at < subject_row.started_at
            order by started_at desc limit max_runs
        ) as earlier_runs, jsonb_array_elements_text(entry) as item
        where starts_with(item, '=') and strpos(input_tokens, ' ' || substr(item, 2) || ' ') > 0
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.is_possible_weekend (
  moment timestamp with time zone
)
  RETURNS boolean
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select extract(isodow from moment at time zone 'UTC' - interval '12 hours') >= 5;
$function$;

CREATE OR REPLACE FUNCTION aether.is_rule_covered (
  rule_row    aether.rule,
  rule_name   text,
  rule_digest text
)
  RETURNS boolean
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    digest text;
begin
    if rule_name = rule_row.id or not (starts_with(rule_name, rule_row.id) or starts_with(rule_row.id, rule_name)) then
        return rule_name = rule_row.id;
    end if;
    digest := aether.compute_rule_digest(rule_row.spec);
    return rule_name = rule_row.id || '.' || digest
        or rule_row.id = rule_name || '.' || digest and coalesce(rule_digest, digest) = digest;
end $function$;

CREATE OR REPLACE FUNCTION aether.is_seasonal_shift (
  baseline_row aether.baselines,
  history      aether.feature_history,
  report       aether.shift_report,
  threshold    double precision,
  is_abrupt    boolean,
  test_time    timestamp with time zone
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_sampled_runs constant integer := 160;
    max_scanned_runs_per_day constant integer := 500;
    min_period constant interval := interval '1 hour';
    day_length constant interval := interval '24 hours';
    onset_position constant bigint := history.positions[aether.get_history_length(history) - report.window_size + 1];
    onset_time constant timestamptz := (
        select started_at from aether.assessments where baseline = baseline_row.id and position = onset_position
    );
    period_length constant interval := greatest(test_time - onset_time, min_period);
    reference_age_days constant integer := (
        select floor(extract(epoch from onset_time - min(started_at)) / 86400)
        from aether.assessments where baseline = baseline_row.id and position = any(history.positions[:20])
    );
    lags int4range;
    earlier_positions bigint[];
    earlier_history aether.feature_history;
    comparison record;
begin
    if report.severity = 'high' or report.causes @? '$[*] ? (@.kind != "input_mix" && @.first_run_id != null)' then
        return false;
    end if;
    for lags in
        select int4range(first_lag, last_lag, '[]') from (
            values (true, 1, 1), (true, 7, 7), (true, 1, 7), (false, reference_age_days, reference_age_days),
            (false, reference_age_days / 7 * 7, reference_age_days / 7 * 7)
        ) as lag_ranges (is_for_abrupt_shift, first_lag, last_lag)
        where is_for_abrupt_shift = is_abrupt and first_lag > 0
    loop
        earlier_positions := array(
            select earlier_run.position from generate_series(lower(lags), upper(lags) - 1) as days_ago, lateral (
                select run_id from aether.runs
                where workflow = baseline_row.workflow and baseline = baseline_row.id
                    and started_at >= onset_time - days_ago * day_length
                    and started_at <= onset_time - days_ago * day_length + period_length
                order by started_at, run_id limit max_scanned_runs_per_day
            ) as run, lateral (
                select position from aether.assessments
                where workflow = baseline_row.workflow and run_id = run.run_id and position < onset_position offset 0
            ) as earlier_run
            group by earlier_run.position order by hashint8(earlier_run.position) limit max_sampled_runs
        );
        continue when cardinality(earlier_positions) = 0;
        earlier_history := aether.build_feature_history(baseline_row, earlier_positions);
        comparison := aether.compare_with_earlier_runs(earlier_history, report, threshold);
        continue when comparison.remains_significant is not false;
        if comparison.is_repeated then
            return true;
        end if;
        -- A single day is a small sample, against which a real change would stay insignificant for long.
        continue when is_abrupt and lags <> '[1,7]' and not (lags = '[7,7]' and aether.is_possible_weekend(test_time));
        if aether.is_distinct_period(
            baseline_row, earlier_history, history.positions[:cardinality(history.positions) - report.window_size]
        ) then
            return true;
        end if;
    end loop;
    return false;
end $function$;

CREATE OR REPLACE FUNCTION aether.is_shortfall_monitor (
  monitor aether.monitors
)
  RETURNS boolean
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select monitor.operator = '<' and monitor.metric in ('run_count', 'cost_usd');
$function$;

CREATE OR REPLACE FUNCTION aether.is_source_deleted (
  args    jsonb,
  content aether.case_versions
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select exists (
        select from aether.tombstones
        where content.source_started_at < cutoff and digest = any(array(
            select aether.compute_tombstone_digest(args ->> 'tenant_id')
            union all
            select aether.compute_tombstone_digest(args ->> 'tenant_id', user_id)
            from unnest(content.source_user_ids) as user_id
            union all
            select aether.compute_tombstone_digest(args ->> 'tenant_id', args ->> 'workflow_id', run_id)
            from unnest(content.source_run_ids) as run_id
        ))
    );
$function$;

CREATE OR REPLACE FUNCTION aether.is_stored_line (
  p_workflow bigint,
  p_run_id   text,
  body_line  text
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    fields constant text[] collate "C" := string_to_array(body_line, chr(30));
begin
    return exists (
        select from aether.run_contents
        where workflow = p_workflow and run_id = p_run_id and case
            when marker is null then body::text = body_line
            else marker = fields[1] and body::text = fields[3] and shared_values = fields[4:]
        end
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.is_whole_period (
  period_start timestamp with time zone,
  period_end   timestamp with time zone,
  since        timestamp with time zone,
  until        timestamp with time zone,
  time_zone    text
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select period_start >= since and period_end <= until
        and date_trunc('day', period_start, time_zone)
            = date_trunc('day', period_end - interval '1 microsecond', time_zone);
$function$;

CREATE OR REPLACE FUNCTION aether.join_trace (
  trace     aether.assembled_trace,
  run_row   jsonb,
  body_line text
)
  RETURNS boolean
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    claimed_run constant aether.runs := jsonb_populate_record(null::aether.runs, run_row -> 'sdk_run');
    trace_workflow constant bigint := aether.find_trace_workflow(trace.tenant_id, trace.run_id);
begin
    perform from aether.baselines where workflow in (claimed_run.workflow, trace_workflow)
    order by id for no key update;
    if not exists (
        select from aether.runs
        where workflow = claimed_run.workflow and run_id = claimed_run.run_id and step_count = claimed_run.step_count
            and started_at = (run_row ->> 'started_at')::timestamptz
    ) then
        return false;
    end if;
    perform aether.extend_run(
        claimed_run.workflow, run_row || jsonb_build_object('run_id', claimed_run.run_id), body_line
    );
    if trace_workflow is not null then
        perform aether.delete_runs(trace_workflow, array[trace.run_id::text], false);
    end if;
    return true;
end $function$;

CREATE OR REPLACE FUNCTION aether.limit_approval_wait (
  approval     aether.approvals,
  wait_seconds double precision
)
  RETURNS aether.approvals
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    tolerance constant interval := interval '1 second'; -- so that network latency causes no write on each poll
    policy_expiry constant timestamptz := coalesce(approval.max_expires_at, approval.expires_at);
    deadline constant timestamptz := least(policy_expiry, now() + make_interval(secs => wait_seconds));
begin
    if approval.expires_at <= now() or deadline < approval.expires_at - tolerance then
        update aether.approvals set expires_at = deadline, max_expires_at = policy_expiry
        where workflow = approval.workflow and id = approval.id
        returning * into approval;
    end if;
    return approval;
end $function$;

CREATE OR REPLACE FUNCTION aether.limit_risk (
  risk             double precision,
  is_unprecedented boolean,
  recent_evidence  double precision[]
)
  RETURNS double precision
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    max_medium_risk constant double precision := 0.64;
    min_sample_size constant integer := 50;
begin
    return case
        when cardinality(recent_evidence) < min_sample_size and 0 < any(recent_evidence)
            or not is_unprecedented and aether.get_severity(risk) <> 'critical' then least(risk, max_medium_risk)
        else risk
    end;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_alert_recipients (
  alert_row aether.alerts
)
  RETURNS SETOF aether.webhooks
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select endpoint.*
    from aether.alert_recipients as recipient inner join aether.webhooks as endpoint on endpoint.id = recipient.webhook
    where recipient.workflow = alert_row.workflow and recipient.alert = alert_row.id
    order by endpoint.id;
$function$;

CREATE OR REPLACE FUNCTION aether.list_archivable_runs (
  p_workflow bigint,
  cutoff     timestamp with time zone,
  p_location text
)
  RETURNS TABLE (
    run_id  text,
    version text,
    day     date
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
    with due_runs as (
        select r.run_id, r.xmin::text as version, (r.started_at at time zone 'UTC')::date as day, r.started_at
        from aether.runs as r
        where r.workflow = p_workflow and r.archive_frame is null and r.started_at < cutoff
            and (select true from aether.assessments as a where a.workflow = p_workflow and a.run_id = r.run_id)
            and (
                select segment_ids is null from aether.run_texts as t
                where t.workflow = p_workflow and t.run_id = r.run_id
            ) is not true
            and not exists (
                select from aether.archive_erasures as e inner join aether.archive_objects as o on e.object_id = o.id
                where o.workflow_key = p_workflow and o.location = p_location
            )
        order by r.started_at limit 500
    )
    select due_runs.run_id, due_runs.version, due_runs.day from due_runs
    where due_runs.day = (select min(earliest.day) from due_runs as earliest)
    order by due_runs.started_at;
$function$;

CREATE OR REPLACE FUNCTION aether.list_attempts (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS TABLE (
    attempt_id text,
    started_at timestamp with time zone,
    is_stored  boolean
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    return query
    select attempt.run_id::text collate "default", attempt.started_at, attempt.is_stored
    -- Two ranges of the primary key: the run_id, and the ids that extend it.
    from (values (p_run_id, p_run_id), (p_run_id || '~attempt-', p_run_id || '~attempt.')) as bounds (low, high),
        lateral (
            select r.run_id, r.started_at, true from aether.runs as r
            where r.workflow = p_workflow and r.run_id between low and high
            union all
            select c.run_id, c.started_at, false from aether.checked_attempts as c
            where c.workflow = p_workflow and c.run_id between low and high
            offset 0
        ) as attempt (run_id, started_at, is_stored)
    where aether.get_run_id(attempt.run_id) = p_run_id;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_common_prompt_names (
  facts_a text[],
  facts_b text[]
)
  RETURNS text[]
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select array(select split_part(unnest(facts_a), E'\t', 2) intersect select split_part(unnest(facts_b), E'\t', 2));
$function$;

CREATE OR REPLACE FUNCTION aether.list_counted_score_names (
  p_workflow bigint
)
  RETURNS SETOF text
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with recursive score_names (name) as (
        (select name from aether.score_rollups where workflow = p_workflow order by name limit 1)
        union all
        select (
            select total.name from aether.score_rollups as total
            where total.workflow = p_workflow and total.name > score_names.name order by total.name limit 1
        )
        from score_names where name is not null
    )
    select name from score_names where name is not null;
$function$;

CREATE OR REPLACE FUNCTION aether.list_day_corrections (
  p_workflow bigint,
  utc_day    date,
  since      timestamp with time zone,
  until      timestamp with time zone,
  time_zone  text
)
  RETURNS SETOF aether.decision_totals
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_nestloop TO 'on'
  AS $function$
declare
    day_start constant timestamp := utc_day;
    day_end constant timestamp := utc_day + 1;
begin
    return query
    select
        p_workflow, target_day, null::uuid, name, chosen_action, cheapest_alternative, sign * count(*),
        sign * count(chosen_cost - cheapest_cost),
        sign * coalesce(sum(chosen_cost) filter (where cheapest_cost is not null), 0),
        sign * sum(greatest(chosen_cost - cheapest_cost, 0))
    from (
        values (day_start at time zone 'UTC', day_start at time zone time_zone, utc_day - 1),
            (day_end at time zone time_zone, day_end at time zone 'UTC', utc_day + 1)
    ) as slices (slice_start, slice_end, local_day), lateral (
        select * from aether.decisions
        where workflow = p_workflow and decided_at >= greatest(slice_start, since)
            and decided_at < least(slice_end, until)
        offset 0
    ) as slice_decisions, lateral (values (local_day, 1), (utc_day, -1)) as targets (target_day, sign)
    group by target_day, sign, name, chosen_action, cheapest_alternative;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_degraded_runs (
  baseline_row aether.baselines,
  test         aether.degradation_tests
)
  RETURNS TABLE (
    run_id       text,
    run_position bigint,
    error_text   text
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select r.run_id::text, hit_position, tool ->> 'error_text'
    from (select distinct unnest(((test.state).excursion).hit_positions)) as hits (hit_position), lateral (
        select run_id, outcomes from aether.runs
        where workflow = baseline_row.workflow and run_id = (
            select run_id from aether.assessments where baseline = baseline_row.id and position = hit_position
        )
        offset 0
    ) as r, jsonb_path_query_first(
        case when test.kind in ('tool_error', 'tool_outage') then outcomes end, '$.tools[*] ? (@.name == $name)',
        jsonb_build_object('name', test.subject)
    ) as tool
    -- Messages that differ only in their numbers are the same error.
    order by
        count(tool ->> 'error_text') over (partition by regexp_replace(tool ->> 'error_text', '\d+', '', 'g')) desc,
        hit_position desc;
$function$;

CREATE OR REPLACE FUNCTION aether.list_experiment_sides (
  experiment_row aether.experiments
)
  RETURNS TABLE (
    side        text,
    workflow    bigint,
    experiment  bigint,
    is_recorded boolean
  )
  LANGUAGE sql
  IMMUTABLE
  ROWS 2
  SET search_path TO ''
  AS $function$
    values
        (
            'a', experiment_row.workflow, coalesce(experiment_row.baseline_experiment, experiment_row.id),
            experiment_row.baseline_experiment is null
        ),
        ('b', experiment_row.workflow, experiment_row.id, false);
$function$;

CREATE OR REPLACE FUNCTION aether.list_experiment_trials (
  experiment_row aether.experiments
)
  RETURNS SETOF aether.compared_trial
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with candidate_scores as materialized (
        select distinct name from aether.experiment_scores
        where workflow = experiment_row.workflow and experiment = experiment_row.id and not is_recorded
    )
    select side = 'b', 'case:' || r.case_id, r.status = 'success', usage.step_count::float8, usage.latency_ms,
        (usage.input_tokens + usage.output_tokens)::float8, usage.cost_usd, (
            select jsonb_object_agg(s.name, coalesce(to_jsonb(s.value), to_jsonb(s.label), 'null'))
            from aether.experiment_scores as s
            where (s.workflow, s.experiment, s.case_id, s.is_recorded, s.trial)
                = (r.workflow, r.experiment, r.case_id, r.is_recorded, r.trial)
                and (not s.is_production or s.name in (select name from candidate_scores))
        ), null::text[], null::jsonb
    from aether.list_experiment_sides(experiment_row)
    inner join aether.experiment_results as r using (workflow, experiment, is_recorded)
    left join lateral (
        select r.step_count, r.latency_ms, r.input_tokens, r.output_tokens, r.cost_usd where r.status = 'success'
    ) as usage on true;
$function$;

CREATE OR REPLACE FUNCTION aether.list_histogram_buckets (
  histogram aether.latency_histogram
)
  RETURNS TABLE (
    bound        integer,
    bucket_count integer
  )
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return query
    select bucket.bound, bucket.cumulative_count - coalesce(bucket.previous_count, 0)
    from unnest(histogram.bounds, histogram.cumulative_counts, 0 || histogram.cumulative_counts)
        as bucket (bound, cumulative_count, previous_count)
    where bucket.bound is not null;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_matching_webhooks (
  p_workflow    bigint,
  kinds         text[],
  p_environment text,
  p_severity    text
)
  RETURNS SETOF aether.webhooks
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return query
    select endpoint.* from aether.workflows as w inner join aether.webhooks as endpoint using (tenant_id)
    where w.id = p_workflow and coalesce(endpoint.workflow_id, w.workflow_id) = w.workflow_id
        and coalesce(endpoint.events && kinds, true)
        and (endpoint.environments is null or p_environment = any(endpoint.environments || ''::text))
        and aether.get_severity_rank(p_severity) >= aether.get_severity_rank(endpoint.min_severity)
    order by endpoint.id;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_monitor_examples (
  monitor    aether.monitors,
  window_end timestamp with time zone
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_examples constant integer := 5;
    max_candidates constant integer := 2000;
    since constant timestamptz := window_end - aether.get_monitor_window(monitor);
    direction constant integer := case monitor.operator when '>' then 1 else -1 end;
begin
    if starts_with(monitor.metric, 'score:') then
        return array(
            select run_id from (
                select run_id, minute, coalesce(value, (label = monitor.label)::integer) as contribution
                from aether.counted_scores
                where workflow = monitor.workflow and name = substr(monitor.metric, length('score:') + 1)
                    and minute >= since and minute < window_end and (label is null) = (monitor.label is null)
                    and environment = coalesce(monitor.environment, environment)
                    and (monitor.version is null or version = monitor.version)
                    and (monitor.model is null or monitor.model = any(models))
                order by minute desc limit max_candidates
            ) as candidates
            where contribution * direction > monitor.threshold * direction
            order by contribution * direction desc, minute desc, run_id limit max_examples
        );
    end if;
    return array(
        select run_id from aether.list_monitored_runs(monitor.workflow, array(
            select run_id from aether.runs
            -- The margin covers runs that started before the window, and agents whose clock is ahead.
            where workflow = monitor.workflow
                and started_at between since - interval '1 day' and since + interval '2 days'
            order by started_at desc limit max_candidates
        )), lateral (
            select case monitor.metric
                when 'error_rate' then is_failed::integer
                when 'latency_p95_ms' then latency_ms
                when 'tool_error_rate' then (
                    select sum(errors) from jsonb_to_recordset(tool_results) as (name text, errors integer)
                    where name = coalesce(monitor.tool, name)
                )
                when 'cost_usd' then (
                    select sum(cost_usd) from jsonb_to_recordset(model_usage) as (model text, cost_usd float8)
                    where model = coalesce(monitor.model, model)
                )
                else 1
            end
        ) as measured (contribution)
        where ended_at >= since and ended_at < window_end and environment = coalesce(monitor.environment, environment)
            and (monitor.version is null or version = monitor.version)
            and (monitor.model is null or monitor.model = any(models))
            and (monitor.metric in ('cost_usd', 'run_count')
                or contribution * direction > monitor.threshold * direction)
        order by contribution * direction desc nulls last, ended_at desc limit max_examples
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.list_monitor_samples (
  monitor aether.monitors,
  since   timestamp with time zone,
  until   timestamp with time zone
)
  RETURNS TABLE (
    minute       timestamp with time zone,
    amount       numeric,
    sample_count bigint
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_fast_ms integer;
begin
    if starts_with(monitor.metric, 'score:') then
        return query
        select s.minute, case when monitor.label is null then total when label = monitor.label then score_count end,
            score_count::bigint
        from aether.score_rollups as s
        where workflow = monitor.workflow and name = substr(monitor.metric, length('score:') + 1)
            and s.minute >= since and s.minute < until and (label is null) = (monitor.label is null)
            and environment = coalesce(monitor.environment, environment)
            and (monitor.version is null or version = monitor.version)
            and (monitor.model is null or monitor.model = any(models));
        return;
    elsif monitor.metric = 'latency_p95_ms' then
        max_fast_ms := least(
            case monitor.operator when '>' then floor(monitor.threshold) else ceil(monitor.threshold) - 1 end, 2e9
        );
    end if;
    return query
    select
        r.minute,
        case monitor.metric
            when 'run_count' then runs
            when 'error_rate' then failures
            when 'tool_error_rate'
                then case when monitor.tool is null then tool_errors else (errors_by_tool -> monitor.tool)::numeric end
            when 'latency_p95_ms' then (latencies).cumulative_counts[width_bucket(max_fast_ms, (latencies).bounds)]
            when 'cost_usd' then (
                select sum(value::numeric) from jsonb_each(cost_by_model) where key = coalesce(monitor.model, key)
            )
        end,
        case monitor.metric
            when 'tool_error_rate'
                then case when monitor.tool is null then tool_calls else (calls_by_tool -> monitor.tool)::bigint end
            when 'latency_p95_ms' then (latencies).cumulative_counts[cardinality((latencies).bounds)]
            else runs
        end
    from aether.select_minute_rollups(monitor, since, until) as r;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_monitor_windows (
  monitor   aether.monitors,
  first_end timestamp with time zone,
  last_end  timestamp with time zone
)
  RETURNS TABLE (
    window_end   timestamp with time zone,
    measure      double precision,
    sample_count bigint,
    is_breached  boolean
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with samples as (
        select * from aether.list_monitor_samples(monitor, first_end - aether.get_monitor_window(monitor), last_end)
        union all
        select minute, 0, 0
        from generate_series(first_end - interval '1 minute', last_end - interval '1 minute', '1 minute') as minute
    ),
    windows as (
        select
            minute + interval '1 minute' as ended_at, coalesce(sum(sum(amount)) over sliding, 0) as amount,
            coalesce(sum(sum(samples.sample_count)) over sliding, 0) as total_count
        from samples group by minute
        window sliding as (
            order by minute range make_interval(secs => monitor.window_seconds - 60) preceding
        )
    )
    select ended_at, measured::float8, total_count::bigint, total_count >= monitor.min_count and coalesce(case
        when monitor.metric = 'latency_p95_ms' then (measured > 0.05) = (monitor.operator = '>')
        when monitor.operator = '>' then measured > monitor.threshold::numeric
        else measured < monitor.threshold::numeric
    end, false)
    from windows, lateral (
        select case
            when monitor.metric in ('run_count', 'cost_usd') then amount
            when monitor.metric = 'latency_p95_ms' then (total_count - amount) / nullif(total_count, 0)
            else amount / nullif(total_count, 0)
        end
    ) as ratio (measured)
    where ended_at >= first_end;
$function$;

CREATE OR REPLACE FUNCTION aether.list_monitored_runs (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS TABLE (
    run_id       text,
    started_at   timestamp with time zone,
    ended_at     timestamp with time zone,
    environment  text,
    version      text,
    models       text[],
    is_failed    boolean,
    latency_ms   double precision,
    model_usage  jsonb,
    tool_results jsonb
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    return query
    select monitored.* from unnest(run_ids) as requested (id), lateral (
        select
            requested.id collate "default", r.started_at, least(coalesce(r.finished_at, r.started_at), r.received_at),
            r.environment, r.workflow_version, aether.list_term_values(r.terms, 'model'), r.status = 'failed',
            r.latency_ms, r.model_usage, case when r.outcomes is not null then r.outcomes -> 'tools' else (
                -- A run that an earlier release stored has no outcomes.
                select jsonb_agg(tool_totals) from (
                    select call #>> '{names,0}' as name, count(*) as calls,
                        count(*) filter (where call ->> 'status' = 'failed') as errors
                    from jsonb_array_elements(r.calls) as call
                    where (call -> 'names') ?| aether.list_term_values(r.terms, 'tool')
                        and coalesce(call ->> 'status', 'failed') = 'failed'
                    group by 1
                ) as tool_totals
            ) end
        from aether.runs as r inner join aether.assessments as a using (workflow, run_id)
        where r.workflow = p_workflow and r.run_id = requested.id and a.position is not null
        offset 0
    ) as monitored;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_phrase_words (
  phrase jsonb
)
  RETURNS TABLE (
    word_index bigint,
    word       text,
    word_hash  integer
  )
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select ordinality, value, aether.hash_word(value)::bit(32)::integer
    from jsonb_array_elements_text(phrase) with ordinality;
$function$;

CREATE OR REPLACE FUNCTION aether.list_range_decision_totals (
  workflow_keys bigint[],
  since         timestamp with time zone,
  until         timestamp with time zone
)
  RETURNS SETOF aether.decision_totals
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  SET enable_nestloop TO 'on'
  AS $function$
declare
    whole_start constant timestamptz :=
        least(date_trunc('day', since - interval '1 microsecond', 'UTC') + interval '24 hours', until);
    whole_end constant timestamptz := greatest(date_trunc('day', until, 'UTC'), whole_start);
begin
    return query
    select * from aether.decision_totals
    where workflow = any(workflow_keys) and day >= (whole_start at time zone 'UTC')::date
        and day < (whole_end at time zone 'UTC')::date
    union all
    select
        workflow_key, (decided_at at time zone 'UTC')::date, null::uuid, name, chosen_action, cheapest_alternative,
        count(*), count(chosen_cost - cheapest_cost),
        coalesce(sum(chosen_cost) filter (where cheapest_cost is not null), 0),
        sum(greatest(chosen_cost - cheapest_cost, 0))
    from unnest(workflow_keys) as workflow_key,
        (values (since, whole_start), (whole_end, until)) as edges (edge_start, edge_end), lateral (
            select * from aether.decisions
            where workflow = workflow_key and decided_at >= edge_start and decided_at < edge_end offset 0
        ) as edge_decisions
    group by 1, 2, name, chosen_action, cheapest_alternative;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_range_rollups (
  p_workflow bigint,
  since      timestamp with time zone,
  until      timestamp with time zone,
  p_grain    text,
  time_zone  text
)
  RETURNS SETOF aether.rollups
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
begin
    return query
    with days as materialized (
        select day_rollup, period, p_grain = 'day'
            and aether.is_whole_period(period, period + interval '24 hours', since, until, time_zone) as is_whole
        from aether.rollups as day_rollup
        where workflow = p_workflow and grain = 'day' and period > since - interval '24 hours' and period < until
    ),
    hours as materialized (
        select hour_rollup, period,
            aether.is_whole_period(period, period + interval '1 hour', since, until, time_zone) as is_whole
        from (select distinct period as day_start from days where not is_whole) as split_days, lateral (
            select hour_rollup, period from aether.rollups as hour_rollup
            where workflow = p_workflow and grain = 'hour' and period >= day_start
                and period > since - interval '1 hour' and period < least(day_start + interval '24 hours', until)
            offset 0
        ) as day_hours
    )
    select (day_rollup).* from days where is_whole
    union all
    select (hour_rollup).* from hours where is_whole
    union all
    select
        p_workflow, p_grain, min(started_at), environment, count(*),
        count(*) filter (where status = 'success'), count(*) filter (where status = 'failed'),
        count(*) filter (where severity in ('medium', 'high', 'critical')),
        count(*) filter (where guardrail_verdict = 'warn'), count(*) filter (where guardrail_verdict = 'block'),
        count(*) filter (where simulated), sum(step_count), count(latency_ms), coalesce(sum(latency_ms), 0),
        count(tokens), coalesce(sum(tokens), 0), count(cost_usd), coalesce(sum(cost_usd), 0),
        count(*) filter (where guardrail_stopped and guardrail_verdict <> 'pass')
    from (select distinct period as hour_start from hours where not is_whole) as split_hours, lateral (
        select * from aether.assessed_runs
        where workflow = p_workflow and started_at >= greatest(hour_start, since)
            and started_at < least(hour_start + interval '1 hour', until)
        offset 0
    ) as hour_runs
    group by date_trunc(p_grain, started_at, time_zone), environment;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_range_usage (
  p_workflow bigint,
  since      timestamp with time zone,
  until      timestamp with time zone,
  time_zone  text
)
  RETURNS SETOF aether.daily_usage
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
begin
    return query
    with days as materialized (
        select period, aether.is_whole_period(period, period + interval '24 hours', since, until, time_zone) as is_whole
        from aether.rollups
        where workflow = p_workflow and grain = 'day' and period > since - interval '24 hours' and period < until
        group by period
    )
    select
        p_workflow, (period at time zone time_zone)::date, environment, model, user_id, calls, unpriced_calls,
        input_tokens, output_tokens, cached_input_tokens, cost_usd
    from days, lateral (
        select * from aether.daily_usage
        where workflow = p_workflow and day = (period at time zone 'UTC')::date and calls > 0 offset 0
    ) as day_usage
    where is_whole
    union all
    select
        p_workflow, (started_at at time zone time_zone)::date, environment, model_totals.model, coalesce(user_id, ''),
        sum(calls)::bigint, sum(unpriced_calls)::bigint, sum(input_tokens), sum(output_tokens),
        sum(cached_input_tokens), sum(model_totals.cost_usd)
    from days, lateral (
        select * from aether.assessed_runs
        where workflow = p_workflow and started_at >= greatest(period, since)
            and started_at < least(period + interval '24 hours', until)
        offset 0
    ) as day_runs, jsonb_to_recordset(model_usage) as model_totals (
        model text, calls bigint, unpriced_calls bigint, input_tokens bigint, output_tokens bigint,
        cached_input_tokens bigint, cost_usd float8
    )
    where not is_whole
    group by 2, 3, 4, 5;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_retention_cutoffs()
  RETURNS TABLE (
    workflow bigint,
    cutoff   timestamp with time zone
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select w.id, aether.compute_retention_cutoff(days)
    from aether.retention inner join aether.workflows as w using (tenant_id);
$function$;

CREATE OR REPLACE FUNCTION aether.list_run_observations (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS aether.observation[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return array(
        select row(
            kind, subject, label, run_position, run_position, least(r.started_at, now()), hashtext(r.session_id), value
        )::aether.observation
        from unnest(run_ids) with ordinality as batch_run (id, run_number),
            lateral (select baseline_row.assessed_runs + run_number) as numbered (run_position),
            lateral (
                select started_at, session_id, status, outcomes #> '{}' as outcomes, -- decompressed once
                    aether.clamp_to_real(latency_ms) as latency, aether.clamp_to_real(cost_usd) as cost,
                    aether.clamp_to_real(cost_usd / nullif((measures -> 'model_turns')::integer, 0)) as call_cost
                from aether.runs where workflow = baseline_row.workflow and run_id = batch_run.id offset 0
            ) as r,
            -- Parallel arrays, because Postgres compiles the expressions of a `values` list again for every row.
            lateral (
                select unnest(array['run_failure', 'refusal', 'apology', 'latency', 'extreme_latency']), '', '',
                    unnest(array[
                        (status = 'failed')::integer, (outcomes -> 'refusal')::boolean::integer,
                        (outcomes -> 'apology')::boolean::integer, latency, latency
                    ])
                union all
                select unnest(array['cost', 'call_cost']), '', '', unnest(array[cost, call_cost])
                -- An outdated span mapping may have counted other tokens; see traces/mapping.sql.
                where run_position > baseline_row.muted_through_position
                union all
                select unnest(array['tool_error', 'tool_outage', 'tool_empty']), tool ->> 'name', '', unnest(array[
                    sign((tool -> 'errors')::integer), (tool ? 'outage')::integer, sign((tool -> 'empty')::integer)
                ]::real[])
                from (select jsonb_array_elements(outcomes -> 'tools')) as tools (tool)
                union all
                select score_value.* from public.aether_scores as s,
                    aether.list_score_values(s.name, s.value, s.label) as score_value
                where s.workflow_key = baseline_row.workflow and s.run_id = batch_run.id
            ) as observed (kind, subject, label, value)
        where value is not null and r.outcomes is not null
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.list_score_candidates (
  p_workflow     bigint,
  condition      aether.score_condition,
  max_candidates integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET enable_bitmapscan TO 'off'
  AS $function$
declare
    run_ids constant text[] := array(
        select run_id from aether.scores
        where workflow = p_workflow and name = condition.name and value between condition.low and condition.high
        union all
        select run_id from aether.scores
        where workflow = p_workflow and name = condition.name and label is not null
            and left(label, 100) = left(condition.label, 100)
        union all
        select run_id from aether.scores
        where workflow = p_workflow and name = condition.name and label is not null and condition.matches_any_label
        union all
        select run_id from aether.feedback where workflow = p_workflow and scores ? condition.name
        limit max_candidates + 1
    );
begin
    return case when cardinality(run_ids) <= max_candidates then run_ids end;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_score_values (
  score_name  text,
  score_value double precision,
  score_label text
)
  RETURNS TABLE (
    kind    text,
    subject text,
    label   text,
    value   real
  )
  LANGUAGE plpgsql
  IMMUTABLE
  ROWS 2
  SET search_path TO ''
  AS $function$
begin
    if score_value is null then
        return query values ('score_label', score_name, left(score_label, 100), 1::real);
    else
        return query values ('score_low', score_name, '', aether.clamp_to_real(-score_value)),
            ('score_high', score_name, '', aether.clamp_to_real(score_value));
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_term_values (
  terms tsvector,
  field text
)
  RETURNS text[]
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    prefix constant text := field || '=';
    term text;
    term_values text[] := array[]::text[];
begin
    foreach term in array tsvector_to_array(terms) loop
        if term ^@ prefix then
            term_values := term_values || substr(term, length(prefix) + 1);
        end if;
    end loop;
    return term_values;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_trace_ids_with_runs (
  traces aether.traces[]
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    term_query constant tsquery := (
        select string_agg(aether.build_term_query('trace', run_id collate "default")::text, ' | ')::tsquery
        from unnest(traces)
    );
begin
    return array(
        select unnest(aether.list_term_values(terms, 'trace')) from aether.runs
        where term_query is not null and terms @@ term_query
        union all
        select trace.run_id collate "default" from unnest(traces) as trace, lateral (
            select id from aether.workflows where tenant_id = trace.tenant_id collate "default" offset 0
        ) as w, lateral (select from aether.runs where workflow = w.id and run_id = trace.run_id offset 0) as run
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.list_trend_points (
  p_workflow bigint,
  args       jsonb
)
  RETURNS jsonb[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_days constant integer := 14;
    since constant timestamptz := aether.find_recent_range_start(p_workflow, args, max_days);
    time_zone constant text := aether.get_period_zone(args, 'day');
begin
    return array(
        select to_jsonb(daily_totals) from (
            select date_trunc('day', period, time_zone) as period, sum(runs) as runs, sum(flagged) as flagged
            from aether.list_range_rollups(p_workflow, since, aether.get_range_end(args), 'day', time_zone)
            group by 1 order by 1 desc limit max_days
        ) as daily_totals order by period
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.list_view_sources()
  RETURNS TABLE (
    view_oid  regclass,
    table_oid regclass
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select distinct own_view.oid::regclass, source.oid::regclass
    from pg_class as own_view
    inner join pg_rewrite as rule on rule.ev_class = own_view.oid
    inner join pg_depend as dependency on dependency.classid = 'pg_rewrite'::regclass and dependency.objid = rule.oid
    inner join pg_class as source on source.oid = dependency.refobjid
    where own_view.relkind = 'v' and source.relnamespace = 'aether'::regnamespace and (
        own_view.relnamespace = 'aether'::regnamespace
        or own_view.relnamespace = 'public'::regnamespace and own_view.relname ~ '^aether_'
    ) and source.relkind in ('r', 'p');
$function$;

CREATE OR REPLACE FUNCTION aether.load_subjects (
  p_workflow    bigint,
  run_ids       text[],
  include_steps boolean DEFAULT false
)
  RETURNS aether.subject[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    has_approvals constant boolean := exists (select from aether.approvals where workflow = p_workflow);
begin
    return array(
        select (
            run.run_id, run.started_at, run.status, run.user_id, run.session_id, run.facts,
            case when include_steps then run.fact_steps end,
            run.calls,
            run.step_count, run.latency_ms::numeric,
            case when run.model_usage is null then 0 else run.input_tokens + run.output_tokens end,
            case when run.model_usage is null then 0 else run.cost_usd end,
            case when has_approvals and (approvals.used is not null or run.calls @> '[{"status": "paused"}]') then
                aether.get_approved_names(run.calls, approvals.used)
            end,
            (run.resume_chain).resumed, (run.resume_chain).succeeded
        )::aether.subject
        from unnest(run_ids) as requested_run_id, lateral (
            select *, aether.get_resumed_runs(p_workflow, calls #>> '{0,resumes}', started_at) as resume_chain
            from (
                select
                    run_id, started_at, status, user_id, session_id, facts, fact_steps, step_count, latency_ms,
                    model_usage, input_tokens, output_tokens, cost_usd,
                    calls #> '{}' as calls -- forces one decompression for all rules
                from aether.runs where workflow = p_workflow and run_id = requested_run_id offset 0
            ) as stored
            offset 0
        ) as run, lateral (
            select array_agg(approval) as used from aether.approvals as approval
            where has_approvals and workflow = p_workflow and outcome_run_id = requested_run_id and state = 'used'
        ) as approvals
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.lock_alert (
  args jsonb
)
  RETURNS aether.alerts
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_id constant bigint := (aether.api_alert(args) -> 'id')::bigint;
    alert_row aether.alerts;
begin
    if args ->> 'state' in ('open', 'resolved', 'accepted') then
        select * into alert_row from aether.alerts where id = v_id;
        perform from aether.baselines where id = alert_row.baseline for no key update;
        perform from aether.monitors where id = alert_row.monitor_id for no key update;
    end if;
    select * into alert_row from aether.alerts where id = v_id for no key update;
    return alert_row;
end $function$;

CREATE OR REPLACE FUNCTION aether.lock_collections (
  p_workflow bigint
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.acquire_advisory_lock(p_workflow, 'collections');
$function$;

CREATE OR REPLACE FUNCTION aether.mark_scores_stale()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    insert into aether.stale_scores (workflow, run_id)
    select distinct coalesce(new.workflow, old.workflow), id from unnest(array[old.run_id, new.run_id]) as id
    -- The id of a run that is not stored must not outlive its scores.
    where id is not null
        and (tg_op <> 'DELETE' or exists (
            select from aether.runs where workflow = old.workflow and run_id = old.run_id
        ));
    return null;
end $function$;

CREATE OR REPLACE FUNCTION aether.mark_source_approvals (
  p_workflow  bigint,
  policies    aether.policy[],
  subject_row aether.subject,
  proposals   jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    requirement record;
begin
    for requirement in
        select call_index, (array_agg(jsonb_build_object(
            'policy_index', policy_index, 'rule_index', rule_index, 'action', (rule_row).target
        )))[1] || jsonb_build_object('reason', string_agg(distinct summary, '. ')) as details
        from generate_subscripts(policies, 1) as policy_index,
            aether.find_source_failures(p_workflow, (policies[policy_index]).rules, array[subject_row]),
            lateral (select (policies[policy_index]).rules[rule_index]) as failed_rule (rule_row)
        where (policies[policy_index]).mode = 'block' and (rule_row).spec -> 'require_approval' = 'true'
            and aether.find_active_waiver(p_workflow, policies[policy_index], rule_row) is null
        group by call_index
    loop
        proposals := jsonb_set(
            proposals, array[(requirement.call_index - 1)::text, 'source_approval'], requirement.details
        );
    end loop;
    return proposals;
end $function$;

CREATE OR REPLACE FUNCTION aether.measure_resolved_body (
  body json
)
  RETURNS integer
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case
        when aether.is_archive_pointer(body) then (body #>> '{archive_frame,body_bytes}')::integer
        else octet_length(body::text)
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.measure_run_content (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS bigint
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    return (
        select pg_column_size(body) + (
            select coalesce(sum(pg_column_size(texts)), 0) from aether.message_blocks
            where workflow = p_workflow and id = any(block_ids)
        )
        from aether.runs where workflow = p_workflow and run_id = p_run_id
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.merge_alert_changes (
  newer jsonb,
  older jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select to_jsonb(array(
        select change from (
            select distinct on (coalesce(measure, feature)) change, rank, change_number
            from jsonb_array_elements(newer || older) with ordinality as changes (change, change_number)
            left join aether.degradation_kinds on kind = change ->> 'dimension',
                lateral (select case
                    when change ->> 'dimension' = 'measure' then change ->> 'value'
                    when change ->> 'dimension' = 'tool_failure' then 'tool_error ' || (change ->> 'value') || ' '
                    else concat_ws(' ', change ->> 'dimension', change ->> 'subject', change ->> 'value')
                end) as keyed (feature)
            order by coalesce(measure, feature), rank, change_number
        ) as distinct_changes
        order by rank, case when rank is not null then change ->> 'label' end, change_number limit 8
    ));
$function$;

CREATE OR REPLACE FUNCTION aether.omit_inapplicable_rules (
  policies aether.policy[],
  names    text[],
  args     jsonb
)
  RETURNS aether.policy[]
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    is_structured_output boolean;
    compiled_policy aether.policy;
    applicable_policies aether.policy[] := '{}'::aether.policy[];
begin
    if not args ?| '{counted_action,forced}' then
        return policies;
    end if;
    is_structured_output := args ? 'forced' and not exists (
        select from unnest(policies) as policy_row, unnest(policy_row.rules) as rule_row
        where rule_row.rule_type in ('contract', 'condition', 'source', 'order', 'limit')
                and rule_row.target = any(names)
            or rule_row.target in ('action', 'function', 'tool') and rule_row.spec -> 'pinned' ?| names
    );
    foreach compiled_policy in array policies loop
        compiled_policy.rules := array(
            select rule_row from unnest(compiled_policy.rules) as rule_row
            where not is_structured_output
                and (rule_row.rule_type = 'limit' and rule_row.target = args ->> 'counted_action') is not true
        );
        applicable_policies := applicable_policies || compiled_policy;
    end loop;
    return applicable_policies;
end $function$;

CREATE OR REPLACE FUNCTION aether.omit_staged_values (
  part aether.submitted_trace_part
)
  RETURNS aether.submitted_trace_part
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform from aether.traces where workflow = part.staging_workflow and run_id = part.run_id for no key update;
    if found then
        select array_agg(key), json_object_agg(key, value) into part.value_digests, part.shared_values
        from json_each(part.shared_values)
        where key not in (
            select unnest(digests) from aether.trace_values
            where workflow = part.staging_workflow and run_id = part.run_id
        );
    end if;
    return part;
end $function$;

CREATE OR REPLACE FUNCTION aether.open_monitor_alert (
  monitor    aether.monitors,
  window_end timestamp with time zone
)
  RETURNS bigint
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    examples text[];
    alert_row aether.alerts;
begin
    -- Deletion takes these locks, so no example is deleted before it is linked.
    perform from aether.baselines where workflow = monitor.workflow order by id for share;
    examples := aether.list_monitor_examples(monitor, window_end);
    insert into aether.alerts (
        workflow, baseline, monitor_id, environment, type, severity, summary, onset_at, detected_run_id, detected_at,
        last_seen_at, imported
    ) values (
        monitor.workflow, 0, monitor.id, coalesce(monitor.environment, ''), 'monitor', monitor.severity,
        aether.format_monitor_summary(monitor, window_end), window_end - aether.get_monitor_window(monitor),
        examples[1], now(), now(), false
    )
    returning * into alert_row;
    insert into aether.alert_runs (workflow, alert, run_id, position, is_example)
    select monitor.workflow, alert_row.id, run_id, example_rank, true
    from unnest(examples) with ordinality as example (run_id, example_rank);
    perform aether.enqueue_alert_event(alert_row);
    return alert_row.id;
end $function$;

CREATE OR REPLACE FUNCTION aether.open_shift_alert (
  baseline_row    aether.baselines,
  history         aether.feature_history,
  report          aether.shift_report,
  p_compared_with text,
  p_position      bigint,
  p_detected_at   timestamp with time zone
)
  RETURNS bigint
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    window_positions constant bigint[] :=
        history.positions[aether.get_history_length(history) - report.window_size + 1:];
    v_alert_id bigint;
begin
    insert into aether.alerts (
        workflow, baseline, environment, type, severity, summary, compared_with, onset_run_id, onset_position, onset_at,
        detected_run_id, detected_position, detected_at, last_seen_at, run_count, imported
    )
    select
        baseline_row.workflow, baseline_row.id, baseline_row.environment, 'shift', report.severity, report.description,
        p_compared_with, onset.run_id, window_positions[onset.run_index], least(onset.started_at, now()),
        detected.run_id, p_position, p_detected_at, p_detected_at, p_position - window_positions[onset.run_index] + 1,
        aether.are_runs_imported(baseline_row, window_positions[cardinality(window_positions) - 4:])
    from (
        select * from aether.get_runs_at_positions(baseline_row, window_positions) order by run_index limit 1
    ) as onset,
        aether.get_runs_at_positions(baseline_row, array[p_position]) as detected
    returning id into v_alert_id;
    perform aether.enqueue_alert_event(aether.store_shift_report(baseline_row, v_alert_id, history, report));
    return v_alert_id;
end $function$;

CREATE OR REPLACE FUNCTION aether.orient_score (
  p_workflow  bigint,
  score_name  text,
  score_value double precision,
  score_label text
)
  RETURNS double precision
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select case
        when score_label is null then score_value * aether.get_score_direction(p_workflow, score_name)
        else (nullif(aether.get_label_direction(p_workflow, score_name, score_label), 0) + 1) / 2
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.parse_batch_bodies (
  batch text
)
  RETURNS text[]
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return (string_to_array(batch, e'\n'))[2:];
end $function$;

CREATE OR REPLACE FUNCTION aether.parse_batch_records (
  batch text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return split_part(batch, e'\n', 1)::jsonb;
end $function$;

CREATE OR REPLACE FUNCTION aether.parse_case_version (
  p_workflow bigint,
  item       jsonb
)
  RETURNS aether.case_versions
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select
        p_workflow, null::bigint, (source ->> 'started_at')::timestamptz,
        array(select aether.get_run_id(json_array_elements_text(source -> 'run_ids'))),
        array(select json_array_elements_text(source -> 'user_ids')),
        null::uuid, item ->> 'input_preview', (item ->> 'input')::json,
        (item ->> 'expected_output')::json, (item ->> 'turns')::json, (item ->> 'metadata')::json, source,
        (item ->> 'recording')::json
    from cast(item ->> 'source' as json) as source;
$function$;

CREATE OR REPLACE FUNCTION aether.parse_metric_name (
  metric_name text
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case
        when metric_name in ('success_rate', 'steps', 'latency_ms', 'tokens', 'cost_usd') then metric_name
        else 'score: ' || regexp_replace(metric_name, '^score: ?', '')
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.parse_run_filter (
  args jsonb
)
  RETURNS aether.run_filter
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    criteria aether.run_filter := jsonb_populate_record(null::aether.run_filter, args);
    -- A cursor in any other format fails the cast, including one such as `today` that Postgres could parse.
    cursor_time constant timestamptz := regexp_replace(args ->> 'cursor', '^(?:(\d{4}-\S+) )?.*', '\1')::timestamptz;
begin
    criteria.since := coalesce(criteria.since, '-infinity');
    criteria.until := least(criteria.until, 'infinity');
    criteria.until_run_id := '';
    return aether.apply_upper_bound(criteria, cursor_time, substring(args ->> 'cursor' from ' (.*)'));
end $function$;

CREATE OR REPLACE FUNCTION aether.parse_text_query (
  query text
)
  RETURNS jsonb
  LANGUAGE sql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
    select coalesce(jsonb_agg(distinct to_jsonb(words)), '[]')
    from (values ('["“”„«»「」＂](.*?)["“”„«»「」＂]')) as pattern (quoted),
        lateral (
            select (regexp_matches(query, quoted, 'g'))[1]
            union all
            select regexp_split_to_table(
                regexp_replace(query, quoted, ' ', 'g'), '[ \t\r\n\u00a0\u3000\u3001\u3002\uff0c]'
            )
        ) as parts (part),
        aether.split_words(part) as words
    where cardinality(words) > 0;
$function$;

CREATE OR REPLACE FUNCTION aether.process_observations (
  baseline_row aether.baselines,
  observations aether.observation[],
  run_ids      text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_number constant bigint := (select max(sequence_number) from unnest(observations));
    first_number bigint := 0;
    last_number bigint := max_number;
    progress record;
    occurrence record;
begin
    perform aether.create_degradation_tests(baseline_row, observations);
    while first_number <= max_number loop
        progress := aether.advance_degradation_tests(baseline_row, observations, first_number, last_number);
        if progress.event_number < last_number then
            last_number := progress.event_number;
            continue;
        end if;
        exit when progress.event_number is null;
        if run_ids is not null then
            perform aether.detect_shifts(baseline_row, run_ids[:last_number - baseline_row.assessed_runs - 1]);
        end if;
        for occurrence in
            select test, event, position
            from rows from (jsonb_to_recordset(progress.events) as (
                kind text, subject text, label text, event text, position bigint
            )) with ordinality
            inner join aether.degradation_tests as test using (kind, subject, label)
            where workflow = baseline_row.workflow and baseline = baseline_row.id
            order by ordinality
        loop
            case occurrence.event
                when 'degraded' then
                    perform aether.raise_degradation_alert(baseline_row, occurrence.test, occurrence.position);
                when 'revised' then
                    perform aether.store_degradation_report(baseline_row, occurrence.test, occurrence.position);
                else
                    perform aether.end_degradation(occurrence.test, occurrence.position);
            end case;
        end loop;
        first_number := last_number + 1;
        last_number := max_number;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.promote_staged_experiment (
  args jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    staged constant aether.experiments := aether.get_experiment(
        args || jsonb_build_object('name', args -> 'staged_name')
    );
    replaced_id bigint;
begin
    delete from aether.experiments where workflow = staged.workflow and name = args ->> 'name' and id <> staged.id
    returning id into replaced_id;
    update aether.experiments set baseline_experiment = nullif(staged.id, id)
    where workflow = staged.workflow and baseline_experiment = replaced_id;
    update aether.experiments set name = args ->> 'name' where workflow = staged.workflow and id = staged.id;
end $function$;

CREATE OR REPLACE FUNCTION aether.prune_blocks (
  p_workflow  bigint,
  p_block_ids bigint[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    v_block_id bigint;
    unused_positions int4multirange;
begin
    for v_block_id in select distinct unnest(p_block_ids) loop
        -- A block that is in use, such as a system prompt, is not locked, or ingest would store it again.
        continue when isempty(aether.find_unused_positions(p_workflow, v_block_id));
        perform from aether.message_blocks where workflow = p_workflow and id = v_block_id for update skip locked;
        if not found then
            insert into aether.released_blocks (workflow, block_id) values (p_workflow, v_block_id);
            continue;
        end if;
        -- A run that uses the block may have been committed before the lock was acquired.
        unused_positions := aether.find_unused_positions(p_workflow, v_block_id);
        delete from aether.message_blocks
        where workflow = p_workflow and id = v_block_id and not exists (
            select from unnest(text_hashes) with ordinality as stored (hash, position)
            where hash is not null and not unused_positions @> position::integer
        );
        continue when found;
        update aether.message_blocks set (text_hashes, texts) = (
            select array_agg(case when is_used then hash end order by position),
                array_agg(case when is_used then value end order by position)
            from unnest(text_hashes, texts) with ordinality as stored (hash, value, position),
                lateral (select not unused_positions @> position::integer as is_used) as usage
        )
        where workflow = p_workflow and id = v_block_id;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.prune_minute_rollups()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    batch_size constant integer := 5000;
    cutoff constant timestamptz := aether.get_minute_rollup_cutoff();
    deleted_count integer;
begin
    delete from aether.minute_rollups as total using (
        select expired.* from aether.workflows as w, lateral (
            select workflow, minute, series from aether.minute_rollups
            where workflow = w.id and minute < cutoff limit batch_size
        ) as expired
        limit batch_size
    ) as batch
    where (total.workflow, total.minute, total.series) = (batch.workflow, batch.minute, batch.series);
    get diagnostics deleted_count = row_count;
    return (deleted_count = batch_size)::integer;
end $function$;

CREATE OR REPLACE FUNCTION aether.prune_released_blocks()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    batch_size constant integer := 2000;
    v_workflow bigint;
    v_block_ids bigint[];
begin
    select workflow into v_workflow from aether.released_blocks order by id limit 1;
    if not found then
        return 0;
    end if;
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    with dequeued as (
        delete from aether.released_blocks
        where workflow = v_workflow and id in (
            select id from aether.released_blocks where workflow = v_workflow order by id limit batch_size
        )
        returning block_id
    )
    select array_agg(block_id) into v_block_ids from dequeued;
    -- An id can be a block's or a text segment's. Pruning one that is in use changes nothing.
    perform aether.prune_blocks(v_workflow, v_block_ids);
    perform aether.prune_segments(v_workflow, v_block_ids);
    return (select count(*) from aether.released_blocks where released_at < now() - interval '5 seconds');
end $function$;

CREATE OR REPLACE FUNCTION aether.prune_segments (
  p_workflow    bigint,
  p_segment_ids bigint[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    -- A segment that is in use is not locked, or ingest would store it again.
    unused_ids constant bigint[] := aether.filter_unused_segments(array(select distinct unnest(p_segment_ids)));
    locked_ids bigint[];
begin
    if unused_ids = '{}' then
        return;
    end if;
    locked_ids := array(
        select id from aether.text_segments where workflow = p_workflow and id = any(unused_ids) for update skip locked
    );
    if cardinality(locked_ids) < cardinality(unused_ids) then
        insert into aether.released_blocks (workflow, block_id)
        select workflow, id from aether.text_segments
        where workflow = p_workflow and id = any(unused_ids) and id <> all(locked_ids);
    end if;
    -- A run that uses a segment may have been committed before the lock was acquired.
    locked_ids := aether.filter_unused_segments(locked_ids);
    delete from aether.text_segments where workflow = p_workflow and id = any(locked_ids);
end $function$;

CREATE OR REPLACE FUNCTION aether.raise_case_not_found (
  args jsonb
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.raise_api_error(
        404, 'not_found', format('case_id: %s has no case %s', args -> 'name', args -> 'case_id')
    );
$function$;

CREATE OR REPLACE FUNCTION aether.raise_degradation_alert (
  baseline_row aether.baselines,
  test         aether.degradation_tests,
  p_position   bigint
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    alert_row aether.alerts := aether.find_incident_alert(test, p_position);
begin
    if alert_row.closed_at is not null or aether.get_hit_direction(test) = -1 then
        test.state := aether.discard_excursion(test.state);
        -- An improvement becomes the reference.
        test.state := case when alert_row.closed_at is null then aether.create_cusum_state() else test.state end;
        perform aether.store_degradation_test(test);
        return;
    end if;
    if alert_row.id is null then
        insert into aether.alerts (
            workflow, baseline, environment, type, severity, summary, compared_with, onset_run_id, onset_position,
            onset_at, detected_run_id, detected_position, detected_at, last_seen_at, run_count, imported
        )
        select
            baseline_row.workflow, baseline_row.id, baseline_row.environment, 'shift', 'low', '', 'preceding',
            onset.run_id, first_position, least(coalesce(onset.started_at, detected.started_at), now()),
            detected.run_id, p_position, least(detected.started_at, now()), least(detected.started_at, now()),
            p_position - first_position + 1,
            aether.are_runs_imported(baseline_row, ((test.state).excursion).hit_positions[:5])
        from (select ((test.state).excursion).onset_position) as excursion (first_position)
        cross join aether.get_runs_at_positions(baseline_row, array[p_position]) as detected
        left join aether.get_runs_at_positions(baseline_row, array[first_position]) as onset on true
        returning * into alert_row;
        perform aether.split_shift_history(alert_row);
    end if;
    test.alert := alert_row.id;
    perform aether.store_degradation_test(test);
    perform aether.enqueue_alert_event(aether.store_degradation_report(baseline_row, test, p_position));
end $function$;

CREATE OR REPLACE FUNCTION aether.raise_run_alerts (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_examples constant integer := 10;
    severities constant text[] := array['medium', 'high', 'critical'];
    flagged_run record;
    alert_row aether.alerts;
begin
    for flagged_run in
        select
            run_id, assessment.position, least(assessment.started_at, now()) as started_at, assessment.severity,
            strongest.signal ->> 'kind' as kind,
            coalesce(strongest.signal ->> 'subject', '') as subject, strongest.signal ->> 'summary' as summary, (
                select aether.is_imported(coalesce(run.finished_at, run.started_at), run.received_at)
                from aether.runs as run where run.workflow = assessment.workflow and run.run_id = assessment.run_id
            ) as imported
        from unnest(run_ids) as id, lateral (
            select * from aether.assessments where workflow = baseline_row.workflow and run_id = id limit 1
        ) as assessment, lateral (
            select signal from jsonb_array_elements(assessment.signals) with ordinality
                as signal_list (signal, signal_index)
            order by (signal -> 'score')::float8 desc, signal_index limit 1
        ) as strongest
        where assessment.severity = any(severities) and assessment.position > baseline_row.muted_through_position
        order by assessment.position
    loop
        perform aether.resolve_outlier_alerts(baseline_row, flagged_run.position - 1);
        update aether.alerts set
            run_count = run_count + 1, updated_at = now(), imported = imported and flagged_run.imported,
            last_seen_at = greatest(last_seen_at, flagged_run.started_at),
            severity = severities[
                greatest(array_position(severities, severity), array_position(severities, flagged_run.severity))
            ]
        where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'run' and closed_at is null
            and signal_kind = flagged_run.kind and signal_subject = flagged_run.subject
        returning * into alert_row;
        if not found then
            insert into aether.alerts (
                workflow, baseline, environment, type, severity, summary, onset_run_id, onset_at, detected_run_id,
                detected_position, detected_at, last_seen_at, run_count, signal_kind, signal_subject, imported
            ) values (
                baseline_row.workflow, baseline_row.id, baseline_row.environment, 'run', flagged_run.severity,
                flagged_run.summary, flagged_run.run_id, flagged_run.started_at, flagged_run.run_id,
                flagged_run.position, flagged_run.started_at, flagged_run.started_at, 1,
                flagged_run.kind, flagged_run.subject, flagged_run.imported
            )
            returning * into alert_row;
        end if;
        perform aether.enqueue_alert_event(alert_row);

        -- Only the latest runs are kept as examples; the first run is the alert's onset_run_id.
        insert into aether.alert_runs
        values (baseline_row.workflow, alert_row.id, flagged_run.run_id, flagged_run.position, true)
        on conflict do nothing;
        if alert_row.run_count > max_examples then
            delete from aether.alert_runs
            where workflow = baseline_row.workflow and alert = alert_row.id and position <= (
                select position from aether.alert_runs where workflow = baseline_row.workflow and alert = alert_row.id
                order by position desc offset max_examples limit 1
            );
        end if;
    end loop;
    perform aether.resolve_outlier_alerts(baseline_row, baseline_row.assessed_runs + cardinality(run_ids));
    perform aether.record_activity(baseline_row, run_ids);
end $function$;

CREATE OR REPLACE FUNCTION aether.raise_shift_alert (
  baseline_row     aether.baselines,
  history          aether.feature_history,
  shifted_features aether.feature_contrast[],
  threshold        double precision,
  compared_with    text,
  current_position bigint,
  test_time        timestamp with time zone
)
  RETURNS aether.feature_history
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_history_runs constant integer := 320;
    report constant aether.shift_report := aether.confirm_shift(
        baseline_row, history, shifted_features, threshold, compared_with = 'preceding', test_time
    );
    history_since_onset aether.feature_history;
    latest_shift aether.alerts;
begin
    if report.window_size is null then
        return null;
    end if;
    history_since_onset := aether.concat_histories(history, null, report.window_size);
    if aether.is_covered_by_degradation(baseline_row, history, report, threshold) then
        return history_since_onset;
    end if;
    select alert_row.* into latest_shift from aether.shift_detector_state as detector
    inner join aether.alerts as alert_row using (workflow, baseline)
    where workflow = baseline_row.workflow and baseline = baseline_row.id and id = latest_alert;
    if found and aether.is_shift_continuation(report, latest_shift) then
        perform aether.update_latest_shift_report(baseline_row, history_since_onset, threshold);
        update aether.shift_detector_state set reference_history = null
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
    elsif aether.is_covered_by_canary_alert(baseline_row, history, report) then
        update aether.shift_detector_state set reference_history = null
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
    else
        latest_shift.id := aether.open_shift_alert(
            baseline_row, history, report, compared_with, current_position, test_time
        );
        update aether.shift_detector_state
        set latest_alert = latest_shift.id,
            previous_history = aether.concat_histories(history, null, max_history_runs, report.window_size),
            reference_history = null
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
    end if;
    return history_since_onset;
end $function$;

CREATE OR REPLACE FUNCTION aether.rank_violations (
  violations jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    if jsonb_array_length(violations) <= 1 then
        return violations;
    end if;
    return to_jsonb(array(
        select violation from (
            select distinct on (
                violation -> 'source', violation -> 'rule', violation -> 'value', violation -> 'verdict'
            ) violation, violation_index
            from jsonb_array_elements(violations) with ordinality as violation_list (violation, violation_index)
            order by violation -> 'source', violation -> 'rule', violation -> 'value', violation -> 'verdict',
                violation -> 'stopped', violation_index
        ) as distinct_violations
        order by array_position('{block,warn,pass}', violation ->> 'verdict'), violation -> 'stopped', violation_index
        limit 100
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.read_archived_body (
  frame_id    bigint,
  resent_body text
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    frame record;
begin
    select digest, restored_body into frame from aether.archive_frames where id = frame_id;
    if frame.digest = aether.compute_body_digest(resent_body) then
        return resent_body::json;
    elsif frame.restored_body is null then
        perform aether.raise_api_error(503, 'content_archived', aether.serialize_archive_pointer(frame_id)::text);
    end if;
    return frame.restored_body;
end $function$;

CREATE OR REPLACE FUNCTION aether.read_arguments (
  p_workflow  bigint,
  rules       aether.rule[],
  p_rule_type text,
  subjects    aether.subject[]
)
  RETURNS TABLE (
    subject_index bigint,
    rule_index    bigint,
    call_index    integer,
    step_id       text,
    status        text,
    arguments     jsonb,
    value         jsonb,
    amount        numeric
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_nestloop TO 'off'
  SET enable_mergejoin TO 'off'
  SET jit TO 'off'
  AS $function$
#variable_conflict use_column
declare
    targets constant text[] := array(select target from unnest(rules) where rule_type = p_rule_type);
begin
    if targets = '{}' then
        return;
    end if;
    return query
    with argument_rules as materialized (
        select ordinality as rule_index, target, spec ? 'path' as reads_all_arguments, spec ->> 'argument' as argument,
            string_to_array(spec ->> 'argument', '.') as path,
            rule_type = 'condition' and spec -> 'optional' = 'true' and not spec ?| '{path,error}' as is_optional
        from unnest(rules) with ordinality where rule_type = p_rule_type
    ),
    calls as materialized (select * from aether.select_calls_by_name(subjects, targets)),
    matched as not materialized (
        select subject_index, rule_index, call_index, step_id, status, argument, path, arguments, arguments_path,
            arguments_path is not null
                and (
                    reads_all_arguments or coalesce(arguments -> argument, arguments -> path[1]) = '{}'
                ) as needs_run_body
        from calls inner join argument_rules on name = target
        -- An optional argument that a call omits cannot violate its condition.
        where (
            is_optional and arguments_path is null and jsonb_typeof(arguments) = 'object'
            and not (arguments ? argument or arguments ? path[1] or arguments ? '[truncated]')
        ) is not true
    ),
    -- Values too long to store with the call are read from the run's body, which is parsed once per run.
    -- Arguments never contain a reference to a shared value, so the body is not expanded.
    resolved_calls as (
        select subject_index, rule_index, call_index, step_id, status, argument, path, arguments from matched
        where needs_run_body is not true
        union all
        select matched_call.subject_index, matched_call.rule_index, matched_call.call_index, matched_call.step_id,
            matched_call.status, matched_call.argument, matched_call.path,
            stored.steps #> string_to_array(matched_call.arguments_path, ',')
        from (
            select subject_index, array_agg(matched) as pending_calls from matched where needs_run_body
            group by subject_index
        ) as by_run
        left join lateral (
            select coalesce(
                body -> 'steps', (select call_steps from aether.archive_frames where id = archive_frame)
            )::jsonb as steps
            from aether.runs
            where workflow = p_workflow and run_id = (subjects[by_run.subject_index]).run_id offset 0
        ) as stored on true
        cross join unnest(by_run.pending_calls) as matched_call (
            subject_index bigint, rule_index bigint, call_index integer, step_id text, status text, argument text,
            path text[], arguments jsonb, arguments_path text, needs_run_body boolean
        )
    )
    select
        subject_index, rule_index, call_index, step_id, status,
        case when p_rule_type = 'condition' and path is null then arguments end, nullif(item, 'null'),
        case jsonb_typeof(item)
            when 'number' then item::numeric
            when 'string' then case when item #>> '{}' ~ '^[ +-]*[0-9.]' then aether.parse_number(item #>> '{}') end
        end
    from (
        select *, unnest(case
            when p_rule_type = 'limit' or path is null or jsonb_typeof(argument_value) <> 'array'
                then array[argument_value]
            -- An omitted argument is the common case and needs no recursive search.
            when argument_value is null and jsonb_typeof(arguments) = 'object'
                and not arguments ? path[1] and not arguments ? '[truncated]' then array[argument_value]
            else array(
                select jsonb_array_elements(coalesce(argument_value, aether.resolve_argument_path(arguments, path)))
            )
        end) as item
        from (
            select *, coalesce(arguments -> argument, arguments #> path) as argument_value from resolved_calls offset 0
        ) as argument_values
    ) as items;
end $function$;

CREATE OR REPLACE FUNCTION aether.read_run_body (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    stored_run record;
begin
    select body, marker, archive_frame into stored_run from aether.runs
    where workflow = p_workflow and run_id = p_run_id;
    if stored_run.archive_frame is not null then
        return aether.serialize_archive_pointer(stored_run.archive_frame);
    elsif stored_run.marker is null then
        return stored_run.body;
    end if;
    return (select expanded_body from aether.run_contents where workflow = p_workflow and run_id = p_run_id);
end $function$;

CREATE OR REPLACE FUNCTION aether.read_run_content (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    frame_id constant bigint := (
        select archive_frame from aether.runs where workflow = p_workflow and run_id = p_run_id
    );
begin
    if frame_id is not null then
        return aether.serialize_archive_pointer(frame_id);
    end if;
    return (
        select case when marker is null then body else (
            select json_object_agg(key, value) from (
                select key, value from json_each(body) where key <> 'steps'
                union all
                select 'steps', json_build_object(
                    'marker', marker, 'values', ('[' || array_to_string(shared_values, ',') || ']')::json,
                    'items', coalesce(body -> 'steps', '[]')
                )
            ) as fields
        ) end
        from aether.run_contents where workflow = p_workflow and run_id = p_run_id
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.read_run_features (
  baseline_row aether.baselines,
  positions    bigint[]
)
  RETURNS aether.run_features
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    levels_per_doubling constant integer := 3;
    zero_level constant integer := -9999; -- the level of a measure that is not positive
    history aether.feature_history;
    variant_history aether.feature_history;
begin
    with sampled_runs as materialized (
        select
            positions[run_index] as position, measures,
            facts || (e'workflow_version\t\t' || coalesce(workflow_version, '')) as facts,
            set_bit(repeat('0', (count(*) over ())::integer)::varbit, (row_number() over ())::integer - 1, 1) as run_bit
        from aether.get_runs_at_positions(baseline_row, positions)
    ),
    run_features as (
        select unnest(facts) as feature, 0 as level, run_bit from sampled_runs
        union all
        select
            case
                when strpos(key, e'\t') = 0 then e'measure\t\t' || key
                -- Hashed, because an answer can start with a person's name and a history outlives its runs.
                when key ^@ e'opening\t' then e'opening\t\t' || left(md5(key), 8)
                else key
            end,
            case when strpos(key, e'\t') > 0 then 0 else coalesce(floor(
                levels_per_doubling * ln(nullif(greatest((measures -> key)::float8, 0), 0)) / ln(2::float8) + 1e-9
            )::integer, zero_level) end,
            run_bit
        from (select jsonb_object_keys(measures) as key, measures, run_bit from sampled_runs) as run_measures
    ),
    features as (
        select feature, level, bit_or(run_bit)::varbit as bitmap,
            split_part(feature, e'\t', 1) in (select dimension from aether.feature_dimensions) as is_monitored,
            split_part(feature, e'\t', 1) in ('workflow_version', 'model', 'prompt') as is_variant
        from run_features group by feature, level offset 0
    )
    select
        array(select position from sampled_runs), array_agg(feature) filter (where is_monitored),
        array_agg(level) filter (where is_monitored), array_agg(bitmap) filter (where is_monitored),
        array_agg(feature) filter (where is_variant), array_agg(bitmap) filter (where is_variant)
    into history.positions, history.features, history.levels, history.bitmaps, variant_history.features,
        variant_history.bitmaps
    from features;
    variant_history.positions := history.positions;
    return row(history, variant_history)::aether.run_features;
end $function$;

CREATE OR REPLACE FUNCTION aether.read_trace_parts (
  batch text
)
  RETURNS SETOF aether.submitted_trace_part
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    lines constant text[] := string_to_array(batch, e'\n');
    line_number integer := 1;
    part aether.submitted_trace_part;
begin
    for part in select * from json_populate_recordset(null::aether.submitted_trace_part, lines[1]::json) loop
        part.staging_workflow := aether.ensure_workflow(part.tenant_id collate "default", '');
        if part.body is null then
            line_number := line_number + 1;
            part.body := lines[line_number]::json;
        end if;
        if part.value_digests is not null then
            line_number := line_number + 1;
            part.shared_values := lines[line_number]::json;
            part := aether.omit_staged_values(part);
        end if;
        return next part;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.record_alert_action (
  alert_row aether.alerts,
  p_action  text
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.alert_actions (workflow, alert, action, actor, note, snoozed_until)
    values (alert_row.workflow, alert_row.id, p_action, alert_row.changed_by, alert_row.note, alert_row.snoozed_until);
$function$;

CREATE OR REPLACE FUNCTION aether.record_facts (
  baseline_row    aether.baselines,
  position_offset bigint,
  run_ids         text[],
  window_sizes    integer[]
)
  RETURNS SETOF aether.rare_fact_occurrence
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
#variable_conflict use_column
declare
    recurrence_gap_ratio constant integer := 30; -- of the last gap to the span of the three occurrences before it
    max_window_size constant integer := aether.get_baseline_window_size();
begin
    return query
    with run_facts as (
        select position_offset + batch_run.run_index as position, run.seen_at, unnest(run.facts) as fact,
            unnest(run.step_ids) as step_id
        from unnest(run_ids) with ordinality as batch_run (id, run_index), lateral (
            select
                facts[:1000] as facts, fact_steps[:1000] as step_ids,
                -- Capped, so that a timestamp in the far future cannot keep a fact valid indefinitely.
                least(started_at, received_at + interval '1 year') as seen_at
            from aether.runs where workflow = baseline_row.workflow and run_id = batch_run.id offset 0
        ) as run
    ),
    distinct_facts as (
        select
            array_agg(position) as positions, array_agg(step_id) as step_ids,
            min(seen_at) as first_seen, max(seen_at) as last_seen,
            split_part(fact, e'\t', 1) as dimension, split_part(fact, e'\t', 2) as subject,
            split_part(fact, e'\t', 3) as value, hashtextextended(fact, 0) as key,
            hashtextextended(split_part(fact, e'\t', 1) || e'\t' || split_part(fact, e'\t', 2), 0) as group_key
        from (select * from run_facts order by fact, position) as sorted_facts
        group by fact
    ),
    timelines as materialized (
        select fact_row.*, dimension_rule.rarity_basis,
            coalesce(cardinality(existing.recent_positions), 0) as stored_count,
            existing.recent_positions || positions as timeline
        from distinct_facts as fact_row
        inner join aether.dimensions as dimension_rule using (dimension)
        left join lateral (
            select recent_positions from aether.facts
            where workflow = baseline_row.workflow and baseline = baseline_row.id and group_key = fact_row.group_key
                and key = fact_row.key offset 0
        ) as existing on true
    ),
    stored_facts as (
        insert into aether.facts as existing
        select
            baseline_row.workflow, baseline_row.id, group_key, key, cardinality(positions), positions[1], first_seen,
            last_seen,
            timeline[cardinality(timeline) - 2:], dimension, subject, value, run_ids[positions[1] - position_offset],
            step_ids[1]
        from timelines
        on conflict (workflow, baseline, group_key, key) do update set
            run_count = existing.run_count + excluded.run_count, recent_positions = excluded.recent_positions,
            first_seen = least(existing.first_seen, excluded.first_seen),
            last_seen = greatest(existing.last_seen, excluded.last_seen)
    ),
    rare_occurrences as materialized (
        select
            timeline[i] as position, group_key, dimension, subject, value, step_ids[i - stored_count] as step_id,
            timeline[i - 3:i - 1] as previous_positions,
            coalesce(timeline[i] - timeline[i - 1] > max_window_size, true) as is_new, gap.is_recurrence
        from (select *, generate_series(stored_count + 1, cardinality(timeline)) as i from timelines) as occurrences,
            lateral (
                select rarity_basis = 'declared'
                    and timeline[i] - timeline[i - 1] > recurrence_gap_ratio * (timeline[i - 1] - timeline[i - 3])
            ) as gap (is_recurrence)
        where i <= 3 or timeline[i] - timeline[i - 3] > window_sizes[timeline[i] - position_offset] or gap.is_recurrence
    ),
    group_events as (
        select
            group_key, array_agg(distinct position order by position) filter (where not is_new) as used_at,
            array_agg(distinct position order by position) filter (where is_new) as new_at
        from (
            select group_key, unnest(positions) as position, false as is_new from timelines where rarity_basis = 'uses'
            union all
            select group_key, position, is_new from rare_occurrences where is_new
            union all
            select group_key, null, null from rare_occurrences
        ) as events
        group by group_key
    ),
    group_ticks as materialized (
        select
            group_event.*, coalesce(existing.use_count, 0) as use_count,
            existing.novelty_ticks || array(
                select tick from unnest(new_at) as position,
                    coalesce(coalesce(existing.use_count, 0) + width_bucket(position, used_at), position) as tick
                where tick > 1
            ) as novelty_ticks
        from group_events as group_event left join lateral (
            select use_count, novelty_ticks from aether.fact_groups
            where workflow = baseline_row.workflow and baseline = baseline_row.id
                and group_key = group_event.group_key offset 0
        ) as existing on true
    ),
    stored_groups as (
        insert into aether.fact_groups
        select baseline_row.workflow, baseline_row.id, group_key, use_count + coalesce(cardinality(used_at), 0),
            novelty_ticks[cardinality(novelty_ticks) - 3:]
        from group_ticks
        on conflict (workflow, baseline, group_key) do update set
            use_count = excluded.use_count, novelty_ticks = excluded.novelty_ticks
    )
    select
        position, dimension collate "default", subject collate "default", value collate "default", step_id,
        previous_positions, coalesce(is_recurrence, false), tick, novelty_ticks[preceding_count - 3:preceding_count]
    from rare_occurrences inner join group_ticks using (group_key),
        lateral (select coalesce(use_count + width_bucket(position, used_at), position)) as current_tick (tick),
        lateral (select width_bucket(tick - 1, novelty_ticks)) as preceding_values (preceding_count);
end $function$;

CREATE OR REPLACE FUNCTION aether.register_variants (
  baseline_row aether.baselines,
  p_positions  bigint[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    min_baseline_runs constant integer := 50;
    initial_scan_runs constant integer := 320;
    max_idle_runs constant integer := 10000;
    has_variants constant boolean := exists (
        select from aether.variants where workflow = baseline_row.workflow and baseline = baseline_row.id
    );
begin
    delete from aether.variants
    where workflow = baseline_row.workflow and baseline = baseline_row.id and alert is null
        and positions[cardinality(positions)] < p_positions[1] - max_idle_runs;
    insert into aether.variants (workflow, baseline, key, kind, subject, value, first_position, positions)
    select baseline_row.workflow, baseline_row.id, key, kind, subject, value, min(run_position), case
        when has_variants and min(run_position) > min_baseline_runs and value <> '' then '{}'::bigint[]
    end
    from aether.get_run_variants(baseline_row, array(
        select generate_series(greatest(1, p_positions[1] - initial_scan_runs), p_positions[1] - 1)
        where not has_variants
    ) || p_positions)
    group by key, kind, subject, value
    on conflict do nothing;
end $function$;

CREATE OR REPLACE FUNCTION aether.reject_stored_attempt (
  p_workflow   bigint,
  p_run_id     text,
  p_started_at timestamp with time zone,
  resent_line  text,
  record_index integer
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    attempt_id constant text := aether.find_attempt(p_workflow, p_run_id, p_started_at);
    frame_id bigint;
    stored_body jsonb;
    resent_body jsonb;
begin
    -- Late spans can change the start time in the body of an assessed run, but not its column.
    select archive_frame into frame_id from aether.runs
    where workflow = p_workflow and run_id = attempt_id
        and (started_at = p_started_at or (body ->> 'started_at')::timestamptz = p_started_at);
    if not found then
        return null;
    elsif aether.is_stored_line(p_workflow, attempt_id, resent_line) then
        return aether.build_rejection(record_index, null, null);
    end if;
    stored_body := case
        when frame_id is null then aether.read_run_body(p_workflow, attempt_id)
        else aether.read_archived_body(frame_id, aether.expand_body_line(resent_line))
    end::jsonb;
    resent_body := aether.expand_body_line(resent_line)::jsonb;
    if aether.is_same_content(stored_body, resent_body)
        or aether.is_same_content(aether.revert_joined_spans(stored_body, resent_body), resent_body)
    then
        return aether.build_rejection(record_index, null, null);
    end if;
    return aether.build_rejection(
        record_index, 'already_exists',
        format('run_id: %s is already stored with this started_at and a different body', to_json(p_run_id))
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.release_archive_frame()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    with deleted_frame as (delete from aether.archive_frames where id = old.archive_frame returning object_id)
    insert into aether.archive_erasures (object_id) select object_id from deleted_frame;
    if tg_op = 'UPDATE' then
        new.archive_frame := null;
    end if;
    return new;
end $function$;

CREATE OR REPLACE FUNCTION aether.release_archive_lease (
  args jsonb
)
  RETURNS boolean
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_object_id constant uuid := (args ->> 'id')::uuid;
begin
    update aether.archive_objects set lease = null, leased_until = '-infinity', error = null, failed_at = null
    where id = v_object_id and lease = (args ->> 'lease')::uuid;
    if found then
        return true;
    end if;
    -- The update waits for a concurrent deletion of the row, and ends the successor's lease too.
    insert into aether.archive_objects (id, workflow_key, location, key)
    values (v_object_id, (args -> 'workflow')::bigint, args ->> 'location', args ->> 'key')
    on conflict (id) do update set lease = null;
    insert into aether.archive_erasures (object_id) values (v_object_id);
    return false;
end $function$;

CREATE OR REPLACE FUNCTION aether.release_run_content (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    used_block_ids bigint[];
    used_segment_ids bigint[];
begin
    with deleted_runs as (
        delete from aether.runs where workflow = p_workflow and run_id = any(run_ids) returning block_ids
    )
    select array(select distinct unnest(block_ids) from deleted_runs) into used_block_ids;
    perform aether.prune_blocks(p_workflow, used_block_ids);
    with deleted_texts as (
        delete from aether.run_texts where workflow = p_workflow and run_id = any(run_ids) returning segment_ids
    )
    select array(select unnest(segment_ids) from deleted_texts) into used_segment_ids;
    perform aether.prune_segments(p_workflow, used_segment_ids);
end $function$;

CREATE OR REPLACE FUNCTION aether.remove_runs_from_alerts (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    affected aether.alerts;
    is_onset_deleted boolean;
begin
    for affected in
        select * from aether.alerts
        where workflow = p_workflow and (
            array[onset_run_id, detected_run_id] && run_ids
            or jsonb_path_query_array(causes, '$[*].first_run_id') ?| run_ids
            or id in (select alert from aether.alert_runs where workflow = p_workflow and run_id = any(run_ids))
        )
        for no key update
    loop
        is_onset_deleted := coalesce(affected.onset_run_id = any(run_ids), false);
        if is_onset_deleted then
            affected.onset_run_id := null;
        end if;
        if affected.type = 'shift' then
            affected.causes := aether.remove_runs_from_causes(affected.causes, affected.cause_labels, run_ids);
            if affected.changes #>> '{0,error_text}' is not null then
                affected.changes := affected.changes #- '{0,error_text}';
                affected.shift_description := aether.describe_degradation(affected.changes);
            end if;
            affected.summary := aether.format_shift_summary(
                affected.compared_with, affected.onset_run_id, affected.shift_description, affected.causes,
                affected.severity
            );
        elsif affected.type = 'run' and is_onset_deleted then
            affected.summary := format('Runs were flagged for %s.', replace(affected.signal_kind, '_', ' '));
        end if;
        update aether.alerts set
            causes = affected.causes, summary = affected.summary, onset_run_id = affected.onset_run_id,
            changes = affected.changes, shift_description = affected.shift_description,
            detected_run_id = case when detected_run_id <> all(run_ids) then detected_run_id end
        where workflow = p_workflow and id = affected.id;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.remove_runs_from_facts (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.facts as stored_fact set
        run_count = stored_fact.run_count - case
            when stored_fact.first_position <= all(positions) then cardinality(positions)
            else (select count(*) from unnest(positions) as n where n >= stored_fact.first_position)
        end,
        first_run_id = case when stored_fact.first_run_id <> all(run_ids) then stored_fact.first_run_id end,
        step_id = case when stored_fact.first_run_id <> all(run_ids) then stored_fact.step_id end
    from (
        select baseline, key, array_agg(position) as positions
        from unnest(run_ids) as requested (id), lateral (
            select r.baseline, hashtextextended(unnest(r.facts[:1000]), 0) as key, a.position
            from aether.runs as r inner join aether.assessments as a using (workflow, run_id)
            where workflow = p_workflow and run_id = requested.id and a.position is not null
        ) as occurrence
        group by baseline, key
    ) as deleted_occurrences
    where stored_fact.workflow = p_workflow and stored_fact.baseline = deleted_occurrences.baseline
        and stored_fact.key = deleted_occurrences.key;
    delete from aether.facts where workflow = p_workflow and run_count <= 0;
$function$;

CREATE OR REPLACE FUNCTION aether.remove_runs_from_notifications (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    previous_summaries constant jsonb := (
        select jsonb_object_agg(id, summary) from aether.alerts where workflow = p_workflow
    );
    changed_summaries jsonb;
    empty_delivery_ids bigint[];
begin
    perform aether.remove_runs_from_alerts(p_workflow, run_ids);
    select jsonb_object_agg(id, jsonb_build_object('summary', summary)) into changed_summaries
    from aether.alerts where workflow = p_workflow and summary <> previous_summaries ->> id::text;
    with updated_deliveries as (
        update aether.deliveries set events = to_jsonb(array(
            select event || coalesce(changed_summaries -> (event #>> '{detail,alert_id}'), '{}')
                || case when is_deleted_run then '{"run_id": null}'::jsonb else '{}' end
            from jsonb_array_elements(events) as event,
                coalesce(event ->> 'run_id' = any(run_ids), false) as is_deleted_run
            where not is_deleted_run or event -> 'detail' ? 'alert_id'
        ))
        where workflow = p_workflow and exists (
            select from jsonb_array_elements(events) as event
            where event ->> 'run_id' = any(run_ids) or changed_summaries ? (event #>> '{detail,alert_id}')
        )
        returning id, events
    )
    select array_agg(id) into empty_delivery_ids from updated_deliveries where events = '[]';
    delete from aether.deliveries where id = any(empty_delivery_ids);
end $function$;

CREATE OR REPLACE FUNCTION aether.replace_run_text (
  p_workflow bigint,
  p_run_id   text,
  text_index jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    previous_segment_ids bigint[];
begin
    delete from aether.run_texts where workflow = p_workflow and run_id = p_run_id
    returning segment_ids into previous_segment_ids;
    insert into aether.run_texts
    select r.workflow, r.started_at, r.run_id, t.input_preview, t.output_preview, t.user_message_count, t.turn_count,
        aether.store_segments(p_workflow, text_index -> 'segments')
    from aether.runs as r, jsonb_populate_record(null::aether.run_texts, text_index) as t
    where r.workflow = p_workflow and r.run_id = p_run_id;
    perform aether.prune_segments(p_workflow, previous_segment_ids);
end $function$;

CREATE OR REPLACE FUNCTION aether.replace_stored_run (
  p_workflow bigint,
  stored_id  text,
  dry_run_id text
)
  RETURNS aether.assessments
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_later_runs constant integer := 1000;
    assessment aether.assessments;
begin
    if not exists (select from aether.runs where workflow = p_workflow and run_id = stored_id) then
        return null;
    end if;
    perform aether.assess_run_immediately(p_workflow, stored_id);
    -- Assessment takes this lock before it changes limit usage.
    perform aether.acquire_advisory_lock(p_workflow, 'learning');
    delete from aether.assessments where workflow = p_workflow and run_id = stored_id returning * into assessment;
    -- A later run with an earlier start time is within the period of a limit, but did not count when this one arrived.
    delete from aether.limit_usage where workflow = p_workflow and run_id = any(stored_id || array(
        select run_id::text collate "default" from aether.assessments
        where baseline = assessment.baseline and started_at <= assessment.started_at
            and position between assessment.position and assessment.position + max_later_runs
    ));
    update aether.approvals
    set outcome_run_id = dry_run_id, run_id = case when run_id = stored_id then dry_run_id else run_id end
    where workflow = p_workflow and outcome_run_id = stored_id;
    update aether.imported_waivers set run_id = dry_run_id where workflow = p_workflow and run_id = stored_id;
    return assessment;
end $function$;

CREATE OR REPLACE FUNCTION aether.request_approval (
  p_workflow      bigint,
  args            jsonb,
  proposal        jsonb,
  compiled_policy aether.policy
)
  RETURNS aether.approvals
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_pending_requests constant integer := 1000;
    approval aether.approvals;
begin
    insert into aether.approvals (
        workflow, expires_at, policy_version, run_id, environment, user_id, action, digest, arguments, reason
    )
    select
        p_workflow, now() + compiled_policy.approval_ttl, compiled_policy.version, args ->> 'run_id',
        args ->> 'environment', args ->> 'user_id', proposal ->> 'action', proposal ->> 'digest', proposal -> 'shown',
        proposal #>> '{source_approval,reason}'
    where (
        select count(*) from aether.approvals where workflow = p_workflow and state = 'pending' and expires_at > now()
    ) < max_pending_requests
    returning * into approval;
    if found then
        approval := aether.limit_approval_wait(approval, (args ->> 'wait_seconds')::double precision);
        perform aether.enqueue_webhook_event(
            p_workflow, 'approval_request',
            format(
                'Request %s: %s %s%s', approval.id, approval.action, left(approval.arguments::text, 300),
                '. ' || left(approval.reason, 600)
            ),
            approval.run_id, jsonb_build_object(
                'approval_id', approval.id, 'action', approval.action, 'environment', approval.environment,
                'expires_at', approval.expires_at
            )
        );
    end if;
    return approval;
end $function$;

CREATE OR REPLACE FUNCTION aether.require_evaluator (
  args jsonb
)
  RETURNS aether.evaluators
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    evaluator_row aether.evaluators;
begin
    select * into evaluator_row from aether.evaluators
    where workflow = (select aether.find_workflow(args)) and name = args ->> 'name';
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('name: this workflow has no evaluator %s', args -> 'name')
        );
    end if;
    return evaluator_row;
end $function$;

CREATE OR REPLACE FUNCTION aether.require_stored_run (
  args     jsonb,
  has_lock boolean
)
  RETURNS bigint
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
begin
    if has_lock then
        perform from aether.baselines where workflow = v_workflow order by id for share;
    end if;
    if not exists (select from aether.runs where workflow = v_workflow and run_id = args ->> 'run_id') then
        perform aether.raise_api_error(
            404, 'not_found', format('run_id: this workflow has no run %s', args -> 'run_id')
        );
    end if;
    return v_workflow;
end $function$;

CREATE OR REPLACE FUNCTION aether.require_unique_monitor_name (
  monitor aether.monitors
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform aether.acquire_advisory_lock(monitor.workflow, 'monitors');
    if exists (
        select from aether.monitors
        where workflow = monitor.workflow and name = monitor.name and id is distinct from monitor.id
    ) then
        perform aether.raise_api_error(
            409, 'conflict', format('name: this workflow already has a monitor named %s', to_json(monitor.name))
        );
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.reset_evaluator_cursors (
  evaluator_row aether.evaluators
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.evaluator_cursors
    select workflow, evaluator_row.id, id, assessed_runs from aether.baselines where workflow = evaluator_row.workflow
    on conflict (workflow, evaluator, baseline) do update set position = excluded.position;
$function$;

CREATE OR REPLACE FUNCTION aether.reset_tests_of_closed_alerts (
  baseline_row aether.baselines
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    closed record;
begin
    for closed in
        select test.subject, test.alert, test_kind.family, alert_row.state = 'accepted' as is_accepted
        from aether.degradation_tests as test
        inner join aether.degradation_kinds as test_kind using (kind)
        inner join aether.alerts as alert_row on alert_row.id = test.alert
        where test.workflow = baseline_row.workflow and test.baseline = baseline_row.id and test.alert is not null
            and alert_row.closed_at is not null
    loop
        update aether.degradation_tests set
            alert = null, is_initial = is_initial and not closed.is_accepted,
            state = case
                when closed.is_accepted then aether.create_cusum_state() else aether.discard_excursion(state)
            end
        where workflow = baseline_row.workflow and baseline = baseline_row.id and subject = closed.subject
            and kind in (select kind from aether.degradation_kinds where family = closed.family)
            and coalesce(alert = closed.alert, true);
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.resolve_alert (
  p_workflow bigint,
  p_id       bigint
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    alert_row aether.alerts;
begin
    update aether.alerts set state = 'resolved', closed_at = now(), snoozed_until = null, changed_by = null, note = null
    where workflow = p_workflow and id = p_id and closed_at is null
    returning * into alert_row;
    if found then
        perform aether.record_alert_action(alert_row, 'resolve');
        perform aether.enqueue_alert_event(alert_row);
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.resolve_approvals (
  p_workflow bigint,
  policies   aether.policy[],
  args       jsonb,
  OUT        approvals jsonb,
  OUT        denial_violations jsonb,
  OUT        has_new_request boolean
)
  RETURNS record
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    requirement record;
    approval aether.approvals;
    claimed_ids bigint[] := '{}'::bigint[];
    call_arguments jsonb[] := '{}'::jsonb[];
begin
    select '[]'::jsonb, '[]'::jsonb, false into approvals, denial_violations, has_new_request;
    for requirement in
        select * from aether.select_calls_requiring_approval(p_workflow, policies, args -> 'proposals')
    loop
        approval := aether.find_approval(p_workflow, args, requirement.proposal, claimed_ids);
        -- give_up marks the agent's final poll: it creates no request and times out a pending one.
        if approval.id is null and not (args -> 'give_up')::boolean then
            approval := aether.request_approval(p_workflow, args, requirement.proposal, requirement.compiled_policy);
            has_new_request := true;
        elsif approval.state = 'pending' and (args -> 'give_up')::boolean then
            approval.state := 'timed_out';
            update aether.approvals set state = approval.state, notified_at = now(), outcome_run_id = args ->> 'run_id'
            where workflow = p_workflow and id = approval.id;
        elsif approval.state = 'pending' then
            approval := aether.limit_approval_wait(approval, (args ->> 'wait_seconds')::double precision);
        elsif approval.state = 'denied' and approval.notified_at is null then
            update aether.approvals set notified_at = now(), outcome_run_id = args ->> 'run_id'
            where workflow = p_workflow and id = approval.id;
        end if;
        if approval.id is not null then
            claimed_ids := claimed_ids || approval.id;
            call_arguments := call_arguments || (requirement.proposal -> 'arguments');
            approvals := approvals || jsonb_build_object(
                'id', approval.id, 'action', approval.action, 'state', approval.state, 'expires_at', approval.expires_at
            );
        end if;
        if (approval.state in ('pending', 'approved')) is not true then
            denial_violations := denial_violations || aether.serialize_violation(
                p_workflow, requirement.compiled_policy, (
                    1, requirement.rule_index, requirement.proposal ->> 'step', requirement.proposal ->> 'action',
                    (requirement.proposal ->> 'action') || case
                        when approval.state = 'denied'
                            then concat(' was denied by ', approval.decided_by, ': ' || approval.note)
                        when approval.id is null and has_new_request
                            then ' needs approval, and 1,000 requests are already waiting'
                        else ' was not approved in time'
                    end || coalesce('. ' || (requirement.proposal #>> '{source_approval,reason}'), ''),
                    null, false, false
                )::aether.violation
            );
        end if;
    end loop;
    if denial_violations = '[]' and not approvals @> '[{"state": "pending"}]' and not (args -> 'preview')::boolean then
        update aether.approvals as granted
        set state = 'used', used_at = now(), outcome_run_id = args ->> 'run_id', used_arguments = call.arguments
        from unnest(claimed_ids, call_arguments) as call (id, arguments)
        where granted.workflow = p_workflow and granted.id = call.id;
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.resolve_outlier_alerts (
  baseline_row aether.baselines,
  p_position   bigint
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    min_idle_runs constant integer := 20;
    min_idle_time constant interval := interval '1 hour';
begin
    perform aether.resolve_alert(workflow, id) from aether.alerts as alert_row
    where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'run' and closed_at is null
        and severity = 'medium' and state <> 'snoozed'
        and signal_kind not in (select kind from aether.dimensions where is_contract)
        and last_seen_at + min_idle_time <= (
            select least(started_at, now()) from aether.assessments
            where baseline = baseline_row.id and position = p_position
        )
        and p_position - min_idle_runs >= greatest(detected_position, (
            select max(position) from aether.alert_runs where workflow = alert_row.workflow and alert = alert_row.id
        ));
end $function$;

CREATE OR REPLACE FUNCTION aether.resolve_recovered_shifts (
  baseline_row     aether.baselines,
  history          aether.feature_history,
  shifted_features aether.feature_contrast[],
  current_position bigint,
  test_time        timestamp with time zone
)
  RETURNS aether.feature_history
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    weak_evidence constant float8 := 6;
    strong_evidence constant float8 := 16;
    min_reverted_runs constant integer := 10;
    latest_alert_id constant bigint := (
        select latest_alert from aether.shift_detector_state
        where workflow = baseline_row.workflow and baseline = baseline_row.id
    );
    has_shifted_features constant boolean := cardinality(shifted_features) > 0;
    next_history aether.feature_history;
    alert_row aether.alerts;
    reversion record;
begin
    for alert_row in
        select * from aether.alerts where workflow = baseline_row.workflow and id = any(latest_alert_id || array(
            select id from aether.alerts
            where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'shift'
                and closed_at is null and compared_with <> 'concurrent'
            order by id desc limit 10
        ))
        order by id desc
    loop
        if alert_row.closed_at is null then
            continue when aether.is_degradation_alert(baseline_row.workflow, alert_row.id);
            reversion := aether.compute_recovery_evidence(alert_row, history, shifted_features);
            if has_shifted_features and reversion.evidence >= weak_evidence and next_history.positions is null then
                next_history := history;
            end if;
            update aether.alerts set run_count = current_position - onset_position + 1, last_seen_at = test_time
            where workflow = baseline_row.workflow and id = alert_row.id
                and (reversion.evidence >= weak_evidence) is not true;
            continue when (
                reversion.window_size >= min_reverted_runs
                and reversion.evidence >= case when has_shifted_features then weak_evidence else strong_evidence end
            ) is not true;
            perform aether.resolve_alert(baseline_row.workflow, alert_row.id);
        end if;

        -- Restore the history from before the latest shift, unless that shift was accepted or an older shift has
        -- ended since.
        if alert_row.state <> 'accepted' then
            next_history := coalesce(
                (select previous_history from aether.shift_detector_state
                    where workflow = baseline_row.workflow and baseline = baseline_row.id
                        and latest_alert = alert_row.id),
                aether.concat_histories(history, null, 0)
            );
        end if;
        update aether.shift_detector_state
        set latest_alert = null, previous_history = null,
            reference_history = case alert_row.state when 'accepted' then reference_history end
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
    end loop;
    return next_history;
end $function$;

CREATE OR REPLACE FUNCTION aether.restore_alert_snapshot (
  alert_row aether.alerts,
  args      jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_history_runs constant integer := 320;
    saved aether.alert_snapshots;
begin
    update aether.degradation_tests as test
    set state = saved_test.state, is_initial = saved_test.is_initial,
        alert = case when saved_test.has_alert then alert_row.id end
    from aether.alert_test_snapshots as saved_test
    where test.workflow = alert_row.workflow and test.baseline = alert_row.baseline
        and saved_test.workflow = alert_row.workflow and saved_test.alert = alert_row.id
        and saved_test.test_digest = aether.compute_test_digest(test)
        and not exists (select from aether.alerts where id = test.alert and closed_at is null);

    delete from aether.alert_snapshots where workflow = alert_row.workflow and alert = alert_row.id
    returning * into saved;
    if not found then
        return;
    end if;

    update aether.shift_detector_state set
        latest_alert = alert_row.id, previous_history = saved.previous_history,
        reference_history = saved.reference_history,
        recent_history = aether.concat_histories(saved.recent_history, aether.concat_histories(recent_history, null, (
            select count(*)::integer from unnest((recent_history).positions) as run_position
            where run_position > all(coalesce((saved.recent_history).positions, '{}'))
        )), max_history_runs)
    where workflow = alert_row.workflow and baseline = alert_row.baseline
        and (saved.previous_history).positions is not null;

    update aether.variants set
        alert = alert_row.id, closed_position = null, positions = saved.variant_positions,
        run_count = saved.variant_run_count
    where workflow = alert_row.workflow and baseline = alert_row.baseline and key = saved.variant_key;

    -- A period that was pinned in the meantime stays.
    insert into aether.pinned_references
    select workflow, baseline, environment, since, until, runs, pinned_by, pinned_at, saved.pinned_history
    from jsonb_populate_record(null::aether.pinned_references, saved.pinned_period)
    where saved.pinned_period is not null
    on conflict do nothing;
    if found then
        perform aether.write_audit_log(
            args, 'reference.pin', saved.pinned_period - '{workflow,baseline,pinned_by,pinned_at}'::text[]
        );
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.round_latency_up (
  latency_ms double precision
)
  RETURNS integer
  LANGUAGE plpgsql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    whole_ms constant integer := ceil(least(latency_ms, 2e9));
    step constant integer := 10 ^ greatest(length(whole_ms::text) - 3, 0);
begin
    return (whole_ms + step - 1) / step * step;
end $function$;

CREATE OR REPLACE FUNCTION aether.sample_runs (
  evaluator_row aether.evaluators
)
  RETURNS boolean
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_positions constant integer := 2000;
    max_age constant interval := interval '1 day';
    hash_count constant bigint := 4294967296;
    sample_rate constant numeric := (evaluator_row.definition -> 'sample_rate')::numeric;
    is_exhausted constant boolean := evaluator_row.exhausted_on is not distinct from current_date;
    unsampled record;
    last_position bigint;
    has_remaining boolean := false;
begin
    for unsampled in
        select b.id, b.environment, b.assessed_runs, coalesce(c.position, 0) as position
        from aether.baselines as b
        left join aether.evaluator_cursors as c
            on b.workflow = c.workflow and c.evaluator = evaluator_row.id and b.id = c.baseline
        where b.workflow = evaluator_row.workflow and b.assessed_runs > coalesce(c.position, 0)
    loop
        last_position := least(unsampled.assessed_runs, unsampled.position + max_positions);
        has_remaining := has_remaining or last_position < unsampled.assessed_runs;
        insert into aether.evaluations (workflow, evaluator, run_id, state)
        select workflow, evaluator_row.id, run_id, case when is_exhausted then 'skipped' else 'pending' end
        from aether.assessments
        where baseline = unsampled.id and position between unsampled.position + 1 and last_position
            and unsampled.environment = coalesce(evaluator_row.definition ->> 'environment', unsampled.environment)
            and assessed_at > now() - max_age
            -- All evaluators use one hash, so that their samples overlap and their scores can be compared.
            and (hashtextextended(aether.get_run_id(run_id), 0) & (hash_count - 1)) < sample_rate * hash_count
        order by position
        on conflict do nothing;
        insert into aether.evaluator_cursors
        values (evaluator_row.workflow, evaluator_row.id, unsampled.id, last_position)
        on conflict (workflow, evaluator, baseline) do update set position = excluded.position;
    end loop;
    return has_remaining;
end $function$;

CREATE OR REPLACE FUNCTION aether.search_workflow (
  p_workflow bigint,
  query      text,
  since      timestamp with time zone,
  until      timestamp with time zone,
  max_runs   integer
)
  RETURNS TABLE (
    run_id         text,
    attempt_id     text,
    started_at     timestamp with time zone,
    input_preview  text,
    output_preview text
  )
  LANGUAGE plpgsql
  STABLE
  SECURITY DEFINER
  SET search_path TO ''
  SET jit TO 'off'
  AS $function$
begin
    if length(query) > 500 or (max_runs between 1 and 10000) is not true then
        raise invalid_parameter_value
        using message = 'query must have at most 500 characters, and max_runs must be between 1 and 10000';
    end if;
    if p_workflow is null then
        return;
    end if;
    return query
    select aether.get_run_id(id), id, t.started_at, t.input_preview, t.output_preview
    from unnest(aether.find_runs_by_text(p_workflow, jsonb_build_object(
        'phrases', aether.parse_text_query(coalesce(query, '')), 'since', since, 'until', until
    ), max_runs)) as id,
        lateral (select * from aether.run_texts as r where r.workflow = p_workflow and r.run_id = id offset 0) as t;
end $function$;

CREATE OR REPLACE FUNCTION aether.select_calls_requiring_approval (
  p_workflow bigint,
  policies   aether.policy[],
  proposals  jsonb
)
  RETURNS TABLE (
    proposal        jsonb,
    compiled_policy aether.policy,
    rule_index      bigint
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return query
    select distinct on (call.call_index) call.value || jsonb_build_object('action', name), policies[policy_index],
        rule_number::bigint
    from generate_subscripts(policies, 1) as policy_index,
        generate_subscripts((policies[policy_index]).rules, 1) as rule_number,
        lateral (select (policies[policy_index]).rules[rule_number]) as candidate_rule (rule_row),
        jsonb_array_elements(proposals) with ordinality as call (value, call_index),
        jsonb_array_elements_text(call.value -> 'names') as name
    where case
        when (rule_row).rule_type = 'approval' and (policies[policy_index]).mode = 'block'
            and (rule_row).spec -> 'pinned' ? name
            then aether.find_active_waiver(p_workflow, policies[policy_index], rule_row) is null
        when (rule_row).rule_type = 'source' then call.value -> 'source_approval' @> jsonb_build_object(
            'policy_index', policy_index, 'rule_index', rule_number, 'action', name
        )
    end
    order by call.call_index, policy_index;
end $function$;

CREATE OR REPLACE FUNCTION aether.select_collection_cases (
  args          jsonb,
  collection_id bigint,
  p_case_id     text   DEFAULT NULL::text
)
  RETURNS TABLE (
    workflow   bigint,
    case_id    text,
    "position" bigint,
    version    bigint
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
begin
    return query
    select member.workflow, member.case_id::text collate "default", member.position, member.version
    from (
        select * from aether.dataset_cases where args ->> 'collection' = 'dataset'
        union all
        select * from aether.experiment_cases where args ->> 'collection' = 'experiment'
    ) as member
    where member.workflow = v_workflow and member.dataset = collection_id
        and (p_case_id is null or member.case_id = p_case_id);
end $function$;

CREATE OR REPLACE FUNCTION aether.select_control_runs (
  baseline_row        aether.baselines,
  candidate           aether.variants,
  candidate_positions bigint[],
  recent_positions    bigint[],
  OUT                 control_name text,
  OUT                 control_positions bigint[]
)
  RETURNS record
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    min_control_runs constant integer := 20;
    other_positions constant bigint[] := array(
        select run_position from unnest(recent_positions) as run_position
        where run_position > candidate_positions[1] and run_position <> all(candidate_positions)
    );
begin
    if cardinality(other_positions) < min_control_runs then
        return;
    end if;
    select aether.prefix_with_noun(control.subject, control.value),
        array_agg(run_position order by run_position) filter (where is_other)
    into control_name, control_positions
    from aether.get_run_variants(baseline_row, other_positions || candidate_positions) as observed
    inner join aether.variants as control using (key),
        lateral (select run_position <> all(candidate_positions)) as membership (is_other)
    where control.workflow = baseline_row.workflow and control.baseline = baseline_row.id
        and (control.kind, control.subject) = (candidate.kind, candidate.subject)
        and control.first_position < candidate.first_position
    group by control.subject, control.value
    having count(*) filter (where is_other) >= min_control_runs
        and 10 * count(*) filter (where not is_other) <= cardinality(candidate_positions)
    order by count(*) desc, control.value limit 1;
end $function$;

CREATE OR REPLACE FUNCTION aether.select_embeddable_facts (
  args jsonb
)
  RETURNS TABLE (
    fact   public.aether_facts,
    vector real[]
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_facts constant integer := 1000;
    v_workflow constant bigint := aether.find_workflow(args);
begin
    return query
    with candidates as materialized (
        select fact_row from aether.select_facts(args) as fact_row
        inner join aether.dimensions as dimension_rule on fact_row.dimension = dimension_rule.dimension
        where not dimension_rule.is_digest order by fact_row.run_count desc, fact_row.fact_id limit max_facts
    )
    select fact_row, embedding.vector from candidates
    left join aether.fact_embeddings as embedding
        on embedding.workflow = v_workflow and embedding.model = args ->> 'model'
            and int8xor(embedding.key, embedding.baseline) = (fact_row).fact_id;
end $function$;

CREATE OR REPLACE FUNCTION aether.select_facts (
  args jsonb
)
  RETURNS SETOF public.aether_facts
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with range_counts as materialized (select aether.count_range_facts(args) as by_fact)

    select
        tenant_id, workflow_id, environment, fact_id, dimension, subject, value,
        coalesce(range_run_count, run_count), first_seen, last_seen, valid_until, state, first_run_id, step_id
    from public.aether_facts, lateral (
        select ((select by_fact from range_counts) -> concat_ws(e'\t', environment, dimension, subject, value))::bigint
    ) as fact_count (range_run_count)
    where tenant_id = args ->> 'tenant_id' and workflow_id = args ->> 'workflow_id'
        and (args ->> 'environment' is null or environment = args ->> 'environment')
        and (args -> 'dimensions' = 'null' or args -> 'dimensions' ? dimension)
        and ((select by_fact is null from range_counts) or range_run_count is not null)
        and tstzrange(least(first_seen, last_seen), last_seen, '[]') && (select aether.get_time_range(args))
        and coalesce((args ->> 'as_of')::timestamptz between first_seen and coalesce(valid_until, 'infinity'), true);
$function$;

CREATE OR REPLACE FUNCTION aether.select_minute_rollups (
  monitor aether.monitors,
  since   timestamp with time zone,
  until   timestamp with time zone
)
  RETURNS SETOF aether.minute_rollups
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select * from aether.minute_rollups
    where workflow = monitor.workflow and minute >= since and minute < until
        and environment = coalesce(monitor.environment, environment)
        and (monitor.version is null or version = monitor.version)
        and (monitor.model is null or monitor.model = any(models));
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_approval (
  approval aether.approvals
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select to_jsonb(view_row) || aether.serialize_checked_run(w.id, view_row.run_id) from aether.workflows as w
        inner join public.aether_approvals as view_row using (tenant_id, workflow_id)
        where w.id = approval.workflow and view_row.id = approval.id
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_archive_pointer (
  frame_id bigint
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  STRICT
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
begin
    return (
        select json_build_object('archive_frame', json_build_object(
            'id', f.id, 'location', o.location, 'key', o.key, 'byte_offset', f.byte_offset,
            'byte_count', f.byte_count, 'body_bytes', f.body_bytes, 'digest', f.digest
        ))
        from aether.archive_frames as f inner join aether.archive_objects as o on f.object_id = o.id
        where f.id = frame_id
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_case (
  p_case_id      text,
  content        aether.case_versions,
  with_recording boolean
)
  RETURNS json
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select json_build_object(
        'case_id', p_case_id, 'input', content.input, 'expected_output', content.expected_output,
        'turns', content.turns, 'metadata', content.metadata, 'source', content.source,
        'has_recording', content.recording is not null,
        'recording', case when with_recording then content.recording end
    );
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_checked_run (
  p_workflow bigint,
  attempt_id text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return aether.serialize_attempt_id(attempt_id) || jsonb_build_object(
        'run_stored', exists (select from aether.runs where workflow = p_workflow and run_id = attempt_id)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_dataset (
  dataset_row aether.datasets
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select to_jsonb(dataset_row) - 'workflow' - 'id' || jsonb_build_object('case_count', count(*))
    from aether.dataset_cases where workflow = dataset_row.workflow and dataset = dataset_row.id;
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_evaluator (
  evaluator_row aether.evaluators,
  time_range    tstzrange         DEFAULT '(,)'::tstzrange
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_counted_runs constant integer := 10000;
begin
    return evaluator_row.definition || jsonb_build_object(
        'updated_by', evaluator_row.updated_by, 'updated_at', evaluator_row.updated_at,
        'budget_exhausted', evaluator_row.exhausted_on is not distinct from current_date,
        'spent_today_usd', (
            select coalesce(sum(spent_usd + reserved_usd), 0) from aether.model_spending
            where workflow = evaluator_row.workflow and account = evaluator_row.name and day = current_date
        ),
        'counts', '{"pending": 0, "scored": 0, "failed": 0, "skipped": 0}'::jsonb || (
            select coalesce(jsonb_object_agg(state, run_count), '{}') from (
                select state, count(*) as run_count from (
                    select state from aether.evaluations
                    where workflow = evaluator_row.workflow and evaluator = evaluator_row.id and updated_at <@ time_range
                    order by id desc limit max_counted_runs
                ) as latest
                group by state
            ) as counts
        ),
        'agreements', aether.compute_agreements(evaluator_row, time_range)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_experiment (
  experiment_row aether.experiments
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select to_jsonb(experiment_row) - '{workflow,id,baseline_experiment}'::text[] || jsonb_build_object(
        'baseline', (
            select name from aether.experiments
            where workflow = experiment_row.workflow and id = experiment_row.baseline_experiment
        ),
        'case_count', (
            select count(*) from aether.experiment_cases
            where workflow = experiment_row.workflow and experiment = experiment_row.id
        ),
        'result_count', coalesce(sum(result_count), 0), 'cost_usd', sum(cost_usd),
        'status_counts', coalesce(jsonb_object_agg(status, result_count), '{}')
    )
    from (
        select status, count(*) as result_count, sum(cost_usd) as cost_usd from aether.experiment_results
        where workflow = experiment_row.workflow and experiment = experiment_row.id and not is_recorded
        group by status
    ) as by_status;
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_fact (
  fact public.aether_facts
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select to_jsonb(fact) || jsonb_build_object(
        'fact_id', fact.fact_id::text, 'fact', aether.describe_fact(fact.dimension, fact.subject, fact.value) || '.',
        'cursor', (to_json(fact.first_seen) #>> '{}') || ' ' || fact.fact_id
    );
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_feedback (
  entry aether.feedback
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select to_jsonb(entry) - array['workflow', 'run_id'];
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_feedback_scores (
  p_workflow bigint,
  attempt_id text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  AS $function$
begin
    return (
        select coalesce(jsonb_object_agg(name, coalesce(to_jsonb(label), to_jsonb(value))), '{}')
        from public.aether_scores where workflow_key = p_workflow and run_id = attempt_id and author_count > 0
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_monitor (
  monitor aether.monitors
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select to_jsonb(monitor) - array['workflow', 'breached_at', 'alert'] || jsonb_build_object(
        'alert_id', monitor.alert,
        'state', case
            when monitor.paused then 'paused'
            when monitor.breached_at is not null then 'firing'
            when monitor.value is null or monitor.sample_count < monitor.min_count then 'no_data'
            else 'ok'
        end
    );
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_replay (
  replay aether.replays
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select replay.body || jsonb_build_object('replayed_at', replay.replayed_at, 'replayed_by', replay.replayed_by);
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_result (
  result         aether.experiment_results,
  with_recording boolean
)
  RETURNS json
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select json_build_object(
        'case_id', result.case_id, 'trial', result.trial, 'status', result.status, 'output', result.output,
        'error', result.error, 'diverged_step_id', result.diverged_step_id,
        'scores', aether.serialize_result_scores(result, true), 'step_count', result.step_count,
        'latency_ms', result.latency_ms, 'input_tokens', result.input_tokens, 'output_tokens', result.output_tokens,
        'cost_usd', result.cost_usd, 'recording', case when with_recording then result.recording end
    );
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_result_scores (
  result          aether.experiment_results,
  with_production boolean
)
  RETURNS json
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select coalesce(json_object_agg(name, json_build_object(
        'value', coalesce(to_json(label), to_json(value)), 'reason', reason, 'error', error
    ) order by name), '{}')
    from aether.experiment_scores
    where (workflow, experiment, case_id, is_recorded, trial)
        = (result.workflow, result.experiment, result.case_id, result.is_recorded, result.trial)
        and (with_production or not is_production);
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_score_direction (
  p_workflow bigint,
  score_name text,
  labels     text[]
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with stored as (select * from aether.score_directions where workflow = p_workflow and name = score_name),
    label_directions as (
        select label, aether.get_label_direction(p_workflow, score_name, label) as direction
        from (
            select lower(trim(unnest(labels))) union select unnest(good_labels || bad_labels) from stored
        ) as known (label)
    )
    select jsonb_build_object(
        'name', score_name,
        'direction', (array['lower', 'neutral', 'higher'])[aether.get_score_direction(p_workflow, score_name) + 2],
        'good_labels', array(select label from label_directions where direction = 1 order by label),
        'bad_labels', array(select label from label_directions where direction = -1 order by label),
        'neutral_labels', array(select label from label_directions where direction = 0 order by label limit 50),
        'is_default', not exists (select from stored)
    );
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_scores (
  p_workflow bigint,
  attempt_id text
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  AS $function$
begin
    return (
        select coalesce(json_object_agg(name, coalesce(to_json(label), to_json(value)) order by name), '{}')
        from public.aether_scores where workflow_key = p_workflow and run_id = attempt_id
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_session (
  p_workflow   bigint,
  p_session_id text
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  AS $function$
declare
    max_runs constant integer := 1000;
begin
    return (
        with fetched_attempts as materialized (
            select run_id, started_at, finished_at, user_id, cost_usd, model_usage from aether.runs
            where workflow = p_workflow and session_id = p_session_id
            order by started_at desc limit max_runs + 1
        ),
        attempts as materialized (
            select *, run_id = aether.get_run_id(run_id) as is_latest from fetched_attempts
            order by started_at desc limit max_runs
        ),
        latest_attempts as materialized (
            select attempts.run_id, attempts.started_at, texts.* from attempts
            left join lateral (
                select coalesce(output_preview, input_preview) as last_message, turn_count, user_message_count
                from aether.run_texts where workflow = p_workflow and run_id = attempts.run_id offset 0
            ) as texts on true
            where is_latest
        ),
        session_scores as (
            select name, coalesce(
                to_json((array_agg(label order by latest_attempts.started_at desc))[1]), to_json(avg(value))
            ) as value
            from latest_attempts, lateral (
                select name, value, label from public.aether_scores
                where workflow_key = p_workflow and run_id = latest_attempts.run_id offset 0
            ) as score
            group by name
        )
        select to_json(summary) from (
            select
                p_session_id as session_id,
                (array_agg(user_id order by started_at desc) filter (where user_id is not null))[1] as user_id,
                min(started_at) as started_at, max(greatest(started_at, finished_at)) as last_active_at,
                count(distinct aether.get_run_id(run_id)) as run_count,
                -- The second term covers history that a run received but no stored run answered.
                (select greatest(sum(turn_count), max(user_message_count)) from latest_attempts) as turn_count,
                sum(coalesce(cost_usd, aether.sum_priced_calls(model_usage))) as cost_usd,
                count(*) filter (where cost_usd is null) as unpriced_runs,
                (select coalesce(json_object_agg(name, value order by name), '{}') from session_scores) as scores,
                (
                    select last_message from latest_attempts where last_message is not null
                    order by started_at desc, run_id desc limit 1
                ) as last_message,
                (select count(*) > max_runs from fetched_attempts) as capped
            from attempts
        ) as summary
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_violation (
  p_workflow      bigint,
  compiled_policy aether.policy,
  violation       aether.violation,
  finished_run_id text             DEFAULT NULL::text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    rule_row constant aether.rule := compiled_policy.rules[violation.rule_index];
    waiver constant jsonb := coalesce(
        (
            select imported.waiver from aether.imported_waivers as imported
            where compiled_policy.source = 'stored' and workflow = p_workflow and run_id = finished_run_id
                and aether.is_rule_covered(rule_row, rule, null)
            limit 1
        ),
        aether.find_active_waiver(p_workflow, compiled_policy, rule_row)
    );
begin
    return jsonb_strip_nulls(jsonb_build_object(
        'kind', rule_row.kind, 'rule', rule_row.id, 'summary', violation.summary, 'step_id', violation.step_id,
        'value', violation.value, 'expected', aether.describe_rule_expectation(rule_row),
        'fact', case when rule_row.spec ? 'learns' then violation.fact end, 'source', compiled_policy.source,
        'policy_id', compiled_policy.policy_id, 'policy_version', compiled_policy.version, 'mode', compiled_policy.mode,
        'waived', waiver is not null, 'waiver', waiver,
        'verdict', case
            when waiver is not null or compiled_policy.mode = 'observe' then 'pass' else compiled_policy.mode
        end
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_waiver (
  waiver aether.waivers
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select (to_jsonb(waiver) - 'workflow' - 'rule_digest') || jsonb_build_object('active', waiver.expires_at > now());
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_webhook (
  endpoint aether.webhooks,
  args     jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select to_jsonb(endpoint) - array['secret', 'url', 'headers', 'routing_key'] || jsonb_build_object(
        'host', substring(endpoint.url from '://(?:[^/]*@)?([^/]+)'),
        'destination_suffix', (
            select right(secret_part, least(4, length(secret_part) / 4))
            from coalesce(endpoint.routing_key, substring(endpoint.url from '://[^/]+/(.*?)/*$'), '') as secret_part
        ),
        'header_names', array(select jsonb_object_keys(endpoint.headers) order by 1),
        'all_events', endpoint.events is null,
        'events', array(
            select kind from unnest(coalesce(endpoint.events, array[
                'shift', 'shift_resolved', 'silence', 'silence_resolved', 'run', 'run_resolved', 'monitor',
                'monitor_resolved', 'incident', 'approval_request'
            ])) as kind
            where args ? 'message_version' or kind !~ '^(run|monitor)'
        ),
        'is_failing', coalesce((
            select state <> 'delivered' from aether.deliveries
            where webhook = endpoint.id and log <> '[]' order by id desc limit 1
        ), false)
    );
$function$;

CREATE OR REPLACE FUNCTION aether.split_shift_history (
  alert_row aether.alerts
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.shift_detector_state as detector set
        (recent_history, previous_history) = (
            select aether.concat_histories(history, null, runs_since_onset),
                aether.concat_histories(history, null, aether.get_history_length(history), runs_since_onset)
            from (
                select case
                    when (select state from aether.alerts where id = detector.latest_alert) = 'resolved'
                        then detector.previous_history
                    else detector.recent_history
                end
            ) as current_history (history), lateral (
                select count(*)::integer from unnest((history).positions) as run_position
                where run_position >= alert_row.onset_position
            ) as counted (runs_since_onset)
        ),
        latest_alert = alert_row.id, reference_history = null
    where workflow = alert_row.workflow and baseline = alert_row.baseline;
$function$;

CREATE OR REPLACE FUNCTION aether.split_words (
  source text
)
  RETURNS text[]
  LANGUAGE plpgsql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    ignored constant text := '[\u00ad\u0300-\u036f'
        '\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u0670\u200c\u200d\ufe00-\ufe0f]';
    separator constant text := '[\u0001-/:-@\[-`{-\u00bf\u00d7\u00f7\u02bc\u05be\u060c\u061b\u061f\u06d4\u0964\u0965'
        '\u2000-\u25ff\u27c0-\u2bff\u2e00-\u2e7f\u3000-\u3004\u3008-\u303f\u30fb\ufe10-\ufe6f\ufeff\ufffd]';
    single_character_word constant text := '[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3041-\u30fa'
        '\u30fc-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff\uac00-\ud7a3\u2600-\u27bf\U0001f000-\U0001faff]';
    -- In a Turkish locale, lower() turns I into ı, which translate() then maps to i.
    folded text := lower(regexp_replace(normalize(source, nfkd), ignored, '', 'g'));
begin
    folded := translate(replace(replace(replace(folded, 'ß', 'ss'), 'æ', 'ae'), 'œ', 'oe'), 'ςıøłđ', 'σiold');
    folded := regexp_replace(normalize(folded, nfc), separator, ' ', 'g');
    return array_remove(string_to_array(regexp_replace(folded, single_character_word, ' \& ', 'g'), ' '), '');
end $function$;

CREATE OR REPLACE FUNCTION aether.start_profile_day (
  profile aether.daily_profile,
  new_day integer
)
  RETURNS aether.daily_profile
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select row(
        new_day, array_agg(0), array_agg(0),
        array_agg(case when slot_count > 0 then rate else last_rate end order by slot),
        array_agg(case when slot_count > 0 then least(rate, last_rate) else recurring_rate end order by slot),
        sum(slot_count)
    )::aether.daily_profile
    from unnest(profile.counts, profile.hit_counts, profile.last_rates, profile.recurring_rates)
        with ordinality as slots (slot_count, hit_count, last_rate, recurring_rate, slot),
        lateral (select hit_count::real / (slot_count + 3)) as shrunk (rate);
$function$;

CREATE OR REPLACE FUNCTION aether.store_alert_snapshot (
  alert_row aether.alerts
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.alert_snapshots (
        workflow, alert, last_alert, recent_history, previous_history, reference_history, variant_key,
        variant_positions, variant_run_count, pinned_period, pinned_history
    )
    select
        alert_row.workflow, alert_row.id, (select max(id) from aether.alerts where workflow = alert_row.workflow),
        detector.recent_history, detector.previous_history, detector.reference_history, variant.key, variant.positions,
        variant.run_count, to_jsonb(pinned) - 'history', pinned.history
    from aether.baselines as b
    left join aether.shift_detector_state as detector
        on (detector.workflow, detector.baseline, detector.latest_alert) = (b.workflow, b.id, alert_row.id)
    left join aether.variants as variant
        on (variant.workflow, variant.baseline, variant.alert) = (b.workflow, b.id, alert_row.id)
    left join aether.pinned_references as pinned
        on (pinned.workflow, pinned.baseline) = (b.workflow, b.id) and alert_row.state = 'accepted'
    where b.id = alert_row.baseline;

    -- The tests that reset_tests_of_closed_alerts resets.
    insert into aether.alert_test_snapshots (workflow, alert, test_digest, is_initial, has_alert, state)
    select
        test.workflow, alert_row.id, aether.compute_test_digest(test), test.is_initial, test.alert is not null,
        test.state
    from aether.degradation_tests as test inner join aether.degradation_kinds as test_kind using (kind)
    where test.workflow = alert_row.workflow and test.baseline = alert_row.baseline
        and coalesce(test.alert = alert_row.id, true) and (test_kind.family, test.subject) in (
            select member_kind.family, member.subject
            from aether.degradation_tests as member inner join aether.degradation_kinds as member_kind using (kind)
            where member.workflow = alert_row.workflow and member.baseline = alert_row.baseline
                and member.alert = alert_row.id
        );
$function$;

CREATE OR REPLACE FUNCTION aether.store_case (
  is_dataset    boolean,
  collection_id bigint,
  p_case_id     text,
  content       aether.case_versions
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    insert into aether.case_versions overriding user value select (content).* returning id into content.id;
    if is_dataset then
        insert into aether.dataset_cases (workflow, dataset, version, case_id)
        values (content.workflow, collection_id, content.id, p_case_id)
        on conflict (workflow, dataset, case_id) do update set version = excluded.version;
    else
        delete from aether.experiment_cases
        where workflow = content.workflow and experiment = collection_id and case_id = p_case_id;
        insert into aether.experiment_cases (workflow, experiment, version, case_id)
        values (content.workflow, collection_id, content.id, p_case_id);
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.store_contents (
  workflows   bigint[],
  session_ids text[],
  body_lines  text[]
)
  RETURNS TABLE (
    line_number       integer,
    body              json,
    marker            text,
    block_ids         bigint[],
    slice_starts      integer[],
    slice_ends        integer[],
    created_block_ids bigint[]
  )
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
#variable_conflict use_column
declare
    -- Bounds the work for a session_id that is used forever.
    max_searched_blocks constant integer := 256;
    -- A new value goes to the block of the longest line that has it, so that a session's turns share one large block.
    line_numbers constant integer[] := array(
        select number from generate_subscripts(body_lines, 1) as number where aether.has_references(body_lines[number])
        order by octet_length(body_lines[number]) desc, number
    );
begin
    if line_numbers = '{}' then
        return;
    end if;
    return query
    with incoming as materialized (
        select workflows[line_number] as workflow, line_rank, value_number, value, hashtext(value) as hash, case scope
            when 'w' then hashtextextended(value, 0) else hashtextextended(session_ids[line_number], 1)
        end as scope_key
        from (
            select line_number, line_rank, unnest(fields[4:]) as value, string_to_table(fields[2], null) as scope,
                generate_series(1, length(fields[2])) as value_number
            from unnest(line_numbers) with ordinality as line (line_number, line_rank),
                lateral (
                    select string_to_array(body_lines[line_number] collate "C", chr(30)) offset 0
                ) as split (fields)
        ) as sent
    ),
    candidate_blocks as materialized (
        select scopes.*, recent.id
        from (select distinct workflow, scope_key from incoming where scope_key is not null) as scopes, lateral (
            select id, text_hashes from aether.message_blocks
            where workflow = scopes.workflow and scope_key = scopes.scope_key order by id desc limit max_searched_blocks
        ) as recent
        -- `is true` makes the subquery a hashed filter.
        where exists (select from unnest(text_hashes) as hash where (hash in (select hash from incoming)) is true)
    ),
    -- Grouping compares the texts, so a hash collision is harmless. As a join, it could be a quadratic nested loop.
    matched as (
        select workflow, scope_key, value, min(hash) as hash, min(location) as location,
            min(array[line_rank, value_number]) as first_use,
            array_agg(line_rank) filter (where location is null) as line_ranks,
            array_agg(value_number) filter (where location is null) as value_numbers,
            case when min(location) is null then nextval('aether.message_blocks_id_seq') end as unused_id
        from (
            select *, null::bigint[] as location from incoming
            union all
            select workflow, null, null, stored.value, null, scope_key, array[id, stored.position]
            from candidate_blocks as candidate, lateral (
                select texts from aether.message_blocks where workflow = candidate.workflow and id = candidate.id
                for share skip locked
            ) as block, unnest(block.texts) with ordinality as stored (value, position)
        ) as all_values
        -- Without a scope, a value is not shared with another line.
        group by workflow, scope_key, case when scope_key is null then line_rank end, value
        having count(line_rank) > 0
    ),
    located as materialized (
        select *, coalesce(location[1], first_value(unused_id) over new_block) as block_id,
            coalesce(location[2], row_number() over new_block)::integer as position
        from matched window new_block as (partition by first_use[1], scope_key, location is null order by first_use[2])
    ),
    created_blocks as (
        insert into aether.message_blocks (workflow, id, scope_key, text_hashes, texts) overriding system value
        select workflow, block_id, scope_key, array_agg(hash), array_agg(value)
        from (
            select * from located where location is null order by block_id, workflow, scope_key, position
        ) as new_values
        group by block_id, workflow, scope_key
    ),
    -- A slice is a range of a line's values that have consecutive positions in one block.
    slices as (
        select line_numbers[line_rank] as line_number, block_id, is_created, position - value_number as position_offset,
            unnest(range_agg(int4range(value_number, value_number + 1))) as value_range
        from (
            select unnest(line_ranks) as line_rank, unnest(value_numbers) as value_number, block_id, position,
                location is null as is_created
            from located
        ) as uses
        group by 1, 2, 3, 4 order by line_number, value_range
    )
    select
        line_number, split_part(body_lines[line_number], chr(30), 3)::json,
        split_part(body_lines[line_number], chr(30), 1), array_agg(block_id),
        array_agg(lower(value_range) + position_offset), array_agg(upper(value_range) - 1 + position_offset),
        array_agg(block_id) filter (where is_created)
    from slices group by line_number;
end $function$;

CREATE OR REPLACE FUNCTION aether.store_degradation_report (
  baseline_row aether.baselines,
  test         aether.degradation_tests,
  p_position   bigint
)
  RETURNS aether.alerts
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    lookback_runs constant integer := 60;
    max_runs_after_onset constant integer := 160;
    onset constant bigint := ((test.state).excursion).onset_position;
    last_position constant bigint := least(greatest(p_position, onset), onset + max_runs_after_onset - 1);
    quoted_run record;
    change jsonb;
    alert_row aether.alerts;
    report aether.shift_report;
begin
    select * into quoted_run from aether.list_degraded_runs(baseline_row, test) limit 1;
    change := aether.build_degradation_change(test, quoted_run.error_text);
    update aether.alerts set severity = case
        when severity in ('high', 'critical') then severity
        when aether.get_hit_direction(test) = 0 then 'medium'
        else (select test_kind.severity from aether.degradation_kinds as test_kind where kind = test.kind)
    end
    where id = test.alert;
    alert_row := aether.add_alert_changes(test.alert, jsonb_build_array(change));
    if alert_row.changes -> 0 = change then
        -- Only the leading change quotes an error, because deletion finds the quoted run among the examples.
        report.changes := jsonb_build_array(change) || to_jsonb(array(
            select other - 'error_text' from jsonb_array_elements(alert_row.changes - 0) as other
        ));
        report.severity := alert_row.severity;
        report.description := aether.describe_degradation(report.changes);
        -- A run that fails early skips its later models and prompts, so their absence is not a cause.
        report.causes := jsonb_path_query_array(aether.find_shift_causes(
            baseline_row, array(select generate_series(greatest(onset - lookback_runs, 1), last_position)),
            (last_position - onset + 1)::integer, lookback_runs
        ), '$[*] ? (@.after > @.before)');
        alert_row := aether.store_shift_report(baseline_row, test.alert, null, report);
        insert into aether.alert_runs
        (
            select baseline_row.workflow, test.alert, run_id, run_position, true
            from aether.list_degraded_runs(baseline_row, test) limit 5
        )
        union all
        select baseline_row.workflow, test.alert, run_id, onset - run_index, false
        from aether.get_runs_at_positions(baseline_row, array[onset - 1, onset - 2, onset - 3]);
    elsif quoted_run.error_text is not null then
        alert_row := aether.add_alert_changes(test.alert, jsonb_build_array(change - 'error_text'));
    end if;
    return alert_row;
end $function$;

CREATE OR REPLACE FUNCTION aether.store_degradation_test (
  test aether.degradation_tests
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.degradation_tests set state = test.state, alert = test.alert
    where (workflow, baseline, kind, subject, label)
        = (test.workflow, test.baseline, test.kind, test.subject, test.label);
$function$;

CREATE OR REPLACE FUNCTION aether.store_feedback (
  p_workflow  bigint,
  attempt_id  text,
  fields      jsonb,
  p_scored_at timestamp with time zone
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.feedback as existing (workflow, run_id, author, author_name, scores, comment, scored_at)
    values (
        p_workflow, attempt_id, fields ->> 'author', fields ->> 'author_name', fields -> 'scores',
        fields ->> 'comment', coalesce(p_scored_at, clock_timestamp())
    )
    on conflict (workflow, run_id, author) do update
    set author_name = excluded.author_name, scores = excluded.scores, comment = excluded.comment,
        scored_at = excluded.scored_at
    where p_scored_at is null or excluded.scored_at >= existing.scored_at;
    select aether.serialize_feedback(entry) from aether.feedback as entry
    where workflow = p_workflow and run_id = attempt_id and author = fields ->> 'author';
$function$;

CREATE OR REPLACE FUNCTION aether.store_recorded_results (
  p_workflow   bigint,
  p_experiment bigint
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    with new_cases as (
        select c.case_id, v.source, v.source ->> 'status' in ('failed', 'cancelled', 'blocked') as has_failed
        from aether.experiment_cases as c
        inner join aether.case_versions as v on v.workflow = c.workflow and v.id = c.version
        where c.workflow = p_workflow and c.experiment = p_experiment and v.source is not null and not exists (
            select from aether.experiment_results as r
            where r.workflow = c.workflow and r.experiment = c.experiment and r.case_id = c.case_id and r.is_recorded
        )
    ),
    inserted_results as (
        insert into aether.experiment_results (
            workflow, experiment, case_id, is_recorded, trial, status, step_count, latency_ms, input_tokens,
            output_tokens, cost_usd, error, output
        )
        select
            p_workflow, p_experiment, case_id, true, 0, case when has_failed then 'failed' else 'success' end,
            s.step_count, s.latency_ms, s.input_tokens, s.output_tokens, s.cost_usd, s.error, s.output
        from new_cases, json_to_record(source) as s (
            step_count integer, latency_ms double precision, input_tokens bigint, output_tokens bigint,
            cost_usd double precision, error text, output json
        )
    )
    insert into aether.experiment_scores (
        workflow, experiment, case_id, is_recorded, trial, name, is_production, value, label
    )
    select
        p_workflow, p_experiment, case_id, true, 0, score.key, true,
        case when json_typeof(score.value) = 'number' then score.value::text::double precision end,
        case when json_typeof(score.value) = 'string' then score.value #>> '{}' end
    from new_cases, json_each(source -> 'scores') as score;
$function$;

CREATE OR REPLACE FUNCTION aether.store_result_scores (
  result aether.experiment_results,
  scores jsonb
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.experiment_scores (
        workflow, experiment, case_id, is_recorded, trial, name, value, label, reason, error
    )
    select r.workflow, r.experiment, r.case_id, r.is_recorded, r.trial, s.*
    from aether.experiment_results as r,
        jsonb_to_recordset(scores) as s (name text, value double precision, label text, reason text, error text)
    where (r.workflow, r.experiment, r.case_id, r.is_recorded, r.trial)
        = (result.workflow, result.experiment, result.case_id, result.is_recorded, result.trial)
    on conflict (workflow, experiment, case_id, is_recorded, trial, name) do update set
        is_production = false, value = excluded.value, label = excluded.label, reason = excluded.reason,
        error = excluded.error;
$function$;

CREATE OR REPLACE FUNCTION aether.store_segments (
  p_workflow bigint,
  segments   jsonb
)
  RETURNS bigint[]
  LANGUAGE plpgsql
  STRICT
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    segment aether.text_segments;
    segment_ids bigint[] := array[]::bigint[];
begin
    for segment in select * from jsonb_populate_recordset(null::aether.text_segments, segments) loop
        segment.digest := hash_array_extended(segment.word_hashes, hashtextextended(segment.word_sequence, p_workflow));
        -- `is true` keeps the planner from scanning the primary key.
        select id into segment.id from aether.text_segments
        where digest = segment.digest and (workflow = p_workflow) is true
            and word_hashes = segment.word_hashes and word_sequence = segment.word_sequence
        limit 1 for key share skip locked;
        if not found then
            insert into aether.text_segments (workflow, digest, signature, word_hashes, word_sequence)
            values (p_workflow, segment.digest, segment.signature, segment.word_hashes, segment.word_sequence)
            returning id into segment.id;
        end if;
        segment_ids := segment_ids || segment.id;
    end loop;
    return segment_ids;
end $function$;

CREATE OR REPLACE FUNCTION aether.store_shift_report (
  baseline_row aether.baselines,
  p_alert_id   bigint,
  history      aether.feature_history,
  report       aether.shift_report
)
  RETURNS aether.alerts
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    delete from aether.alert_runs where workflow = baseline_row.workflow and alert = p_alert_id;
    with representative_runs as (
        select run_position, is_after_onset,
            row_number() over (partition by is_after_onset order by run_index desc) as recency
        from unnest(history.positions) with ordinality as runs (run_position, run_index),
            unnest(array[report.leading_change]) as contrast,
            lateral (select run_index > cardinality(history.positions) - report.window_size) as split (is_after_onset)
        where get_bit(contrast.observed_bits, run_index::integer - 1) = 1
            and (get_bit(contrast.hit_bits, run_index::integer - 1) = 1) = (
                is_after_onset = (contrast.k1 * contrast.n0 > contrast.k0 * contrast.n1)
            )
    )
    insert into aether.alert_runs
    select baseline_row.workflow, p_alert_id, run_id, run_position, is_after_onset
    from representative_runs, aether.get_runs_at_positions(baseline_row, array[run_position])
    where recency <= case when is_after_onset then 5 else 3 end;
    update aether.alerts set
        severity = report.severity, changes = report.changes, shift_description = report.description,
        summary = aether.format_shift_summary(
            compared_with, onset_run_id, report.description, report.causes, report.severity
        ),
        -- The API returns `causes` as stored, so the internal `label` key moves to a column of its own.
        causes = to_jsonb(array(select cause - 'label' from jsonb_array_elements(report.causes) as cause)),
        cause_labels = (
            select coalesce(jsonb_object_agg(cause ->> 'kind', cause -> 'label'), '{}')
            from jsonb_array_elements(report.causes) as cause where cause ->> 'label' is not null
        )
    where workflow = baseline_row.workflow and id = p_alert_id
    returning alerts;
$function$;

CREATE OR REPLACE FUNCTION aether.suggest_source_rules (
  p_workflow bigint,
  subjects   aether.subject[]
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    min_runs constant integer := 5;
    max_tools constant integer := 3;
begin
    return (
        with entries as materialized (
            select subject_row.ordinality as run_index, action, path,
                subject_row.facts && array(
                    select e'side_effect\t\t' || name from jsonb_array_elements_text(call -> 'names') as name
                ) as has_side_effect,
                (call -> 'args' #> string_to_array(path, '.'))::text
                    ~ '^[^ ]*(\w@\w|[a-zA-Z][./][a-zA-Z]|[a-zA-Z][-_]?\d|"\+?\d{7})' as is_identifier,
                case
                    when entry ? 'input'
                        or aether.is_in_session_input(p_workflow, subjects[subject_row.ordinality], entry) then 'input'
                    else jsonb_path_query_first(entry, '$[*] ? (@ starts with "tool:")') #>> '{}'
                end as source
            from unnest(subjects) with ordinality as subject_row, jsonb_array_elements(subject_row.calls) as call,
                jsonb_array_elements_text(call -> 'names') as action,
                jsonb_each(call -> 'sources') as path_sources (path, path_entries),
                jsonb_array_elements(path_entries) as entry
            where length(path) between 1 and 200 and path !~ '^\$\.|\[' and length(action) <= 200
        )
        select jsonb_build_object('argument_sources', jsonb_agg(rule_spec)) from (
            select jsonb_build_object(
                'action', action, 'argument', path, 'allowed_sources', jsonb_agg(distinct source order by source)
            ) as rule_spec
            from entries group by action, path
            having count(distinct run_index) >= min_runs and bool_and(source is not null)
                and bool_or(has_side_effect) and bool_or(is_identifier)
                and count(distinct source) filter (where source <> 'input') <= max_tools
            order by action, path limit 500
        ) as suggested_rules
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.sum_priced_calls (
  model_usage jsonb
)
  RETURNS double precision
  LANGUAGE sql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
    select sum(cost_usd) from jsonb_to_recordset(model_usage) as (calls bigint, unpriced_calls bigint, cost_usd float8)
    where calls > unpriced_calls;
$function$;

CREATE OR REPLACE FUNCTION aether.sum_usage_for_check (
  p_workflow     bigint,
  rules          aether.rule[],
  subject_row    aether.subject,
  charges        aether.limit_charge[],
  reported_usage jsonb
)
  RETURNS aether.limit_charge[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    period_end constant timestamptz := subject_row.started_at + interval '1 microsecond';
    charge aether.limit_charge;
    rule_row aether.rule;
    paused_run_id text;
    total numeric;
    prior_charges aether.limit_charge[] := '{}'::aether.limit_charge[];
begin
    for charge in select distinct on (rule_index) * from unnest(charges) where scope_id is not null loop
        rule_row := rules[charge.rule_index];
        if rule_row.spec ->> 'per' = 'run' then
            total := (aether.get_run_usage(p_workflow, charge.scope_id, rule_row, reported_usage)).total;
            foreach paused_run_id in array coalesce(subject_row.resumed, '{}') loop
                total := total + (aether.get_run_usage(p_workflow, paused_run_id, rule_row, null)).total;
            end loop;
        else
            total := aether.sum_scope_usage(
                p_workflow, rule_row, charge.scope_id,
                period_end - make_interval(secs => (rule_row.spec -> 'period_seconds')::integer), period_end
            );
        end if;
        prior_charges := prior_charges || (
            null, charge.rule_index, null, null, charge.scope_id, charge.called_at, total, true
        )::aether.limit_charge;
    end loop;
    return prior_charges;
end $function$;

CREATE OR REPLACE FUNCTION aether.sum_workflow_range (
  p_workflow bigint,
  args       jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select to_jsonb(totals) from (
            select
                coalesce(sum(runs), 0) as runs, sum(successes)::float8 / nullif(sum(runs), 0) as success_rate,
                coalesce(sum(flagged), 0) as flagged_runs, coalesce(sum(warned + blocked), 0) as violating_runs,
                coalesce(sum(stopped), 0) as stopped_runs,
                sum(latency_ms) / nullif(sum(runs_with_latency), 0) as mean_latency_ms,
                case when sum(priced_runs) > 0 then sum(cost_usd) end as cost_usd,
                coalesce(sum(priced_runs), 0) as priced_runs
            from aether.list_range_rollups(
                p_workflow, aether.get_range_start(args), aether.get_range_end(args), 'day', 'UTC'
            )
        ) as totals
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.summarize_trials (
  p_workflow       bigint,
  trials           aether.compared_trial[],
  options          jsonb,
  required_metrics text[]
)
  RETURNS SETOF aether.metric_summary
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  SET enable_nestloop TO 'off'
  AS $function$
    with thresholds (min_indicator_count, max_indicator_rows, min_coverage_ratio, min_coverage_z, min_sample_size)
        as not materialized (values (5, 200, 0.9, 2, 10)),
    clustered as materialized (
        select (trial).*, cluster_id, is_paired,
            1::float8 / count(*) over (partition by (trial).is_b, cluster_id) as weight
        from aether.assign_clusters(trials)
    ),
    totals as materialized (
        select count(*) filter (where not is_b and is_success) as successes_a,
            count(*) filter (where is_b and is_success) as successes_b, bool_or(is_paired) as is_paired
        from clustered
    ),
    score_values as materialized (
        select is_b, cluster_id, is_success, key as name, jsonb_typeof(value) = 'null' as is_error,
            case jsonb_typeof(value)
                when 'number' then value::float8 when 'boolean' then value::boolean::integer
            end as number,
            case when jsonb_typeof(value) = 'string' then value #>> '{}' end as label
        from clustered, jsonb_each(scores)
    ),
    label_directions as materialized (
        select name, label, aether.get_label_direction(p_workflow, name, label) as label_direction
        from (select distinct name, label from score_values where label is not null) as labels
    ),
    -- The scores that have a numeric value. A label has one if some label of its score is good or bad.
    numeric_scores as materialized (
        select name, bool_and(number in (0, 1)) is not false as is_binary, case
            when options -> 'lower_is_better' ? name then -1
            else coalesce(nullif(aether.get_score_direction(p_workflow, name), 0), max(abs(label_direction)), 0)
        end as direction
        from score_values left join label_directions using (name, label)
        group by name having count(number) > 0 or bool_or(label_direction <> 0) or bool_and(is_error)
            or bool_or(is_error) and 'score: ' || name = any(required_metrics)
    ),
    samples (is_b, cluster_id, "group", metric, direction, x) as (
        select is_b, cluster_id, 'outcome', outcome_metric.* from clustered, lateral (
            values
            ('success_rate', 1, is_success::integer::float8), ('steps', -1, step_count),
            ('latency_ms', -1, latency_ms), ('tokens', -1, tokens), ('cost_usd', -1, cost_usd)
        ) as outcome_metric
        union all
        -- A label that is neither good nor bad is half-way between them.
        select is_b, cluster_id, 'outcome', 'score: ' || name, direction,
            coalesce(number, (1 + direction * label_direction) / 2.0)
        from score_values inner join numeric_scores using (name) left join label_directions using (name, label)
        union all
        select is_b, cluster_id, 'outcome', 'score: ' || name, direction, (1 - direction) / 2
        from clustered, numeric_scores
        where options @> '{"is_experiment": true}' and not is_success and is_binary and direction <> 0
            and not coalesce(scores ? name, false)
        union all
        select is_b, cluster_id, 'behaviour', key, 0, value::float8 from clustered, jsonb_each(measures)
        where strpos(key, E'\t') = 0
    ),
    cluster_means as materialized (
        select "group", metric, direction, bool_and(x in (0, 1)) as is_binary,
            avg(x) filter (where not is_b) as a, avg(x) filter (where is_b) as b,
            count(*) filter (where not is_b) as runs_a, count(*) filter (where is_b) as runs_b
        -- Rounded, because squaring a very small number raises an underflow error.
        from (select is_b, cluster_id, "group", metric, direction, round(x * 1e15) / 1e15 as x from samples) as rounded
        where x is not null group by "group", metric, direction, cluster_id
    ),
    -- A sparse score, such as people's feedback, stays unpaired if few cases have it in both variants.
    metric_pairing as (
        select "group", metric, avg(b) as overall_mean_b,
            (select is_paired from totals) and 2 * count(a + b) >= greatest(least(count(a), count(b)), 1) as is_paired
        from cluster_means group by "group", metric
    ),
    numeric_summaries as (
        select "group", metric, direction,
            bool_and(is_binary) and (metric = 'success_rate' or metric ^@ 'score: ') as is_share,
            sum(runs_a)::bigint as runs_a, sum(runs_b)::bigint as runs_b, count(a) as n_a, count(b) as n_b,
            avg(a) as mean_a, avg(b) as mean_b, var_samp(a) as variance_a, var_samp(b) as variance_b,
            case when is_paired then coalesce(covar_samp(a, b), 0) end as covariance, overall_mean_b
        from cluster_means inner join metric_pairing using ("group", metric)
        where not is_paired or a + b is not null group by "group", metric, direction, is_paired, overall_mean_b
    ),
    score_counts as (
        select 'score: ' || name as metric,
            count(*) filter (where not is_b and not is_error) as scored_a,
            count(*) filter (where is_b and not is_error) as scored_b,
            count(*) filter (where not is_b and is_success and not is_error)::float8 as covered_a,
            count(*) filter (where is_b and is_success and not is_error)::float8 as covered_b,
            greatest(avg(is_error::integer) filter (where is_b), avg(is_error::integer) filter (where not is_b))
                as error_share
        from score_values inner join numeric_scores using (name) group by name
    ),
    -- A score is missing if its scorer often failed, if only a has enough of it for a test, or if significantly fewer
    -- of b's successful runs have it. The scores that remain may be those of the easy cases.
    missing_scores (metric) as materialized (
        select metric from score_counts, totals, thresholds,
            cast(covered_a / nullif(successes_a, 0) as float8) as coverage_a,
            cast(covered_b / nullif(successes_b, 0) as float8) as coverage_b,
            cast((covered_a + covered_b) / nullif(successes_a + successes_b, 0) as float8) as pooled
        where error_share > 1 - min_coverage_ratio
            or scored_a >= min_sample_size and scored_b < min_sample_size and coverage_b < coverage_a
            or coverage_b = 0 and coverage_a = 1
            or coverage_b < min_coverage_ratio * coverage_a and coverage_a - coverage_b > min_coverage_z
                * sqrt(pooled * (1 - pooled) * (1.0 / nullif(successes_a, 0) + 1.0 / nullif(successes_b, 0)))
    ),
    -- Binary indicators: a fact in the population of all runs, or a label in that of the runs with that score.
    label_weights as materialized (
        select is_b, cluster_id, name, label, 1::float8 / count(*) over (partition by is_b, cluster_id, name) as weight
        from score_values where not is_error
    ),
    indicator_sums as (
        select indicator, population, count(*) as cluster_count, sum(a) as sum_a, sum(b) as sum_b,
            sum(a * a) as squares_a, sum(b * b) as squares_b, sum(a * b) as products
        from (
            select indicator, population, coalesce(sum(weight) filter (where not is_b), 0) as a,
                coalesce(sum(weight) filter (where is_b), 0) as b
            from (
                select fact collate "C", '', is_b, cluster_id, weight from clustered, unnest(facts) as fact
                where split_part(fact, E'\t', 1)
                    in ('tool', 'action', 'function', 'decision', 'tool_failure', 'tool_transition')
                union all
                select format('score: %s = %s', name, label), name, is_b, cluster_id, weight
                from label_weights where label is not null
            ) as occurrences (indicator, population, is_b, cluster_id, weight)
            group by indicator, population, cluster_id
        ) as cluster_shares
        group by indicator, population
    ),
    population_sizes as (
        select population, count(*) filter (where not is_b) as runs_a, count(*) filter (where is_b) as runs_b,
            count(distinct cluster_id) filter (where not is_b) as n_a,
            count(distinct cluster_id) filter (where is_b) as n_b,
            (select is_paired from totals) and 2 * count(distinct cluster_id) = count(distinct (is_b, cluster_id))
                as is_paired
        from (select '', is_b, cluster_id from clustered union all select name, is_b, cluster_id from label_weights)
            as members (population, is_b, cluster_id)
        group by population
    ),
    -- One call is often recorded as an action, a function and a tool. Only the tool's row is kept.
    indicators as (
        select distinct on (substring(metric from ': (.*)'), sum_a, sum_b) indicator_sums.*, metric
        from indicator_sums, thresholds, cast(case when population <> '' then indicator else replace(
            regexp_replace(indicator, E'\t+', ': '), E'\t',
            case when indicator ^@ 'decision' then ' = ' else ' → ' end
        ) end as text) as metric
        where sum_a + sum_b >= min_indicator_count
        order by substring(metric from ': (.*)'), sum_a, sum_b, metric desc
    )
    select numeric_summaries.*, metric in (select metric from missing_scores) from numeric_summaries
    union all
    select 'outcome', metric, 1, false, 0, 0, 0, 0, null, null, null, null, null, null, true
    from (
        select unnest(required_metrics) union select metric from missing_scores
        except select metric from numeric_summaries
    ) as absent (metric)
    union all (
        select 'behaviour', metric, 0, true, runs_a, runs_b, n_a, n_b, sum_a / nullif(n_a, 0), sum_b / nullif(n_b, 0),
            case when n_a > 1 then (squares_a - sum_a ^ 2 / n_a) / (n_a - 1) end,
            case when n_b > 1 then (squares_b - sum_b ^ 2 / n_b) / (n_b - 1) end,
            case when is_paired and n_a > 1 then (products - sum_a * sum_b / n_a) / (n_a - 1) end, null, false
        from indicators inner join population_sizes using (population)
        where sum_a + sum_b < n_a + n_b - 1e-6
        order by sum_a + sum_b desc, metric limit (select max_indicator_rows from thresholds)
    );
$function$;

CREATE OR REPLACE FUNCTION aether.supersede_attempt (
  p_workflow      bigint,
  p_run_id        text,
  new_id          text,
  next_started_at timestamp with time zone
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.runs set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.run_texts set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.assessments set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.assessment_queue set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.alert_runs set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.feedback set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    -- An evaluator's score belongs to the attempt that it read, however late it was given.
    with moved_evaluations as (
        update aether.evaluations set run_id = new_id where workflow = p_workflow and run_id = p_run_id
        returning evaluator, state
    )
    update aether.scores set run_id = new_id
    where workflow = p_workflow and run_id = p_run_id and (scored_at < next_started_at or name in (
        select e.name collate "default" from aether.evaluators as e
        inner join moved_evaluations on e.id = evaluator where state = 'scored'
    ));
$function$;

CREATE OR REPLACE FUNCTION aether.update_latest_shift_report (
  baseline_row        aether.baselines,
  history_since_onset aether.feature_history,
  threshold           double precision
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_combined_runs constant integer := 480;
    v_alert_id bigint;
    is_abrupt boolean;
    history aether.feature_history;
    report aether.shift_report;
begin
    select id, compared_with = 'preceding' into v_alert_id, is_abrupt
    from aether.shift_detector_state as detector inner join aether.alerts as alert_row using (workflow, baseline)
    where workflow = baseline_row.workflow and baseline = baseline_row.id and id = latest_alert;
    if found then
        select (previous_history).* into history from aether.shift_detector_state
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
        history := aether.concat_histories(history, history_since_onset, max_combined_runs);
        report := aether.build_shift_report(
            baseline_row, history, aether.get_history_length(history_since_onset), threshold, is_abrupt
        );
        if report.window_size is not null and aether.is_degradation_alert(baseline_row.workflow, v_alert_id) then
            perform aether.add_alert_changes(v_alert_id, report.changes);
        elsif report.window_size is not null then
            perform aether.store_shift_report(baseline_row, v_alert_id, history, report);
        end if;
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.update_minute_rollups (
  p_workflow bigint,
  run_ids    text[],
  sign       integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    cutoff constant timestamptz := aether.get_minute_rollup_cutoff();
    v_counted_since constant timestamptz := coalesce(
        (select counted_since from aether.rollup_backfills where workflow = p_workflow), '-infinity'
    );
    emptied_minutes timestamptz[];
begin
    with batch as materialized (
        select run.*, date_bin('1 minute', ended_at, 'epoch') as minute,
            hashtextextended(row(environment, version, models)::text, 0) as series
        from aether.list_monitored_runs(p_workflow, run_ids) as run
        where ended_at >= cutoff and started_at >= v_counted_since
    ),
    -- One union and one grouping, because joins of these CTEs would be planned as nested loops.
    entries as (
        select minute, series, 'run' as kind, null as name, null::integer as bound, sign * count(*) as amount,
            sign * count(*) filter (where is_failed) as error_count, environment, version, to_jsonb(models) as models
        from batch group by minute, series, environment, version, batch.models
        union all
        select minute, series, 'tool', name, null, sign * sum(calls), sign * sum(errors), null, null, null
        from batch, jsonb_to_recordset(tool_results) as (name text, calls integer, errors integer)
        group by minute, series, name
        union all
        select minute, series, 'cost', model, null, sign * sum(round(cost_usd, 12)), null, null, null, null
        from batch, jsonb_to_recordset(model_usage) as (model text, cost_usd numeric)
        group by minute, series, model
        union all
        select minute, series, 'latency', null, bound,
            sign * sum(count(*)) over (partition by minute, series order by bound), null, null, null, null
        from batch, aether.round_latency_up(latency_ms) as bound
        where bound is not null group by minute, series, bound
    ),
    upserted as (
        insert into aether.minute_rollups as total
        select
            p_workflow, minute, series,
            sum(amount) filter (where kind = 'run'), sum(error_count) filter (where kind = 'run'),
            coalesce(sum(amount) filter (where kind = 'tool'), 0),
            coalesce(sum(error_count) filter (where kind = 'tool'), 0),
            min(environment), min(version), aether.to_text_array(jsonb_agg(models) filter (where kind = 'run') -> 0),
            coalesce(jsonb_object_agg(name, trim_scale(amount)) filter (where kind = 'cost'), '{}'),
            coalesce(jsonb_object_agg(name, amount) filter (where kind = 'tool'), '{}'),
            coalesce(jsonb_object_agg(name, error_count) filter (where kind = 'tool' and error_count <> 0), '{}'),
            row(
                array_agg(bound order by bound) filter (where kind = 'latency'),
                array_agg(amount::integer order by bound) filter (where kind = 'latency')
            )::aether.latency_histogram
        from entries group by minute, series
        on conflict (workflow, minute, series) do update set
            runs = total.runs + excluded.runs,
            failures = total.failures + excluded.failures,
            tool_calls = total.tool_calls + excluded.tool_calls,
            tool_errors = total.tool_errors + excluded.tool_errors,
            cost_by_model = aether.add_totals(total.cost_by_model, excluded.cost_by_model),
            calls_by_tool = aether.add_totals(total.calls_by_tool, excluded.calls_by_tool),
            errors_by_tool = aether.add_totals(total.errors_by_tool, excluded.errors_by_tool),
            latencies = aether.add_histograms(total.latencies, excluded.latencies)
        returning minute, runs
    )
    select array_agg(minute) into emptied_minutes from upserted where runs <= 0;
    if emptied_minutes is not null then
        delete from aether.minute_rollups where workflow = p_workflow and minute = any(emptied_minutes) and runs <= 0;
    end if;

    -- A score may arrive before its run, and late spans may change a run's models.
    insert into aether.stale_scores (workflow, run_id)
    select p_workflow, id from unnest(run_ids) as id
    where sign = 1 and coalesce(
        (select true from aether.scores where workflow = p_workflow and run_id = id limit 1),
        (select true from aether.feedback where workflow = p_workflow and run_id = id limit 1)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.update_rollups (
  p_workflow bigint,
  run_ids    text[],
  sign       integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    with batch as materialized (
        select assessed_run.* from unnest(run_ids) as requested (id), lateral (
            select
                r.started_at, r.environment, r.status, r.simulated, r.step_count, r.latency_ms, r.cost_usd, r.user_id,
                r.input_tokens + r.output_tokens as tokens, r.model_usage, a.severity, a.guardrail_verdict,
                a.guardrail_stopped
            from aether.runs as r inner join aether.assessments as a using (workflow, run_id)
            where workflow = p_workflow and run_id = requested.id and a.position is not null
            offset 0
        ) as assessed_run
    ),
    upserted_rollups as (
        insert into aether.rollups as total
        select
            p_workflow, grain, date_trunc(grain, started_at, 'UTC'), environment,
            sign * count(*),
            sign * count(*) filter (where status = 'success'),
            sign * count(*) filter (where status = 'failed'),
            sign * count(*) filter (where severity in ('medium', 'high', 'critical')),
            sign * count(*) filter (where guardrail_verdict = 'warn'),
            sign * count(*) filter (where guardrail_verdict = 'block'),
            sign * count(*) filter (where simulated),
            sign * sum(step_count),
            sign * count(latency_ms), sign * coalesce(sum(latency_ms), 0),
            sign * count(tokens), sign * coalesce(sum(tokens), 0),
            sign * count(cost_usd), sign * coalesce(sum(cost_usd), 0),
            sign * count(*) filter (where guardrail_stopped and guardrail_verdict <> 'pass')
        from batch, unnest(array['hour', 'day']) as grain
        group by 2, 3, 4
        on conflict (workflow, grain, period, environment) do update set
            runs = total.runs + excluded.runs,
            successes = total.successes + excluded.successes,
            failures = total.failures + excluded.failures,
            flagged = total.flagged + excluded.flagged,
            warned = total.warned + excluded.warned,
            stopped = total.stopped + excluded.stopped,
            blocked = total.blocked + excluded.blocked,
            simulated = total.simulated + excluded.simulated,
            steps = total.steps + excluded.steps,
            runs_with_latency = total.runs_with_latency + excluded.runs_with_latency,
            latency_ms = total.latency_ms + excluded.latency_ms,
            runs_with_tokens = total.runs_with_tokens + excluded.runs_with_tokens,
            tokens = total.tokens + excluded.tokens,
            priced_runs = total.priced_runs + excluded.priced_runs,
            cost_usd = total.cost_usd + excluded.cost_usd
    )
    insert into aether.daily_usage as total
    select
        p_workflow, (started_at at time zone 'UTC')::date, environment, model_totals.model, coalesce(user_id, ''),
        sign * sum(model_totals.calls), sign * sum(model_totals.unpriced_calls), sign * sum(model_totals.input_tokens),
        sign * sum(model_totals.output_tokens), sign * sum(model_totals.cached_input_tokens),
        sign * sum(model_totals.cost_usd)
    from batch, jsonb_to_recordset(model_usage) as model_totals (
        model text, calls bigint, unpriced_calls bigint, input_tokens bigint, output_tokens bigint,
        cached_input_tokens bigint, cost_usd float8
    )
    group by 2, 3, 4, 5
    on conflict (workflow, day, environment, model, user_id) do update set
        calls = total.calls + excluded.calls,
        unpriced_calls = total.unpriced_calls + excluded.unpriced_calls,
        input_tokens = total.input_tokens + excluded.input_tokens,
        output_tokens = total.output_tokens + excluded.output_tokens,
        cached_input_tokens = total.cached_input_tokens + excluded.cached_input_tokens,
        cost_usd = total.cost_usd + excluded.cost_usd;
    perform aether.update_minute_rollups(p_workflow, run_ids, sign);
end $function$;

CREATE OR REPLACE FUNCTION aether.update_score_rollups()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    sign constant integer := case tg_op when 'INSERT' then 1 else -1 end;
begin
    insert into aether.score_rollups as existing
    select
        workflow, minute, hashtextextended(row(label, environment, version, models)::text, 0), sign * count(*), name,
        sign * sum(aether.clamp_score(value)), label, environment, version, models
    from changed_scores group by workflow, name, minute, label, environment, version, models
    on conflict (workflow, name, minute, series) do update
    set score_count = existing.score_count + excluded.score_count, total = existing.total + excluded.total;
    if sign = -1 then
        delete from aether.score_rollups as total
        using (select distinct workflow, name, minute from changed_scores) as changed
        where (total.workflow, total.name, total.minute) = (changed.workflow, changed.name, changed.minute)
            and total.score_count <= 0;
    end if;
    return null;
end $function$;

CREATE OR REPLACE FUNCTION aether.verify_text_candidates (
  p_workflow       bigint,
  criteria         aether.run_filter,
  listed_ids       text[],
  candidate_query  text,
  filter_predicate text,
  phrase_predicate text,
  max_results      integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET enable_sort TO 'off'
  SET jit TO 'off'
  AS $function$
declare
    run_ids text[];
begin
    execute format(
        'select array(select run_id from (%s offset 0) as candidate where case when %s then %s end limit $4)',
        candidate_query, filter_predicate, phrase_predicate
    )
    into run_ids using p_workflow, criteria, listed_ids, max_results;
    return run_ids;
end $function$;

CREATE OR REPLACE FUNCTION public.aether_compare (
  tenant_id       text,
  workflow_id     text,
  by              text,
  a               text,
  b               text,
  environment     text             DEFAULT NULL::text,
  confidence      double precision DEFAULT 0.95,
  tolerance       double precision DEFAULT 0.02,
  lower_is_better text[]           DEFAULT '{}'::text[],
  max_runs        integer          DEFAULT 2000,
  allowance       double precision DEFAULT 0.2,
  min_score       text[]           DEFAULT '{}'::text[],
  gate_on         text[]           DEFAULT '{}'::text[],
  ignore          text[]           DEFAULT '{}'::text[],
  strict          boolean          DEFAULT false
)
  RETURNS TABLE (
    "group"               text,
    metric                text,
    unit                  text,
    runs_a                bigint,
    runs_b                bigint,
    value_a               double precision,
    value_b               double precision,
    difference            double precision,
    low                   double precision,
    high                  double precision,
    p_value               double precision,
    verdict               text,
    gate                  text,
    paired_cases          bigint,
    detectable_difference double precision,
    threshold             double precision
  )
  LANGUAGE sql
  STABLE
  SECURITY DEFINER
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET jit TO 'off'
  SET work_mem TO '32MB'
  SET extra_float_digits TO '1'
  AS $function$
    select * from aether.compare_variants(jsonb_build_object(
        'tenant_id', tenant_id, 'workflow_id', workflow_id, 'by', by, 'a', a, 'b', b, 'environment', environment,
        'confidence', confidence, 'tolerance', tolerance, 'lower_is_better', lower_is_better, 'max_runs', max_runs,
        'allowance', allowance, 'min_score', min_score, 'gate_on', gate_on, 'ignore', ignore, 'strict', strict
    ));
$function$;

CREATE OR REPLACE FUNCTION public.aether_search (
  tenant_id   text,
  workflow_id text,
  query       text,
  since       timestamp with time zone DEFAULT NULL::timestamp WITH time zone,
  until       timestamp with time zone DEFAULT NULL::timestamp WITH time zone,
  max_runs    integer                  DEFAULT 50
)
  RETURNS TABLE (
    run_id         text,
    attempt_id     text,
    started_at     timestamp with time zone,
    input_preview  text,
    output_preview text
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
BEGIN ATOMIC
 SELECT matched.run_id,
     matched.attempt_id,
     matched.started_at,
     matched.input_preview,
     matched.output_preview
    FROM aether.search_workflow(( SELECT w.id
            FROM aether.workflows w
           WHERE ((w.tenant_id = aether_search.tenant_id) AND (w.workflow_id = aether_search.workflow_id))),
             aether_search.query, aether_search.since, aether_search.until, aether_search.max_runs) matched(run_id, attempt_id, started_at, input_preview, output_preview);
END;

ALTER TABLE "aether"."alert_actions"
  ADD CONSTRAINT "alert_actions_workflow_alert_fkey" FOREIGN KEY (workflow, alert) REFERENCES aether.alerts(workflow, id) ON DELETE CASCADE;

ALTER TABLE "aether"."alert_recipients"
  ADD CONSTRAINT "alert_recipients_webhook_fkey" FOREIGN KEY (webhook) REFERENCES aether.webhooks(id) ON DELETE CASCADE;

ALTER TABLE "aether"."alert_snapshots"
  ADD CONSTRAINT "alert_snapshots_workflow_alert_fkey" FOREIGN KEY (workflow, alert) REFERENCES aether.alerts(workflow, id) ON DELETE CASCADE;

ALTER TABLE "aether"."alert_test_snapshots"
  ADD CONSTRAINT "alert_test_snapshots_workflow_alert_fkey" FOREIGN KEY (workflow, alert) REFERENCES aether.alert_snapshots(workflow, alert) ON DELETE CASCADE;

ALTER TABLE "aether"."alerts"
  ADD CONSTRAINT "alerts_compared_with_check" CHECK ((compared_with = ANY (ARRAY['preceding'::text, 'reference'::text, 'pinned'::text, 'concurrent'::text])));

ALTER TABLE "aether"."alerts"
  ADD CONSTRAINT "alerts_type_check" CHECK ((type = ANY (ARRAY['shift'::text, 'run'::text, 'silence'::text, 'monitor'::text])));

ALTER TABLE "aether"."dataset_cases"
  ADD CONSTRAINT "dataset_cases_workflow_version_fkey" FOREIGN KEY (workflow, VERSION) REFERENCES aether.case_versions(workflow, id) ON DELETE CASCADE;

ALTER TABLE "aether"."dataset_cases"
  ADD CONSTRAINT "dataset_cases_workflow_dataset_fkey" FOREIGN KEY (workflow, dataset) REFERENCES aether.datasets(workflow, id) ON DELETE CASCADE;

ALTER TABLE "aether"."experiment_cases"
  ADD CONSTRAINT "experiment_cases_workflow_version_fkey" FOREIGN KEY (workflow, VERSION) REFERENCES aether.case_versions(workflow, id) ON DELETE CASCADE;

ALTER TABLE "aether"."experiment_results"
  ADD CONSTRAINT "experiment_results_workflow_experiment_case_id_fkey" FOREIGN KEY (workflow, experiment, case_id) REFERENCES aether.experiment_cases(workflow, experiment, case_id)
    ON DELETE CASCADE;

ALTER TABLE "aether"."experiment_scores"
  ADD CONSTRAINT "experiment_scores_workflow_experiment_case_id_is_recorded__fkey" FOREIGN KEY (workflow, experiment, case_id, is_recorded, trial)
    REFERENCES aether.experiment_results(workflow, experiment, case_id, is_recorded, trial) ON DELETE CASCADE;

ALTER TABLE "aether"."experiment_cases"
  ADD CONSTRAINT "experiment_cases_workflow_experiment_fkey" FOREIGN KEY (workflow, experiment) REFERENCES aether.experiments(workflow, id) ON DELETE CASCADE;

ALTER TABLE "aether"."fact_embeddings"
  ADD CONSTRAINT "fact_embeddings_workflow_baseline_group_key_key_fkey" FOREIGN KEY (workflow, baseline, group_key, key) REFERENCES aether.facts(workflow, baseline, group_key, key)
    ON DELETE CASCADE;

ALTER TABLE "aether"."incidents"
  ADD CONSTRAINT "incidents_pkey" PRIMARY KEY (workflow, id) INCLUDE (created_at);

ALTER TABLE "aether"."trace_values"
  ADD CONSTRAINT "trace_values_workflow_run_id_fkey" FOREIGN KEY (workflow, run_id) REFERENCES aether.traces(workflow, run_id) ON DELETE CASCADE;

ALTER TABLE "aether"."webhooks"
  ADD CONSTRAINT "webhooks_format_check" CHECK ((format = ANY (ARRAY['json'::text, 'slack'::text, 'pagerduty'::text])));

CREATE OR REPLACE VIEW "aether"."assessed_runs" WITH (security_invoker=true) AS  SELECT r.workflow,
    r.started_at,
    r.environment,
    r.status,
    r.simulated,
    r.step_count,
    r.latency_ms,
    r.cost_usd,
    r.user_id,
    r.model_usage,
    a.severity,
    a.guardrail_verdict,
    a.guardrail_stopped,
    (r.input_tokens + r.output_tokens) AS tokens
   FROM (aether.runs r
     CROSS JOIN LATERAL ( SELECT assessment.workflow,
            assessment.baseline,
            assessment."position",
            assessment.started_at,
            assessment.assessed_at,
            assessment.risk_score,
            assessment.baseline_run_count,
            assessment.lag,
            assessment.run_id,
            assessment.severity,
            assessment.signal_kinds,
            assessment.guardrail_verdict,
            assessment.signals,
            assessment.explanations,
            assessment.guardrail_result,
            assessment.error,
            assessment.guardrail_stopped
           FROM aether.assessments assessment
          WHERE ((assessment.workflow = r.workflow) AND (assessment.run_id = r.run_id))
         OFFSET 0) a)
  WHERE (a."position" IS NOT NULL);

CREATE OR REPLACE VIEW "aether"."run_contents" WITH (security_invoker=true) AS  SELECT r.workflow,
    r.run_id,
    r.environment,
    r.started_at,
    r.step_costs,
    content.body,
    content.marker,
    content.shared_values,
        CASE
            WHEN (content.marker IS NULL) THEN content.body
            ELSE (( SELECT ( SELECT array_to_string(ARRAY( SELECT
                                    CASE
WHEN (parts.part_number = 1) THEN parts.part
ELSE (
CASE
 WHEN (parts.kind = ANY (ARRAY['v'::text, 't'::text])) THEN ( SELECT
   CASE parts.kind
    WHEN 'v'::text THEN joined.joined
    ELSE replace(joined.joined, (('"'::text || parts.separator) || '"'::text), ''::text)
   END AS replace
    FROM array_to_string(ARRAY( SELECT array_to_string(arguments.shared_values[((split_part(bounds.bounds, '-'::text, 1))::integer + 1):((split_part(bounds.bounds, '-'::text, '-1'::integer))::integer + 1)], parts.separator) AS array_to_string
      FROM string_to_table(parts.target, ','::text) bounds(bounds)), parts.separator) joined(joined))
 ELSE ( SELECT
   CASE parts.kind
    WHEN 'p'::text THEN (member.member)::text
    ELSE (member.member #>> '{}'::text[])
   END AS "case"
    FROM string_to_array(parts.target, '/'::text) path(path),
     LATERAL json_extract_path((arguments.shared_values[((path.path[1])::integer + 1)])::json, VARIADIC path.path[2:]) member(member))
END || substr(parts.part, (length(parts.target) + 3)))
                                    END AS "case"
                               FROM ( SELECT split.part,
                                        split.part_number,
                                        "left"(split.part, 1) AS kind,
                                        substr(split_part(split.part, '"'::text, 1), 2) AS target,
 CASE
  WHEN starts_with(split.part, 't'::text) THEN chr(30)
  ELSE ','::text
 END AS separator
                                       FROM string_to_table(arguments.fragment, ('"'::text || arguments.marker)) WITH ORDINALITY split(part, part_number)) parts
                              ORDER BY parts.part_number), ''::text) AS array_to_string) AS array_to_string
               FROM ( SELECT (content.body)::text AS body,
                        content.marker,
                        content.shared_values) arguments(fragment, marker, shared_values)))::json
        END AS expanded_body
   FROM aether.runs r,
    LATERAL ( SELECT r.body,
            r.marker,
                CASE
                    WHEN (r.marker IS NOT NULL) THEN ARRAY( SELECT unnest(slices.slice) AS unnest
                       FROM ( SELECT block.texts[r.slice_starts[slice_number.slice_number]:r.slice_ends[slice_number.slice_number]] AS slice
                               FROM ( SELECT DISTINCT unnest(r.block_ids) AS unnest) used(block_id),
                                LATERAL ( SELECT b.texts[1:] AS texts
                                       FROM aether.message_blocks b
                                      WHERE ((b.workflow = r.workflow) AND (b.id = used.block_id))
                                     OFFSET 0) block,
                                LATERAL unnest(array_positions(r.block_ids, used.block_id)) slice_number(slice_number)
                              ORDER BY slice_number.slice_number) slices)
                    ELSE NULL::text[]
                END AS shared_values
         OFFSET 0) content;

CREATE OR REPLACE VIEW "aether"."run_steps" WITH (security_invoker=true) AS  SELECT run.workflow,
    run.run_id,
    run.environment,
    run.started_at,
    run.step_costs,
    fields."position",
    split.steps[fields."position"] AS step,
        CASE
            WHEN (run.marker IS NULL) THEN split.steps[fields."position"]
            ELSE (( SELECT ( SELECT array_to_string(ARRAY( SELECT
                                    CASE
WHEN (parts.part_number = 1) THEN parts.part
ELSE (
CASE
 WHEN (parts.kind = ANY (ARRAY['v'::text, 't'::text])) THEN ( SELECT
   CASE parts.kind
    WHEN 'v'::text THEN joined.joined
    ELSE replace(joined.joined, (('"'::text || parts.separator) || '"'::text), ''::text)
   END AS replace
    FROM array_to_string(ARRAY( SELECT array_to_string(arguments.shared_values[((split_part(bounds.bounds, '-'::text, 1))::integer + 1):((split_part(bounds.bounds, '-'::text, '-1'::integer))::integer + 1)], parts.separator) AS array_to_string
      FROM string_to_table(parts.target, ','::text) bounds(bounds)), parts.separator) joined(joined))
 ELSE ( SELECT
   CASE parts.kind
    WHEN 'p'::text THEN (member.member)::text
    ELSE (member.member #>> '{}'::text[])
   END AS "case"
    FROM string_to_array(parts.target, '/'::text) path(path),
     LATERAL json_extract_path((arguments.shared_values[((path.path[1])::integer + 1)])::json, VARIADIC path.path[2:]) member(member))
END || substr(parts.part, (length(parts.target) + 3)))
                                    END AS "case"
                               FROM ( SELECT split_1.part,
                                        split_1.part_number,
                                        "left"(split_1.part, 1) AS kind,
                                        substr(split_part(split_1.part, '"'::text, 1), 2) AS target,
 CASE
  WHEN starts_with(split_1.part, 't'::text) THEN chr(30)
  ELSE ','::text
 END AS separator
                                       FROM string_to_table(arguments.fragment, ('"'::text || arguments.marker)) WITH ORDINALITY split_1(part, part_number)) parts
                              ORDER BY parts.part_number), ''::text) AS array_to_string) AS array_to_string
               FROM ( SELECT (split.steps[fields."position"])::text AS steps,
                        run.marker,
                        run.shared_values) arguments(fragment, marker, shared_values)))::json
        END AS expanded_step,
    fields.step_id,
    fields.parent_step_id,
    fields.name,
    fields.kind,
    fields.status,
    fields.model,
    fields.prompt_name,
    fields.prompt_version,
    fields.tool_name,
    fields.decision_name,
    fields.decision_value,
    fields.selected_action,
    fields.started_at AS step_started_at,
    fields.finished_at,
    fields.latency_ms,
    fields.input_tokens,
    fields.output_tokens,
    fields.error,
    fields.measure_status
   FROM aether.run_contents run,
    LATERAL ( SELECT (run.body -> 'steps'::text) AS steps
         OFFSET 0) extracted,
    LATERAL ( SELECT ARRAY( SELECT json_array_elements(extracted.steps) AS json_array_elements) AS steps
         OFFSET 0) split,
    LATERAL ( SELECT json_to_recordset.step_id,
            json_to_recordset.parent_step_id,
            json_to_recordset.name,
            json_to_recordset.kind,
            json_to_recordset.status,
            json_to_recordset.model,
            json_to_recordset.prompt_name,
            json_to_recordset.prompt_version,
            json_to_recordset.tool_name,
            json_to_recordset.decision_name,
            json_to_recordset.decision_value,
            json_to_recordset.selected_action,
            json_to_recordset.started_at,
            json_to_recordset.finished_at,
            json_to_recordset.latency_ms,
            json_to_recordset.input_tokens,
            json_to_recordset.output_tokens,
            json_to_recordset.error,
            json_to_recordset.measure_status,
            json_to_recordset.ordinality,
            json_to_recordset.ordinality AS "position"
           FROM ROWS FROM(json_to_recordset(extracted.steps) AS (step_id text, parent_step_id text, name text, kind text, status text, model text, prompt_name text, prompt_version text, tool_name text, decision_name text, decision_value text, selected_action text, started_at timestamp with time zone, finished_at timestamp with time zone, latency_ms double precision, input_tokens bigint, output_tokens bigint, error text, measure_status json)) WITH ORDINALITY json_to_recordset(step_id, parent_step_id, name, kind, status, model, prompt_name, prompt_version, tool_name, decision_name, decision_value, selected_action, started_at, finished_at, latency_ms, input_tokens, output_tokens, error, measure_status, ordinality)) fields;

CREATE OR REPLACE VIEW "public"."aether_alerts" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    a.environment,
    a.id,
    a.type,
    a.state,
    a.severity,
    a.summary,
    a.onset_run_id,
    a.onset_at,
    a.detected_run_id,
    a.detected_at,
    a.last_seen_at,
    a.run_count,
    a.signal_kind,
    a.compared_with,
    a.changes,
    a.causes,
    a.imported,
    a.snoozed_until,
    a.changed_by,
    a.note,
    a.created_at,
    a.closed_at,
    ARRAY( SELECT linked_run.run_id
           FROM aether.alert_runs linked_run
          WHERE ((linked_run.workflow = a.workflow) AND (linked_run.alert = a.id) AND linked_run.is_example)
          ORDER BY linked_run."position") AS example_run_ids,
    ARRAY( SELECT linked_run.run_id
           FROM aether.alert_runs linked_run
          WHERE ((linked_run.workflow = a.workflow) AND (linked_run.alert = a.id) AND (NOT linked_run.is_example))
          ORDER BY linked_run."position") AS before_run_ids,
    a.monitor_id,
    to_jsonb(ARRAY( SELECT (to_jsonb(entry.*) - '{workflow,alert,id}'::text[])
           FROM aether.alert_actions entry
          WHERE ((entry.workflow = a.workflow) AND (entry.alert = a.id))
          ORDER BY entry.id)) AS history
   FROM (aether.workflows w
     JOIN aether.alerts a ON ((w.id = a.workflow)));

CREATE OR REPLACE VIEW "public"."aether_approvals" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    a.environment,
    a.run_id,
    a.id,
    a.user_id,
    a.action,
    a.arguments,
    a.policy_version,
        CASE
            WHEN ((a.state = ANY (ARRAY['pending'::text, 'approved'::text])) AND (a.expires_at <= now())) THEN 'expired'::text
            ELSE a.state
        END AS state,
    a.requested_at,
    a.expires_at,
    a.decided_at,
    a.decided_by,
    a.note,
    a.used_at,
    a.reason
   FROM (aether.workflows w
     JOIN aether.approvals a ON ((w.id = a.workflow)));

CREATE OR REPLACE VIEW "public"."aether_dataset_cases" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    d.name AS dataset,
    c.case_id,
    (v.input)::jsonb AS input,
    (v.expected_output)::jsonb AS expected_output,
    (v.turns)::jsonb AS turns,
    (v.metadata)::jsonb AS metadata,
    v.source_run_ids,
    v.source_user_ids
   FROM (((aether.workflows w
     JOIN aether.datasets d ON ((w.id = d.workflow)))
     JOIN aether.dataset_cases c ON (((d.workflow = c.workflow) AND (d.id = c.dataset))))
     JOIN aether.case_versions v ON (((c.workflow = v.workflow) AND (c.version = v.id))));

CREATE OR REPLACE VIEW "public"."aether_experiment_results" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    e.name AS experiment,
    e.dataset,
    e.created_at,
    r.case_id,
    r.is_recorded,
    r.trial,
    r.status,
    (v.input)::jsonb AS input,
    (v.expected_output)::jsonb AS expected_output,
    (r.output)::jsonb AS output,
    r.error,
    r.step_count,
    r.latency_ms,
    r.input_tokens,
    r.output_tokens,
    r.cost_usd
   FROM ((((aether.workflows w
     JOIN aether.experiments e ON ((w.id = e.workflow)))
     JOIN aether.experiment_cases c ON (((e.workflow = c.workflow) AND (e.id = c.experiment))))
     JOIN aether.case_versions v ON (((c.workflow = v.workflow) AND (c.version = v.id))))
     JOIN aether.experiment_results r ON (((c.workflow = r.workflow) AND (c.experiment = r.experiment) AND (c.case_id = r.case_id))));

CREATE OR REPLACE VIEW "public"."aether_experiment_scores" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    e.name AS experiment,
    s.case_id,
    s.is_recorded,
    s.trial,
    s.name,
    s.value,
    s.label,
    s.reason,
    s.error
   FROM ((aether.workflows w
     JOIN aether.experiments e ON ((w.id = e.workflow)))
     JOIN aether.experiment_scores s ON (((e.workflow = s.workflow) AND (e.id = s.experiment))));

CREATE OR REPLACE VIEW "public"."aether_feedback" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    f.run_id,
    f.author,
    f.author_name,
    f.scores,
    f.comment,
    f.scored_at
   FROM (aether.workflows w
     JOIN aether.feedback f ON ((w.id = f.workflow)));

CREATE OR REPLACE VIEW "public"."aether_observations" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    r.environment,
    r.run_id,
    r.agent_name,
    r.workflow_version,
    r.session_id,
    r.user_id,
    r.tags,
    r.status,
    r.started_at,
    r.finished_at,
    r.received_at,
    r.step_count,
    r.latency_ms,
    r.payload_bytes,
    r.input_tokens,
    r.output_tokens,
    r.cost_usd,
    r.incomplete,
    r.simulated,
    (a."position" IS NOT NULL) AS assessed,
    a.risk_score,
    a.severity,
    a.baseline_run_count,
    a.signal_kinds,
    a.signals,
    a.guardrail_verdict,
    a.guardrail_result,
    a.error AS assessment_error,
        CASE
            WHEN (r.marker IS NULL) THEN r.body
            ELSE ( SELECT c.expanded_body
               FROM aether.run_contents c
              WHERE ((c.workflow = r.workflow) AND (c.run_id = r.run_id)))
        END AS run,
    r.workflow AS workflow_key,
    regexp_replace(r.run_id, '~attempt-[0-9]{8}T[0-9]{12}Z$'::text, ''::text) AS original_run_id,
    a.guardrail_stopped
   FROM ((aether.workflows w
     JOIN aether.runs r ON ((w.id = r.workflow)))
     LEFT JOIN aether.assessments a ON (((r.workflow = a.workflow) AND (r.run_id = a.run_id))));

CREATE OR REPLACE VIEW "public"."aether_scores" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    s.run_id,
    s.name,
    s.value,
    s.label,
    s.scored_at,
    s.comment,
    (0)::bigint AS author_count,
    s.workflow AS workflow_key
   FROM (aether.workflows w
     JOIN aether.scores s ON ((w.id = s.workflow)))
  WHERE (NOT (EXISTS ( SELECT
           FROM aether.feedback f
          WHERE ((f.workflow = s.workflow) AND (f.run_id = s.run_id) AND (f.scores ? s.name)))))
UNION ALL
 SELECT votes.tenant_id,
    votes.workflow_id,
    votes.run_id,
    votes.name,
    (avg(votes.value))::double precision AS value,
        CASE
            WHEN (count(votes.value) = 0) THEN (array_agg(votes.label ORDER BY votes.vote_count DESC, votes.scored_at DESC, votes.label))[1]
            ELSE NULL::text
        END AS label,
    max(votes.scored_at) AS scored_at,
    (array_agg(votes.comment ORDER BY votes.scored_at DESC) FILTER (WHERE (votes.comment IS NOT NULL)))[1] AS comment,
    count(*) AS author_count,
    votes.workflow AS workflow_key
   FROM ( SELECT w.tenant_id,
            w.workflow_id,
            f.workflow,
            f.run_id,
            score.key AS name,
            f.scored_at,
            f.comment,
                CASE jsonb_typeof(score.value)
                    WHEN 'number'::text THEN (score.value)::numeric
                    WHEN 'boolean'::text THEN (((score.value)::boolean)::integer)::numeric
                    ELSE NULL::numeric
                END AS value,
            (score.value #>> '{}'::text[]) AS label,
            count(*) OVER (PARTITION BY f.workflow, f.run_id, w.tenant_id, w.workflow_id, score.key, score.value) AS vote_count
           FROM ((aether.workflows w
             JOIN aether.feedback f ON ((w.id = f.workflow)))
             CROSS JOIN LATERAL jsonb_each(f.scores) score(key, value))) votes
  GROUP BY votes.workflow, votes.run_id, votes.tenant_id, votes.workflow_id, votes.name;

CREATE OR REPLACE VIEW "public"."aether_steps" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    s.environment,
    s.run_id,
    s.started_at AS run_started_at,
    s."position",
    s.step_id,
    s.parent_step_id,
    s.name,
    COALESCE(s.kind, 'other'::text) AS kind,
    COALESCE(s.status, 'success'::text) AS status,
    s.model,
    s.prompt_name,
    s.prompt_version,
    s.tool_name,
    s.decision_name,
    s.decision_value,
    s.selected_action,
    s.step_started_at AS started_at,
        CASE
            WHEN (COALESCE((s.measure_status ->> 'latency'::text), ''::text) <> 'unavailable'::text) THEN COALESCE(s.latency_ms, (
            CASE
                WHEN (s.finished_at >= s.step_started_at) THEN ((1000)::numeric * EXTRACT(epoch FROM (s.finished_at - s.step_started_at)))
                ELSE NULL::numeric
            END)::double precision)
            ELSE NULL::double precision
        END AS latency_ms,
        CASE
            WHEN (COALESCE((s.measure_status ->> 'tokens'::text), ''::text) <> 'unavailable'::text) THEN s.input_tokens
            ELSE NULL::bigint
        END AS input_tokens,
        CASE
            WHEN (COALESCE((s.measure_status ->> 'tokens'::text), ''::text) <> 'unavailable'::text) THEN s.output_tokens
            ELSE NULL::bigint
        END AS output_tokens,
    s.step_costs[s."position"] AS cost_usd,
    s.error,
    s.expanded_step AS step
   FROM (aether.workflows w
     JOIN aether.run_steps s ON ((w.id = s.workflow)));

CREATE INDEX alert_recipients_webhook_notified_at_idx ON aether.alert_recipients USING btree (webhook, notified_at);

CREATE INDEX archive_frames_by_object ON aether.archive_frames USING btree (object_id);

CREATE INDEX archive_frames_restored ON aether.archive_frames USING btree (restored_at)
  WHERE (restored_at IS NOT NULL);

CREATE INDEX archive_objects_by_location ON aether.archive_objects USING btree (location);

CREATE INDEX archive_objects_by_workflow ON aether.archive_objects USING btree (workflow_key);

CREATE INDEX case_versions_by_run ON aether.case_versions USING gin (source_run_ids);

CREATE INDEX case_versions_by_user ON aether.case_versions USING gin (source_user_ids);

CREATE INDEX counted_scores_by_minute ON aether.counted_scores USING btree (workflow, name, minute)
  WHERE (name IS NOT NULL);

CREATE INDEX dataset_cases_by_version ON aether.dataset_cases USING btree (VERSION);

CREATE INDEX deliveries_of_alerts ON aether.deliveries USING btree (webhook, id)
  WHERE ((state = 'pending'::text) AND (alert_ids <> '{}'::bigint[]));

CREATE INDEX evaluations_due ON aether.evaluations USING btree (evaluator, due_at)
  WHERE (state = 'pending'::text);

CREATE INDEX experiment_cases_by_version ON aether.experiment_cases USING btree (VERSION);

CREATE INDEX incidents_by_verdict ON aether.incidents USING btree (workflow, verdict, id) INCLUDE (created_at)
  WHERE (verdict IS NOT NULL);

CREATE INDEX message_blocks_by_scope ON aether.message_blocks USING btree (workflow, scope_key, id)
  WHERE (scope_key IS NOT NULL);

CREATE INDEX run_texts_by_segment ON aether.run_texts USING gin (segment_ids)
  WITH (fastupdate=off);

CREATE INDEX run_texts_by_start ON aether.run_texts USING btree (workflow, started_at, run_id)
  WHERE (segment_ids IS NOT NULL);

CREATE INDEX run_texts_unindexed ON aether.run_texts USING btree (started_at)
  WHERE (segment_ids IS NULL);

CREATE INDEX runs_by_block ON aether.runs USING gin (block_ids)
  WITH (fastupdate=off)
  WHERE (block_ids IS NOT NULL);

CREATE INDEX runs_by_session ON aether.runs USING btree (workflow, session_id, started_at)
  WHERE (session_id IS NOT NULL);

CREATE INDEX runs_unarchived ON aether.runs USING btree (workflow, started_at)
  WHERE (archive_frame IS NULL);

CREATE INDEX scores_by_label ON aether.scores USING btree (workflow, name, "left"(label, 100))
  WHERE (label IS NOT NULL);

CREATE INDEX scores_by_value ON aether.scores USING btree (workflow, name, VALUE)
  WHERE (VALUE IS NOT NULL);

CREATE INDEX session_runs_by_start ON aether.runs USING btree (workflow, started_at, session_id) INCLUDE (user_id)
  WHERE (session_id IS NOT NULL);

CREATE INDEX stale_scores_by_workflow ON aether.stale_scores USING btree (workflow, id);

CREATE INDEX text_segments_by_digest ON aether.text_segments USING btree (digest);

CREATE INDEX text_segments_by_word ON aether.text_segments USING gin (((word_hashes || ((workflow % (2147483647)::bigint))::integer)))
  WITH (gin_pending_list_limit='1024');

CREATE INDEX variants_with_alert ON aether.variants USING btree (workflow, baseline, closed_position)
  WHERE (alert IS NOT NULL);

CREATE TRIGGER add_to_rollups
  AFTER INSERT ON aether.counted_scores REFERENCING NEW TABLE AS changed_scores
  FOR EACH STATEMENT
  EXECUTE FUNCTION aether.update_score_rollups();

CREATE TRIGGER subtract_from_rollups
  AFTER DELETE ON aether.counted_scores REFERENCING OLD TABLE AS changed_scores
  FOR EACH STATEMENT
  EXECUTE FUNCTION aether.update_score_rollups();

CREATE TRIGGER delete_unused_version
  AFTER DELETE OR UPDATE OF VERSION ON aether.dataset_cases
  FOR EACH ROW
  EXECUTE FUNCTION aether.delete_unused_case_version();

CREATE TRIGGER delete_unused_version
  AFTER DELETE ON aether.experiment_cases
  FOR EACH ROW
  EXECUTE FUNCTION aether.delete_unused_case_version();

CREATE TRIGGER enqueue_late_scores
  AFTER INSERT OR UPDATE OF scores ON aether.feedback
  FOR EACH ROW
  EXECUTE FUNCTION aether.enqueue_late_scores();

CREATE TRIGGER mark_stale
  AFTER INSERT OR DELETE OR UPDATE ON aether.feedback
  FOR EACH ROW
  EXECUTE FUNCTION aether.mark_scores_stale();

CREATE TRIGGER release_deleted_frame
  AFTER DELETE ON aether.runs
  FOR EACH ROW
  WHEN ((old.archive_frame IS NOT NULL))
  EXECUTE FUNCTION aether.release_archive_frame();

CREATE TRIGGER release_replaced_frame
  BEFORE UPDATE OF body ON aether.runs
  FOR EACH ROW
  WHEN ((old.archive_frame IS NOT NULL))
  EXECUTE FUNCTION aether.release_archive_frame();

CREATE TRIGGER enqueue_late_scores
  AFTER INSERT ON aether.scores
  FOR EACH ROW
  EXECUTE FUNCTION aether.enqueue_late_scores();

CREATE TRIGGER mark_stale
  AFTER INSERT OR DELETE OR UPDATE ON aether.scores
  FOR EACH ROW
  EXECUTE FUNCTION aether.mark_scores_stale();

COMMENT ON FUNCTION
  "public"."aether_compare"(text, text, text, text, text, text, double precision, double precision, text[], integer, double precision, text[], text[], text[], boolean) IS
  'Compares variant b of a workflow with variant a.';

COMMENT ON FUNCTION "public"."aether_search"(text, text, text, timestamp with time zone, timestamp with time zone, integer) IS 'The newest runs of a workflow whose content matches a text query.';

COMMENT ON VIEW "public"."aether_alerts" IS 'One row for each alert, however many runs it covers.';

COMMENT ON VIEW "public"."aether_approvals" IS 'One row for each request to approve a call.';

COMMENT ON VIEW "public"."aether_dataset_cases" IS 'One row for each case of a dataset.';

COMMENT ON VIEW "public"."aether_experiment_results" IS 'One row for each trial of a case in an experiment.';

COMMENT ON VIEW "public"."aether_experiment_scores" IS 'One row for each score of a result of an experiment.';

COMMENT ON VIEW "public"."aether_feedback" IS 'One row for each person who gave feedback on a run.';

COMMENT ON VIEW "public"."aether_observations" IS 'One row for each attempt of a run, with its assessment.';

COMMENT ON VIEW "public"."aether_scores" IS 'The value of each score of a run, from people or a program.';

COMMENT ON VIEW "public"."aether_steps" IS 'One row for each step. Filter by workflow and by run or time.';

comment on column public.aether_alerts.type is 'shift (the workflow behaves differently), run (flagged runs with one cause), silence or monitor.';
comment on column public.aether_alerts.compared_with is 'For a shift: the preceding or concurrent runs, the automatic reference or the pinned one.';
comment on column public.aether_alerts.note is 'The note that changed_by wrote with that change.';
comment on column public.aether_alerts.monitor_id is 'The monitor that raised it; null for other types.';
comment on column public.aether_alerts.history is 'Its state changes, oldest first: action, actor (null for Aether), note, snoozed_until, created_at.';
comment on column public.aether_approvals.reason is 'Where an argument came from, if an argument_sources rule required the approval.';
comment on column public.aether_dataset_cases.tenant_id is 'The tenant that owns the workflow.';
comment on column public.aether_dataset_cases.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_dataset_cases.dataset is 'The name of the dataset.';
comment on column public.aether_dataset_cases.case_id is 'The case, unique within its dataset.';
comment on column public.aether_dataset_cases.input is 'What the task receives.';
comment on column public.aether_dataset_cases.expected_output is 'What the task should return; null if nothing is expected.';
comment on column public.aether_dataset_cases.turns is 'The text of each user message, in order.';
comment on column public.aether_dataset_cases.metadata is 'Other values of the case, such as the remaining columns of an imported file.';
comment on column public.aether_dataset_cases.source_run_ids is 'The runs that the case was copied from, which retention may have deleted.';
comment on column public.aether_dataset_cases.source_user_ids is 'The users of those runs.';
comment on column public.aether_experiment_results.tenant_id is 'The tenant that owns the workflow.';
comment on column public.aether_experiment_results.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_experiment_results.experiment is 'The name of the experiment.';
comment on column public.aether_experiment_results.dataset is 'The dataset that its cases were copied from, if any.';
comment on column public.aether_experiment_results.created_at is 'When the experiment started.';
comment on column public.aether_experiment_results.case_id is 'The case, unique within its experiment.';
comment on column public.aether_experiment_results.is_recorded is 'True for the outcome of the production runs that the case was copied from.';
comment on column public.aether_experiment_results.trial is 'The repetition, counted from 0.';
comment on column public.aether_experiment_results.status is 'success, failed, diverged, stopped or timeout.';
comment on column public.aether_experiment_results.input is 'The input of the case when the experiment ran.';
comment on column public.aether_experiment_results.expected_output is 'Its expected output at that time.';
comment on column public.aether_experiment_results.output is 'What the task returned.';
comment on column public.aether_experiment_results.error is 'Why the task did not succeed.';
comment on column public.aether_experiment_results.step_count is 'The steps of its runs.';
comment on column public.aether_experiment_results.latency_ms is 'The duration of its runs, in milliseconds.';
comment on column public.aether_experiment_results.input_tokens is 'Input tokens; null if unknown.';
comment on column public.aether_experiment_results.output_tokens is 'Output tokens; null if unknown.';
comment on column public.aether_experiment_results.cost_usd is 'The cost of its model calls, in US dollars; null if unknown.';
comment on column public.aether_experiment_scores.tenant_id is 'The tenant that owns the workflow.';
comment on column public.aether_experiment_scores.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_experiment_scores.experiment is 'The name of the experiment.';
comment on column public.aether_experiment_scores.case_id is 'The case, unique within its experiment.';
comment on column public.aether_experiment_scores.is_recorded is 'True for a score of the production runs that the case was copied from.';
comment on column public.aether_experiment_scores.trial is 'The repetition, counted from 0.';
comment on column public.aether_experiment_scores.name is 'The score.';
comment on column public.aether_experiment_scores.value is 'Its number, with true as 1 and false as 0; null for a label or an error.';
comment on column public.aether_experiment_scores.label is 'Its text; null for a number or an error.';
comment on column public.aether_experiment_scores.reason is 'The explanation that the scorer gave.';
comment on column public.aether_experiment_scores.error is 'Why the scorer gave no value.';
comment on column public.aether_feedback.tenant_id is 'The tenant that owns the workflow.';
comment on column public.aether_feedback.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_feedback.run_id is 'The run, unique within its workflow. An earlier attempt has ~attempt- and its start time appended.';
comment on column public.aether_feedback.author is 'The username of the key that gave the feedback.';
comment on column public.aether_feedback.author_name is 'The name of that key.';
comment on column public.aether_feedback.scores is 'A number, boolean or label by score name.';
comment on column public.aether_feedback.comment is 'What the author wrote.';
comment on column public.aether_feedback.scored_at is 'When the author last changed the feedback.';
comment on column public.aether_scores.comment is 'The explanation that was sent with the value; for feedback, the latest one.';
comment on column public.aether_scores.author_count is 'How many people gave the score; 0 when the value is from a program.';
comment on column public.aether_scores.workflow_key is 'The key from aether_experiments.';
alter table aether.archive_frames alter column call_steps set compression lz4;
alter table aether.archive_frames alter column restored_body set compression lz4;
alter table aether.case_versions alter column recording set compression lz4;
alter table aether.experiment_results alter column recording set compression lz4;
alter table aether.message_blocks alter column texts set compression lz4;
alter table aether.runs alter column model_usage set compression lz4;
alter table aether.runs alter column step_costs set compression lz4;
alter table aether.runs alter column outcomes set compression lz4;
alter table aether.runs alter column provenance set compression lz4;
alter table aether.text_segments alter column signature set storage plain;
alter table aether.text_segments alter column word_hashes set storage external;
alter table aether.text_segments alter column word_sequence set compression lz4;
alter table aether.trace_values alter column shared_values set compression lz4;

insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('tool_error', 'tool', '1', 'high', 'f', 't', '0.4', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '`%s` fails');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('tool_outage', 'tool', '2', 'high', 'f', 'f', '0.2', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '`%s` is unavailable');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('tool_empty', 'tool', '3', 'high', 'f', 't', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '`%s` returns nothing');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('run_failure', 'failure', '4', 'high', 't', 'f', '0.2', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'the status is failed');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('refusal', 'answer', '5', 'high', 't', 't', '0.4', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'the answer is a refusal');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('score_low', 'score', '6', 'high', 't', 't', NULL, '0.85', NULL, NULL, NULL, NULL, NULL, NULL, 'the score `%s` is %s');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('score_high', 'score', '7', 'high', 't', 't', NULL, '0.85', NULL, NULL, NULL, NULL, NULL, NULL, 'the score `%s` is %s');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('score_label', 'score', '8', 'high', 't', 't', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'the score `%s` is "%s"');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('cost', 'cost', '9', 'medium', 't', 't', NULL, '0.85', '1', '1.3', '0', '1.6', NULL, 'cost_usd', 'cost of a run');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('call_cost', 'cost', '10', 'medium', 't', 't', NULL, '0.9', '1', '1.3', '0', '1.6', NULL, 'call_cost_usd', 'cost of a model call');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('extreme_latency', 'latency', '11', 'medium', 't', 't', NULL, '0.99', '1.4', '1.5', '100', '2.5', '10000', 'latency_ms', 'latency of a slow run');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('latency', 'latency', '12', 'medium', 't', 't', NULL, '0.98', '1', '1.5', '100', '2.5', '10000', 'latency_ms', 'latency of a slow run');
insert into aether.degradation_kinds ("kind", "family", "rank", "severity", "is_symptom", "is_seasonal", "max_initial_rate", "quantile", "quantile_ratio", "min_median_ratio", "min_median_excess", "material_ratio", "material_excess", "measure", "template") values ('apology', 'answer', '13', 'medium', 't', 't', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'the answer has an apology');
insert into aether.dimensions ("dimension", "kind", "rarity_basis", "weight", "pseudocount", "is_contract", "alert_group_by", "is_digest", "template") values ('argument_flow', 'argument_flow', 'uses', '1', '0.5', 'f', 'value', 't', 'Argument %2$s was taken from text');
insert into aether.feature_dimensions ("dimension", "weight", "drop_if_redundant", "template") values ('skipped_tool', '2.9', 'f', '`%1$s` is called without `%2$s`');
insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('assess_late_scores', '00:00:05', '0', '2000-01-01 00:00:00+00', NULL);
insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('expire_degradation_tests', '01:00:00', '0', '2000-01-01 00:00:00+00', NULL);
insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('count_stale_scores', '00:00:05', '0', '2000-01-01 00:00:00+00', NULL);
insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('evaluate_monitors', '00:00:15', '0', '2000-01-01 00:00:00+00', NULL);
insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('backfill_minute_rollups', '00:01:00', '0', '2000-01-01 00:00:00+00', NULL);
insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('prune_minute_rollups', '01:00:00', '0', '2000-01-01 00:00:00+00', NULL);
insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('backfill_run_texts', '01:00:00', '0', '2000-01-01 00:00:00+00', NULL);
insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('prune_released_blocks', '00:00:10', '0', '2000-01-01 00:00:00+00', NULL);
update aether.regression_thresholds set "template" = 'The run took %s' where "measure" = 'latency_ms';
update aether.regression_thresholds set "template" = 'The run cost %s' where "measure" = 'cost_usd';

-- A webhook with the six kinds of the previous release was created for all events.
update aether.webhooks set events = null
where events @> array['shift', 'shift_resolved', 'silence', 'silence_resolved', 'incident', 'approval_request'];

-- The resolution of a live alert goes to the webhooks that subscribed to its type.
insert into aether.alert_recipients (workflow, alert, webhook, severity, notified_at)
select live.workflow, live.id, endpoint.id, live.severity, live.created_at
from aether.alerts as live, aether.list_matching_webhooks(
    live.workflow, array[live.type, live.type || '_resolved'], live.environment, live.severity
) as endpoint
where live.closed_at is null and live.type <> 'run' and not live.imported;

update aether.deliveries
set alert_ids = array(select jsonb_path_query(events, '$[*].detail.alert_id')::bigint)
where state = 'pending';

insert into aether.rollup_backfills (workflow) select id from aether.workflows;

-- The audit log has each note with its author. alerts.note kept an earlier note when an action had none.
insert into aether.alert_actions (workflow, alert, action, actor, note, snoozed_until, created_at)
select
    a.workflow, a.id, substr(entry.action, 7), entry.actor, entry.detail ->> 'note',
    (entry.detail ->> 'snoozed_until')::timestamptz, entry.created_at
from aether.audit_log as entry
inner join aether.alerts as a on to_jsonb(a.id) = entry.detail -> 'alert_id'
where entry.action in ('alert.acknowledge', 'alert.snooze', 'alert.accept', 'alert.resolve', 'alert.reopen')
order by entry.id;

insert into aether.alert_actions (workflow, alert, action, created_at)
select workflow, id, 'resolve', closed_at from aether.alerts where closed_at is not null and changed_by is null;

update aether.alerts as a set note = (
    select latest.note from aether.alert_actions as latest
    where latest.workflow = a.workflow and latest.alert = a.id and a.changed_by is not null
    order by latest.id desc limit 1
)
where a.note is not null
    and exists (select from aether.alert_actions where workflow = a.workflow and alert = a.id and note = a.note);

select aether.apply_access_rules();
