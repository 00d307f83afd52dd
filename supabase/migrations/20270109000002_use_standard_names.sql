-- Renames the private schema's objects to standard vocabulary, and adds error codes and access rules that every
-- migration applies. The aether.api_* operations and the public views keep their names and result shapes.

select aether.begin_migration();

alter table aether.waiting rename to assessment_queue;
alter table aether.watches rename to shift_detector_state;
alter table aether.ledger rename to limit_usage;
alter table aether.trait_dimensions rename to feature_dimensions;
alter table aether.learned rename to learned_allowlists;
alter table aether.loose_decisions rename to pending_decisions;
alter table aether.losses rename to drop_reports;
alter table aether.topics rename to fact_groups;
alter table aether.regressions rename to regression_thresholds;
alter type aether.filters rename to run_filter;
alter type aether.sighting rename to rare_fact_occurrence;
alter type aether.comparison rename to baseline_comparison;
alter type aether.history rename to feature_history;
alter type aether.contrast rename to feature_contrast;
alter type aether.charge rename to limit_charge;
alter type aether.assembly rename to assembled_trace;

alter table aether.activity rename column active to active_ranges;
alter table aether.activity rename column watched_since to monitored_since;
alter table aether.approvals rename column told_at to notified_at;
alter table aether.approvals rename column answered_run_id to outcome_run_id;
alter table aether.decision_totals rename column choice to choice_digest;
alter table aether.deletions rename column reached to workflow_cursor;
alter table aether.dimensions rename column rarity to rarity_basis;
alter table aether.dimensions rename column prior to pseudocount;
alter table aether.dimensions rename column named_by to alert_group_by;
alter table aether.dimensions rename column digested to is_digest;
alter table aether.dimensions rename column phrase to template;
alter table aether.fact_groups rename column topic to group_key;
alter table aether.fact_groups rename column uses to use_count;
alter table aether.fact_groups rename column novelties to novelty_ticks;
alter table aether.facts rename column topic to group_key;
alter table aether.facts rename column latest to recent_positions;
alter table aether.feature_dimensions rename column echo to drop_if_redundant;
alter table aether.feature_dimensions rename column phrase to template;
alter table aether.jobs rename column every to run_interval;
alter table aether.learned_allowlists rename column runs to training_run_count;
alter table aether.learned_allowlists rename column withheld to excluded_run_count;
alter table aether.learned_allowlists rename column newest to latest_run_epoch;
alter table aether.learned_allowlists rename column seen to last_seen_by_fact;
alter table aether.limit_usage rename column n to call_number;
alter table aether.limit_usage rename column checked to is_checked;
alter table aether.limit_usage rename column made_at to called_at;
alter table aether.recent_values rename column recent to samples;
alter table aether.regression_thresholds rename column phrase to template;
alter table aether.rollups rename column timed_runs to runs_with_latency;
alter table aether.rollups rename column counted_runs to runs_with_tokens;
alter table aether.shift_detector_state rename column looked_to to last_check_position;
alter table aether.shift_detector_state rename column looked_at to last_check_at;
alter table aether.shift_detector_state rename column block to block_size;
alter table aether.shift_detector_state rename column caution to threshold_offset;
alter table aether.shift_detector_state rename column sampled to sample_count;
alter table aether.shift_detector_state rename column recent to recent_history;
alter table aether.shift_detector_state rename column earlier to previous_history;
alter table aether.shift_detector_state rename column reference to reference_history;
alter table aether.tombstones rename column before to cutoff;
alter table aether.traces rename column quiet to idle_timeout;
alter type aether.assembled_trace rename attribute home to staging_workflow;
alter type aether.baseline_comparison rename attribute n to run_index;
alter type aether.baseline_comparison rename attribute size to window_size;
alter type aether.baseline_comparison rename attribute answers to is_reported;
alter type aether.baseline_comparison rename attribute teaches to is_default_window;
alter type aether.feature_contrast rename attribute trait to feature;
alter type aether.feature_contrast rename attribute size to window_size;
alter type aether.feature_contrast rename attribute shown to hit_bits;
alter type aether.feature_contrast rename attribute counted to observed_bits;
alter type aether.feature_history rename attribute traits to features;
alter type aether.feature_history rename attribute bits to bitmaps;
alter type aether.finding rename attribute n to run_index;
alter type aether.finding rename attribute size to window_size;
alter type aether.finding rename attribute least_risk to min_risk;
alter type aether.finding rename attribute declared to is_configuration;
alter type aether.finding rename attribute seen to match_count;
alter type aether.finding rename attribute span to sample_size;
alter type aether.finding rename attribute novelties to novelty_count;
alter type aether.limit_charge rename attribute subject to subject_index;
alter type aether.limit_charge rename attribute rule to rule_index;
alter type aether.limit_charge rename attribute turn to call_index;
alter type aether.limit_charge rename attribute holder to scope_id;
alter type aether.limit_charge rename attribute made_at to called_at;
alter type aether.limit_charge rename attribute spent to is_consumed;
alter type aether.policy rename attribute settled to is_stable;
alter type aether.rare_fact_occurrence rename attribute earlier to previous_positions;
alter type aether.rare_fact_occurrence rename attribute returned to is_recurrence;
alter type aether.rare_fact_occurrence rename attribute clock to tick;
alter type aether.rare_fact_occurrence rename attribute novelties to novelty_ticks;
alter type aether.rule rename attribute test to rule_type;
alter type aether.shift_report rename attribute size to window_size;
alter type aether.shift_report rename attribute by_inputs to is_input_driven;
alter type aether.shift_report rename attribute finding to description;
alter type aether.violation rename attribute subject to subject_index;
alter type aether.violation rename attribute rule to rule_index;
alter type aether.violation rename attribute cleared to is_approved;
alter type aether.violation rename attribute absent to is_missing_argument;

alter table aether.assessment_queue rename constraint waiting_pkey to assessment_queue_pkey;
alter table aether.dimensions rename constraint dimensions_named_by_check to dimensions_alert_group_by_check;
alter table aether.dimensions rename constraint dimensions_rarity_check to dimensions_rarity_basis_check;
alter table aether.drop_reports rename constraint losses_pkey to drop_reports_pkey;
alter table aether.fact_groups rename constraint topics_pkey to fact_groups_pkey;
alter table aether.feature_dimensions rename constraint trait_dimensions_pkey to feature_dimensions_pkey;
alter table aether.jobs rename constraint jobs_every_check to jobs_run_interval_check;
alter table aether.learned_allowlists rename constraint learned_pkey to learned_allowlists_pkey;
alter table aether.limit_usage rename constraint ledger_pkey to limit_usage_pkey;
alter table aether.pending_decisions rename constraint loose_decisions_pkey to pending_decisions_pkey;
alter table aether.pending_decisions rename constraint loose_decisions_workflow_decision_fkey to pending_decisions_workflow_decision_fkey;
alter table aether.pending_decisions rename constraint loose_decisions_workflow_decision_key to pending_decisions_workflow_decision_key;
alter table aether.regression_thresholds rename constraint regressions_pkey to regression_thresholds_pkey;
alter table aether.shift_detector_state rename constraint watches_pkey to shift_detector_state_pkey;
alter index aether.alerts_live rename to alerts_not_closed;
alter index aether.approvals_answered rename to approvals_by_outcome_run;
alter index aether.assessments_in_turn rename to assessments_by_position;
alter index aether.assessments_set_aside rename to assessments_with_error;
alter index aether.decision_totals_emptied rename to decision_totals_empty;
alter index aether.ledger_by_expiry rename to limit_usage_by_expiry;
alter index aether.ledger_by_session rename to limit_usage_by_session;
alter index aether.ledger_by_user rename to limit_usage_by_user;
alter index aether.loose_decisions_due rename to pending_decisions_due;
alter index aether.traces_in_turn rename to traces_by_due_time;
alter sequence aether.waiting_arrival_seq rename to assessment_queue_arrival_seq;

update aether.jobs set name = 'expire_alerts' where name = 'age_alerts';
update aether.jobs set name = 'prune_auth_state' where name = 'forget_sign_ins';
update aether.jobs set name = 'prune_open_runs' where name = 'forget_finished_runs';
update aether.jobs set name = 'prune_limit_usage' where name = 'prune_ledger';
update aether.jobs set name = 'link_due_decisions' where name = 'settle_decisions';

SET local check_function_bodies = off;

DROP TRIGGER "stay_deleted" ON "aether"."approvals";

DROP TRIGGER "added" ON "aether"."decisions";

DROP TRIGGER "moved_from" ON "aether"."decisions";

DROP TRIGGER "moved_to" ON "aether"."decisions";

DROP TRIGGER "removed" ON "aether"."decisions";

DROP TRIGGER "stay_deleted" ON "aether"."decisions";

DROP TRIGGER "stay_deleted" ON "aether"."incidents";

DROP TRIGGER "stay_deleted" ON "aether"."open_runs";

DROP TRIGGER "immutable" ON "aether"."policies";

DROP TRIGGER "stay_deleted" ON "aether"."runs";

DROP TRIGGER "stay_deleted" ON "aether"."scores";

DROP TRIGGER "stay_deleted" ON "aether"."traces";

DROP FUNCTION "aether"."age_alerts"();

DROP FUNCTION "aether"."align_with_cause"(aether.baselines, aether.feature_history, aether.shift_report, double precision);

DROP FUNCTION "aether"."announce"(bigint, text, text, text, jsonb);

DROP FUNCTION "aether"."announce_alert"(aether.alerts);

DROP FUNCTION "aether"."approval_json"(aether.approvals);

DROP FUNCTION "aether"."approved_names"(jsonb, aether.approvals[]);

DROP FUNCTION "aether"."assess_in_turn"(aether.baselines, text[], integer);

DROP FUNCTION "aether"."assess_now"(bigint, text);

DROP FUNCTION "aether"."assess_or_set_aside"(bigint, text[], integer);

DROP FUNCTION "aether"."assessment_of"(bigint, text);

DROP FUNCTION "aether"."audit"(jsonb, text, jsonb);

DROP FUNCTION "aether"."backlog"();

DROP FUNCTION "aether"."backtest_parts"(bigint, aether.rule[], text[]);

DROP FUNCTION "aether"."backtest_rules"(bigint, jsonb, text[]);

DROP FUNCTION "aether"."backtest_share"(bigint, aether.rule[], text[], integer);

DROP FUNCTION "aether"."baseline_window"();

DROP FUNCTION "aether"."bodies_of"(text);

DROP FUNCTION "aether"."budget_violations"(aether.rule[], aether.subject[]);

DROP FUNCTION "aether"."burstiness"(bit varying);

DROP FUNCTION "aether"."call_violations"(aether.rule[], aether.subject[]);

DROP FUNCTION "aether"."calls_named"(aether.subject[], text[]);

DROP FUNCTION "aether"."causes_of"(aether.baselines, bigint[], integer, integer);

DROP FUNCTION "aether"."charges"(bigint, aether.rule[], aether.subject[]);

DROP FUNCTION "aether"."check_reference"(aether.baselines, aether.feature_history, double precision, bigint, timestamp WITH time zone);

DROP FUNCTION "aether"."clean_runs"(bigint, text, timestamp WITH time zone, integer, boolean);

DROP FUNCTION "aether"."comparisons"(aether.baselines, text[]);

DROP FUNCTION "aether"."compile"(jsonb, text[]);

DROP FUNCTION "aether"."compile_or_refuse"(jsonb);

DROP FUNCTION "aether"."condition_violations"(bigint, aether.rule[], aether.subject[]);

DROP FUNCTION "aether"."confirm_shift"(aether.baselines, aether.feature_history, aether.feature_contrast[], double precision, boolean, timestamp WITH time zone);

DROP FUNCTION "aether"."continues"(aether.shift_report, aether.alerts);

DROP FUNCTION "aether"."count_hits"(text, integer);

DROP FUNCTION "aether"."current_policy"(bigint);

DROP FUNCTION "aether"."decision_item"(aether.decisions);

DROP FUNCTION "aether"."decisions_of"(bigint, text);

DROP FUNCTION "aether"."deleted_reason"();

DROP FUNCTION "aether"."describe_finding"(aether.finding);

DROP FUNCTION "aether"."detect_shifts"(aether.baselines, text[]);

DROP FUNCTION "aether"."detect_signals"(aether.baselines, text[]);

DROP FUNCTION "aether"."digest_of"(text[]);

DROP FUNCTION "aether"."discount_approval_waits"(bigint, text[]);

DROP FUNCTION "aether"."dispersion"(bit varying, bit varying);

DROP FUNCTION "aether"."document"(text, text, jsonb);

DROP FUNCTION "aether"."earlier_charges"(bigint, aether.rule[], aether.subject[], aether.limit_charge[], jsonb);

DROP FUNCTION "aether"."earlier_parts"(bigint, text);

DROP FUNCTION "aether"."ending_at"(aether.run_filter, timestamp WITH time zone, text);

DROP FUNCTION "aether"."erase_runs"(bigint, text[], boolean);

DROP FUNCTION "aether"."erase_tenant"(aether.deletions);

DROP FUNCTION "aether"."erase_unstored_runs"(bigint, text[]);

DROP FUNCTION "aether"."erase_user"(aether.deletions);

DROP FUNCTION "aether"."erase_workflows"(bigint[]);

DROP FUNCTION "aether"."expectation"(aether.rule);

DROP FUNCTION "aether"."expiries"();

DROP FUNCTION "aether"."explain_signals"(aether.baselines, text[], integer, aether.signal[]);

DROP FUNCTION "aether"."extend_run"(bigint, jsonb, json);

DROP FUNCTION "aether"."extend_series"(aether.baselines, text, double precision[], integer);

DROP FUNCTION "aether"."fact_findings"(aether.baselines, text[], aether.baseline_comparison[]);

DROP FUNCTION "aether"."facts_of"(jsonb);

DROP FUNCTION "aether"."figure"(double precision);

DROP FUNCTION "aether"."find_approval"(bigint, jsonb, jsonb, bigint[]);

DROP FUNCTION "aether"."find_runs"(bigint, jsonb, integer);

DROP FUNCTION "aether"."flag_threshold"(double precision[]);

DROP FUNCTION "aether"."follows_inputs"(aether.baselines, bigint[], aether.feature_contrast[], text, double precision);

DROP FUNCTION "aether"."forget_alerted_runs"(bigint, text[]);

DROP FUNCTION "aether"."forget_announced_runs"(bigint, text[]);

DROP FUNCTION "aether"."forget_facts"(bigint, text[]);

DROP FUNCTION "aether"."forget_finished_runs"();

DROP FUNCTION "aether"."forget_sign_ins"();

DROP FUNCTION "aether"."g_at"(aether.feature_contrast, integer);

DROP FUNCTION "aether"."g_statistic"(double precision, double precision, double precision, double precision);

DROP FUNCTION "aether"."guardrail_result"(aether.policy[], jsonb);

DROP FUNCTION "aether"."headroom"(numeric);

DROP FUNCTION "aether"."history_of"(aether.baselines, bigint[]);

DROP FUNCTION "aether"."is_barred"(text, text, text, text, timestamp WITH time zone);

DROP FUNCTION "aether"."is_deleted"(bigint, text, text, timestamp WITH time zone);

DROP FUNCTION "aether"."is_new_mix"(aether.baselines, aether.feature_history, aether.shift_report, timestamp WITH time zone);

DROP FUNCTION "aether"."judge"(bigint, aether.policy[], aether.subject[], jsonb, boolean);

DROP FUNCTION "aether"."judge_late"(bigint, text, text[], text[], jsonb);

DROP FUNCTION "aether"."judge_runs"(aether.baselines, text[]);

DROP FUNCTION "aether"."judge_together"(aether.baselines, aether.policy[], text[]);

DROP FUNCTION "aether"."keep_version"();

DROP FUNCTION "aether"."last_day_with"(bigint, aether.run_filter);

DROP FUNCTION "aether"."learn_facts"(aether.baselines, text[], integer[]);

DROP FUNCTION "aether"."learned_names"(aether.rule);

DROP FUNCTION "aether"."limit_violations"(aether.rule[], aether.limit_charge[]);

DROP FUNCTION "aether"."listed_workflows"(jsonb);

DROP FUNCTION "aether"."look_up_runs"(bigint, aether.run_filter, integer, integer);

DROP FUNCTION "aether"."material_change"(text, double precision[], double precision[], boolean);

DROP FUNCTION "aether"."measure_findings"(aether.baselines, text[], aether.baseline_comparison[]);

DROP FUNCTION "aether"."moved_traits"(aether.feature_history, integer[], double precision);

DROP FUNCTION "aether"."name_violations"(aether.rule[], aether.subject[]);

DROP FUNCTION "aether"."named"(text, text);

DROP FUNCTION "aether"."needing_approval"(bigint, aether.policy[], jsonb);

DROP FUNCTION "aether"."normal_tail"(double precision);

DROP FUNCTION "aether"."note_activity"(aether.baselines, text[]);

DROP FUNCTION "aether"."open_shift"(aether.baselines, aether.feature_history, aether.shift_report, text, bigint, timestamp WITH time zone);

DROP FUNCTION "aether"."page"(jsonb[], jsonb, text);

DROP FUNCTION "aether"."period_of"(text);

DROP FUNCTION "aether"."policies_in_force"(bigint, jsonb, jsonb, text[], text[]);

DROP FUNCTION "aether"."policy_json"(aether.policies);

DROP FUNCTION "aether"."prune_facts"(aether.baselines);

DROP FUNCTION "aether"."prune_ledger"();

DROP FUNCTION "aether"."raise_run_alerts"(aether.baselines, text[]);

DROP FUNCTION "aether"."raise_shift"(aether.baselines, aether.feature_history, aether.feature_contrast[], double precision, text, bigint, timestamp WITH time zone);

DROP FUNCTION "aether"."rate_phrase"(double precision, double precision, double precision, double precision);

DROP FUNCTION "aether"."reach"(jsonb, text[]);

DROP FUNCTION "aether"."read_arguments"(bigint, aether.rule[], text, aether.subject[]);

DROP FUNCTION "aether"."record_facts"(aether.baselines, bigint, text[], integer[]);

DROP FUNCTION "aether"."record_report"(aether.baselines, bigint, aether.feature_history, aether.shift_report);

DROP FUNCTION "aether"."records_of"(text);

DROP FUNCTION "aether"."refuse"(integer, text);

DROP FUNCTION "aether"."refuse_deleted"();

DROP FUNCTION "aether"."report"(bigint, text, aether.subject, aether.policy[], jsonb, integer);

DROP FUNCTION "aether"."report_shift"(aether.baselines, aether.feature_history, integer, double precision, boolean);

DROP FUNCTION "aether"."request_approval"(bigint, jsonb, jsonb, aether.policy);

DROP FUNCTION "aether"."revise_latest_shift"(aether.baselines, aether.feature_history, double precision);

DROP FUNCTION "aether"."roll_up"(bigint, text[], integer);

DROP FUNCTION "aether"."run_tally"(bigint, text, aether.rule, jsonb);

DROP FUNCTION "aether"."runs_at"(aether.baselines, bigint[]);

DROP FUNCTION "aether"."runs_since_onset"(aether.feature_contrast[]);

DROP FUNCTION "aether"."satisfies"(jsonb, text);

DROP FUNCTION "aether"."search_words"(text);

DROP FUNCTION "aether"."settle_approvals"(bigint, aether.policy[], jsonb);

DROP FUNCTION "aether"."settle_decision"(aether.pending_decisions);

DROP FUNCTION "aether"."settle_decisions"();

DROP FUNCTION "aether"."settle_decisions_of"(bigint, text[]);

DROP FUNCTION "aether"."settle_shifts"(aether.baselines, aether.feature_history, aether.feature_contrast[], bigint, timestamp WITH time zone);

DROP FUNCTION "aether"."severity_of"(double precision);

DROP FUNCTION "aether"."sign_of_return"(aether.alerts, aether.feature_history, aether.feature_contrast[]);

DROP FUNCTION "aether"."significant_traits"(aether.feature_history, integer[], double precision);

DROP FUNCTION "aether"."size_of"(aether.feature_history);

DROP FUNCTION "aether"."spend"(bigint, aether.rule[], aether.subject[], jsonb);

DROP FUNCTION "aether"."splice"(aether.feature_history, aether.feature_history, integer, integer);

DROP FUNCTION "aether"."start_learning"(bigint, jsonb, aether.rule[], text[]);

DROP FUNCTION "aether"."student_quantile"(double precision, double precision);

DROP FUNCTION "aether"."student_tail"(double precision, double precision);

DROP FUNCTION "aether"."subjects"(bigint, text[], boolean);

DROP FUNCTION "aether"."tables_with"(text);

DROP FUNCTION "aether"."take_turn"(bigint, text);

DROP FUNCTION "aether"."taught"(aether.learned_allowlists, aether.subject[]);

DROP FUNCTION "aether"."teachers"(bigint, aether.rule[], text[]);

DROP FUNCTION "aether"."term"(text, text);

DROP FUNCTION "aether"."texts"(jsonb);

DROP FUNCTION "aether"."total_decisions"();

DROP FUNCTION "aether"."trace_workflow"(text, text);

DROP FUNCTION "aether"."variant_runs"(bigint, text, text, text, text, integer);

DROP FUNCTION "aether"."violation_json"(bigint, aether.policy, aether.violation);

DROP FUNCTION "aether"."violations"(bigint, aether.rule[], aether.subject[]);

DROP FUNCTION "aether"."waiver_json"(aether.waivers);

DROP FUNCTION "aether"."waiver_of"(bigint, aether.policy, aether.rule);

DROP FUNCTION "aether"."walk_assessments"(bigint, aether.run_filter, integer);

DROP FUNCTION "aether"."walk_runs"(bigint, aether.run_filter, integer, integer);

DROP FUNCTION "aether"."webhook_in_reach"(jsonb);

DROP FUNCTION "aether"."webhook_summary"(aether.webhooks);

DROP FUNCTION "aether"."why_silent"(tstzmultirange, timestamp WITH time zone);

DROP FUNCTION "aether"."with_learned"(aether.rule[], aether.learned_allowlists[], jsonb, boolean);

DROP FUNCTION "aether"."workflow_of_run"(text, text);

DROP FUNCTION "aether"."workflows_in"(jsonb);

DROP FUNCTION "aether"."worst_first"(jsonb);

ALTER TABLE "aether"."alerts"
  ADD COLUMN "shift_description" text;

ALTER TABLE "aether"."alerts"
  ADD COLUMN "cause_labels" jsonb;

CREATE OR REPLACE FUNCTION aether.acquire_advisory_lock (
  p_workflow bigint,
  lock_name  text
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform pg_advisory_xact_lock(hashtextextended('aether guardrails ' || lock_name, p_workflow));
end $function$;

CREATE OR REPLACE FUNCTION aether.align_onset_with_cause (
  baseline_row aether.baselines,
  history      aether.feature_history,
  report       aether.shift_report,
  threshold    double precision
)
  RETURNS aether.shift_report
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    confidence_region_width constant float8 := 10.6; -- in units of G
    contrast constant aether.feature_contrast := report.leading_change;
    runs_since_cause constant integer := aether.get_history_length(history) + 1 - array_position(history.positions, (
        select position from aether.assessments
        where workflow = baseline_row.workflow and run_id = report.causes #>> '{0,first_run_id}'
    ));
    aligned_report aether.shift_report;
begin
    if runs_since_cause <> contrast.window_size
        and aether.compute_window_g_statistic(contrast, runs_since_cause)
            >= aether.compute_window_g_statistic(contrast, contrast.window_size) - confidence_region_width then
        aligned_report := aether.build_shift_report(baseline_row, history, runs_since_cause, threshold, true);
    end if;
    return case when aligned_report.window_size is null then report else aligned_report end;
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
        select to_jsonb(view_row) from public.aether_incidents as view_row
        where (tenant_id, workflow_id, id) = (args ->> 'tenant_id', args ->> 'workflow_id', incident.id)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_add_member (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.write_audit_log(args, 'member.add', jsonb_build_object('user_id', args -> 'user_id'));
    insert into aether.members (user_id, tenant_id) values ((args ->> 'user_id')::uuid, args ->> 'tenant_id')
    on conflict (user_id, tenant_id) do update set added_at = members.added_at
    returning to_jsonb(members);
$function$;

CREATE OR REPLACE FUNCTION aether.api_alert (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    response jsonb;
begin
    select to_jsonb(view_row) into response from public.aether_alerts as view_row
    where tenant_id = args ->> 'tenant_id' and workflow_id = args ->> 'workflow_id' and id = (args -> 'id')::bigint;
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('alert_id: this workflow has no alert %s', args -> 'id')
        );
    end if;
    return response;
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
begin
    return aether.build_page(array(
        select aether.serialize_approval(approval) from (
            select approval from unnest(aether.list_workflow_keys(args)) as matching_workflow, lateral (
                select approval, id from aether.approvals as approval
                where workflow = matching_workflow and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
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

CREATE OR REPLACE FUNCTION aether.api_assess_waiting()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET jit TO 'off'
  SET work_mem TO '32MB'
  AS $function$
declare
    next_baseline bigint;
begin
    select baseline_row.id into next_baseline from aether.baselines as baseline_row
    where (
        select true from aether.assessment_queue where workflow = baseline_row.workflow and baseline = baseline_row.id
        order by arrival limit 1
    )
    order by baseline_row.assessed_at nulls first limit 1 for no key update skip locked;
    if found then
        begin
            perform aether.assess_baseline(next_baseline);
        exception when query_canceled then
            -- After a statement timeout the baseline gets the lowest priority, or it would block all others.
            update aether.baselines set assessed_at = clock_timestamp() where id = next_baseline;
        end;
    end if;
    return aether.count_queued_runs();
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
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_authenticate (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_failures_per_minute constant integer := 20;
    uses_session constant boolean := args ->> 'token_hash' is not null;
    v_username text := args ->> 'username';
    is_admin_password_attempt constant boolean := not uses_session and v_username = 'admin';
    caller jsonb;
    known_device_hash text;
begin
    if uses_session then
        select username into v_username from aether.sessions
        where token_hash = args ->> 'token_hash' and expires_at > now();
    end if;
    if v_username = 'admin' and (uses_session or (args -> 'is_admin_password')::boolean) then
        caller := '{"username": "admin", "name": "admin", "role": "admin", "tenant_id": null}';
    else
        select jsonb_build_object('username', username, 'name', name, 'role', role, 'tenant_id', tenant_id)
        into caller from aether.keys
        where username = v_username and revoked_at is null and (uses_session or secret_hash = args ->> 'secret_hash');
    end if;
    if args ->> 'device_hash' is not null then
        select device_hash into known_device_hash from aether.admin_devices
        where device_hash = args ->> 'device_hash' and expires_at > now();
    end if;
    if (caller is null or is_admin_password_attempt) and aether.increment_rate_counter(
        concat_ws(' ', 'failed', is_admin_password_attempt, coalesce(known_device_hash, args ->> 'address')),
        (caller is null)::integer
    ) > max_failures_per_minute then
        return '{"status": 429, "detail": "too many failed sign-ins from here; wait a minute, or use a key"}'::jsonb;
    elsif caller is null then
        return jsonb_build_object(
            'status', 401,
            'detail', case when uses_session then 'the session has ended' else 'wrong username or password' end
        );
    elsif aether.increment_rate_counter('key ' || v_username, 1) > (args -> 'rate_limit')::integer then
        return jsonb_build_object(
            'status', 429, 'detail', format('this key is limited to %s requests a minute', args -> 'rate_limit')
        );
    end if;
    return jsonb_build_object('caller', caller);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_await_assessments (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    v_baseline bigint;
begin
    select stored_run.baseline into v_baseline
    from jsonb_array_elements(args -> 'runs') as requested_run, aether.find_workflow(requested_run) as workflow_key,
        lateral (
            select baseline from aether.runs where workflow = workflow_key and run_id = requested_run ->> 'run_id'
        ) as stored_run
    where not exists (
        select from aether.assessments where workflow = workflow_key and run_id = requested_run ->> 'run_id'
    )
    limit 1;
    if found and aether.assess_baseline(v_baseline) > 0 then
        return null;
    end if;
    return (
        select coalesce(jsonb_agg(
            requested_run || aether.get_assessment(aether.find_workflow(requested_run), requested_run ->> 'run_id')
        ), '[]')
        from jsonb_array_elements(args -> 'runs') as requested_run
    );
end $function$;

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

CREATE OR REPLACE FUNCTION aether.api_begin_demo (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
begin
    perform aether.acquire_advisory_lock(v_workflow, 'learning'); -- the lock that api_put_policy takes
    if exists (select from aether.runs where workflow = v_workflow and not simulated) then
        perform aether.raise_api_error(409, 'conflict', 'workflow_id: this workflow has real runs; seed another one');
    elsif exists (select from aether.policies where workflow = v_workflow and document <> args -> 'policy') then
        perform aether.raise_api_error(
            409, 'conflict', 'workflow_id: this workflow has a real policy; seed another one'
        );
    end if;
    perform aether.api_put_policy(args);
    perform aether.write_audit_log(args, 'demo.seed');
    return (
        select to_jsonb(started_at) from aether.runs where workflow = v_workflow and run_id = args ->> 'first_run_id'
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
    alert_row aether.alerts;
    response jsonb;
begin
    update aether.alerts set
        state = new_state, changed_by = args ->> 'actor', note = coalesce(args ->> 'note', note),
        snoozed_until = case new_state when 'snoozed' then now() + (args -> 'hours')::float8 * interval '1 hour' end,
        closed_at = case when new_state in ('resolved', 'accepted') then now() end
    where workflow = aether.find_workflow(args) and id = (args -> 'id')::bigint and closed_at is null
    returning * into alert_row;
    response := aether.api_alert(args);
    if alert_row.id is null then
        if response ->> 'state' <> new_state then
            perform aether.raise_api_error(
                409, 'conflict', format('alert_id: alert %s is already %s', args -> 'id', response ->> 'state')
            );
        end if;
        return response;
    end if;

    perform aether.write_audit_log(args, 'alert.' || (args ->> 'action'), jsonb_strip_nulls(
        jsonb_build_object('alert_id', alert_row.id, 'note', args -> 'note', 'snoozed_until', alert_row.snoozed_until)
    ));
    if new_state = 'resolved' then
        perform aether.enqueue_alert_event(alert_row);
    elsif new_state = 'accepted' and alert_row.type = 'shift' then
        -- A reference period that stayed pinned would raise the same alert again.
        perform aether.api_unpin_reference(args || jsonb_build_object('environment', alert_row.environment));
    end if;
    return response;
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
    policies constant aether.policy[] := aether.get_effective_policies(
        v_workflow, args -> 'guardrail_policy', args -> 'settings', actions => names
    );
    rules constant aether.rule[] := array(
        select unnest(compiled_policy.rules) from unnest(policies) as compiled_policy
    );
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
    -- Serialise checks of an action that has a limit or requires approval, so that none reads stale usage. Locks are
    -- acquired in name order to avoid deadlocks.
    perform aether.acquire_advisory_lock(v_workflow, 'action ' || name) from (
        select distinct name from unnest(names) as name, unnest(rules) as rule_row
        where rule_row.rule_type = 'limit' and rule_row.target = name
            or rule_row.rule_type = 'approval' and rule_row.spec -> 'pinned' ? name order by name
    ) as contended;

    -- A resumed run inherits the call order and limit usage of the paused runs.
    if args ->> 'resumes_run_id' is not null then
        select resume_chain.resumed, subject_row.succeeded || resume_chain.succeeded
        into subject_row.resumed, subject_row.succeeded
        from aether.get_resumed_runs(v_workflow, args ->> 'resumes_run_id') as resume_chain;
    end if;
    -- Evaluate as if approved, so that no approval is requested for a call that another rule blocks.
    subject_row.approved := (
        select jsonb_object_agg(name, requirement.proposal -> 'names')
        from aether.select_calls_requiring_approval(v_workflow, policies, args -> 'proposals') as requirement,
            jsonb_array_elements_text(requirement.proposal -> 'names') as name
    );
    subject_row.started_at := clock_timestamp();
    violations := coalesce(
        (
            select evaluation.violations
            from aether.evaluate_policies(
                v_workflow, policies, array[subject_row], args -> 'reported', is_preview
            ) as evaluation
        ), '[]'
    );
    if subject_row.approved is not null and not violations @> '[{"verdict": "block"}]' then
        select * into approvals, denial_violations, has_new_request
        from aether.resolve_approvals(v_workflow, policies, args);
        violations := aether.rank_violations(denial_violations || violations);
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
        perform aether.record_limit_usage(v_workflow, rules, array[subject_row], args -> 'reported');
        if violations <> '[]' then
            perform aether.record_incident(v_workflow, args ->> 'environment', subject_row, policies, violations, 0);
        end if;
    end if;
    return response;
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
            select id from aether.deliveries
            where state = 'pending' and next_attempt_at <= now() and id = coalesce((args -> 'id')::bigint, id) and (
                not args ? 'workflow_id'
                or (workflow, kind, attempts) = ((select aether.find_workflow(args)), 'approval_request', 0)
            )
            order by attempts, kind <> 'approval_request', id limit batch_size for update skip locked
        ))
        returning *
    )
    select jsonb_agg(to_jsonb(claimed_deliveries) || jsonb_build_object(
        'url', endpoint.url, 'format', endpoint.format, 'secret', endpoint.secret, 'tenant_id', endpoint.tenant_id,
        'workflow_id', coalesce(w.workflow_id, endpoint.workflow_id, '*')
    )) into items
    from claimed_deliveries
    inner join aether.webhooks as endpoint on endpoint.id = claimed_deliveries.webhook
    left join aether.workflows as w on w.id = claimed_deliveries.workflow;
    return jsonb_build_object(
        'items', coalesce(items, '[]'),
        'remaining', (select count(*) from aether.deliveries where state = 'pending' and next_attempt_at <= now())
    );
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
    trace aether.traces;
    stored_body json;
    items json[] := '{}'::json[];
    claimed_bytes bigint := 0;
begin
    for trace in
        select * from aether.traces where error is null and due_at <= now() and leased_until <= now()
        order by due_at limit max_traces for update skip locked
    loop
        exit when claimed_bytes > max_bytes or (claimed_bytes > 0 and trace.attempts > 0);
        update aether.traces set
            attempts = attempts + 1, lease = gen_random_uuid(), leased_until = now() + lease_duration,
            error = case when attempts >= max_attempts then format('not stored after %s attempts', attempts) end
        where workflow = trace.workflow and run_id = trace.run_id
        returning * into trace;
        continue when trace.error is not null;
        select body into stored_body from aether.runs
        where workflow = (select aether.find_trace_workflow(trace.tenant_id, trace.run_id)) and run_id = trace.run_id;
        items := items || (
            select json_build_object(
                'home', trace.workflow, 'tenant_id', trace.tenant_id, 'run_id', trace.run_id, 'lease', trace.lease,
                'stored', stored_body, 'digests', json_agg(digest), 'parts', json_agg(body order by arrival)
            )
            from aether.trace_parts where workflow = trace.workflow and run_id = trace.run_id
        );
        claimed_bytes := claimed_bytes + trace.bytes + coalesce(octet_length(stored_body::text), 0);
        exit when trace.attempts > 1;
    end loop;
    return json_build_object('items', items, 'remaining', (
        select count(*) from (
            select from aether.traces where error is null and due_at <= now() and leased_until <= now() limit 100000
        ) as due_traces
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_compare (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select coalesce(jsonb_agg(metric_row), '[]')
    from jsonb_to_record(args) as request (
        tenant_id text, workflow_id text, by text, a text, b text, environment text, confidence float8,
        tolerance float8, lower_is_better text[], max_runs integer
    ), public.aether_compare(
        tenant_id, workflow_id, by, a, b, environment, confidence, tolerance, lower_is_better, max_runs
    ) as metric_row;
$function$;

CREATE OR REPLACE FUNCTION aether.api_confirmed_check (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    response constant jsonb := aether.api_check(args);
begin
    perform aether.confirm_key(args);
    return response;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_continue_deletion (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    deletion aether.deletions;
    deleted_count integer;
begin
    select * into deletion from aether.deletions where id = (args -> 'id')::bigint for update;
    deleted_count := case
        when deletion.run_id is not null
            then nullif(aether.delete_runs(deletion.workflows[1], array[deletion.run_id], true), 0)
        when deletion.user_id is not null then aether.delete_user_runs(deletion)
        else aether.delete_tenant_rows(deletion)
    end;
    if deleted_count is null then
        delete from aether.deletions where id = deletion.id and due_at > requested_at and due_at <= now();
        update aether.deletions set due_at = requested_at + interval '1 minute', workflow_cursor = 0
        where id = deletion.id;
    end if;
    return jsonb_build_object('deleted', coalesce(deleted_count, 0), 'remaining', (deleted_count is not null)::integer);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_create_key (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.write_audit_log(args, 'key.create', args - '{secret_hash,actor,tenant_id}'::text[]);
    insert into aether.keys (username, secret_hash, name, role, tenant_id, created_by)
    values (
        args ->> 'username', args ->> 'secret_hash', args ->> 'name', args ->> 'role', args ->> 'tenant_id',
        args ->> 'actor'
    )
    returning to_jsonb(keys) - 'secret_hash';
$function$;

CREATE OR REPLACE FUNCTION aether.api_create_waiver (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    rule_ids constant text[] := array(select id from unnest(aether.compile_policy(aether.api_policy(args))));
    waiver aether.waivers;
begin
    if args ->> 'rule' <> all(rule_ids) then
        perform aether.raise_api_error(
            422, 'invalid_request', 'rule: the policy has no such rule; it has ' || array_to_string(rule_ids[:30], ', ')
        );
    elsif (args ->> 'expires_at')::timestamptz <= now() then
        perform aether.raise_api_error(422, 'invalid_request', 'expires_at: must be in the future');
    end if;
    insert into aether.waivers (workflow, rule, reason, expires_at, created_by)
    values (v_workflow, args ->> 'rule', args ->> 'reason', (args ->> 'expires_at')::timestamptz, args ->> 'actor')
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
    insert into aether.webhooks (tenant_id, workflow_id, url, format, events, secret, created_by)
    values (
        endpoint.tenant_id, endpoint.workflow_id, endpoint.url, endpoint.format, endpoint.events, endpoint.secret,
        args ->> 'actor'
    )
    returning * into endpoint;
    perform aether.write_audit_log(args, 'webhook.create', aether.serialize_webhook(endpoint));
    return aether.serialize_webhook(endpoint);
end $function$;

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
        expires_at = now() + (expires_at - coalesce(decided_at, requested_at))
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
begin
    return json_build_object(
        'decision', aether.serialize_decision(d),
        'steps', (select body -> 'steps' from aether.runs where workflow = run_workflow and run_id = d.run_id),
        'replays', array(
            select body || jsonb_build_object('replayed_at', replayed_at, 'replayed_by', replayed_by)
            from aether.replays where workflow = d.workflow and decision = d.id order by replayed_at desc limit 20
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
                    and (v_action is null or chosen_action = v_action)
                    and (before_id is null or (decided_at, id) < (before_time, before_id))
                order by decided_at desc, id desc limit fetch_count
            ) as workflow_page
            order by workflow_page.decided_at desc, workflow_page.id desc limit fetch_count
        ) as page
        inner join aether.decisions as d using (workflow, id)
        order by d.decided_at desc, d.id desc
    ), args, 'cursor');
end $function$;

CREATE OR REPLACE FUNCTION aether.api_delete_run (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
begin
    if v_workflow is null then
        perform aether.raise_api_error(
            404, 'not_found', format('workflow_id: there is no workflow %s', args -> 'workflow_id')
        );
    end if;
    insert into aether.deletions (tenant_id, workflows, run_id, due_at)
    values (args ->> 'tenant_id', array[v_workflow], args ->> 'run_id', now() + interval '1 minute');
    perform aether.write_audit_log(args, 'run.delete', jsonb_build_object('run_id', args -> 'run_id'));
    return jsonb_build_object(
        'deleted', aether.delete_runs(v_workflow, array[args ->> 'run_id'], true), 'remaining', 0
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_delete_webhook (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    serialized constant jsonb := aether.serialize_webhook(aether.get_accessible_webhook(args));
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
        select to_jsonb(d) - 'workflow' || jsonb_build_object('workflow_id', w.workflow_id)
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
    assessment jsonb;
begin
    assessment := aether.api_observe(batch);
    raise sqlstate 'AEDRY';
exception when sqlstate 'AEDRY' then
    return assessment;
end $function$;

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
        select jsonb_build_array(run_id) as key, body from aether.runs
        where workflow = workflow_row.id and run_id > coalesce(cursor_key ->> 1, '') order by run_id limit max_records;
    elsif args ->> 'list' = 'scores' then
        open record_cursor for
        select jsonb_build_array(run_id, name) as key, json_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id, 'run_id', run_id,
            'name', name, 'value', coalesce(to_json(label), to_json(value)), 'scored_at', scored_at
        ) as body
        from aether.scores
        where workflow = workflow_row.id
            and (run_id, name) > (coalesce(cursor_key ->> 1, ''), coalesce(cursor_key ->> 2, ''))
        order by run_id, name limit max_records;
    else
        open record_cursor for
        select jsonb_build_array(id) as key, (body || jsonb_build_object('tenant_id', tenant_id))::json as body
        from aether.decisions
        where workflow = workflow_row.id and id > coalesce((cursor_key ->> 1)::bigint, 0) order by id limit max_records;
    end if;
    loop
        fetch record_cursor into item;
        exit when not found;
        page_bytes := page_bytes + octet_length(item.body::text);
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
        select to_jsonb(fact_row) || jsonb_build_object(
            'fact_id', fact_id::text, 'fact', aether.describe_fact(dimension, subject, value) || '.',
            'cursor', (to_json(first_seen) #>> '{}') || ' ' || fact_id
        )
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
    ), args, 'cursor');
end $function$;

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
            'runs', coalesce(baseline_row.assessed_runs, 0),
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
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return jsonb_build_object(
        'schema_version', (select max(version) from supabase_migrations.schema_migrations),
        'jobs', jsonb_build_object(
            'seconds_since_run', (
                select round(extract(epoch from now() - max(last_run_at))) from aether.jobs
                where last_run_at > '2000-01-01Z'
            ),
            'failing', array(select name from aether.jobs where last_error is not null order by name),
            'waiting_runs', aether.count_queued_runs()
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
    run_ids constant text[] := aether.find_runs(v_workflow, args, page_size + 1);
begin
    return json_build_object(
        'items', (
            select coalesce(json_agg(item order by started_at desc, run_id desc), '[]') from (
                select
                    r.run_id, r.started_at, r.environment, r.status, r.agent_name, r.workflow_version, r.session_id,
                    r.user_id, r.tags, r.step_count, r.latency_ms, r.input_tokens, r.output_tokens, r.cost_usd,
                    r.incomplete, r.simulated, a.position is not null as assessed, a.risk_score, a.severity,
                    coalesce(a.signal_kinds, '{}') as signal_kinds, a.guardrail_verdict
                from unnest(run_ids[:page_size]) as matched (id)
                cross join lateral (
                    select * from aether.runs where workflow = v_workflow and run_id = matched.id offset 0
                ) as r
                left join lateral (
                    select * from aether.assessments where workflow = r.workflow and run_id = r.run_id offset 0
                ) as a on true
            ) as item
        ),
        'next', (
            select (to_json(started_at) #>> '{}') || ' ' || run_id from aether.runs
            where workflow = v_workflow and run_id = run_ids[page_size] and cardinality(run_ids) > page_size
        )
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
    run_ids constant text[] := aether.find_runs(v_workflow, args, max_runs + 1);
begin
    return (
        select to_json(totals) from (
            select
                count(*) as runs, cardinality(run_ids) > max_runs as capped,
                count(*) filter (where status = 'success') as successes,
                count(*) filter (where severity in ('medium', 'high', 'critical')) as flagged,
                count(*) filter (where guardrail_verdict <> 'pass') as violating,
                percentile_cont(0.5) within group (order by latency_ms) as median_latency_ms,
                percentile_cont(0.95) within group (order by latency_ms) as p95_latency_ms,
                sum(cost_usd) as cost_usd, count(cost_usd) as priced_runs
            from unnest(run_ids[:max_runs]) as matched (id)
            cross join lateral (
                select * from aether.runs where workflow = v_workflow and run_id = matched.id offset 0
            ) as r
            left join lateral (
                select severity, guardrail_verdict from aether.assessments
                where workflow = r.workflow and run_id = r.run_id offset 0
            ) as a on true
        ) as totals
    );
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
            select to_jsonb(view_row) from public.aether_incidents as view_row
            where (view_row.tenant_id, view_row.workflow_id, view_row.id) = (w.tenant_id, w.workflow_id, page_rows.id)
        )
        from (
            select i.* from unnest(aether.list_workflow_keys(args)) as matching_workflow, lateral (
                select workflow, id from aether.incidents
                where workflow = matching_workflow and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
                    and (args ->> 'verdict' is null or verdict = args ->> 'verdict')
                    and (args ->> 'run_id' is null or run_id = args ->> 'run_id')
                order by id desc limit fetch_limit
            ) as i
            order by id desc limit fetch_limit
        ) as page_rows
        inner join aether.workflows as w on page_rows.workflow = w.id
        order by page_rows.id desc
    ), args);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_keys (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.build_page(array(
        select to_jsonb(keys) - 'secret_hash' from aether.keys
        where (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_members (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.build_page(array(
        select to_jsonb(members) from aether.members
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_observe (
  batch text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    records constant jsonb := aether.parse_batch_records(batch);
    reason constant text := aether.store_runs(records, aether.parse_batch_bodies(batch)) #>> '{0,reason}';
begin
    if reason is not null then
        perform aether.raise_api_error(409, 'already_exists', reason);
    end if;
    return (
        select aether.assess_run_immediately(aether.ensure_workflow(tenant_id, workflow_id), run_id)
        from jsonb_to_recordset(records) as (tenant_id text, workflow_id text, run_id text)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_open_session (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.admin_devices
    select args ->> 'device_hash', now() + interval '1 year'
    where args ->> 'device_hash' is not null and args ->> 'username' = 'admin' and args ->> 'parent' is null
    on conflict (device_hash) do update set expires_at = excluded.expires_at;
    insert into aether.sessions values (
        args ->> 'token_hash',
        args ->> 'username',
        least(
            now() + interval '12 hours', (select expires_at from aether.sessions where token_hash = args ->> 'parent')
        )
    )
    returning to_jsonb(expires_at);
$function$;

CREATE OR REPLACE FUNCTION aether.api_opportunity_costs (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    workflow_keys constant bigint[] := array(select id from aether.select_workflows(args));
    since constant date := coalesce((args ->> 'since')::timestamptz::date, '-infinity');
    until constant timestamptz := coalesce((args ->> 'until')::timestamptz, 'infinity');
begin
    return jsonb_build_object('items', array(
        with period_totals as not materialized (
            select * from aether.decision_totals where workflow = any(workflow_keys) and day >= since and day < until
        ),
        top_choices as (
            select
                workflow, name, chosen_action, sum(decisions) as decisions, sum(priced_decisions) as priced_decisions,
                sum(chosen_cost) filter (where priced_decisions > 0) as chosen_cost,
                sum(left_on_table) filter (where priced_decisions > 0) as left_on_table
            from period_totals group by 1, 2, 3
            order by left_on_table desc nulls last, decisions desc, 1, 2, 3 limit (args -> 'limit')::integer
        ),
        -- Only the returned choices need daily totals.
        top_choice_totals as materialized (
            select * from period_totals
            where workflow = any(array(select distinct workflow from top_choices))
                and (workflow, name, chosen_action) in (select workflow, name, chosen_action from top_choices)
        ),
        best_alternatives as (
            select distinct on (1, 2, 3) workflow, name, chosen_action, cheapest_alternative
            from top_choice_totals where left_on_table > 0 group by 1, 2, 3, 4
            order by 1, 2, 3, sum(left_on_table) desc, 4
        ),
        daily_series as (
            select workflow, name, chosen_action, jsonb_agg(day_totals order by day) as days
            from (
                select workflow, name, chosen_action, day, jsonb_build_object(
                    'day', day, 'decisions', sum(decisions),
                    'left_on_table', sum(left_on_table) filter (where priced_decisions > 0)
                ) as day_totals
                from top_choice_totals group by 1, 2, 3, 4
            ) as choice_days
            group by 1, 2, 3
        )
        select to_jsonb(item) - 'workflow' from (
            select * from top_choices
            inner join (select id as workflow, tenant_id, nullif(workflow_id, '') as workflow_id from aether.workflows)
                as workflow_names using (workflow)
            inner join daily_series using (workflow, name, chosen_action)
            left join best_alternatives using (workflow, name, chosen_action)
        ) as item
        order by left_on_table desc nulls last, decisions desc, workflow, name, chosen_action
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_pending_traces (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.build_page(array(
        select jsonb_build_object(
            'id', sort_key, 'tenant_id', tenant_id, 'trace_id', run_id, 'span_count', span_count,
            'received_at', received_at, 'due_at', due_at, 'error', error
        )
        from aether.traces, concat_ws(' ', to_char(received_at, 'YYYYMMDDHH24MISSUS'), run_id, tenant_id) as sort_key
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and (args ->> 'cursor' is null or sort_key < args ->> 'cursor')
        order by sort_key desc limit (args -> 'limit')::integer + 1
    ), args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_pin_reference (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    min_runs constant integer := 30;
    max_runs constant integer := 320;
    v_workflow constant bigint := aether.find_workflow(args);
    v_since constant timestamptz := coalesce((args ->> 'since')::timestamptz, '-infinity');
    v_until constant timestamptz := coalesce((args ->> 'until')::timestamptz, 'infinity');
    environments constant text[] := array(
        select environment from aether.baselines
        where workflow = v_workflow and environment = coalesce(args ->> 'environment', environment) order by 1
    );
    baseline_row aether.baselines;
    period record;
    pinned jsonb;
begin
    if cardinality(environments) = 0 then
        perform aether.raise_api_error(404, 'not_found', 'environment: this workflow has no runs in that environment');
    elsif cardinality(environments) > 1 then
        perform aether.raise_api_error(
            422, 'invalid_request', 'environment: name one of ' || array_to_string(environments, ', ')
        );
    end if;
    baseline_row := aether.ensure_baseline(v_workflow, environments[1]);
    with period_runs as (
        select position, started_at from aether.assessments
        where baseline = baseline_row.id and position is not null
            and started_at >= v_since and started_at < v_until
        order by position desc limit case when args ->> 'since' is null then max_runs end
    ),
    numbered_runs as (
        select *, row_number() over (order by position) as run_number, count(*) over () as run_count from period_runs
    )
    select
        count(*) as runs, min(started_at) as since, max(started_at) as until,
        array_agg(position order by position)
            filter (where run_number * max_runs / run_count > (run_number - 1) * max_runs / run_count) as positions
    into period from numbered_runs;
    if period.runs < min_runs then
        perform aether.raise_api_error(
            422, 'invalid_request',
            format('since: a reference needs %s runs, and that period has %s', min_runs, period.runs)
        );
    end if;

    delete from aether.pinned_references where workflow = baseline_row.workflow and baseline = baseline_row.id;
    insert into aether.pinned_references values (
        baseline_row.workflow, baseline_row.id, baseline_row.environment, period.since, period.until, period.runs,
        args ->> 'actor', now(), aether.build_feature_history(baseline_row, period.positions)
    )
    on conflict do nothing;
    pinned := aether.api_references(args) #> '{items,0}';
    perform aether.write_audit_log(args, 'reference.pin', pinned - '{pinned_by,pinned_at}'::text[]);
    return pinned;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_policy (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    policy_row aether.policies;
begin
    select * into policy_row from aether.policies
    where workflow = aether.find_workflow(args) and version = coalesce((args ->> 'version')::integer, version)
    order by version desc limit 1;
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', concat(
                'workflow_id: ', args ->> 'workflow_id', ' has no policy', ' version ' || (args ->> 'version')
            )
        );
    end if;
    return aether.serialize_policy(policy_row);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_policy_mode (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return jsonb_build_object(
        'mode', coalesce((aether.get_current_policy(aether.find_workflow(args))).document ->> 'mode', 'none')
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
            when rule_row.spec ? 'learns' then jsonb_build_object(
                'warming_up', not rule_row.spec ? 'armed', 'learned', aether.get_learned_names(rule_row)
            )
            else '{}'
        end
    ), '[]'), 'next', null)
    from unnest(aether.get_effective_policies(aether.find_workflow(args), null, null)) as compiled_policy,
        unnest(compiled_policy.rules) as rule_row;
$function$;

CREATE OR REPLACE FUNCTION aether.api_policy_versions (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.build_page(array(
        select aether.serialize_policy(policy_row) from aether.policies as policy_row
        where workflow = aether.find_workflow(args) and (version >= (args ->> 'cursor')::integer) is not true
        order by version desc limit (args ->> 'limit')::integer + 1
    ), args, 'version');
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

CREATE OR REPLACE FUNCTION aether.api_remove_member (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    removed_member jsonb;
begin
    delete from aether.members where user_id = (args ->> 'user_id')::uuid and tenant_id = args ->> 'tenant_id'
    returning to_jsonb(members) into removed_member;
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('user_id: %s is not a member of %s', args ->> 'user_id', args -> 'tenant_id')
        );
    end if;
    perform aether.write_audit_log(args, 'member.remove', jsonb_build_object('user_id', args -> 'user_id'));
    return removed_member;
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
        delete from aether.audit_log where tenant_id = v_tenant_id;
    end if;
    -- The audit log must not contain the deleted user_id.
    perform aether.write_audit_log(args, case when v_user_id is null then 'tenant.delete' else 'user.delete' end);
    return to_jsonb(deletion_id);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_retention (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_object(
        'tenant_id', args -> 'tenant_id',
        'days', (select days from aether.retention where tenant_id = args ->> 'tenant_id')
    );
$function$;

CREATE OR REPLACE FUNCTION aether.api_retry_set_aside (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    with failed_assessments as (
        delete from aether.assessments
        where error is not null and workflow in (
            select id from aether.workflows where args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id'
        )
        returning workflow, baseline, run_id, assessed_at
    ),
    inserted_queue_entries as (
        insert into aether.assessment_queue (workflow, baseline, weight, run_id)
        select workflow, baseline, 1000, run_id from failed_assessments order by assessed_at
    )
    select to_jsonb(count(*)) from failed_assessments;
$function$;

CREATE OR REPLACE FUNCTION aether.api_retry_traces (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    with reset_traces as (
        update aether.traces set error = null, attempts = 0, lease = null, leased_until = '-infinity'
        where error is not null and tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
        returning run_id
    )
    select to_jsonb(count(*)) from reset_traces;
$function$;

CREATE OR REPLACE FUNCTION aether.api_revoke_key (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    revoked_key jsonb;
begin
    update aether.keys set revoked_at = coalesce(revoked_at, now())
    where username = args ->> 'username' and (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
    returning to_jsonb(keys) - 'secret_hash' into revoked_key;
    if not found then
        perform aether.raise_api_error(404, 'not_found', format('username: there is no key %s', args -> 'username'));
    end if;
    perform aether.write_audit_log(
        args || revoked_key, 'key.revoke', jsonb_build_object('username', revoked_key -> 'username')
    );
    return revoked_key;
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
begin
    update aether.waivers set expires_at = now(), revoked_by = args ->> 'actor'
    where workflow = aether.find_workflow(args) and id = (args ->> 'id')::bigint and expires_at > now()
    returning * into waiver;
    if not found then
        perform aether.raise_api_error(404, 'not_found', 'waiver_id: no active waiver has this id');
    end if;
    perform aether.write_audit_log(args, 'waiver.revoke', aether.serialize_waiver(waiver));
    return aether.serialize_waiver(waiver);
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
        'run', stored_run.body,
        'assessment', aether.get_assessment(stored_run.workflow, stored_run.run_id),
        'decisions', aether.list_run_decisions(stored_run.workflow, stored_run.run_id),
        'scores', (
            select coalesce(json_object_agg(name, coalesce(to_json(label), to_json(value))), '{}')
            from aether.scores where workflow = stored_run.workflow and run_id = stored_run.run_id
        ),
        'measures', json_build_object(
            'step_count', stored_run.step_count, 'latency_ms', stored_run.latency_ms,
            'payload_bytes', stored_run.payload_bytes, 'input_tokens', stored_run.input_tokens,
            'output_tokens', stored_run.output_tokens, 'cost_usd', stored_run.cost_usd,
            'step_costs', stored_run.step_costs, 'model_usage', coalesce(stored_run.model_usage, '[]')
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_set_retention (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    delete from aether.retention where tenant_id = args ->> 'tenant_id' and args ->> 'days' is null;
    insert into aether.retention
    select args ->> 'tenant_id', (args ->> 'days')::integer where args ->> 'days' is not null
    on conflict (tenant_id) do update set days = excluded.days;
    select aether.write_audit_log(args, 'retention.set', jsonb_build_object('days', args -> 'days'));
    select aether.api_retention(args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_settle_decisions (
  args jsonb
)
  RETURNS integer
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.link_due_decisions();
$function$;

CREATE OR REPLACE FUNCTION aether.api_store_decisions (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    stored_indexes integer[];
begin
    with incoming as materialized (
        select distinct on (tenant_id, decision_id) *
        from jsonb_to_recordset(batch) as (
            index integer, tenant_id text, workflow_id text, decision_id text, run_id text, name text,
            decided_at timestamptz, chosen_action text, chosen_cost numeric, cheapest_alternative text,
            cheapest_cost numeric, opportunity_costs jsonb, facts text[], body jsonb
        )
        order by tenant_id, decision_id, index
    ),
    inserted_decisions as (
        insert into aether.decisions (
            workflow, decided_at, tenant_id, decision_id, run_id, name, chosen_action, chosen_cost,
            cheapest_alternative, cheapest_cost, opportunity_costs, body
        )
        select
            coalesce(
                -- A deleted run's decision must not be linked to another run with the same id. It goes to the unnamed
                -- workflow, whose tombstone rejects it.
                case when workflow_id is null and not aether.is_tombstoned(tenant_id, '', run_id, null, decided_at)
                    then aether.find_run_workflow(tenant_id, run_id)
                end,
                aether.ensure_workflow(tenant_id, coalesce(workflow_id, ''))
            ),
            decided_at, tenant_id, decision_id, run_id, name, chosen_action, chosen_cost, cheapest_alternative,
            cheapest_cost, opportunity_costs, body
        from incoming
        on conflict do nothing
        returning workflow, id, tenant_id, decision_id
    ),
    inserted_pending_decisions as (
        insert into aether.pending_decisions (workflow, decision, run_id, facts)
        select workflow, id, run_id, facts from inserted_decisions inner join incoming using (tenant_id, decision_id)
        where facts is not null
    )
    select array(select index from inserted_decisions inner join incoming using (tenant_id, decision_id))
    into stored_indexes;

    -- A separate statement, so that its snapshot includes a duplicate that a concurrent sender has just committed.
    return (
        select coalesce(jsonb_agg(case
            when submitted.body is distinct from (
                select d.body from aether.decisions as d
                where d.decision_id = submitted.decision_id and d.tenant_id = submitted.tenant_id
            ) then aether.build_rejection(
                index, 'already_exists',
                format('decision_id: %s is already stored with a different body', to_json(decision_id))
            )
            else aether.build_rejection(index, null, null)
        end), '[]')
        from jsonb_to_recordset(batch) as submitted (index integer, tenant_id text, decision_id text, body jsonb)
        where index <> all(stored_indexes)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_losses (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.drop_reports (workflow, loss_id, reason, count)
    select aether.ensure_workflow(tenant_id, workflow_id), loss_id, reason, count
    from jsonb_to_recordset(batch) as (tenant_id text, workflow_id text, loss_id text, reason text, count bigint)
    order by 1, 2
    on conflict do nothing;
    select '[]'::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.api_store_open_runs (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.open_runs as existing (workflow, run_id, environment, started_at, step_count, last_step)
    select distinct on (1, 2)
        aether.ensure_workflow(tenant_id, workflow_id), run_id, environment, started_at, step_count, last_step
    from jsonb_to_recordset(batch) as (
        tenant_id text, workflow_id text, run_id text, environment text, started_at timestamptz, step_count bigint,
        last_step text
    )
    order by 1, 2, step_count desc
    on conflict (workflow, run_id) do update
    set step_count = excluded.step_count, last_step = excluded.last_step, reported_at = now()
    where excluded.step_count >= existing.step_count;
    select '[]'::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.api_store_replay (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    d constant aether.decisions := aether.find_decision(args);
    replay constant jsonb := args -> 'replay';
begin
    if d.body #> array['alternatives', replay ->> 'index', 'action'] is distinct from replay -> 'action' then
        perform aether.raise_api_error(
            422, 'invalid_request', 'action: the decision has no such alternative at that index'
        );
    end if;
    insert into aether.replays (workflow, decision, replay_id, replayed_by, body)
    values (d.workflow, d.id, replay ->> 'replay_id', args ->> 'actor', replay)
    on conflict do nothing;
    return jsonb_build_object('replay_id', replay -> 'replay_id');
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_runs (
  batch text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    return aether.store_runs(aether.parse_batch_records(batch), aether.parse_batch_bodies(batch));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_scores (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.scores as existing
    select distinct on (1, 2, 3)
        aether.ensure_workflow(tenant_id, workflow_id), run_id, name, value, label, coalesce(scored_at, now())
    from jsonb_to_recordset(batch) as (
        index integer, tenant_id text, workflow_id text, run_id text, name text, value float8, label text,
        scored_at timestamptz
    )
    order by 1, 2, 3, 6 desc, index desc
    on conflict (workflow, run_id, name) do update
    set value = excluded.value, label = excluded.label, scored_at = excluded.scored_at
    where excluded.scored_at >= existing.scored_at;
    select '[]'::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.api_store_trace_parts (
  batch json
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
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
        select submitted.*, staging_workflow,
            coalesce(t.span_count, 0) + sum(submitted.span_count) over preceding_parts <= max_spans
            and coalesce(t.bytes, 0) + sum(submitted.bytes) over preceding_parts <= max_bytes as is_within_limits
        from json_to_recordset(batch) as submitted (
            index integer, tenant_id text collate "C", run_id text collate "C", digest uuid, quiet interval,
            span_count integer, bytes integer, body json
        )
        cross join aether.ensure_workflow(submitted.tenant_id collate "default", '') as staging_workflow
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
    upserted_traces as (
        insert into aether.traces as t (workflow, tenant_id, run_id, idle_timeout, due_at, span_count, bytes)
        select staging_workflow, tenant_id, run_id, min(quiet), now() + min(quiet), sum(span_count), sum(bytes)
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
    records constant jsonb := aether.parse_batch_records(batch);
    bodies constant text[] := aether.parse_batch_bodies(batch);
    submitted_traces constant aether.assembled_trace[] := array(
        -- In the operation's JSON, the staging workflow has the key `home`.
        select (index, home, tenant_id, run_id, lease, change, digests)::aether.assembled_trace
        from jsonb_to_recordset(records) as (
            index integer, home bigint, tenant_id text, run_id text, lease uuid, change text, digests uuid[]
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
    trace aether.assembled_trace;
    rejections jsonb := '[]'::jsonb;
begin
    for trace in select * from unnest(leased_traces) where change = 'extended' loop
        record_number := array_position(indexes, trace.index);
        begin
            perform aether.extend_run(
                aether.find_trace_workflow(trace.tenant_id, trace.run_id), records -> (record_number - 1),
                bodies[record_number]::json
            );
        exception
            -- Transient database errors are not caused by the trace, so it is retried.
            when transaction_rollback or insufficient_resources or lock_not_available or system_error then
                raise;
            when others then
                rejections := rejections || aether.build_rejection(trace.index, 'invalid_request', sqlerrm);
        end;
    end loop;
    rejections := rejections || (
        select aether.store_runs(coalesce(jsonb_agg(records -> (run_number - 1)), '[]'), array_agg(bodies[run_number]))
        from unnest(leased_traces), array_position(indexes, index) as run_number where change = 'new'
    );

    leased_traces := array(
        select candidate from unnest(leased_traces) as candidate where candidate.index not in (
            select index from jsonb_to_recordset(rejections) as rejection (index integer, reason text)
            where reason is not null
        )
    );
    foreach trace in array leased_traces loop
        delete from aether.trace_parts
        where workflow = trace.staging_workflow and run_id = trace.run_id and digest = any(trace.digests);
        -- Spans that arrived during assembly are now late spans.
        update aether.traces set
            span_count = remaining_parts.span_count, bytes = remaining_parts.bytes, idle_timeout = '0', due_at = now(),
            attempts = 0, lease = null, leased_until = '-infinity'
        from (
            select sum(span_count) as span_count, sum(bytes) as bytes from aether.trace_parts
            where workflow = trace.staging_workflow and run_id = trace.run_id having count(*) > 0
        ) as remaining_parts
        where workflow = trace.staging_workflow and run_id = trace.run_id;
        if not found then
            delete from aether.traces where workflow = trace.staging_workflow and run_id = trace.run_id;
        end if;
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
    return jsonb_strip_nulls(aether.suggest_lists(subjects) || aether.suggest_call_rules(subjects) || (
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
begin
    insert into aether.deliveries (workflow, webhook, kind, events, next_attempt_at)
    select 0, id, 'test', jsonb_build_array(jsonb_build_object(
        'summary', 'Aether can reach this webhook.', 'run_id', null, 'detail', '{}'::jsonb, 'occurred_at', now()
    )), now()
    from aether.get_accessible_webhook(args)
    returning id into delivery_id;
    return aether.api_claim_deliveries(jsonb_build_object('id', delivery_id)) #> '{items,0}';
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
    v_grain constant text := coalesce(args ->> 'grain', (
        select case when count(distinct period) > max_days_at_hourly_grain then 'day' else 'hour' end
        from aether.rollups
        where workflow = v_workflow and grain = 'day'
            and period >= coalesce((args ->> 'since')::timestamptz, '-infinity')
    ));
begin
    return jsonb_build_object('grain', v_grain, 'items', array(
        select to_jsonb(period_totals) from (
            select
                period, sum(runs) as runs, sum(successes) as successes, sum(failures) as failures,
                sum(flagged) as flagged, sum(warned) as warned, sum(blocked) as blocked,
                sum(steps)::float8 / sum(runs) as mean_steps,
                sum(latency_ms) / nullif(sum(runs_with_latency), 0) as mean_latency_ms,
                sum(tokens)::float8 / nullif(sum(runs_with_tokens), 0) as mean_tokens,
                sum(cost_usd) / nullif(sum(priced_runs), 0) as mean_cost_usd
            from aether.rollups
            where workflow = v_workflow and grain = v_grain and runs > 0
                and period >= coalesce(date_trunc(v_grain, (args ->> 'since')::timestamptz), '-infinity')
                and (args ->> 'environment' is null or environment = args ->> 'environment')
            group by period order by period desc limit max_periods
        ) as period_totals order by period
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_turn_away (
  batch text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    submitted record;
    rejections jsonb[] := array[]::jsonb[];
begin
    for submitted in
        select record_fields.*, record_time
        from jsonb_to_recordset(aether.parse_batch_records(batch)) as record_fields (
            index integer, tenant_id text, workflow_id text, run_id text, user_id text, started_at timestamptz,
            scored_at timestamptz, decided_at timestamptz
        ), coalesce(started_at, scored_at, decided_at, now()) as record_time
        where aether.is_tombstoned(tenant_id, coalesce(workflow_id, ''), run_id, user_id, record_time)
    loop
        rejections := rejections
            || aether.build_rejection(submitted.index, 'record_deleted', aether.get_tombstone_message());
        if not aether.is_tombstoned(
            submitted.tenant_id, coalesce(submitted.workflow_id, ''), submitted.run_id, null, submitted.record_time
        ) then
            perform aether.delete_unstored_runs(
                aether.ensure_workflow(submitted.tenant_id, submitted.workflow_id), array[submitted.run_id]
            );
        end if;
    end loop;
    return to_jsonb(rejections);
end $function$;

CREATE OR REPLACE FUNCTION aether.api_unpin_reference (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    with removed as (
        delete from aether.pinned_references
        where workflow = aether.find_workflow(args) and environment = coalesce(args ->> 'environment', environment)
        returning environment
    )
    select jsonb_build_object('removed', count(*))
    from removed, aether.write_audit_log(args, 'reference.unpin', jsonb_build_object('environment', environment));
$function$;

CREATE OR REPLACE FUNCTION aether.api_usage (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    max_items constant integer := 1000;
    group_by constant text := args ->> 'by';
    v_environment constant text := args ->> 'environment';
    since constant date := coalesce((args ->> 'since')::timestamptz::date, '-infinity');
begin
    return jsonb_build_object('by', group_by, 'items', array(
        select to_jsonb(totals) from (
            select
                nullif(case group_by when 'model' then model when 'user' then user_id else day::text end, '') as key,
                sum(calls) as calls, sum(unpriced_calls) as unpriced_calls, sum(input_tokens) as input_tokens,
                sum(output_tokens) as output_tokens, sum(cached_input_tokens) as cached_input_tokens,
                case when sum(calls) > sum(unpriced_calls) then sum(cost_usd) end as cost_usd
            from aether.daily_usage
            where workflow = v_workflow and calls > 0 and day >= since
                and (v_environment is null or environment = v_environment)
            group by 1
        ) as totals
        order by case when group_by = 'day' then key end desc, cost_usd desc nulls last, input_tokens desc
        limit max_items
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_variants (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with recent_runs as (
        select terms, started_at from aether.runs where workflow = (select aether.find_workflow(args))
        order by started_at desc limit 5000
    ),
    variant_counts as (
        select split_part(term, '=', 1) as by, substring(term from '=(.*)') as value, count(*) as runs,
            min(started_at) as first_seen, max(started_at) as last_seen
        from recent_runs, unnest(tsvector_to_array(terms)) as term
        group by term
        having split_part(term, '=', 1) in ('version', 'model', 'prompt', 'environment', 'tag')
        order by 3 desc, term limit 500
    )
    select jsonb_build_object('items', coalesce(jsonb_agg(variant_counts order by first_seen, value), '[]'))
    from variant_counts;
$function$;

CREATE OR REPLACE FUNCTION aether.api_waivers (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select aether.build_page(array(
        select aether.serialize_waiver(waiver) from aether.waivers as waiver
        where workflow = aether.find_workflow(args) and (id >= (args ->> 'cursor')::bigint) is not true
        order by id desc limit (args ->> 'limit')::integer + 1
    ), args);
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
        select aether.serialize_webhook(endpoint) from aether.webhooks as endpoint
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$function$;

CREATE OR REPLACE FUNCTION aether.api_work()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET jit TO 'off'
  AS $function$
declare
    job aether.jobs;
    remaining_count integer;
    error_message text;
begin
    select * into job from aether.jobs where remaining > 0 or last_run_at + run_interval <= now()
    order by last_run_at limit 1 for no key update skip locked;
    if found then
        begin
            execute format('select aether.%I()', job.name) into remaining_count;
        exception
            when deadlock_detected then
                remaining_count := 1;
            -- `others` excludes a statement timeout. A job whose last_run_at never advanced would block the rest.
            when query_canceled or others then
                error_message := sqlerrm;
        end;
        update aether.jobs
        set remaining = coalesce(remaining_count, 0), last_run_at = clock_timestamp(), last_error = error_message
        where name = job.name;
    end if;
    return (select sum(greatest(remaining, (last_run_at + run_interval <= now())::integer)) from aether.jobs);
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
                where workflow = w.id
                    and not exists (select from aether.runs where workflow = w.id and run_id = open_run.run_id)
                order by started_at desc limit 20
            ),
            'trend', array(
                select to_jsonb(daily_totals) from (
                    select period, sum(runs) as runs, sum(flagged) as flagged from aether.rollups
                    where workflow = w.id and grain = 'day' group by period order by period desc limit 14
                ) as daily_totals order by period
            )
        )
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

CREATE OR REPLACE FUNCTION aether.append_to_series (
  baseline_row aether.baselines,
  p_series     text,
  new_samples  double precision[],
  max_length   integer
)
  RETURNS double precision[]
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    extended constant double precision[] := (
        select samples from aether.recent_values
        where workflow = baseline_row.workflow and baseline = baseline_row.id and series = p_series
    ) || new_samples;
begin
    insert into aether.recent_values
    values (baseline_row.workflow, baseline_row.id, p_series, extended[cardinality(extended) - max_length + 1:])
    on conflict (workflow, baseline, series) do update set samples = excluded.samples;
    return extended;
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
    views constant regclass[] := array(select distinct view_oid from aether.list_view_sources());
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
        perform aether.grant_view_access(views);
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.apply_learned_allowlists (
  rules      aether.rule[],
  allowlists aether.learned_allowlists[],
  settings   jsonb,
  is_stored  boolean
)
  RETURNS aether.rule[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    default_warm_up constant integer := 3;
begin
    return array(
        select (
            rule_row.id, rule_row.kind, rule_row.rule_type, rule_row.target,
            case when allowlist.dimension is null then rule_row.allowed else array(
                select key from jsonb_each(allowlist.last_seen_by_fact)
                where (
                    (value -> 0)::bigint <= allowlist.training_run_count - (settings ->> 'max_observations')::bigint
                ) is not true and (
                    (value -> 1)::numeric
                    < allowlist.latest_run_epoch - 86400 * (settings ->> 'sliding_window_days')::numeric
                ) is not true
            ) end,
            rule_row.required,
            case
                when allowlist.training_run_count + case when is_stored then allowlist.excluded_run_count else 0 end
                    >= coalesce((settings ->> 'observations_before_guardrails')::bigint, default_warm_up)
                    then rule_row.spec || '{"armed": true}'
                else rule_row.spec
            end
        )::aether.rule
        from unnest(rules) with ordinality as rule_row
        left join unnest(allowlists) as allowlist on rule_row.spec ? 'learns' and allowlist.dimension = rule_row.target
        order by rule_row.ordinality
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.apply_retention()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    run_batch_size constant integer := 500;
    record_batch_size constant integer := 2000;
    relation text;
    time_column text;
    deleted_count bigint;
    unfinished_table_count integer := 0;
begin
    perform aether.delete_runs(selected_workflow.workflow, array(
        select run_id from aether.runs where workflow = selected_workflow.workflow and started_at < cutoff
        order by started_at limit run_batch_size
    ), false)
    from (
        select * from aether.list_retention_cutoffs() as cutoffs
        where (select min(started_at) from aether.runs where workflow = cutoffs.workflow) < cutoff
        order by random() limit 1
    ) as selected_workflow;
    if found then
        return 1;
    end if;
    for relation, time_column in
        values ('scores', 'scored_at'), ('decisions', 'decided_at'), ('open_runs', 'reported_at'),
            ('drop_reports', 'reported_at'), ('incidents', 'created_at'), ('approvals', 'expires_at'),
            ('deliveries', 'next_attempt_at'), ('alerts', 'closed_at'), ('traces', 'due_at')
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

CREATE OR REPLACE FUNCTION aether.apply_upper_bound (
  criteria aether.run_filter,
  until    timestamp with time zone,
  run_id   text
)
  RETURNS aether.run_filter
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case
        when until < criteria.until then
            (criteria.since, until, run_id, criteria.terms, criteria.severities, criteria.verdicts)::aether.run_filter
        else criteria
    end;
$function$;

CREATE OR REPLACE FUNCTION aether.assess_baseline (
  p_baseline bigint
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_batch_size constant integer := 200;
    max_batch_weight constant integer := 30000;
    baseline_row aether.baselines;
    run_ids text[];
begin
    select * into baseline_row from aether.baselines where id = p_baseline for no key update;
    with queue_head as (
        select arrival, sum(weight) over (order by arrival) - weight as preceding_weight
        from aether.assessment_queue where workflow = baseline_row.workflow and baseline = baseline_row.id
        order by arrival limit max_batch_size
    ),
    dequeued as (
        delete from aether.assessment_queue
        where workflow = baseline_row.workflow and baseline = baseline_row.id
            and arrival <= (select max(arrival) from queue_head where preceding_weight < max_batch_weight)
        returning run_id, arrival
    )
    select array_agg(run_id order by arrival) into run_ids from dequeued;
    if run_ids is not null then
        perform aether.assess_runs_isolating_errors(baseline_row.id, run_ids, 0);
    end if;
    return coalesce(cardinality(run_ids), 0);
end $function$;

CREATE OR REPLACE FUNCTION aether.assess_run_batch (
  baseline_row aether.baselines,
  run_ids      text[],
  p_lag        integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform aether.subtract_approval_wait_time(baseline_row.workflow, run_ids);
    with verdicts as materialized (select * from aether.evaluate_runs(baseline_row, run_ids)),
    run_signals as materialized (select * from aether.detect_signals(baseline_row, run_ids))
    insert into aether.assessments (
        workflow, baseline, position, started_at, run_id, lag, risk_score, severity, baseline_run_count,
        signal_kinds, signals, explanations, guardrail_verdict, guardrail_result
    )
    select
        baseline_row.workflow, baseline_row.id, baseline_row.assessed_runs + batch_run.run_number,
        (
            select started_at from aether.runs
            where runs.workflow = baseline_row.workflow and runs.run_id = batch_run.run_id
        ),
        run_id, p_lag, run_signals.risk_score, run_signals.severity, run_signals.baseline_run_count,
        array(select distinct signal ->> 'kind' from jsonb_array_elements(run_signals.signals) as signal order by 1),
        nullif(run_signals.signals, '[]'), nullif(run_signals.explanations, '[]'), verdicts.verdict, verdicts.result
    from unnest(run_ids) with ordinality as batch_run (run_id, run_number)
    left join run_signals using (run_id)
    left join verdicts using (run_id);

    perform aether.detect_shifts(baseline_row, run_ids);
    perform aether.raise_run_alerts(baseline_row, run_ids);
    perform aether.update_rollups(baseline_row.workflow, run_ids, 1);
    perform aether.link_run_decisions(baseline_row.workflow, run_ids);
    update aether.baselines
    set assessed_runs = assessed_runs + cardinality(run_ids), assessed_at = clock_timestamp()
    where id = baseline_row.id;
end $function$;

CREATE OR REPLACE FUNCTION aether.assess_run_immediately (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_inline_queue_length constant integer := 50;
    v_baseline bigint;
    queue_length integer;
begin
    select id into v_baseline from aether.baselines
    where id = (select baseline from aether.runs where workflow = p_workflow and run_id = p_run_id)
    for no key update;
    select count(*) into queue_length from aether.assessment_queue
    where workflow = p_workflow and baseline = v_baseline;
    if queue_length <= max_inline_queue_length then
        perform aether.assess_baseline(v_baseline);
    end if;
    delete from aether.assessment_queue where workflow = p_workflow and baseline = v_baseline and run_id = p_run_id;
    if found then
        perform aether.assess_runs_isolating_errors(v_baseline, array[p_run_id], queue_length - 1);
    end if;
    return aether.get_assessment(p_workflow, p_run_id);
end $function$;

CREATE OR REPLACE FUNCTION aether.assess_runs_isolating_errors (
  p_baseline bigint,
  run_ids    text[],
  p_lag      integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    baseline_row aether.baselines;
    half_size constant integer := cardinality(run_ids) / 2;
begin
    select * into baseline_row from aether.baselines where id = p_baseline;
    perform aether.assess_run_batch(baseline_row, run_ids, p_lag);
exception
    -- Transient database errors are not caused by the run, so it stays in the queue.
    when transaction_rollback or insufficient_resources or lock_not_available or system_error then
        raise;
    when others then
        if half_size > 0 then
            perform aether.assess_runs_isolating_errors(p_baseline, run_ids[:half_size], p_lag);
            perform aether.assess_runs_isolating_errors(p_baseline, run_ids[half_size + 1:], p_lag);
        else
            insert into aether.assessments (workflow, baseline, started_at, run_id, error)
            select workflow, baseline, started_at, run_id, sqlerrm
            from aether.runs where workflow = baseline_row.workflow and run_id = run_ids[1];
        end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.backtest_all_partitions (
  p_workflow bigint,
  rules      aether.rule[],
  run_ids    text[]
)
  RETURNS TABLE (
    run_offset     integer,
    violations     aether.violation[],
    period_charges aether.limit_charge[]
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return query
    select * from aether.backtest_partition(p_workflow, rules, run_ids, 0)
    union all select * from aether.backtest_partition(p_workflow, rules, run_ids, 1)
    union all select * from aether.backtest_partition(p_workflow, rules, run_ids, 2)
    union all select * from aether.backtest_partition(p_workflow, rules, run_ids, 3)
    union all select * from aether.backtest_partition(p_workflow, rules, run_ids, 4)
    union all select * from aether.backtest_partition(p_workflow, rules, run_ids, 5);
end $function$;

CREATE OR REPLACE FUNCTION aether.backtest_partition (
  p_workflow      bigint,
  rules           aether.rule[],
  run_ids         text[],
  partition_index integer
)
  RETURNS TABLE (
    run_offset     integer,
    violations     aether.violation[],
    period_charges aether.limit_charge[]
  )
  LANGUAGE plpgsql
  STABLE
  PARALLEL SAFE
  COST 1e+06
  SET search_path TO ''
  AS $function$
declare
    chunk_size constant integer := 1000;
    partition_count constant integer := 6;
    period_rule_indexes constant bigint[] := array(
        select ordinality from unnest(rules) with ordinality where spec ? 'period_seconds'
    );
    subjects aether.subject[];
    run_charges aether.limit_charge[];
begin
    for chunk_start in chunk_size * partition_index..cardinality(run_ids) - 1 by chunk_size * partition_count loop
        run_offset := chunk_start;
        subjects := aether.load_subjects(p_workflow, run_ids[chunk_start + 1:chunk_start + chunk_size]);
        select array_agg(charge) filter (where charge.rule_index = any(period_rule_indexes)),
            array_agg(charge) filter (where charge.rule_index <> all(period_rule_indexes))
        into period_charges, run_charges from unnest(aether.compute_charges(p_workflow, rules, subjects)) as charge;
        violations := array(
            select violation from aether.find_violations(p_workflow, rules, subjects) as violation
            where not violation.is_approved
            union all
            select violation from aether.find_limit_violations(rules, run_charges) as violation
        );
        return next;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.build_backtest_rules (
  p_workflow bigint,
  draft      jsonb,
  run_ids    text[]
)
  RETURNS aether.rule[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_training_runs constant integer := 1000;
    rules constant aether.rule[] := aether.compile_and_validate_policy(draft);
    settings constant jsonb := draft -> 'dynamic_baseline';
    warm_up constant integer := coalesce((settings -> 'observations_before_guardrails')::integer, 3);
    since constant timestamptz := (
        select started_at from aether.runs where workflow = p_workflow and run_id = run_ids[1]
    );
    training_subjects aether.subject[];
    first_runs aether.subject[];
begin
    if not exists (select from unnest(rules) where spec ? 'learns') then
        return rules;
    end if;
    training_subjects := aether.select_training_runs(
        p_workflow, rules, aether.select_clean_run_ids(p_workflow, null, since, max_training_runs, false)
    );
    if cardinality(training_subjects) < warm_up then
        first_runs := aether.load_subjects(p_workflow, run_ids[:500 + 5 * warm_up]);
        training_subjects := training_subjects || array(
            select first_runs[run_index] from (
                select generate_subscripts(first_runs, 1)
                except select subject_index from aether.find_violations(p_workflow, rules, first_runs)
            ) as passing (run_index)
            where (first_runs[run_index]).status <> 'blocked' order by run_index
            limit warm_up - cardinality(training_subjects)
        );
    end if;
    return aether.apply_learned_allowlists(rules, array(
        select aether.train_allowlist((p_workflow, target, 0, 0, null, '{}'), training_subjects) from unnest(rules)
        where spec ? 'learns'
    ), settings, true);
end $function$;

CREATE OR REPLACE FUNCTION aether.build_comparisons (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS aether.baseline_comparison[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_window_size constant integer := aether.get_baseline_window_size();
    default_warm_up constant integer := 3;
begin
    return array(
        with batch as materialized (
            select
                batch_run.run_index::integer,
                least(baseline_row.assessed_runs + batch_run.run_index - 1, max_window_size)::integer
                    as default_window_size,
                run.*
            from unnest(run_ids) with ordinality as batch_run (id, run_index), lateral (
                select started_at, observations_before_guardrails, max_observations, sliding_window_days
                from aether.runs where workflow = baseline_row.workflow and run_id = batch_run.id offset 0
            ) as run
        ),
        start_times as materialized (
            select array(
                select started_at from aether.assessments
                where baseline = baseline_row.id and position > baseline_row.assessed_runs - max_window_size
                order by position
            ) || array(select started_at from batch order by run_index) as times
        ),
        requested_windows as materialized (
            select
                run_index, default_window_size, max_observations,
                coalesce(observations_before_guardrails, default_warm_up) as warm_up,
                case when sliding_window_days is null then least(default_window_size, max_observations) else (
                    select count(*)::integer from start_times,
                        lateral (
                            select cardinality(times) - cardinality(run_ids) + run_index - 1
                        ) as previous_run (previous_index),
                        unnest(
                            times[previous_index - least(default_window_size, max_observations) + 1:previous_index]
                        ) as earlier_start
                    where earlier_start >= started_at - sliding_window_days * interval '24 hours'
                ) end as window_size
            from batch
        )
        select (
            run_index, window_size,
            baseline_row.assessed_runs + run_index > warm_up
                and window_size >= least(warm_up, max_observations, max_window_size),
            true, window_size = default_window_size
        )::aether.baseline_comparison
        from requested_windows
        union all
        select (run_index, default_window_size, true, false, true)::aether.baseline_comparison from requested_windows
        where window_size <> default_window_size
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.build_feature_history (
  baseline_row aether.baselines,
  positions    bigint[]
)
  RETURNS aether.feature_history
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    levels_per_doubling constant integer := 3;
    zero_level constant integer := -9999; -- the level of a measure that is not positive
    history aether.feature_history;
begin
    with sampled_runs as materialized (
        select
            positions[run_index] as position, facts, measures,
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
                when key like e'opening\t%' then e'opening\t\t' || left(md5(key), 8)
                else key
            end,
            case
                when strpos(key, e'\t') > 0 then 0
                when value::float8 > 0
                    then floor(levels_per_doubling * ln(value::float8) / ln(2::float8) + 1e-9)::integer
                else zero_level
            end,
            run_bit
        from sampled_runs, jsonb_each(measures)
    )
    select array(select position from sampled_runs), array_agg(feature), array_agg(level), array_agg(bitmap)
    into history
    from (
        select feature, level, bit_or(run_bit)::varbit as bitmap from run_features group by feature, level offset 0
    ) as by_feature
    where split_part(feature, e'\t', 1) in (select dimension from aether.feature_dimensions);
    return history;
end $function$;

CREATE OR REPLACE FUNCTION aether.build_guardrail_result (
  policies   aether.policy[],
  violations jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    worst_violation constant jsonb := violations -> 0;
begin
    return jsonb_build_object(
        'policy_id', case
            when worst_violation is null then (policies[1]).policy_id else worst_violation ->> 'policy_id'
        end,
        'policy_version', (policies[1]).version, 'mode', coalesce(worst_violation ->> 'mode', (policies[1]).mode),
        'verdict', coalesce(worst_violation ->> 'verdict', 'pass'), 'violations', violations,
        'graph_explanations', case when worst_violation is null then '{}' else array(
            select jsonb_build_object(
                'signal_kind', violation -> 'kind', 'current_state', violation -> 'value',
                'baseline_state', violation -> 'expected',
                'graph_facts', array[concat('Step ' || (violation ->> 'step_id') || ': ', violation ->> 'summary')]
            )
            from jsonb_array_elements(violations) as violation
        ) end
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.build_page (
  items      jsonb[],
  args       jsonb,
  cursor_key text    DEFAULT 'id'::text
)
  RETURNS jsonb
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_object(
        'items', coalesce(items[:page_size], '{}'),
        'next', case when cardinality(items) > page_size then items[page_size] ->> cursor_key end
    )
    from cast(args ->> 'limit' as integer) as page_size;
$function$;

CREATE OR REPLACE FUNCTION aether.build_rejection (
  index  integer,
  code   text,
  reason text
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_object('index', index, 'reason', reason, 'code', code);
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
        "answer_lines": "number of lines in the answer", "latency_ms": "latency in ms", "cost_usd": "cost in USD",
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
                order by weight >= 2 desc, round((weight * contrast.evidence)::numeric, 6) desc, has_increased desc,
                    contrast.feature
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
        array_agg(case dimension
            when 'measure' then format(
                'the typical %s is %s (was %s)', label, aether.format_number(after_value),
                aether.format_number(before_value)
            )
            else label || ' ' || aether.format_rate_change((contrast).k0, (contrast).n0, (contrast).k1, (contrast).n1)
        end order by rank) filter (where rank = 1 or dimension <> leading_dimension),
        bool_or(has_increased and (
            dimension = 'tool_failure' or (contrast).feature in (e'status\t\tfailed', e'measure\t\tfailed_steps')
        )),
        jsonb_agg(jsonb_build_object(
            'dimension', dimension, 'subject', subject, 'value', value, 'level', (contrast).level,
            'label', label || case
                when dimension = 'measure' then ' at least ' || aether.format_number(2 ^ ((contrast).level / 3::float8))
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

CREATE OR REPLACE FUNCTION aether.build_term_query (
  field text,
  value text
)
  RETURNS tsquery
  LANGUAGE sql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
    select array_to_tsvector(array[left(field || '=' || value, 300)])::text::tsquery;
$function$;

CREATE OR REPLACE FUNCTION aether.comment_on_view (
  view_name       text,
  view_comment    text,
  column_comments jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    all_column_comments constant jsonb := jsonb_build_object(
        'tenant_id', 'The tenant that owns the workflow.',
        'workflow_id', 'The workflow id that the agent sends.',
        'environment', 'Where the run happened, such as prod. Each environment has its own baseline.',
        'run_id', 'The run, unique within its workflow.'
    ) || column_comments;
    column_name text;
begin
    execute format('comment on view public.%I is %L', view_name, view_comment);
    for column_name in
        select attname from pg_attribute where attrelid = format('public.%I', view_name)::regclass
    loop
        execute format(
            'comment on column public.%I.%I is %L', view_name, column_name, all_column_comments ->> column_name
        );
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.compile_and_validate_policy (
  document jsonb
)
  RETURNS aether.rule[]
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    rules constant aether.rule[] := aether.compile_policy(document);
begin
    perform aether.raise_api_error(422, 'invalid_request', id || ': ' || (spec ->> 'error')) from unnest(rules)
    where spec ? 'error';
    return rules;
end $function$;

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
begin
    return array(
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
    ) || array(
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
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_burstiness (
  outcomes bit varying
)
  RETURNS double precision
  LANGUAGE plpgsql
  IMMUTABLE
  PARALLEL SAFE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    critical_z constant float8 := 3.09; -- one-sided, p = 0.001
    n constant integer := length(outcomes);
    k constant float8 := bit_count(outcomes);
    r float8;
begin
    if k = 0 or k = n then
        return 1;
    end if;
    r := 1 - bit_count(substring(outcomes from 2) # substring(outcomes for n - 1)) / (2 * k * (n - k) / n);
    return case when r * sqrt(n) > critical_z then (1 + r) / (1 - r) else 1 end;
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_charges (
  p_workflow bigint,
  rules      aether.rule[],
  subjects   aether.subject[]
)
  RETURNS aether.limit_charge[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    scopes constant text[] := array(select spec ->> 'per' from unnest(rules));
    is_sum constant boolean[] := array(select spec ? 'argument' from unnest(rules));
begin
    return array(
        select (
            subject_index, rule_index, call_index, step_id,
            case scopes[rule_index]
                when 'user' then (subject_row).user_id when 'session' then (subject_row).session_id
                else (subject_row).run_id
            end,
            (subject_row).started_at, case when not is_sum[rule_index] then 1 when amount >= 0 then amount end,
            (status in ('blocked', 'paused')) is not true
        )::aether.limit_charge
        from aether.read_arguments(p_workflow, rules, 'limit', subjects),
            lateral (select subjects[subject_index]) as charged_subject (subject_row)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_dispersion (
  outcomes      bit varying,
  observed_bits bit varying
)
  RETURNS double precision
  LANGUAGE plpgsql
  IMMUTABLE
  PARALLEL SAFE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    critical_chi_squared constant float8 := 24.32; -- 7 degrees of freedom, p = 0.001
    bit_length constant integer := length(outcomes);
    p constant float8 := bit_count(outcomes)::float8 / greatest(bit_count(observed_bits), 1);
    chi_squared float8;
begin
    select sum((k - n * p) ^ 2 / (n * p * (1 - p))) into chi_squared
    from (
        select
            bit_count(
                substring(outcomes from i * bit_length / 8 + 1 for (i + 1) * bit_length / 8 - i * bit_length / 8)
            ) as k,
            bit_count(
                substring(observed_bits from i * bit_length / 8 + 1 for (i + 1) * bit_length / 8 - i * bit_length / 8)
            ) as n
        from generate_series(0, 7) as i
    ) as segments
    where n > 0 and p > 0 and p < 1;
    return case when chi_squared > critical_chi_squared then chi_squared / 7 else 1 end;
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
        run_index, window_size, dimension_rule.kind, dimension_rule.weight * surprisal,
        case
            -- A recurrence, or a change to frequently changing configuration, is listed but not flagged.
            when dimension_rule.rarity_basis = 'declared' then
                case when match_count = 0 and surprisal > ln(3::float8) then flagged_risk else listed_risk end
            when match_count = 0 and novelty_count = 0 and sample_size >= min_constant_sample then
                case when dimension_rule.is_contract then flagged_risk else listed_risk end
        end::double precision,
        dimension_rule.rarity_basis = 'declared', dimension, subject, value, step_id, match_count, sample_size,
        novelty_count, null::double precision
    from occurrence_counts inner join aether.dimensions as dimension_rule using (dimension),
        lateral (
            select cardinality(novelty_ticks) - width_bucket(tick - 1 - sample_size, novelty_ticks)
        ) as recent_novelty (novelty_count),
        lateral (
            select ln((sample_size + 1) / (novelty_count + dimension_rule.pseudocount))
                - case when is_recurrence then 0 else 2 * ln(1::float8 + match_count) end
        ) as estimated (surprisal)
    where sample_size > 0 and surprisal > ln(2::float8)
        and case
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
    sample_size constant integer := cardinality(recent_evidence);
begin
    return (
        select case when sample_size < min_sample_size then 2 * evidence else evidence end
        from (select unnest(recent_evidence) as evidence) as samples
        where evidence > 0 order by evidence desc
        offset case
            when sample_size < min_sample_size then sample_size / 4 else round(target_flag_rate * (sample_size + 1)) - 1
        end
        limit 1
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_g_statistic (
  k1 double precision,
  n1 double precision,
  k2 double precision,
  n2 double precision
)
  RETURNS double precision
  LANGUAGE plpgsql
  IMMUTABLE
  PARALLEL SAFE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    p constant float8 := (k1 + k2) / greatest(n1 + n2, 1);
begin
    return greatest(0, 2 * (
        case when k1 > 0 then k1 * ln(k1 / (n1 * p)) else 0 end
        + case when k2 > 0 then k2 * ln(k2 / (n2 * p)) else 0 end
        + case when k1 < n1 and p < 1 then (n1 - k1) * ln((n1 - k1) / (n1 * (1 - p))) else 0 end
        + case when k2 < n2 and p < 1 then (n2 - k2) * ln((n2 - k2) / (n2 * (1 - p))) else 0 end
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_material_change (
  measure       text,
  values_before double precision[],
  values_after  double precision[],
  has_increased boolean
)
  RETURNS TABLE (
    before_value double precision,
    after_value  double precision
  )
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select old_value, new_value
    from (
        select percentile_cont(0.5) within group (order by sample) as median, avg(sample)
        from unnest(values_before) as sample
    ) as before_statistics,
        (
            select percentile_cont(0.5) within group (order by sample) as median, avg(sample)
            from unnest(values_after) as sample
        ) as after_statistics,
        lateral (
            values (1, before_statistics.median, after_statistics.median),
                (2, before_statistics.avg, after_statistics.avg)
        ) as candidates (rank, old_value, new_value),
        (values (1.25, 1.5, 100)) as thresholds (min_ratio, min_latency_ratio, min_latency_increase_ms)
    where case
        when measure = 'latency_ms' then has_increased
            and new_value > min_latency_ratio * old_value and new_value > old_value + min_latency_increase_ms
        when has_increased then new_value > min_ratio * old_value
        else old_value > min_ratio * new_value
    end
    order by rank limit 1;
$function$;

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
        false, measure, '', amount::text, null, match_count, sample_size, null::integer, mean
    from candidates, lateral (
        select
            count(sample)::integer as sample_size,
            count(*) filter (where sample > comparable_level)::integer as match_count,
            avg(sample) as mean, max(sample) as maximum
        from (select unnest(earlier_amounts) as sample) as samples
    ) as sample_statistics
    where match_count * 10 <= sample_size and sample_size >= least(window_size, 3);
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_normal_tail (
  z double precision
)
  RETURNS double precision
  LANGUAGE plpgsql
  IMMUTABLE
  PARALLEL SAFE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    x constant float8 := abs(z);
    density float8;
    term float8 := x;
    total float8 := x;
    tail float8;
begin
    -- Postgres raises an error on floating-point underflow.
    if x > 37 then
        return (z < 0)::integer;
    elsif x < 1e-16 then
        return 0.5;
    end if;
    density := exp(-x * x / 2) / sqrt(2 * pi());
    if x < 3 then
        for i in 1..60 loop
            term := term * x * x / (2 * i + 1);
            total := total + term;
            exit when term < total * 1e-17;
        end loop;
        tail := 0.5 - density * total;
    else
        for i in reverse 60..1 loop
            total := x + i / total;
        end loop;
        tail := density / total;
    end if;
    return case when z < 0 then 1 - tail else tail end;
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_recovery_evidence (
  alert_row        aether.alerts,
  history          aether.feature_history,
  shifted_features aether.feature_contrast[],
  OUT              window_size integer,
  OUT              evidence double precision
)
  RETURNS record
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    max_g_against_old_rate constant float8 := 10;
    run_count constant integer := aether.get_history_length(history);
    runs_since_detection constant integer := (
        select count(*) from unnest(history.positions) as run_position where run_position > alert_row.detected_position
    );
    no_runs constant varbit := repeat('0', run_count)::varbit;
    tested_change record;
    hit_bits varbit;
    observed_bits varbit;
begin
    select parts.*, concat_ws(e'\t', dimension, subject, value) as feature into tested_change
    from jsonb_array_elements(alert_row.changes) with ordinality as change_list (change, change_number),
        jsonb_to_record(change) as parts (
            dimension text, subject text, value text, level integer, before float8, after float8, before_runs float8,
            after_runs float8, p_value float8
        )
    order by
        change_number = 1
        and concat_ws(e'\t', dimension, subject, value) in (select feature from unnest(shifted_features)) desc,
        p_value, change_number
    limit 1;
    select
        coalesce(bit_or(bitmap) filter (where level >= tested_change.level), no_runs),
        case tested_change.dimension when 'measure' then coalesce(bit_or(bitmap), no_runs) else ~no_runs end
    into hit_bits, observed_bits
    from unnest(history.features, history.levels, history.bitmaps) as stored (feature, level, bitmap)
    where feature = tested_change.feature;

    select candidate_size, case
        when candidate_size = 160
            or candidate_size >= 10 and tested_change.feature in (select feature from unnest(shifted_features))
                then 'infinity'
        else aether.compute_g_statistic(tested_change.after * tested_change.after_runs, tested_change.after_runs, k, n)
    end
    into window_size, evidence
    from unnest(array[5, 10, 20, 40, 80, 160]) as candidate_size,
        bit_count(substring(hit_bits from run_count - candidate_size + 1)) as k,
        bit_count(substring(observed_bits from run_count - candidate_size + 1)) as n
    where candidate_size <= runs_since_detection
        and abs(k - n * tested_change.before) < abs(k - n * tested_change.after)
        and aether.compute_g_statistic(
            tested_change.before * tested_change.before_runs, tested_change.before_runs, k, n
        ) < max_g_against_old_rate
    order by 2 desc, 1 limit 1;
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_student_quantile (
  tail_probability   double precision,
  degrees_of_freedom double precision
)
  RETURNS double precision
  LANGUAGE plpgsql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    t float8 := 32;
begin
    for i in 1..18 loop
        t := t + sign(aether.compute_student_tail(t, degrees_of_freedom) - tail_probability) * 32 / 2 ^ i;
    end loop;
    return t;
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_student_tail (
  t                  double precision,
  degrees_of_freedom double precision
)
  RETURNS double precision
  LANGUAGE sql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
    select aether.compute_normal_tail(w + (w ^ 3 + 3 * w) / (48 * (degrees_of_freedom - 0.5) ^ 2))
    from sqrt((degrees_of_freedom - 0.5) * ln(1 + t * t / degrees_of_freedom)) as w;
$function$;

CREATE OR REPLACE FUNCTION aether.compute_suggested_maximum (
  observed_max numeric
)
  RETURNS numeric
  LANGUAGE sql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
    select case when observed_max > 0 then trim_scale(ceil(2 * observed_max / unit) * unit) else 0 end
    from power(10::numeric, floor(log(greatest(2 * observed_max, 1e-9))) - 1) as unit;
$function$;

CREATE OR REPLACE FUNCTION aether.compute_tombstone_digest (
  VARIADIC ids text[]
)
  RETURNS uuid
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select left(encode(sha256(convert_to(to_json(ids)::text, 'utf8')), 'hex'), 32)::uuid;
$function$;

CREATE OR REPLACE FUNCTION aether.compute_window_g_statistic (
  contrast    aether.feature_contrast,
  window_size integer
)
  RETURNS double precision
  LANGUAGE plpgsql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    k constant integer := bit_count(substring(contrast.hit_bits from length(contrast.hit_bits) - window_size + 1));
    n constant integer := bit_count(
        substring(contrast.observed_bits from length(contrast.observed_bits) - window_size + 1)
    );
begin
    return aether.compute_g_statistic(contrast.k0 + contrast.k1 - k, contrast.n0 + contrast.n1 - n, k, n);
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
        from unnest(older.features, older.levels, older.bitmaps) as older_feature (feature, level, bitmap)
        full join unnest(newer.features, newer.levels, newer.bitmaps) as newer_feature (feature, level, bitmap)
            using (feature, level)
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

CREATE OR REPLACE FUNCTION aether.confirm_key (
  args jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    authentication constant jsonb := aether.api_authenticate(args -> 'unconfirmed');
begin
    if not authentication ? 'caller' then
        perform aether.raise_api_error(
            (authentication -> 'status')::integer,
            case authentication ->> 'status' when '429' then 'rate_limited' else 'unauthenticated' end,
            authentication ->> 'detail'
        );
    end if;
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
        continue when report.window_size is null or report.is_input_driven is null;
        if not report.is_input_driven or aether.is_new_input_mix(baseline_row, history, report, test_time) then
            return case
                when is_abrupt then aether.align_onset_with_cause(baseline_row, history, report, threshold) else report
            end;
        end if;
    end loop;
    return null;
end $function$;

CREATE OR REPLACE FUNCTION aether.continue_deletions()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform aether.api_continue_deletion(jsonb_build_object('id', id))
    from (select id from aether.deletions where due_at <= now() order by random() limit 1) as next_due;
    with deleted_traces as (
        delete from aether.traces where error = aether.get_tombstone_message() returning workflow, run_id
    )
    delete from aether.trace_parts where (workflow, run_id) in (select * from deleted_traces);
    return (select count(*) from aether.deletions where due_at <= now());
end $function$;

CREATE OR REPLACE FUNCTION aether.count_queued_runs()
  RETURNS integer
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select count(*) from (select from aether.assessment_queue limit 100000) as capped_queue;
$function$;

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
    select array_agg(id), array_agg(distinct (started_at at time zone 'UTC')::date), count(started_at)
    into run_ids, run_days, stored_count
    from (
        select id, started_at, sum(pg_column_size(body)) over (order by n rows unbounded preceding exclude current row)
        from unnest(requested_run_ids) with ordinality as requested (id, n)
        left join aether.runs on workflow = p_workflow and run_id = id
    ) as sized_runs (id, started_at, preceding_bytes)
    where coalesce(preceding_bytes, 0) < max_batch_bytes;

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
        select distinct aether.compute_tombstone_digest(workflow_row.tenant_id, tombstone_workflow_id, run_id),
            'infinity'::timestamptz
        from unnest(run_ids) as run_id, unnest(array[workflow_row.workflow_id, '']) as tombstone_workflow_id
        on conflict do nothing;
    end if;
    -- Limit usage is exempt from retention, or a short retention would weaken limits over a longer period.
    for relation in
        select * from aether.list_tables_with_column('run_id') as run_table
        where is_permanent or run_table <> 'aether.limit_usage'::regclass
    loop
        execute format('delete from %s where workflow = any($1) and run_id = any($2)', relation)
        using workflow_keys, run_ids;
    end loop;
    return stored_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.delete_tenant_rows (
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
    with deleted_workflows as (
        delete from aether.workflows as w
        where tenant_id = deletion.tenant_id and created_at < deletion.requested_at
            and not exists (select from aether.runs where workflow = w.id and started_at >= deletion.requested_at)
        returning id
    )
    update aether.deletions set workflows = workflows || array(select id from deleted_workflows) where id = deletion.id
    returning workflows into deletion.workflows;
    for v_workflow in select id from aether.workflows where tenant_id = deletion.tenant_id loop
        run_ids := array(
            select run_id from aether.runs
            where workflow = v_workflow and started_at < deletion.requested_at limit batch_size
        );
        if run_ids <> '{}' then
            return aether.delete_runs(v_workflow, run_ids, true);
        end if;
    end loop;
    return aether.delete_workflow_rows(deletion.workflows);
end $function$;

CREATE OR REPLACE FUNCTION aether.delete_unstored_runs (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.delete_runs(p_workflow, array_agg(id), true) from unnest(run_ids) as id
    where not exists (select from aether.runs where workflow = p_workflow and run_id = id)
    having count(id) > 0;
$function$;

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

CREATE OR REPLACE FUNCTION aether.delete_workflow_rows (
  workflow_keys bigint[]
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    batch_size constant integer := 200;
    deadline constant timestamptz := clock_timestamp() + interval '1 second';
    relation regclass;
    batch_row_count integer;
    deleted_run_count integer;
begin
    perform from aether.baselines where workflow = any(workflow_keys) order by id for update;
    for relation in select aether.list_tables_with_column('workflow') loop
        loop
            -- The tables have different keys, and (tableoid, ctid) identifies a row of any of them within a statement.
            -- `is true` makes the subquery a hashed filter. As a join, it could be planned as a quadratic nested loop.
            execute format($q$
                with batch as materialized (select tableoid, ctid from %1$s where workflow = any($1) limit $2)
                delete from %1$s
                where ctid = any(array(select ctid from batch)) and ((tableoid, ctid) in (select * from batch)) is true
            $q$, relation) using workflow_keys, batch_size;
            get diagnostics batch_row_count = row_count;
            exit when batch_row_count = 0;
            deleted_run_count := coalesce(deleted_run_count, 0)
                + batch_row_count * (relation = 'aether.runs'::regclass)::integer;
            if clock_timestamp() > deadline then
                return deleted_run_count;
            end if;
        end loop;
    end loop;
    return deleted_run_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.describe_fact (
  p_dimension text,
  subject     text,
  value       text
)
  RETURNS text
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
#variable_conflict use_column
begin
    return (
        select case
            when value = '' and dimension in ('input_shape', 'output_shape')
                then 'The run had no ' || replace(dimension, '_shape', '')
            else replace(format(template, subject, value, aether.prefix_with_noun(subject, value)), '  ', ' ')
        end
        from aether.dimensions where dimension = p_dimension
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.describe_finding (
  finding aether.finding,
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
            trim_scale(round(finding.value::numeric, measure_rule.decimals)),
            trim_scale(round(finding.mean::numeric, measure_rule.decimals)), finding.sample_size
        );
        baseline_summary := format(
            '%s of those %s runs came near that.', coalesce(nullif(finding.match_count, 0)::text, 'None'),
            finding.sample_size
        );
        return;
    end if;
    select * into dimension_rule from aether.dimensions where dimension = finding.source;
    run_summary := aether.describe_fact(finding.source, finding.subject, finding.value) || case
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

CREATE OR REPLACE FUNCTION aether.describe_rule_expectation (
  rule_row aether.rule
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    max_length constant integer := 1000;
    settings constant jsonb := (rule_row.spec - '{action,armed,learns,pattern}'::text[]) || case
        when rule_row.spec ? 'learns' then jsonb_build_object('learned', aether.get_learned_names(rule_row)) else '{}'
    end;
begin
    return case
        when length(settings::text) > max_length then to_jsonb(left(settings::text, max_length) || '...')
        else settings
    end;
end $function$;

CREATE OR REPLACE FUNCTION aether.detect_reference_shift (
  baseline_row     aether.baselines,
  latest_history   aether.feature_history,
  threshold        double precision,
  current_position bigint,
  test_time        timestamp with time zone
)
  RETURNS aether.feature_history
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    min_runs_after_pinned_period constant integer := 40;
    max_combined_runs constant integer := 480;
    reference_runs constant integer := 160;
    compared_with text := 'pinned';
    combined_history aether.feature_history;
    window_size integer;
begin
    update aether.shift_detector_state
        set reference_history = aether.concat_histories(
            latest_history, null, reference_runs, aether.get_history_length(latest_history) - reference_runs
        )
    where workflow = baseline_row.workflow and baseline = baseline_row.id
        and (reference_history).positions is null and aether.get_history_length(latest_history) >= reference_runs;
    select (history).* into combined_history from aether.pinned_references
    where workflow = baseline_row.workflow and baseline = baseline_row.id and not exists (
        select from aether.alerts
        where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'shift' and closed_at is null
    );
    if not found then
        compared_with := 'reference';
        select (reference_history).* into combined_history from aether.shift_detector_state
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
    end if;
    select least(reference_runs, count(*)) into window_size from unnest(latest_history.positions) as run_position
    where run_position > combined_history.positions[cardinality(combined_history.positions)];
    if window_size < (case compared_with when 'pinned' then min_runs_after_pinned_period else reference_runs end) then
        return null;
    end if;
    combined_history := aether.concat_histories(
        combined_history, aether.concat_histories(latest_history, null, window_size), max_combined_runs
    );
    return aether.raise_shift_alert(
        baseline_row, combined_history,
        array(
            select contrast
            from aether.find_significant_features(combined_history, array[window_size], threshold) as contrast
        ),
        threshold, compared_with, current_position, test_time
    );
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
        history := aether.concat_histories(
            history, aether.build_feature_history(baseline_row, positions), max_history_runs
        );
        select started_at into test_time from aether.assessments
        where baseline = baseline_row.id and position = detector.last_check_position;
        seconds_per_run := abs(extract(epoch from test_time - coalesce(detector.last_check_at, test_time)))
            / (detector.block_size * detector.stride);
        detector.last_check_at := test_time;
        test_time := least(test_time, now()); -- a future timestamp must not keep an alert first in the list

        threshold := base_threshold + detector.threshold_offset + 2
            * ln(greatest(1, cardinality(history.features) / calibrated_feature_count));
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
        select run_index, window_size, is_configuration, max(evidence) as evidence, max(min_risk) as min_risk,
            array_agg(finding) as kind_findings
        from unnest(findings) as finding
        group by run_index, window_size, kind, is_configuration
    ),
    run_totals as materialized (
        select
            comparison.*, total.max_evidence, total.min_risk,
            -- Rounded, so that floating-point summation order cannot decide a tie with the threshold.
            coalesce(round(sqrt(total.sum_of_squares) * 1e4) / 1e4, 0) as evidence
        from unnest(comparisons) as comparison left join (
            select
                run_index, window_size, sum(evidence * evidence) filter (where not is_configuration) as sum_of_squares,
                max(evidence) filter (where not is_configuration) as max_evidence, max(min_risk) as min_risk
            from kind_totals group by run_index, window_size
        ) as total using (run_index, window_size)
    ),
    -- More values are new in a narrow window, so narrow-window runs must also exceed their own series' threshold.
    evidence_series as materialized (
        select
            is_default_window, array_agg(run_index order by run_index) as run_indexes, aether.append_to_series(
                baseline_row, case when is_default_window then 'evidence' else 'narrow_evidence' end,
                array_agg(evidence order by run_index), max_window_size
            ) as series
        from run_totals group by is_default_window
    ),
    scored_runs as materialized (
        select run_totals.*, case when evidence = 0 then 0 else evidence / (evidence + (
            -- The floor is 90% of the evidence of one new value in a constant baseline.
            select greatest(
                threshold_floor_factor * ln(2::float8 * (window_size + 1)),
                max(aether.compute_flag_threshold(series[i - window_size:i - 1]))
            )
            from evidence_series as window_series,
                lateral (
                    select cardinality(series) - cardinality(run_indexes) + array_position(run_indexes, run_index)
                ) as series_index (i)
            where window_series.is_default_window or not run_totals.is_default_window
        )) end as risk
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
            upper(active_ranges) - lower(active_ranges) < interval '24 hours' as is_first_day,
            case
                when b.assessed_runs >= min_assessed_runs and not exists (
                    select from aether.assessment_queue where workflow = b.workflow and baseline = b.id
                ) then aether.get_silence_reason(active_ranges, now())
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
                then now() + interval '5 minutes'
        end
        where workflow = idle_baseline.workflow and baseline = idle_baseline.baseline;
        continue when idle_baseline.reason is null;

        insert into aether.alerts (
            workflow, baseline, environment, type, severity, summary, onset_run_id, onset_at, detected_at,
            last_seen_at, imported
        )
        select
            idle_baseline.workflow, idle_baseline.baseline, idle_baseline.environment, 'silence',
            case when idle_baseline.is_first_day then 'low' else 'high' end,
            format(
                'No run has arrived since %s UTC. %s%s', to_char(ended_at at time zone 'UTC', 'YYYY-MM-DD HH24:MI'),
                idle_baseline.reason,
                case
                    when idle_baseline.is_first_day then ' It has under a day of history, so this may be a usual rest.'
                end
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

CREATE OR REPLACE FUNCTION aether.enqueue_alert_event (
  alert_row aether.alerts
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.enqueue_webhook_event(
        alert_row.workflow,
        alert_row.type || case alert_row.state when 'resolved' then '_resolved' else '' end,
        case alert_row.state when 'resolved' then 'Resolved: ' else '' end || alert_row.summary,
        coalesce(alert_row.detected_run_id, alert_row.onset_run_id),
        jsonb_build_object(
            'alert_id', alert_row.id, 'environment', alert_row.environment, 'severity', alert_row.severity
        )
    )
    where alert_row.type <> 'run' and not alert_row.imported;
$function$;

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
    max_stored_events constant integer := 10;
    incident_interval constant interval := interval '1 minute';
    event constant jsonb := jsonb_build_array(jsonb_build_object(
        'summary', p_summary, 'run_id', p_run_id, 'detail', p_detail, 'occurred_at', now()
    ));
    v_webhook bigint;
begin
    for v_webhook in
        select endpoint.id from aether.workflows as w inner join aether.webhooks as endpoint using (tenant_id)
        where w.id = p_workflow and coalesce(endpoint.workflow_id, w.workflow_id) = w.workflow_id
            and p_kind = any(endpoint.events)
    loop
        -- Skipping a locked delivery creates a second one, which is preferable to blocking a guardrail check.
        update aether.deliveries
        set event_count = event_count + 1,
            events = case when event_count < max_stored_events then events || event else events end
        where id = (
            select id from aether.deliveries
            where state = 'pending' and attempts = 0 and id = (
                select max(id) from aether.deliveries
                where webhook = v_webhook and workflow = p_workflow and kind = p_kind
            )
            for update skip locked
        );
        if not found then
            -- The first incident is due immediately, and later ones once per incident_interval.
            insert into aether.deliveries (workflow, webhook, kind, events, next_attempt_at)
            values (p_workflow, v_webhook, p_kind, event, greatest(now(), (
                select coalesce((log #>> '{0,at}')::timestamptz, created_at) + incident_interval from aether.deliveries
                where webhook = v_webhook and workflow = p_workflow and kind = p_kind and p_kind = 'incident'
                order by id desc limit 1
            )));
        end if;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.ensure_baseline (
  p_workflow    bigint,
  p_environment text
)
  RETURNS aether.baselines
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    baseline_row aether.baselines;
begin
    loop
        select * into baseline_row from aether.baselines where workflow = p_workflow and environment = p_environment;
        exit when found;
        insert into aether.baselines (workflow, environment) values (p_workflow, p_environment)
        on conflict do nothing;
    end loop;
    return baseline_row;
end $function$;

CREATE OR REPLACE FUNCTION aether.ensure_workflow (
  p_tenant_id   text,
  p_workflow_id text
)
  RETURNS bigint
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    workflow_key bigint;
begin
    loop
        select id into workflow_key from aether.workflows where tenant_id = p_tenant_id and workflow_id = p_workflow_id;
        exit when found;
        insert into aether.workflows (tenant_id, workflow_id) values (p_tenant_id, p_workflow_id)
        on conflict do nothing;
    end loop;
    return workflow_key;
end $function$;

CREATE OR REPLACE FUNCTION aether.estimate_runs_since_onset (
  shifted_features aether.feature_contrast[]
)
  RETURNS integer
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select onset_window
    from unnest(shifted_features[:5]) as contrast,
        generate_series(4, least(160, length(contrast.hit_bits) - 15)) as onset_window
    group by onset_window
    order by round(sum(aether.compute_window_g_statistic(contrast, onset_window))::numeric, 6) desc, onset_window
    limit 1;
$function$;

CREATE OR REPLACE FUNCTION aether.evaluate_late_calls (
  p_workflow   bigint,
  p_run_id     text,
  p_facts      text[],
  p_fact_steps text[],
  p_calls      jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    run record;
    subject_row aether.subject;
    policies aether.policy[];
    compiled_policy aether.policy;
    violations jsonb;
begin
    select environment, inline_policy, calls = p_calls as has_all_calls into run
    from aether.runs where workflow = p_workflow and run_id = p_run_id;
    foreach compiled_policy in array aether.get_effective_policies(p_workflow, run.inline_policy, '{}') loop
        -- Lists without pinned values are skipped, because late records are not used for training.
        compiled_policy.rules := array(
            select rule_row from (select unnest(compiled_policy.rules)) as compiled (rule_row)
            where case when (rule_row).rule_type = 'allow' then (rule_row).spec ? 'pinned'
                else run.has_all_calls or (rule_row).rule_type not in ('budget', 'order', 'limit') end
        );
        policies := policies || compiled_policy;
    end loop;
    if policies is null then
        return null;
    end if;
    subject_row := (aether.load_subjects(p_workflow, array[p_run_id]))[1];
    subject_row.run_id := p_run_id;
    subject_row.started_at := coalesce(subject_row.started_at, now());
    subject_row.facts := p_facts;
    subject_row.fact_steps := p_fact_steps;
    subject_row.calls := coalesce(p_calls, '[]');
    violations := coalesce(
        (
            select evaluation.violations
            from aether.evaluate_policies(p_workflow, policies, array[subject_row], null) as evaluation
        ), '[]'
    );
    perform aether.record_limit_usage(
        p_workflow, array(select unnest(policy_row.rules) from unnest(policies) as policy_row), array[subject_row], null
    );
    if violations <> '[]' then
        perform aether.record_incident(
            p_workflow, coalesce(run.environment, 'default'), subject_row, policies, violations, 0
        );
    end if;
    return aether.build_guardrail_result(policies, violations);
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
            policy_violations := policy_violations || array(
                select violation from aether.find_limit_violations(
                    compiled_policy.rules,
                    charges || aether.get_prior_charges(
                        p_workflow, compiled_policy.rules, subjects, charges, reported_usage
                    )
                ) as violation, lateral (select compiled_policy.rules[violation.rule_index]) as limit_rule (rule_row)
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
                    when not is_approved then aether.serialize_violation(p_workflow, compiled_policy, violation)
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
            and not (is_approved and (compiled_policy.rules[rule_index]).rule_type = 'approval');
    end loop;
    return query
    select violating_index,
        aether.rank_violations(
            coalesce(jsonb_agg(violation order by violation_index) filter (where violation is not null), '[]')
        )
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
            from aether.incidents as incident, jsonb_array_elements(incident.violations) as violation
            where incident.workflow = baseline_row.workflow and incident.run_id = run_ids[run_index]
        ) as check_violations
        from generate_subscripts(run_ids, 1) as run_index
        left join aether.evaluate_policies(baseline_row.workflow, policies, subjects, null) as evaluation
            on evaluation.subject_index = run_index
        order by run_index
    loop
        if evaluated_run.violations <> '[]' then
            perform aether.record_incident(
                baseline_row.workflow, baseline_row.environment, subjects[evaluated_run.run_index], policies,
                evaluated_run.violations, 0
            );
        end if;
        all_violations := coalesce(
            evaluated_run.violations || evaluated_run.check_violations, evaluated_run.violations,
            evaluated_run.check_violations
        );
        if all_violations is null then
            result := pass_result;
        else
            result := aether.build_guardrail_result(policies, aether.rank_violations(all_violations));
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

CREATE OR REPLACE FUNCTION aether.evaluate_runs (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS TABLE (
    run_id  text,
    verdict text,
    result  jsonb
  )
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    stored_document constant jsonb := (aether.get_current_policy(baseline_row.workflow)).document;
    inline_settings jsonb[]; -- each run's inline policy and baseline settings
    start_times timestamptz[];
    run_ids_without_policy text[] := '{}'::text[];
    policies aether.policy[];
    has_periods boolean;
    first_index integer := 1;
    last_index integer;
begin
    select
        array_agg(case when run.inline_policy is not null then jsonb_build_object(
            'policy', run.inline_policy, 'observations_before_guardrails', run.observations_before_guardrails,
            'max_observations', run.max_observations, 'sliding_window_days', run.sliding_window_days
        ) end),
        array_agg(run.started_at)
    into inline_settings, start_times
    from unnest(run_ids) as requested_run_id,
        lateral (
            select * from aether.runs where workflow = baseline_row.workflow and runs.run_id = requested_run_id offset 0
        ) as run;
    if stored_document is null and array_remove(inline_settings, null) = '{}' then
        return;
    end if;
    -- Environments share the learned allowlists and limit usage, so the baseline's lock is not sufficient.
    perform aether.acquire_advisory_lock(baseline_row.workflow, 'learning');
    while first_index <= cardinality(run_ids) loop
        last_index := first_index;
        if stored_document is null and inline_settings[first_index] is null then
            run_ids_without_policy := run_ids_without_policy || run_ids[first_index];
        else
            policies := aether.get_effective_policies(
                baseline_row.workflow, inline_settings[first_index] -> 'policy',
                inline_settings[first_index] - 'policy', run_ids_without_policy
            );
            has_periods := exists (
                select from unnest(policies) as compiled_policy, unnest(compiled_policy.rules) as rule_row
                where rule_row.spec ? 'period_seconds'
            );
            -- Extend the group while the rules are stable, the inline policy is the same and, for period limits,
            -- start times do not decrease.
            while last_index < cardinality(run_ids) and (policies[1]).is_stable and (policies[2]).is_stable is not false
                and inline_settings[last_index + 1] is not distinct from inline_settings[first_index]
                and (start_times[last_index + 1] >= start_times[last_index] or not has_periods)
            loop
                last_index := last_index + 1;
            end loop;
            return query
            select * from aether.evaluate_run_group(baseline_row, policies, run_ids[first_index:last_index]);
        end if;
        first_index := last_index + 1;
    end loop;
end $function$;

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
            update aether.alerts set state = 'open', snoozed_until = null, changed_by = null
            where workflow = alert_row.workflow and id = alert_row.id
            returning * into alert_row;
            perform aether.enqueue_alert_event(alert_row);
        else
            perform aether.resolve_alert(alert_row.workflow, alert_row.id);
        end if;
    end loop;
    return (processed_count = batch_size)::integer;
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
                order by finding.evidence desc, finding.source = 'target', finding.source, finding.subject collate "C",
                    finding.value collate "C"
            ) as rank
        from unnest(run_signals) as signal, unnest(signal.findings) as finding
    ),
    described as materialized (
        select ranked_findings.*, summaries.*, dimension_rule.alert_group_by, dimension_rule.is_digest,
            dimension_rule.dimension || e'\t' || subject || e'\t' as prefix
        from ranked_findings
        left join aether.dimensions as dimension_rule on ranked_findings.source = dimension_rule.dimension,
            aether.describe_finding(finding) as summaries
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
        ) order by score desc, kind),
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

CREATE OR REPLACE FUNCTION aether.extend_run (
  p_workflow bigint,
  run_row    jsonb,
  p_body     json
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    new_run constant aether.runs := jsonb_populate_record(null::aether.runs, run_row - 'terms');
    is_assessed boolean;
begin
    perform from aether.baselines
    where id = (select baseline from aether.runs where workflow = p_workflow and run_id = new_run.run_id)
    for no key update;
    is_assessed := exists (
        select from aether.assessments where workflow = p_workflow and run_id = new_run.run_id and position is not null
    );
    perform aether.update_rollups(p_workflow, array[new_run.run_id], -1);
    update aether.runs set
        started_at = case when is_assessed then started_at else new_run.started_at end,
        facts = case when is_assessed then facts else new_run.facts end,
        fact_steps = case when is_assessed then fact_steps else new_run.fact_steps end,
        measures = case when is_assessed then measures else new_run.measures end,
        finished_at = new_run.finished_at, latency_ms = new_run.latency_ms, status = new_run.status,
        incomplete = new_run.incomplete, input_tokens = new_run.input_tokens, output_tokens = new_run.output_tokens,
        cost_usd = new_run.cost_usd, model_usage = new_run.model_usage, step_costs = new_run.step_costs,
        step_count = new_run.step_count, payload_bytes = new_run.payload_bytes, agent_name = new_run.agent_name,
        workflow_version = new_run.workflow_version, session_id = new_run.session_id, user_id = new_run.user_id,
        calls = new_run.calls, body = p_body,
        terms = array_to_tsvector(aether.to_text_array(run_row -> 'terms') || ('workflow=' || p_workflow))
    where workflow = p_workflow and run_id = new_run.run_id;
    perform aether.update_rollups(p_workflow, array[new_run.run_id], 1);
    if is_assessed then
        perform aether.evaluate_late_calls(
            p_workflow, new_run.run_id, new_run.facts, new_run.fact_steps, new_run.calls
        );
    end if;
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
        where compiled_policy.source = 'stored' and workflow = p_workflow and rule = rule_row.id and expires_at > now()
        order by id desc limit 1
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
    if approval.state <> 'denied' and approval.expires_at <= now() then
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
        coalesce('The run used ' || trim_scale(round(used, 6)) || ' ' || budget.target, 'The run''s use is unknown')
        || '; ' || budget.id || ' is ' || trim_scale(budget.maximum),
        null::text, false, false
    from budgets as budget, unnest(subjects) with ordinality as subject_row, lateral (
        select case budget.target
            when 'steps' then subject_row.step_count when 'ms' then subject_row.latency_ms
            when 'tokens' then subject_row.tokens else subject_row.cost_usd
        end
    ) as usage (used)
    where (used <= budget.maximum) is not true;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_call_violations (
  rules    aether.rule[],
  subjects aether.subject[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_nestloop TO 'off'
  SET enable_mergejoin TO 'off'
  SET jit TO 'off'
  AS $function$
declare
    names constant text[] := array(
        select target from unnest(rules) where rule_type in ('contract', 'order')
        union all select required[1] from unnest(rules) where rule_type = 'order'
    );
begin
    if names = '{}' then
        return;
    end if;
    return query
    with calls as materialized (select * from aether.select_calls_by_name(subjects, names)),
    contracts as materialized (select * from unnest(rules) with ordinality where rule_type = 'contract'),
    order_rules as materialized (
        select ordinality as rule_index, target, required[1] as prerequisite, unnest(array[target, required[1]]) as name
        from unnest(rules) with ordinality where rule_type = 'order'
    ),
    contract_violations as materialized (
        select call.subject_index, contract.ordinality as rule_index, call.step_id, contract.target,
            (
                select string_agg(key, ', ') from unnest(contract.required) as key where not arguments ? key
            ) as missing_keys,
            (
                select string_agg(key, ', ') from jsonb_object_keys(arguments - contract.allowed) as key
            ) as unexpected_keys
        from calls as call inner join contracts as contract on call.name = contract.target
        where not arguments ?& contract.required or arguments - contract.allowed <> '{}'
    ),
    -- The first call of each ordered action, and the first successful call (null status) of its prerequisite.
    first_calls as (
        select
            subject_index, rule_index, target, prerequisite,
            min(call_index) filter (where name = target) as first_call_index,
            min(call_index) filter (where name = prerequisite and status is null) as first_prerequisite_index
        from calls inner join order_rules using (name)
        group by subject_index, rule_index, target, prerequisite
    )
    select subject_index, rule_index, step_id, problem, format('%s was called %s', target, problem), null::text, false,
        unexpected_keys is null
    from contract_violations,
        concat_ws(' and ', 'without ' || missing_keys, 'with the unexpected ' || left(unexpected_keys, 200)) as problem
    union all
    select
        subject_index, rule_index, (subjects[subject_index]).calls -> (first_call_index - 1) ->> 'step', target,
        format('%s came before %s had succeeded', target, prerequisite), null, false, false
    from first_calls
    where first_call_index <= coalesce(first_prerequisite_index, first_call_index)
        and (prerequisite = any((subjects[subject_index]).succeeded)) is not true;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_condition_violations (
  p_workflow bigint,
  rules      aether.rule[],
  subjects   aether.subject[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    redaction_pattern constant text := '\[(masked|truncated|uncaptured)\]';
    specs constant jsonb[] := array(select spec from unnest(rules));
begin
    return query
    with evaluated_conditions as (
        select subject_index, rule_index, step_id, spec, value, arguments, case
            when spec ? 'error' then 'invalid_condition'
            when spec ? 'path' then case
                when arguments::text ~ redaction_pattern and exists (
                    select from jsonb_each_text(arguments) as argument
                    where argument.value ~ redaction_pattern
                        and (strpos(spec ->> 'path', argument.key) > 0 or spec ->> 'path' ~ '\$\.\*')
                ) then 'arguments_redacted'
                when not aether.matches_json_path(arguments, spec ->> 'path') then 'path_mismatch'
            end
            when value is null then case when spec -> 'optional' is distinct from 'true' then 'missing' end
            when jsonb_typeof(value) in ('object', 'array') then 'not_scalar'
            when jsonb_typeof(value) = 'string' and value #>> '{}' ~ redaction_pattern then 'value_redacted'
            when amount is null and spec ?| '{min,max}' then 'not_number'
            when amount > (spec -> 'max')::numeric then 'above_max'
            when amount < (spec -> 'min')::numeric then 'below_min'
            when not spec -> 'one_of' @> value and (spec -> 'one_of' @> to_jsonb(amount)) is not true
                and not spec -> 'one_of' ? (value #>> '{}') then 'not_allowed'
            when spec -> 'none_of' @> value or spec -> 'none_of' @> to_jsonb(amount)
                or spec -> 'none_of' ? (value #>> '{}') then 'forbidden'
            when value #>> '{}' !~ (spec ->> 'pattern') then 'pattern_mismatch'
        end as failure_code
        from aether.read_arguments(p_workflow, rules, 'condition', subjects),
            lateral (select specs[rule_index]) as rule_spec (spec)
        offset 0
    ),
    failures as (
        select *, case failure_code
            when 'invalid_condition' then 'cannot be tested: ' || (spec ->> 'error')
            when 'arguments_redacted' then 'are masked or cut short, so cannot be tested'
            when 'path_mismatch' then 'do not satisfy ' || substr(spec ->> 'path', length('strict ') + 1)
            when 'missing' then 'is missing'
            when 'not_scalar' then 'is not a single value'
            when 'value_redacted' then 'is masked, cut short or unreadable, so cannot be tested'
            when 'not_number' then 'is not a number'
            when 'above_max' then 'is above ' || trim_scale((spec -> 'max')::numeric)
            when 'below_min' then 'is below ' || trim_scale((spec -> 'min')::numeric)
            when 'not_allowed' then 'is not among the allowed values'
            when 'forbidden' then 'is among the forbidden values'
            when 'pattern_mismatch' then 'does not match ' || (spec ->> 'matches')
        end as message
        from evaluated_conditions where failure_code is not null
    )
    select
        subject_index, rule_index, step_id, coalesce(left(value #>> '{}', 100), message),
        coalesce(spec ->> 'argument', 'The arguments') || ' of ' || (spec ->> 'action')
        || coalesce(' (' || left(value #>> '{}', 100) || ') ', ' ') || message,
        null::text, false,
        -- is_missing_argument: the tool's default values may still supply the argument.
        failure_code = 'missing' or failure_code = 'path_mismatch' and exists (
            select from regexp_matches(spec ->> 'path', '\$\.(\w+)', 'g') as path_match
            where not arguments ? path_match[1]
        )
    from failures;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_decision (
  args jsonb
)
  RETURNS aether.decisions
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    d aether.decisions;
begin
    select * into strict d from aether.decisions
    where decision_id = args ->> 'decision_id' and (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id');
    return d;
exception
    when no_data_found then
        perform aether.raise_api_error(
            404, 'not_found', format('decision_id: there is no decision %s', args -> 'decision_id')
        );
        return null;
    when too_many_rows then
        perform aether.raise_api_error(
            409, 'conflict', 'tenant_id: several tenants have a decision with this id; name one'
        );
        return null;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_last_matching_day (
  p_workflow bigint,
  criteria   aether.run_filter
)
  RETURNS timestamp WITH time zone
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET enable_seqscan TO 'off'
  AS $function$
declare
    term_query constant tsquery := criteria.terms && aether.build_term_query('workflow', p_workflow::text);
    candidate_days date[] := array(
        with recursive day_starts (day_start) as (
            select criteria.until + interval '1 microsecond'
            union all
            select (
                select date_trunc('day', max(started_at)) from aether.runs
                where workflow = p_workflow and started_at >= criteria.since and started_at < day_start
            )
            from day_starts where day_start is not null
        )
        select day_start::date from day_starts where day_start is not null offset 1
    );
    newer_half date[];
begin
    while cardinality(candidate_days) > 1 loop
        newer_half := candidate_days[:cardinality(candidate_days) / 2];
        candidate_days := case when exists (
            select from aether.runs
            where terms @@ term_query and array[(started_at at time zone 'UTC')::date] && newer_half
        ) then newer_half else candidate_days[cardinality(newer_half) + 1:] end;
    end loop;
    return (candidate_days[1] + 1)::timestamptz;
end $function$;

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
    periods constant numeric[] := array(select (spec -> 'period_seconds')::numeric from unnest(rules));
begin
    return query
    -- Most scopes are within the limit even without a period, and need no sort.
    with candidate_scopes as (
        select charge.rule_index, charge.scope_id from unnest(charges) as charge
        group by charge.rule_index, charge.scope_id
        having sum(charge.amount) > maximums[charge.rule_index] or count(charge.amount) < count(*)
    ),
    running_totals as (
        select charge.*,
            case when charge.is_consumed then 0 else charge.amount end
            + sum(charge.amount) filter (where charge.is_consumed) over period as total
        from unnest(charges) as charge
        where charge.scope_id is null or (charge.rule_index, charge.scope_id) in (select * from candidate_scopes)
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
                trim_scale(coalesce(running.total, running.amount)), (rule_row).spec ->> 'per',
                ' in ' || periods[running.rule_index] || ' s', trim_scale(maximums[running.rule_index])
            )
        end,
        null::text, false, running.scope_id is not null and running.amount is null
    from running_totals as running, lateral (select rules[running.rule_index]) as violated_rule (rule_row)
    where running.subject_index is not null
        and (
            running.scope_id is null or running.amount is null
                or coalesce(running.total, running.amount) > maximums[running.rule_index]
        )
    order by running.subject_index, running.rule_index, running.amount is null, running.call_index;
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
        select fact, array_agg(subject_index) as subjects, array_agg(step_id) as step_ids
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
            when rule_row.rule_type in ('deny', 'approval')
                then dimension = any(call_dimensions) and pinned ? btrim(name)
            -- A list without pinned values is not enforced until its warm-up ends ('armed').
            when rule_row.rule_type = 'allow' and rule_row.target = dimension
                and (pinned is not null or rule_row.spec ? 'armed') then (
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
        unnest(violating_fact.subjects, violating_fact.step_ids) as occurrence (subject_index, step_id);
end $function$;

CREATE OR REPLACE FUNCTION aether.find_run_workflow (
  p_tenant_id text,
  p_run_id    text
)
  RETURNS bigint
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select min(w.id) from aether.workflows as w
        where w.tenant_id = p_tenant_id and (select true from aether.runs where workflow = w.id and run_id = p_run_id)
        having count(*) = 1
    );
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
  AS $function$
declare
    -- Terms are common, and a scan is short, if the newest sample_size runs include min_common_matches matches.
    sample_size constant integer := 1000;
    min_common_matches constant integer := 5 + max_results / 200;
    max_index_matches constant integer := greatest(3 * max_results, 5000);
    criteria aether.run_filter := jsonb_populate_record(null::aether.run_filter, args);
    -- A cursor in any other format fails the cast, including one such as `today` that Postgres could parse.
    cursor_time constant timestamptz := regexp_replace(args ->> 'cursor', '^(?:(\d{4}-\S+) )?.*', '\1')::timestamptz;
    run_ids text[];
begin
    criteria.since := coalesce(criteria.since, '-infinity');
    criteria.until := least(criteria.until, 'infinity');
    criteria.until_run_id := '';
    criteria := aether.apply_upper_bound(criteria, cursor_time, substring(args ->> 'cursor' from ' (.*)'));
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

CREATE OR REPLACE FUNCTION aether.find_shift_causes (
  baseline_row  aether.baselines,
  positions     bigint[],
  window_size   integer,
  lookback_runs integer
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with sampled_runs as materialized (
        select *, run_index > cardinality(positions) - window_size as is_after_onset,
            run_index > cardinality(positions) - window_size - lookback_runs as is_in_lookback
        from aether.get_runs_at_positions(baseline_row, positions)
    ),
    run_attributes as (
        select run_index, run_id, is_after_onset, is_in_lookback, kind, subject, name from sampled_runs, lateral (
            select part[1], part[2], aether.prefix_with_noun(part[2], part[3])
            from (select unnest(facts) as fact) as run_facts, string_to_array(fact, e'\t') as part
            where split_part(fact, e'\t', 1) in ('model', 'prompt', 'dataset', 'dataset_schema', 'input_schema')
            union all
            select 'workflow_version', '', workflow_version where workflow_version is not null
            union all
            select distinct 'input', '', string_to_table(substring(key from 8), ' ')
            from jsonb_object_keys(measures) as key where key like e'input\t%'
        ) as recorded (kind, subject, name)
    ),
    attribute_counts as (
        select
            case when kind like 'input%' then 'input_mix' else replace(kind, '_schema', '') end as kind,
            kind as source, subject, name,
            count(*) filter (where is_in_lookback and not is_after_onset)::float8 as k0,
            count(*) filter (where is_after_onset)::float8 as k1,
            (select count(*)::float8 from sampled_runs where is_in_lookback and not is_after_onset) as n0,
            (select count(*)::float8 from sampled_runs where is_after_onset) as n1,
            -- A value is new if it first occurs after the 10th run and after the first half of the lookback.
            case
                when min(run_index) > greatest(10, cardinality(positions) - window_size - lookback_runs / 2)
                    then min(run_index)
            end as first_run_index
        from run_attributes group by run_attributes.kind, subject, name having count(*) >= 3
    ),
    with_displacement as (
        select *, sum(greatest(k0 / nullif(n0, 0) - k1 / nullif(n1, 0), 0))
            over (partition by source, subject) as displaced_rate
        from attribute_counts
    ),
    strongest_per_kind as (
        select distinct on (kind) with_displacement.*, g,
            (select run_id from sampled_runs where run_index = first_run_index) as first_run_id
        from with_displacement, aether.compute_g_statistic(k0, n0, k1, n1) as g,
            (values (10, 20)) as thresholds (min_g, min_input_word_g)
        where g >= case source when 'input' then min_input_word_g else min_g end and (
            kind = 'input_mix' or k0 = 0 or k1 = 0 or first_run_index is not null
            or k1 / nullif(n1, 0) - k0 / nullif(n0, 0) between 0 and 2 * displaced_rate
        )
        order by kind, k1 * n0 > k0 * n1 desc, g desc, length(name) desc, name collate "C"
    )
    select coalesce(jsonb_agg(jsonb_build_object(
        'kind', kind, 'name', name, 'before', k0 / n0, 'after', k1 / n1, 'first_run_id', first_run_id,
        'label', case when kind <> 'input_mix' and first_run_id is not null then noun || ' ' || name end,
        'summary', case
            when source = 'input' then format('Inputs changed: "%s" is %s.', name, rates)
            when source = 'input_schema' then format('Inputs changed: `%s` is %s.', name, rates)
            when first_run_id is not null then aether.format_first_appearance(noun || ' ' || name, first_run_id)
            else format('%s %s is used %s.', noun, name, rates)
        end
    ) order by kind = 'input_mix', g desc, array_position('{model,prompt,dataset}', kind)), '[]')
    from strongest_per_kind, aether.format_rate_change(k0, n0, k1, n1) as rates,
        concat(upper(left(source, 1)), replace(substring(source from 2), '_', ' ')) as noun;
$function$;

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
        select *, feature like e'measure\t%' as is_measure
        from unnest(history.features, history.levels, history.bitmaps) as stored (feature, level, bitmap)
        where bit_count(bitmap) >= min_run_difference or feature like e'measure\t%'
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

CREATE OR REPLACE FUNCTION aether.find_significant_features (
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
    min_burst_multiple constant integer := 3;
    max_required_runs constant integer := 60;
    run_count constant integer := aether.get_history_length(history);
    shifted_features constant aether.feature_contrast[] := array(
        select contrast from aether.find_shifted_features(history, window_sizes, threshold) as contrast
        order by evidence desc, feature, level, window_size limit 200
    );
begin
    if cardinality(shifted_features) = 0 then
        return;
    end if;
    return query
    with corrected as materialized (
        select feature, level, window_size, k0, n0, k1, n1, hit_bits, observed_bits, evidence / greatest(
            -- Skipped for a measure with unknown values, which would inflate its autocorrelation.
            case
                when n0 = run_count - window_size
                    then aether.compute_burstiness(substring(hit_bits for run_count - window_size))
            end,
            aether.compute_dispersion(
                substring(hit_bits for run_count - window_size), substring(observed_bits for run_count - window_size)
            )
        ) as evidence
        from unnest(shifted_features)
    ),
    burst_lengths as materialized (
        select window_size, (
            select percentile_disc(0.75) within group (order by aether.compute_burstiness(bits_before))
            from unnest(history.features, history.bitmaps) as stored (feature, bitmap),
                substring(bitmap for run_count - window_size) as bits_before
            where bit_count(bits_before) between 0.1 * (run_count - window_size) and 0.9 * (run_count - window_size)
                and split_part(feature, e'\t', 1) not in ('measure', 'opening', 'ending', 'mark')
        ) as burst_length
        from corrected where evidence >= threshold group by window_size
    )
    select distinct on (feature) corrected.* from corrected inner join burst_lengths using (window_size)
    where evidence >= threshold
        and abs(k1 - n1 * k0 / n0)
            >= least(min_burst_multiple * coalesce(burst_lengths.burst_length, 1), max_required_runs)
    order by feature, evidence desc, level, window_size;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_trace_workflow (
  p_tenant_id text,
  p_run_id    text
)
  RETURNS bigint
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select min(workflow) from aether.runs
        where run_id = p_run_id collate "C" and octet_length(run_id) = 32 and strpos(body::text, '"otel.trace_id"') > 0
            and (select tenant_id from aether.workflows where id = workflow) = p_tenant_id collate "default"
            and body #>> '{metadata,otel.trace_id}' = p_run_id
        group by run_id -- without it, the planner would compute min() by scanning the primary key
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.find_variant_runs (
  p_workflow    bigint,
  p_by          text,
  variant       text,
  other_variant text,
  p_environment text,
  max_runs      integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    terms tsquery := case when p_environment is not null then aether.build_term_query('environment', p_environment) end;
    period tstzrange;
begin
    if p_by = 'period' then
        period := aether.parse_period(variant);
        if period && aether.parse_period(other_variant) then
            perform aether.raise_api_error(422, 'invalid_request', 'b: the two periods overlap');
        end if;
    elsif p_by in ('version', 'model', 'prompt', 'environment', 'tag') then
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
end $function$;

CREATE OR REPLACE FUNCTION aether.format_first_appearance (
  cause_label  text,
  first_run_id text
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select cause_label || ' first appeared in ' || aether.format_run_reference(first_run_id) || '.';
$function$;

CREATE OR REPLACE FUNCTION aether.format_number (
  x double precision
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select trim_scale(round(x::numeric, greatest(0, 2 - floor(log(greatest(abs(x), 1e-9)))::integer)))::text;
$function$;

CREATE OR REPLACE FUNCTION aether.format_rate_change (
  k0 double precision,
  n0 double precision,
  k1 double precision,
  n1 double precision
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select format('in %s%% of runs (was %s%%)', round(100 * k1 / n1), round(100 * k0 / n0));
$function$;

CREATE OR REPLACE FUNCTION aether.format_run_reference (
  p_run_id text
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select coalesce(aether.prefix_with_noun('run', p_run_id), 'a deleted run');
$function$;

CREATE OR REPLACE FUNCTION aether.format_shift_summary (
  compared_with text,
  onset_run_id  text,
  description   text,
  causes        jsonb
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select case compared_with
        when 'preceding' then 'Since ' || aether.format_run_reference(onset_run_id) || ', '
        when 'pinned' then 'Compared with the pinned reference period, '
        else 'Compared with the reference period, '
    end || description || coalesce(causes #>> '{0,summary}', '');
$function$;

CREATE OR REPLACE FUNCTION aether.get_accessible_webhook (
  args jsonb
)
  RETURNS aether.webhooks
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    endpoint aether.webhooks;
begin
    select * into endpoint from aether.webhooks
    where id = (args -> 'id')::numeric and tenant_id = coalesce(args ->> 'tenant_id', tenant_id);
    if not found then
        perform aether.raise_api_error(404, 'not_found', format('webhook_id: there is no webhook %s', args -> 'id'));
    end if;
    return endpoint;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_approved_names (
  calls          jsonb,
  used_approvals aether.approvals[]
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        with named_calls as (
            select call, name, (call ->> 'status' in ('blocked', 'paused')) is not true as was_executed
            from jsonb_array_elements(calls) as call, jsonb_array_elements_text(call -> 'names') as name
        ),
        -- Actions with at least as many approvals as executions.
        approved_actions as (
            select action from (
                select action, count(*) as approval_count from unnest(used_approvals) group by action
            ) as approval_counts
            where approval_count >= (select count(*) from named_calls where name = action and was_executed)
        ),
        -- A call's arguments must equal the approved ones, except for values too long to store with the call.
        call_coverage as (
            select name, call, call ->> 'status' = 'paused' or was_executed and exists (
                select from unnest(used_approvals) as approval
                where call -> 'names' ? approval.action and approval.action in (select action from approved_actions)
                    and (
                        call #>> '{names,0}' <> approval.action or not exists (
                            select from jsonb_each(call -> 'args')
                            where value <> '{}' and value is distinct from approval.used_arguments -> key
                        )
                    )
            ) as is_covered
            from named_calls
        )
        select jsonb_object_agg(name, names) from (
            select name, (array_agg(call -> 'names'))[1] as names from call_coverage
            group by name having bool_and(is_covered is true)
        ) as fully_covered
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.get_assessment (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    assessment aether.assessments;
begin
    select * into assessment from aether.assessments where workflow = p_workflow and run_id = p_run_id;
    if assessment.position is null then
        return jsonb_build_object(
            'run_id', p_run_id, 'assessed', false,
            'reason', coalesce('set aside after an error: ' || assessment.error, 'waiting for its turn')
        );
    end if;
    return jsonb_build_object(
        'run_id', p_run_id, 'assessed', true, 'risk_score', assessment.risk_score, 'severity', assessment.severity,
        'baseline_run_count', assessment.baseline_run_count, 'lag', assessment.lag,
        'signals', coalesce(assessment.signals, '[]'), 'graph_explanations', coalesce(assessment.explanations, '[]'),
        'guardrail_result', assessment.guardrail_result
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.get_baseline_window_size()
  RETURNS integer
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select 500;
$function$;

CREATE OR REPLACE FUNCTION aether.get_current_policy (
  p_workflow bigint
)
  RETURNS aether.policies
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select policy_row from aether.policies as policy_row where workflow = p_workflow order by version desc limit 1
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.get_effective_policies (
  p_workflow         bigint,
  inline_document    jsonb,
  run_settings       jsonb,
  unassessed_run_ids text[] DEFAULT '{}'::text[],
  actions            text[] DEFAULT NULL::text[]
)
  RETURNS aether.policy[]
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    default_approval_ttl_seconds constant integer := 3600;
    stored_policy constant aether.policies := aether.get_current_policy(p_workflow);
    documents constant jsonb[] := array[stored_policy.document, jsonb_strip_nulls(nullif(inline_document, 'null'))];
    policies aether.policy[] := '{}'::aether.policy[];
    compiled_policy aether.policy;
    baseline_settings jsonb;
begin
    for i in 1..2 loop
        continue when documents[i] is null;
        compiled_policy := (
            case i when 1 then 'stored' else 'inline' end, documents[i] ->> 'policy_id',
            case i when 1 then stored_policy.version end,
            coalesce(documents[i] ->> 'mode', 'warn'), aether.compile_policy(documents[i], actions),
            make_interval(
                secs => coalesce((documents[i] -> 'approval_ttl_seconds')::integer, default_approval_ttl_seconds)
            ), true
        );
        if documents[i] ? 'dynamic_baseline' then
            baseline_settings := case i when 1 then '{}' else jsonb_strip_nulls(run_settings) end
                || (documents[i] -> 'dynamic_baseline');
            perform aether.initialize_allowlists(p_workflow, documents[i], compiled_policy.rules, unassessed_run_ids);
            compiled_policy.rules := aether.apply_learned_allowlists(
                compiled_policy.rules,
                array(select allowlist from aether.learned_allowlists as allowlist where workflow = p_workflow),
                baseline_settings, i = 1
            );
            compiled_policy.is_stable := not baseline_settings ?| '{max_observations,sliding_window_days}'
                and not exists (select from unnest(compiled_policy.rules) where spec ? 'learns' and not spec ? 'armed');
        end if;
        policies := policies || compiled_policy;
    end loop;
    return policies;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_history_length (
  history aether.feature_history
)
  RETURNS integer
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return coalesce(cardinality(history.positions), 0);
end $function$;

CREATE OR REPLACE FUNCTION aether.get_learned_names (
  rule_row aether.rule
)
  RETURNS text[]
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select array(
        select btrim(replace(substr(fact, length(rule_row.target) + 2), e'\t', ':'), ':')
        from unnest(rule_row.allowed) as fact
    );
$function$;

CREATE OR REPLACE FUNCTION aether.get_prior_charges (
  p_workflow     bigint,
  rules          aether.rule[],
  subjects       aether.subject[],
  charges        aether.limit_charge[],
  reported_usage jsonb
)
  RETURNS aether.limit_charge[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    finished_run_ids constant text[] := array(select run_id from unnest(subjects) where reported_usage is null);
begin
    return array(
        with scopes as (
            select rule_index, scope_id, min(subject_index) as subject_index, min(called_at) as earliest,
                max(called_at) as latest
            from unnest(charges) where scope_id is not null group by rule_index, scope_id
        ),
        -- Materialized, so that the period starts are not recomputed for each usage row.
        periods as materialized (
            select scopes.*, rule_row, (subjects[subject_index]).resumed,
                coalesce((rule_row).spec ->> 'argument', '') as summed_argument,
                earliest - period as first_start, latest - period as last_start
            from scopes, lateral (select rules[rule_index]) as limit_rule (rule_row),
                make_interval(secs => ((rule_row).spec -> 'period_seconds')::integer) as period
        )
        select (null, rule_index, null, null, scope_id, charged_at, total, true)::aether.limit_charge
        from periods, lateral (
            -- Charges that are within the period of every new charge are merged into one row.
            select
                case when called_at > last_start and called_at < earliest then earliest else called_at end, sum(amount)
            -- One branch per scope, so that each uses its index. The last covers the paused runs that were resumed.
            from (
                select called_at, amount from aether.limit_usage
                where (rule_row).spec ->> 'per' = 'user' and workflow = p_workflow and action = (rule_row).target
                    and argument = summed_argument
                    and user_id = scope_id and called_at between first_start and latest
                    and run_id <> all(finished_run_ids)
                union all
                select called_at, amount from aether.limit_usage
                where (rule_row).spec ->> 'per' = 'session' and workflow = p_workflow and action = (rule_row).target
                    and argument = summed_argument
                    and session_id = scope_id and called_at between first_start and latest
                    and run_id <> all(finished_run_ids)
                union all
                select null, (aether.get_run_usage(p_workflow, scope_id, rule_row, reported_usage)).total
                where (rule_row).spec ->> 'per' = 'run' and reported_usage is not null
                union all
                select null, (aether.get_run_usage(p_workflow, paused_run_id, rule_row, null)).total
                from unnest(resumed) as paused_run_id where (rule_row).spec ->> 'per' = 'run'
            ) as stored_usage
            group by 1
        ) as merged (charged_at, total)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.get_resumed_runs (
  p_workflow     bigint,
  resumed_run_id text,
  OUT            resumed text[],
  OUT            succeeded text[]
)
  RETURNS record
  LANGUAGE plpgsql
  STABLE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    max_chain_length constant integer := 100;
    paused_calls jsonb;
begin
    while resumed_run_id is not null
        and (resumed_run_id = any(resumed) or cardinality(resumed) >= max_chain_length) is not true loop
        resumed := resumed || resumed_run_id;
        select calls into paused_calls from aether.runs where workflow = p_workflow and run_id = resumed_run_id;
        succeeded := succeeded || aether.to_text_array(
            jsonb_path_query_array(paused_calls, '$[*] ? (!exists(@.status)).names[*]')
        );
        resumed_run_id := paused_calls -> 0 ->> 'resumes';
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_run_usage (
  p_workflow     bigint,
  p_run_id       text,
  rule_row       aether.rule,
  reported_usage jsonb,
  OUT            calls bigint,
  OUT            total numeric
)
  RETURNS record
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    select call_number, run_total into calls, total from aether.limit_usage
    where workflow = p_workflow and run_id = p_run_id and action = rule_row.target
        and argument = coalesce(rule_row.spec ->> 'argument', '')
    order by call_number desc limit 1;
    calls := greatest(calls, (reported_usage -> rule_row.target -> 'calls')::bigint, 0);
    total := case
        when rule_row.spec ? 'argument'
            then greatest(
                total, (reported_usage -> rule_row.target -> 'sums' -> (rule_row.spec ->> 'argument'))::numeric, 0
            )
        else calls
    end;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_runs_at_positions (
  baseline_row aether.baselines,
  positions    bigint[]
)
  RETURNS TABLE (
    run_index        integer,
    run_id           text,
    started_at       timestamp with time zone,
    workflow_version text,
    facts            text[],
    measures         jsonb
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return query
    select requested.run_index::integer, run.*
    from unnest(positions) with ordinality as requested (position, run_index), lateral (
        select
            r.run_id::text collate "default", r.started_at, r.workflow_version, r.facts[:2000] collate "default",
            r.measures || jsonb_strip_nulls(jsonb_build_object(
                'steps', r.step_count, 'latency_ms', r.latency_ms, 'input_tokens', r.input_tokens,
                'output_tokens', r.output_tokens, 'cost_usd', r.cost_usd
            ))
        from aether.runs as r
        where r.workflow = baseline_row.workflow and r.run_id = (
            select a.run_id from aether.assessments as a
            where a.baseline = baseline_row.id and a.position = requested.position
        )
        limit 1
    ) as run;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_severity (
  risk double precision
)
  RETURNS text
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return case
        when risk > 0.8 then 'critical' when risk > 0.65 then 'high' when risk > 0.5 then 'medium'
        when risk > 0.4 then 'low' else 'info'
    end;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_silence_reason (
  active_ranges tstzmultirange,
  check_time    timestamp with time zone
)
  RETURNS text
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with pauses as (
        select greatest(interval '5 minutes', max(upper(pause) - lower(pause))) as longest_pause
        from unnest(multirange(range_merge(active_ranges)) - active_ranges) as pause
    ),
    earlier_days as (
        select days_ago, coalesce((
            select sum(upper(active_range) - lower(active_range)) >= interval '30 minutes'
                and max(upper(active_range)) - min(lower(active_range)) >= interval '1 hour'
            from unnest(active_ranges * multirange(tstzrange(since, greatest(since, until)))) as active_range
        ), false) as was_active
        from generate_series(1, 7) as days_ago, lateral (
            select
                upper(active_ranges) + interval '30 minutes' - days_ago * interval '24 hours',
                check_time - interval '30 minutes' - days_ago * interval '24 hours'
        ) as hours (since, until)
        where since >= lower(active_ranges)
    )
    select case
        -- The first weekend of a workflow that is idle at night.
        when known_days < 7 and longest_pause between interval '4 hours' and interval '24 hours'
            and extract(isodow from upper(active_ranges) at time zone 'UTC') in (5, 6)
            and extract(isodow from check_time at time zone 'UTC' + interval '4 hours') <> 5
            and check_time - upper(active_ranges) < longest_pause + interval '50 hours' then null
        when check_time - upper(active_ranges) >= min_silent_pauses * longest_pause
            and upper(active_ranges) - lower(active_ranges) >= min_history_pauses * longest_pause
            then format(
                'Its longest recent pause was under %s minutes.', round(extract(epoch from longest_pause) / 60) + 10
            )
        when active_days >= greatest(min_active_days, known_days - max_idle_days)
            and was_active_on_same_weekday is not false
            then format('It was busy at these hours on %s of the last %s days.', active_days, known_days)
    end
    from (values (3, 5, 3, 2)) as thresholds (min_silent_pauses, min_history_pauses, min_active_days, max_idle_days),
        pauses, (
            select count(*) as known_days, count(*) filter (where was_active) as active_days,
                bool_and(was_active) filter (where days_ago = 7) as was_active_on_same_weekday
            from earlier_days
        ) as calendar;
$function$;

CREATE OR REPLACE FUNCTION aether.get_tombstone_message()
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select 'run_id: this was deleted, or is older than the tenant''s retention';
$function$;

CREATE OR REPLACE FUNCTION aether.grant_view_access (
  views regclass[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    relation regclass;
begin
    execute format('grant select on %s to authenticated, service_role', array_to_string(views, ', '));
    grant select on aether.members to authenticated;
    if not exists (select from pg_policy where polrelid = 'aether.members'::regclass) then
        create policy own_memberships on aether.members for select to authenticated
        using (user_id = (nullif((select current_setting('request.jwt.claims', true)), '')::jsonb ->> 'sub')::uuid);
    end if;
    for relation in select distinct table_oid from aether.list_view_sources() loop
        execute format('grant select on %s to authenticated, service_role', relation);
        if not exists (select from pg_policy where polrelid = relation and polname = 'members_read') then
            execute format(
                'create policy members_read on %s for select to authenticated using (%s)', relation,
                case relation
                    when 'aether.workflows'::regclass then 'tenant_id in (select tenant_id from aether.members)'
                    else 'workflow in (select id from aether.workflows)'
                end
            );
        end if;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.has_cursor (
  args text
)
  RETURNS boolean
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return coalesce(args::json ->> 'cursor', '') <> '';
exception when data_exception or program_limit_exceeded then
    return false;
end $function$;

CREATE OR REPLACE FUNCTION aether.increment_rate_counter (
  p_subject text,
  p_hits    integer
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    hit_count integer;
begin
    insert into aether.rate_counters as counter values (p_subject, date_trunc('minute', now()), p_hits)
    on conflict (subject) do update set
        hits = excluded.hits + case when counter.minute >= excluded.minute then counter.hits else 0 end,
        minute = greatest(counter.minute, excluded.minute)
    returning hits into hit_count;
    return hit_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.initialize_allowlists (
  p_workflow         bigint,
  document           jsonb,
  rules              aether.rule[],
  unassessed_run_ids text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_training_runs constant integer := 1000;
    new_dimensions constant text[] := array(
        select target from unnest(rules) where spec ? 'learns'
        except select dimension from aether.learned_allowlists where workflow = p_workflow
    );
    training_subjects aether.subject[];
begin
    if new_dimensions <> '{}' then
        perform aether.acquire_advisory_lock(p_workflow, 'learning');
        training_subjects := aether.select_training_runs(
            p_workflow, aether.compile_policy(document),
            aether.select_clean_run_ids(p_workflow, null, 'infinity', max_training_runs, false) || unassessed_run_ids
        );
        insert into aether.learned_allowlists
        select allowlist.*
        from unnest(new_dimensions) as name,
            aether.train_allowlist((p_workflow, name, 0, 0, null, '{}'), training_subjects) as allowlist
        on conflict do nothing;
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.is_explained_by_inputs (
  baseline_row     aether.baselines,
  positions        bigint[],
  shifted_features aether.feature_contrast[],
  input_marker     text,
  threshold        double precision
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with inputs as (
        select run_index, facts,
            (select key from jsonb_object_keys(measures) as key where key like e'input\t%') as input_signature
        from aether.get_runs_at_positions(baseline_row, positions)
    ),
    grouped_runs as materialized (
        select run_index, case
            when count(input_signature) over (partition by input_signature) > 1 then input_signature
            when input_marker = any(string_to_array(substring(input_signature from 8), ' ')) then 'marked'
            when e'input_schema\t\t' || input_marker = any(facts) then 'marked'
        end as input_group
        from inputs
    ),
    by_group as (
        select
            contrast.feature, contrast.k0, contrast.n0, contrast.k1, contrast.n1,
            count(*) filter (where is_after_onset) as run_count, coalesce(
                avg(get_bit(contrast.hit_bits, run_index - 1)) filter (where not is_after_onset),
                avg(get_bit(contrast.hit_bits, run_index - 1))
            ) as baseline_rate
        from unnest(shifted_features) as contrast, grouped_runs,
            lateral (select run_index > cardinality(positions) - contrast.window_size) as split (is_after_onset)
        where get_bit(contrast.observed_bits, run_index - 1) = 1
        group by contrast.feature, contrast.k0, contrast.n0, contrast.k1, contrast.n1, input_group
    ),
    adjusted as (
        select k0, n0, k1, n1, (sum(run_count * baseline_rate) / nullif(sum(run_count), 0))::float8 as expected
        from by_group group by feature, k0, n0, k1, n1
    )
    select case
        when bool_or(
            explained_share < 0.5 and aether.compute_g_statistic(expected * n0, n0, k1, n1) >= 0.75 * threshold
        ) then false
        when avg(explained_share) >= 0.5 then true
    end
    from adjusted, lateral (select (expected - k0 / n0) / (k1 / n1 - k0 / n0)) as attribution (explained_share);
$function$;

CREATE OR REPLACE FUNCTION aether.is_new_input_mix (
  baseline_row aether.baselines,
  history      aether.feature_history,
  report       aether.shift_report,
  test_time    timestamp with time zone
)
  RETURNS boolean
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select report.window_size >= min_shifted_runs
        and aether.get_history_length(history) - report.window_size >= min_stable_runs
        and abs(k - n * contrast.k1 / contrast.n1) < abs(k - n * contrast.k0 / contrast.n0)
        and not exists (
            select from unnest(history.features, history.bitmaps) as stored (feature, bitmap),
                substring(bitmap for length(bitmap) - report.window_size) as bits_before
            where split_part(feature, e'\t', 1) in ('tool', 'action', 'decision')
                and aether.compute_dispersion(bits_before, bits_before | ~bits_before) > 1
        )
        and not (report.severity = 'low' and exists (
            select from aether.alerts
            where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'shift'
                and severity = 'low'
                and detected_at > test_time - interval '7 days'
        ))
    from (values (40, 90)) as thresholds (min_shifted_runs, min_stable_runs),
        unnest(array[report.leading_change]) as contrast,
        bit_count(substring(contrast.hit_bits from length(contrast.hit_bits) - 9)) as k,
        bit_count(substring(contrast.observed_bits from length(contrast.observed_bits) - 9)) as n;
$function$;

CREATE OR REPLACE FUNCTION aether.is_row_tombstoned (
  p_workflow  bigint,
  p_run_id    text,
  p_user_id   text,
  record_time timestamp with time zone
)
  RETURNS boolean
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    if not exists (select from aether.tombstones) and not exists (select from aether.retention) then
        return false;
    end if;
    return (
        select aether.is_tombstoned(tenant_id, workflow_id, p_run_id, p_user_id, record_time)
        from aether.workflows where id = p_workflow
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.is_shift_continuation (
  report    aether.shift_report,
  alert_row aether.alerts
)
  RETURNS boolean
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    with directions as (
        select is_new, change_number, entry ->> 'dimension' as dimension, entry ->> 'subject' as subject,
            entry ->> 'value' as value, entry -> 'after' > entry -> 'before' as has_increased
        from (values (true, report.changes), (false, alert_row.changes)) as lists (is_new, changes),
            jsonb_array_elements(changes) with ordinality as change_list (entry, change_number)
    )
    select report.severity <> 'high' and case
        when report.causes @? '$[*] ? (@.kind != "input_mix")' then not exists (
            select entry -> 'kind', entry -> 'name', entry -> 'after' > entry -> 'before'
            from jsonb_array_elements(report.causes) as entry
            except
            select entry -> 'kind', entry -> 'name', entry -> 'after' > entry -> 'before'
            from jsonb_array_elements(alert_row.causes) as entry
        )
        else report.window_size >= min_gradual_runs and not exists (
            select dimension, subject, value, has_increased from directions where is_new and change_number <= 2
            except
            select dimension, subject, value, has_increased from directions where not is_new
        )
    end
    from (values (30)) as thresholds (min_gradual_runs);
$function$;

CREATE OR REPLACE FUNCTION aether.is_tombstoned (
  p_tenant_id   text,
  p_workflow_id text,
  p_run_id      text,
  p_user_id     text,
  record_time   timestamp with time zone
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return exists (
        select from aether.tombstones
        where record_time < cutoff and digest = any(array[
            aether.compute_tombstone_digest(p_tenant_id), aether.compute_tombstone_digest(p_tenant_id, p_user_id),
            aether.compute_tombstone_digest(p_tenant_id, p_workflow_id, p_run_id)
        ])
    ) or exists (
        select from aether.retention where tenant_id = p_tenant_id and record_time < now() - make_interval(days => days)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.link_due_decisions()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    pending aether.pending_decisions;
    batch_size constant integer := 200;
    recheck_period constant interval := interval '1 minute';
    processed_count integer := 0;
begin
    for pending in
        select * from aether.pending_decisions where recheck_at <= now() order by recheck_at limit batch_size
        for update skip locked
    loop
        update aether.pending_decisions set recheck_at = (
            select now() + (now() - received_at) + interval '1 second' from aether.decisions
            where workflow = pending.workflow and id = pending.decision and received_at > now() - recheck_period
        )
        where workflow = pending.workflow and decision = pending.decision;
        perform aether.link_pending_decision(pending);
        processed_count := processed_count + 1;
    end loop;
    return case when processed_count = batch_size then processed_count else 0 end;
end $function$;

CREATE OR REPLACE FUNCTION aether.link_pending_decision (
  pending aether.pending_decisions
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    run_workflow constant bigint := (
        select case when workflow_id = '' then aether.find_run_workflow(tenant_id, pending.run_id) else id end
        from aether.workflows where id = pending.workflow
    );
begin
    if run_workflow <> pending.workflow then
        update aether.decisions set workflow = run_workflow where workflow = pending.workflow and id = pending.decision;
    end if;
    -- Only after the assessment, which writes to the same incident.
    if exists (select from aether.assessments where workflow = run_workflow and run_id = pending.run_id) then
        delete from aether.pending_decisions where workflow = run_workflow and decision = pending.decision;
        perform aether.evaluate_late_calls(run_workflow, pending.run_id, pending.facts, null, null);
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.link_run_decisions (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    unnamed_workflow constant bigint := (
        select id from aether.workflows
        where workflow_id = '' and tenant_id = (select tenant_id from aether.workflows where id = p_workflow)
    );
    pending aether.pending_decisions;
begin
    for pending in
        select * from aether.pending_decisions
        where workflow in (p_workflow, unnamed_workflow) and run_id = any(run_ids)
        order by decision for update skip locked
    loop
        perform aether.link_pending_decision(pending);
    end loop;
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
    select w.id, date_trunc('hour', now()) - make_interval(days => days)
    from aether.retention inner join aether.workflows as w using (tenant_id);
$function$;

CREATE OR REPLACE FUNCTION aether.list_run_decisions (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    workflow_keys constant bigint[] := p_workflow || array(
        select unnamed.id from aether.workflows as w inner join aether.workflows as unnamed using (tenant_id)
        where w.id = p_workflow and unnamed.workflow_id = ''
    );
begin
    return (
        select coalesce(json_agg(aether.serialize_decision(d) order by decided_at, id), '[]') from aether.decisions as d
        where workflow = any(workflow_keys) and run_id = p_run_id
            and (workflow = p_workflow or aether.find_run_workflow(tenant_id, run_id) = p_workflow)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.list_tables_with_column (
  column_name text
)
  RETURNS SETOF regclass
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select attrelid::regclass from pg_attribute inner join pg_class on pg_class.oid = attrelid
    where relnamespace = 'aether'::regnamespace and relkind in ('r', 'p') and not relispartition
        and attname in ('workflow', column_name)
    group by attrelid, relname having count(*) = case column_name when 'workflow' then 1 else 2 end
    -- The queue and baselines come first: without them, no job writes new rows for a tenant that is being deleted.
    order by relname not in ('assessment_queue', 'baselines'), relname;
$function$;

CREATE OR REPLACE FUNCTION aether.list_tables_without_row_security()
  RETURNS SETOF regclass
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select oid::regclass from pg_class
    where relnamespace = 'aether'::regnamespace and relkind in ('r', 'p') and not relrowsecurity;
$function$;

CREATE OR REPLACE FUNCTION aether.list_view_sources()
  RETURNS TABLE (
    view_oid  regclass,
    table_oid regclass
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select distinct public_view.oid::regclass, source.oid::regclass
    from pg_class as public_view
    inner join pg_rewrite as rule on rule.ev_class = public_view.oid
    inner join pg_depend as dependency on dependency.classid = 'pg_rewrite'::regclass and dependency.objid = rule.oid
    inner join pg_class as source on source.oid = dependency.refobjid
    where public_view.relnamespace = 'public'::regnamespace and public_view.relname ~ '^aether_'
        and public_view.relkind = 'v' and source.relnamespace = 'aether'::regnamespace and source.relkind in ('r', 'p');
$function$;

CREATE OR REPLACE FUNCTION aether.list_workflow_keys (
  args jsonb
)
  RETURNS bigint[]
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select array(
        select id from aether.workflows
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and workflow_id = coalesce(args ->> 'workflow_id', workflow_id)
    );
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
            run.calls #> '{}', -- forces one decompression for all rules
            run.step_count, run.latency_ms::numeric,
            case when run.model_usage is null then 0 else run.input_tokens + run.output_tokens end,
            case when run.model_usage is null then 0 else run.cost_usd end,
            case when has_approvals and (approvals.used is not null or run.calls @> '[{"status": "paused"}]') then
                aether.get_approved_names(run.calls, approvals.used)
            end,
            (run.resume_chain).resumed, (run.resume_chain).succeeded
        )::aether.subject
        from unnest(run_ids) as requested_run_id, lateral (
            select *, aether.get_resumed_runs(workflow, calls -> 0 ->> 'resumes') as resume_chain
            from aether.runs where workflow = p_workflow and run_id = requested_run_id offset 0
        ) as run, lateral (
            select array_agg(approval) as used from aether.approvals as approval
            where has_approvals and workflow = p_workflow and outcome_run_id = requested_run_id and state = 'used'
        ) as approvals
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.matches_json_path (
  arguments jsonb,
  path      text
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    quoted_number constant text := '(?<=[ []) " (-? (0|[1-9][0-9]{0,99}) (\.[0-9]{1,99})? (E[-+][0-9][0-9]?)?) " (?!:)';
    result jsonb;
begin
    if path ~ '[<>]' then
        result := jsonb_path_query_first_tz(
            regexp_replace(arguments::text, quoted_number, '\1', 'gx')::jsonb, path::jsonpath, '{}', true
        );
    end if;
    result := coalesce(nullif(result, 'null'), jsonb_path_query_first_tz(arguments, path::jsonpath, '{}', true));
    return coalesce(result, 'null') not in ('null', 'false');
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
        detected.run_id, p_position, p_detected_at, p_detected_at, p_position - window_positions[onset.run_index] + 1, (
            select mode() within group (order by (
                select aether.is_imported(coalesce(r.finished_at, r.started_at), r.received_at)
                from aether.runs as r where r.workflow = baseline_row.workflow and r.run_id = latest_run.run_id
            ))
            from aether.get_runs_at_positions(
                baseline_row, window_positions[cardinality(window_positions) - 4:]
            ) as latest_run
        )
    from (
        select * from aether.get_runs_at_positions(baseline_row, window_positions) order by run_index limit 1
    ) as onset,
        aether.get_runs_at_positions(baseline_row, array[p_position]) as detected
    returning id into v_alert_id;
    perform aether.enqueue_alert_event(aether.store_shift_report(baseline_row, v_alert_id, history, report));
    return v_alert_id;
end $function$;

CREATE OR REPLACE FUNCTION aether.parse_batch_bodies (
  batch text
)
  RETURNS text[]
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select (string_to_array(batch, e'\n'))[2:];
$function$;

CREATE OR REPLACE FUNCTION aether.parse_batch_records (
  batch text
)
  RETURNS jsonb
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select split_part(batch, e'\n', 1)::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.parse_period (
  period_text text
)
  RETURNS tstzrange
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    bounds constant text[] := string_to_array(period_text, '/', '');
begin
    if cardinality(bounds) <> 2 then
        raise data_exception;
    end if;
    return tstzrange(bounds[1]::timestamptz, bounds[2]::timestamptz);
exception when data_exception then
    perform aether.raise_api_error(
        422, 'invalid_request', format('%s is not a period; write start/end, the earlier first', to_json(period_text))
    );
    return null;
end $function$;

CREATE OR REPLACE FUNCTION aether.prefix_with_noun (
  noun text,
  name text
)
  RETURNS text
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return case when starts_with(lower(name), lower(noun)) then name else trim(noun || ' ' || name) end;
end $function$;

CREATE OR REPLACE FUNCTION aether.prune_auth_state()
  RETURNS integer
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    delete from aether.sessions where expires_at < now();
    delete from aether.admin_devices where expires_at < now();
    delete from aether.rate_counters where minute < now() - interval '2 minutes';
    select 0;
$function$;

CREATE OR REPLACE FUNCTION aether.prune_facts (
  baseline_row aether.baselines
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_facts_per_subject constant integer := 200;
    max_facts_per_dimension constant integer := 2000;
    excess record;
begin
    for excess in
        with ranked_in_group as (
            select
                group_key, key, dimension, recent_positions[cardinality(recent_positions)] as last_position,
                subject <> '' and row_number() over (
                    partition by group_key order by recent_positions[cardinality(recent_positions)] desc, key
                ) > max_facts_per_subject as is_over_group_limit
            from aether.facts where workflow = baseline_row.workflow and baseline = baseline_row.id
        ),
        ranked_in_dimension as (
            select
                group_key, key, is_over_group_limit,
                row_number() over (
                    partition by dimension order by is_over_group_limit, last_position desc, key
                ) as recency
            from ranked_in_group
        )
        select group_key, array_agg(key) as keys from ranked_in_dimension
        where is_over_group_limit or recency > max_facts_per_dimension
        group by group_key
    loop
        delete from aether.facts
        where workflow = baseline_row.workflow and baseline = baseline_row.id
            and group_key = excess.group_key and key = any(excess.keys);
    end loop;
    if found then
        delete from aether.fact_groups as fact_group
        where workflow = baseline_row.workflow and baseline = baseline_row.id and (
            select true from aether.facts
            where workflow = baseline_row.workflow and baseline = baseline_row.id and group_key = fact_group.group_key
            limit 1
        ) is null;
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.prune_limit_usage()
  RETURNS integer
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    with deleted as (
        delete from aether.limit_usage
        where (workflow, run_id, action, argument, call_number) in (
            select workflow, run_id, action, argument, call_number from aether.limit_usage
            where expires_at < now() limit 10000
        )
        returning 1
    )
    select count(*) / 10000 from deleted;
$function$;

CREATE OR REPLACE FUNCTION aether.prune_open_runs()
  RETURNS integer
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    delete from aether.open_runs as open_run
    where (select true from aether.runs where runs.workflow = open_run.workflow and runs.run_id = open_run.run_id);
    select 0;
$function$;

CREATE OR REPLACE FUNCTION aether.raise_api_error (
  status  integer,
  code    text,
  message text
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    raise exception using errcode = 'AE' || status, message = message, detail = code;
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
    v_alert_id bigint;
    v_run_count bigint;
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
        where assessment.severity = any(severities)
        order by assessment.position
    loop
        update aether.alerts set
            run_count = run_count + 1, updated_at = now(), imported = imported and flagged_run.imported,
            last_seen_at = greatest(last_seen_at, flagged_run.started_at),
            severity = severities[
                greatest(array_position(severities, severity), array_position(severities, flagged_run.severity))
            ]
        where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'run' and closed_at is null
            and signal_kind = flagged_run.kind and signal_subject = flagged_run.subject
        returning id, run_count into v_alert_id, v_run_count;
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
            returning id, run_count into v_alert_id, v_run_count;
        end if;

        -- Only the latest runs are kept as examples; the first run is the alert's onset_run_id.
        insert into aether.alert_runs
        values (baseline_row.workflow, v_alert_id, flagged_run.run_id, flagged_run.position, true)
        on conflict do nothing;
        if v_run_count > max_examples then
            delete from aether.alert_runs
            where workflow = baseline_row.workflow and alert = v_alert_id and position <= (
                select position from aether.alert_runs where workflow = baseline_row.workflow and alert = v_alert_id
                order by position desc offset max_examples limit 1
            );
        end if;
    end loop;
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
    select alert_row.* into latest_shift from aether.shift_detector_state as detector
    inner join aether.alerts as alert_row using (workflow, baseline)
    where workflow = baseline_row.workflow and baseline = baseline_row.id and id = latest_alert;
    if found and aether.is_shift_continuation(report, latest_shift) then
        perform aether.update_latest_shift_report(baseline_row, history_since_onset, threshold);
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
    return to_jsonb(array(
        select violation from (
            select distinct on (
                violation -> 'source', violation -> 'rule', violation -> 'value', violation -> 'verdict'
            ) violation, violation_index
            from jsonb_array_elements(violations) with ordinality as violation_list (violation, violation_index)
            order by violation -> 'source', violation -> 'rule', violation -> 'value', violation -> 'verdict',
                violation_index
        ) as distinct_violations
        order by array_position('{block,warn,pass}', violation ->> 'verdict'), violation_index limit 100
    ));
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
    number_pattern constant text := '^ *[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9][0-9]?)? *$';
    targets constant text[] := array(select target from unnest(rules) where rule_type = p_rule_type);
begin
    if targets = '{}' then
        return;
    end if;
    return query
    with argument_rules as materialized (
        select ordinality as rule_index, target, spec ? 'path' as reads_all_arguments, spec ->> 'argument' as argument,
            string_to_array(spec ->> 'argument', '.') as path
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
    ),
    -- Values too long to store with the call are read from the run's body, which is parsed once per run.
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
            select (body -> 'steps')::jsonb as steps from aether.runs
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
            when 'string' then
                case
                    when length(item #>> '{}') < 100 and item #>> '{}' ~ number_pattern then (item #>> '{}')::numeric
                end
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

CREATE OR REPLACE FUNCTION aether.record_activity (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    retained_period constant tstzrange := tstzrange(now() - interval '15 days', null);
    new_periods tstzmultirange;
    is_live boolean;
    stored_periods tstzmultirange;
    live_from timestamptz;
begin
    select active_ranges, monitored_since + interval '10 minutes' into stored_periods, live_from
    from aether.activity where workflow = baseline_row.workflow and baseline = baseline_row.id;
    select range_agg(tstzrange(slot, slot + interval '5 minutes')), bool_or(not aether.is_imported(slot, received_at))
    into new_periods, is_live
    from (
        select max(received_at) as received_at, date_bin('5 minutes', case
            when received_at >= live_from and not aether.is_imported(ended_at, received_at) then received_at
            else least(ended_at, received_at)
        end, 'epoch') as slot
        from unnest(run_ids) as id, lateral (
            select coalesce(finished_at, started_at) as ended_at, received_at, simulated
            from aether.runs where workflow = baseline_row.workflow and run_id = id limit 1
        ) as run
        where not simulated group by 2
    ) as slots
    where retained_period @> slot;
    if new_periods is null or stored_periods @> new_periods then
        return;
    end if;

    insert into aether.activity as existing (workflow, baseline, active_ranges, check_at)
    values (
        baseline_row.workflow, baseline_row.id, new_periods,
        case when is_live then upper(new_periods) + interval '15 minutes' end
    )
    on conflict (workflow, baseline) do update set
        active_ranges = (existing.active_ranges + new_periods) * multirange(retained_period),
        check_at = case
            when upper(new_periods) > upper(existing.active_ranges) then excluded.check_at else existing.check_at
        end;
    if is_live and upper(new_periods) > upper(stored_periods) then
        perform aether.resolve_alert(workflow, id) from aether.alerts
        where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'silence'
            and closed_at is null;
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.record_and_prune_facts (
  baseline_row aether.baselines,
  run_ids      text[],
  window_sizes integer[]
)
  RETURNS SETOF aether.rare_fact_occurrence
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    prune_interval constant integer := 200;
    first_index integer := 1;
    last_index integer;
begin
    while first_index <= cardinality(run_ids) loop
        last_index := least(
            cardinality(run_ids),
            first_index + prune_interval - 1 - (baseline_row.assessed_runs + first_index - 1) % prune_interval
        );
        return query
        select * from aether.record_facts(
            baseline_row, baseline_row.assessed_runs + first_index - 1, run_ids[first_index:last_index],
            window_sizes[first_index:last_index]
        );
        if (baseline_row.assessed_runs + last_index) % prune_interval = 0 then
            perform aether.prune_facts(baseline_row);
        end if;
        first_index := last_index + 1;
    end loop;
end $function$;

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
            array_agg(position order by position) as positions, array_agg(step_id order by position) as step_ids,
            min(seen_at) as first_seen, max(seen_at) as last_seen,
            split_part(fact, e'\t', 1) as dimension, split_part(fact, e'\t', 2) as subject,
            split_part(fact, e'\t', 3) as value, hashtextextended(fact, 0) as key,
            hashtextextended(split_part(fact, e'\t', 1) || e'\t' || split_part(fact, e'\t', 2), 0) as group_key
        from run_facts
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

CREATE OR REPLACE FUNCTION aether.record_incident (
  p_workflow         bigint,
  p_environment      text,
  subject_row        aether.subject,
  policies           aether.policy[],
  p_violations       jsonb,
  stopped_call_count integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    incident aether.incidents;
    previous_verdict text := 'pass';
    worst_violation jsonb := p_violations -> 0;
begin
    insert into aether.incidents (
        workflow, policy_version, stopped_calls, run_id, environment, policy_id, mode, verdict, violations
    )
    values (
        p_workflow, coalesce((policies[1]).version, 0), stopped_call_count, subject_row.run_id, p_environment,
        worst_violation ->> 'policy_id', worst_violation ->> 'mode', worst_violation ->> 'verdict', p_violations
    )
    on conflict (workflow, run_id, policy_version) do nothing returning * into incident;
    if not found then -- an earlier check or evaluation of this run created the incident
        select * into incident from aether.incidents
        where workflow = p_workflow and run_id = subject_row.run_id
            and policy_version = coalesce((policies[1]).version, 0) for update;
        previous_verdict := incident.verdict;
        incident.violations := aether.rank_violations(incident.violations || p_violations);
        worst_violation := incident.violations -> 0;
        update aether.incidents
        set violations = incident.violations, stopped_calls = stopped_calls + stopped_call_count,
            policy_id = worst_violation ->> 'policy_id',
            mode = worst_violation ->> 'mode', verdict = worst_violation ->> 'verdict'
        where workflow = p_workflow and id = incident.id;
    end if;
    -- Imported runs trigger no webhook.
    if worst_violation ->> 'verdict' <> previous_verdict and not aether.is_imported(
        greatest(
            subject_row.started_at,
            (select finished_at from aether.runs where workflow = p_workflow and run_id = subject_row.run_id)
        ),
        now()
    ) then
        perform aether.enqueue_webhook_event(
            p_workflow, 'incident',
            case when stopped_call_count > 0 then 'Stopped: ' else '' end || (worst_violation ->> 'summary'),
            subject_row.run_id,
            jsonb_build_object(
                'incident_id', incident.id, 'verdict', worst_violation -> 'verdict', 'rule', worst_violation -> 'rule',
                'policy_version', (policies[1]).version, 'environment', p_environment, 'stopped', stopped_call_count > 0
            )
        );
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.record_limit_usage (
  p_workflow     bigint,
  rules          aether.rule[],
  subjects       aether.subject[],
  reported_usage jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    -- Limits on the same action and argument share usage rows.
    distinct_limits constant aether.rule[] := array(
        select distinct on ((rule_row).target, (rule_row).spec -> 'argument') rule_row
        from (select unnest(rules)) as compiled (rule_row)
        where (rule_row).rule_type = 'limit'
        order by (rule_row).target, (rule_row).spec -> 'argument', (rule_row).spec -> 'period_seconds' desc nulls last
    );
begin
    if distinct_limits = '{}' then
        return;
    end if;
    insert into aether.limit_usage
    select
        p_workflow, coalesce(subject_row.run_id, gen_random_uuid()::text), (rule_row).target,
        coalesce((rule_row).spec ->> 'argument', ''), coalesce(run_usage.calls, 0) + row_number() over preceding_calls,
        coalesce(charge.amount, 0), coalesce(run_usage.total, 0) + sum(coalesce(charge.amount, 0)) over preceding_calls,
        subject_row.user_id, subject_row.session_id, reported_usage is not null, charge.called_at,
        now() + greatest(make_interval(secs => ((rule_row).spec -> 'period_seconds')::integer), '30 days')
    from unnest(aether.compute_charges(p_workflow, distinct_limits, subjects)) as charge
    inner join unnest(subjects) with ordinality as subject_row on subject_row.ordinality = charge.subject_index
    cross join lateral (select distinct_limits[charge.rule_index]) as limit_rule (rule_row)
    left join lateral (
        select * from aether.get_run_usage(p_workflow, subject_row.run_id, rule_row, reported_usage)
        where reported_usage is not null
    ) as run_usage on true
    where charge.is_consumed
    window preceding_calls as (partition by charge.subject_index, charge.rule_index order by charge.call_index)
    on conflict do nothing;
end $function$;

CREATE OR REPLACE FUNCTION aether.reject_policy_update()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    raise exception 'policy versions are immutable: insert a new version instead of updating one';
end $function$;

CREATE OR REPLACE FUNCTION aether.reject_tombstoned_row()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    if tg_nargs = 0 then
        perform aether.raise_api_error(410, 'record_deleted', aether.get_tombstone_message());
    end if;
    return null;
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
            affected.summary := aether.format_shift_summary(
                affected.compared_with, affected.onset_run_id, affected.shift_description, affected.causes
            );
        elsif affected.type = 'run' and is_onset_deleted then
            affected.summary := format('Runs were flagged for %s.', replace(affected.signal_kind, '_', ' '));
        end if;
        update aether.alerts set
            causes = affected.causes, summary = affected.summary, onset_run_id = affected.onset_run_id,
            detected_run_id = case when detected_run_id <> all(run_ids) then detected_run_id end
        where workflow = p_workflow and id = affected.id;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.remove_runs_from_causes (
  causes       jsonb,
  cause_labels jsonb,
  run_ids      text[]
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select to_jsonb(array(
        select cause || case
            when cause ->> 'kind' = 'input_mix'
                then '{"name": null, "first_run_id": null, "summary": "The mix of inputs changed."}'
            when cause ->> 'first_run_id' = any(run_ids) then jsonb_build_object(
                'first_run_id', null,
                'summary', aether.format_first_appearance(cause_labels ->> (cause ->> 'kind'), null)
            )
            else '{}'
        end
        from jsonb_array_elements(causes) as cause
    ));
$function$;

CREATE OR REPLACE FUNCTION aether.remove_runs_from_facts (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.facts as stored_fact set
        run_count = stored_fact.run_count
            - (select count(*) from unnest(positions) as n where n >= stored_fact.first_position),
        first_run_id = case when stored_fact.first_run_id <> all(run_ids) then stored_fact.first_run_id end,
        step_id = case when stored_fact.first_run_id <> all(run_ids) then stored_fact.step_id end
    from (
        select r.baseline, hashtextextended(fact, 0) as key, array_agg(a.position) as positions
        from aether.runs as r
        inner join aether.assessments as a using (workflow, run_id), unnest(r.facts[:1000]) as fact
        where workflow = p_workflow and run_id = any(run_ids) and a.position is not null
        group by 1, 2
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
        select jsonb_object_agg(id, summary) from aether.alerts where workflow = p_workflow and type = 'shift'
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
        workflow, expires_at, policy_version, run_id, environment, user_id, action, digest, arguments
    )
    select
        p_workflow, now() + compiled_policy.approval_ttl, compiled_policy.version, args ->> 'run_id',
        args ->> 'environment', args ->> 'user_id', proposal ->> 'action', proposal ->> 'digest', proposal -> 'shown'
    where (
        select count(*) from aether.approvals where workflow = p_workflow and state = 'pending' and expires_at > now()
    ) < max_pending_requests
    returning * into approval;
    if found then
        perform aether.enqueue_webhook_event(
            p_workflow, 'approval_request',
            format('Request %s: %s %s', approval.id, approval.action, left(approval.arguments::text, 300)),
            approval.run_id, jsonb_build_object(
                'approval_id', approval.id, 'action', approval.action, 'environment', approval.environment,
                'expires_at', approval.expires_at
            )
        );
    end if;
    return approval;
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
    update aether.alerts set state = 'resolved', closed_at = now(), snoozed_until = null, changed_by = null
    where workflow = p_workflow and id = p_id and closed_at is null
    returning * into alert_row;
    if found then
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
                    end,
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

CREATE OR REPLACE FUNCTION aether.resolve_argument_path (
  value jsonb,
  path  text[]
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    case
        when coalesce(value, 'null') = 'null' then
            return '[null]'::jsonb;
        when path = '{}' then
            return '[]' || value;
        when jsonb_typeof(value) = 'array' then
            return to_jsonb(array(
                select jsonb_array_elements(aether.resolve_argument_path(item, path))
                from jsonb_array_elements(value) as item
            ));
        when jsonb_typeof(value) = 'object' and (value ? path[1] or not value ? '[truncated]') then
            return aether.resolve_argument_path(value -> path[1], path[2:]);
        else
            return '["[uncaptured]"]'::jsonb;
    end case;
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
                and closed_at is null
            order by id desc limit 10
        ))
        order by id desc
    loop
        if alert_row.closed_at is null then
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

CREATE OR REPLACE FUNCTION aether.scan_assessments (
  p_workflow  bigint,
  criteria    aether.run_filter,
  max_results integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_sort TO 'off'
  AS $function$
declare
    use_severity_index constant boolean := criteria.verdicts is null
        or coalesce('info' <> all(criteria.severities), false);
    run_ids text[];
begin
    execute format($q$
        select array(
            select matches.run_id from (select distinct unnest($4)) as requested (value), lateral (
                select a.started_at, a.run_id from aether.assessments as a
                where a.workflow = $1 and a.%I = value and a.started_at >= ($2).since
                    and (a.started_at, a.run_id) < (($2).until, ($2).until_run_id)
                    and (($2).severities is null or a.severity = any(($2).severities))
                    and (($2).verdicts is null or a.guardrail_verdict = any(($2).verdicts))
                    and (($2).terms is null or (
                        select terms @@ ($2).terms from aether.runs where workflow = $1 and run_id = a.run_id
                    ))
                order by a.started_at desc, a.run_id desc limit $3
            ) as matches
            order by matches.started_at desc, matches.run_id desc limit $3
        )
    $q$, case when use_severity_index then 'severity' else 'guardrail_verdict' end)
    into run_ids
    using p_workflow, criteria, max_results,
        case when use_severity_index then criteria.severities else criteria.verdicts end;
    return run_ids;
end $function$;

CREATE OR REPLACE FUNCTION aether.scan_recent_runs (
  p_workflow  bigint,
  criteria    aether.run_filter,
  max_results integer,
  max_scanned integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_sort TO 'off'
  AS $function$
begin
    return array(
        select run_id from (
            select run_id, terms from aether.runs
            where workflow = p_workflow and started_at >= criteria.since
                and (started_at, run_id) < (criteria.until, criteria.until_run_id)
            order by started_at desc, run_id desc limit max_scanned
        ) as recent_runs
        where criteria.terms is null or terms @@ criteria.terms
        limit max_results
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.schedule_jobs()
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    -- Each batch commits separately. pg_cron never starts a job while its previous run is active.
    loop_command constant text := $job$
        do $loop$ begin
            loop
                perform aether.acquire_shared_migration_lock();
                exit when aether.%I() = 0 or clock_timestamp() > statement_timestamp() + interval '50 seconds';
                commit;
                perform pg_sleep(0.005);
            end loop;
        end $loop$
    $job$;
    -- Schedules in seconds need pg_cron 1.5. A version string can be "1.4-1".
    loop_schedule constant text := (
        select case
            when regexp_split_to_array(extversion, '\D+')::integer[] >= '{1,5}' then '5 seconds'
            else '* * * * *'
        end
        from pg_extension where extname = 'pg_cron'
    );
    schedule_query constant text := 'select cron.schedule($1, $2, $3)';
begin
    if not exists (select from pg_namespace where nspname = 'cron' and has_schema_privilege(oid, 'usage')) then
        return;
    end if;
    -- A large migration overflows the cache invalidation queue, and pg_cron then misses jobs that are scheduled
    -- before it has drained the queue, which it does once a second.
    perform pg_sleep(2);
    execute schedule_query using 'aether-assess', loop_schedule, format(loop_command, 'api_assess_waiting');
    execute schedule_query using 'aether-jobs', loop_schedule, format(loop_command, 'api_work');
    -- pg_cron never prunes its own log.
    execute schedule_query using 'aether-prune-log', '17 * * * *', $job$
        delete from cron.job_run_details
        where end_time < now() - interval '1 day' and jobid in (select jobid from cron.job where jobname ~ '^aether-')
    $job$;
end $function$;

CREATE OR REPLACE FUNCTION aether.search_term_index (
  p_workflow  bigint,
  criteria    aether.run_filter,
  max_results integer,
  max_scanned integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    -- The workflow is a term too. A predicate on its column would let the planner choose a B-tree index instead.
    term_query constant tsquery := criteria.terms && aether.build_term_query('workflow', p_workflow::text);
begin
    return (
        with term_matches as materialized (
            select started_at, run_id from aether.runs where terms @@ term_query limit max_scanned + 1
        )
        select array(
            select run_id from (
                select * from term_matches
                where started_at >= criteria.since and (started_at, run_id) < (criteria.until, criteria.until_run_id)
                order by started_at desc, run_id desc offset 0
            ) as candidate
            where coalesce(criteria.severities, criteria.verdicts) is null or (
                select (criteria.severities is null or severity = any(criteria.severities))
                    and (criteria.verdicts is null or guardrail_verdict = any(criteria.verdicts))
                from aether.assessments where workflow = p_workflow and run_id = candidate.run_id
            )
            limit max_results
        )
        where (select count(*) from term_matches) <= max_scanned
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.secure_new_tables()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    if exists (select from aether.list_tables_without_row_security()) then
        perform aether.apply_access_rules();
    end if;
    return 0;
end $function$;

CREATE OR REPLACE FUNCTION aether.select_calls_by_name (
  subjects aether.subject[],
  names    text[]
)
  RETURNS TABLE (
    subject_index  bigint,
    call_index     integer,
    name           text,
    step_id        text,
    status         text,
    arguments      jsonb,
    arguments_path text
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
#variable_conflict use_column
declare
    name_set constant jsonb := jsonb_object(names, names); -- jsonb keys use binary search; arrays use a linear scan
begin
    return query
    select subject_index, call_index, name, call ->> 'step', call ->> 'status', call -> 'args', call ->> 'at'
    from (
        select *, unnest(array[call #>> '{names,0}', call #>> '{names,1}', call #>> '{names,2}']) as name
        from (
            select ordinality as subject_index, jsonb_array_elements(calls) as call,
                generate_series(1, jsonb_array_length(calls)) as call_index
            from unnest(subjects) with ordinality
        ) as subject_calls
    ) as named_calls
    where name_set ? name;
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
    end
    order by call.call_index, policy_index;
end $function$;

CREATE OR REPLACE FUNCTION aether.select_clean_run_ids (
  p_workflow      bigint,
  p_environment   text,
  started_before  timestamp with time zone,
  max_runs        integer,
  exclude_flagged boolean
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return array(
        select run_id from (
            select run.run_id, run.started_at
            from (
                select run_id, started_at, status from aether.runs
                where workflow = p_workflow and started_at < started_before
                    and environment = coalesce(p_environment, environment)
                order by started_at desc, run_id desc limit max_runs * 5
            ) as run, lateral (
                select from aether.assessments as assessment
                where assessment.workflow = p_workflow and assessment.run_id = run.run_id
                    and assessment.position is not null
                    and (not exclude_flagged or assessment.severity in ('info', 'low')) offset 0
            ) as assessed
            where coalesce(
                (
                    select bool_and(accepted_at is not null)
                    from aether.incidents where workflow = p_workflow and run_id = run.run_id
                ),
                run.status <> 'blocked'
            )
            order by run.started_at desc, run.run_id desc limit max_runs
        ) as latest_runs
        order by started_at, run_id
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.select_training_runs (
  p_workflow bigint,
  rules      aether.rule[],
  run_ids    text[]
)
  RETURNS aether.subject[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    subjects constant aether.subject[] := aether.load_subjects(p_workflow, run_ids);
    violating_indexes constant bigint[] := array(
        select subject_index from aether.find_violations(p_workflow, rules, subjects)
        where not (rules[rule_index]).spec ? 'learns'
    );
begin
    return array(
        select subject_row from (
            select unnest(subjects), generate_subscripts(subjects, 1)
        ) as runs (subject_row, run_index)
        where run_index <> all(violating_indexes) and (subject_row).approved is null
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.select_workflows (
  args jsonb
)
  RETURNS SETOF aether.workflows
  LANGUAGE sql
  STABLE
  ROWS 10
  SET search_path TO ''
  AS $function$
    select * from aether.workflows
    where (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
        and (args ->> 'workflow_id' is null or workflow_id = args ->> 'workflow_id');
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
        select to_jsonb(view_row) from aether.workflows as w
        inner join public.aether_approvals as view_row using (tenant_id, workflow_id)
        where w.id = approval.workflow and view_row.id = approval.id
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_decision (
  d aether.decisions
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return d.body || jsonb_build_object(
        'tenant_id', d.tenant_id,
        'workflow_id', (select nullif(workflow_id, '') from aether.workflows where id = d.workflow),
        'decided_at', d.decided_at,
        'timestamp', extract(epoch from d.decided_at),
        'opportunity_costs', d.opportunity_costs,
        'replay_count', (select count(*) from aether.replays where workflow = d.workflow and decision = d.id)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_policy (
  policy_row aether.policies
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select policy_row.document || jsonb_build_object(
        'version', policy_row.version, 'created_by', policy_row.created_by, 'created_at', policy_row.created_at
    );
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_violation (
  p_workflow      bigint,
  compiled_policy aether.policy,
  violation       aether.violation
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    rule_row constant aether.rule := compiled_policy.rules[violation.rule_index];
    waiver constant jsonb := aether.find_active_waiver(p_workflow, compiled_policy, rule_row);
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
    select (to_jsonb(waiver) - 'workflow') || jsonb_build_object('active', waiver.expires_at > now());
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_webhook (
  endpoint aether.webhooks
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select to_jsonb(endpoint) - 'secret' - 'url'
        || jsonb_build_object('host', substring(endpoint.url from '://(?:[^/]*@)?([^/]+)'));
$function$;

CREATE OR REPLACE FUNCTION aether.store_runs (
  records jsonb,
  bodies  text[]
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    stored_indexes integer[];
    batch_size integer;
begin
    with incoming as materialized (
        select * from rows from (jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, environment text, run_id text,
            started_at timestamptz, finished_at timestamptz, latency_ms float8, input_tokens bigint,
            output_tokens bigint, cost_usd float8, step_count integer, payload_bytes integer, incomplete boolean,
            simulated boolean, status text, agent_name text, workflow_version text, session_id text, user_id text,
            tags text[], observations_before_guardrails integer, max_observations integer,
            sliding_window_days float8, inline_policy jsonb, facts text[], fact_steps text[], measures jsonb,
            calls jsonb, model_usage jsonb, step_costs float8[], terms text[], scores jsonb
        )) with ordinality
    ),
    target_baselines as materialized (
        select distinct_names.*, b.workflow, b.id as baseline
        from (select distinct tenant_id, workflow_id, environment from incoming order by 1, 2, 3) as distinct_names,
            aether.ensure_baseline(aether.ensure_workflow(tenant_id, workflow_id), environment) as b
    ),
    inserted_runs as (
        insert into aether.runs (
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs,
            terms, body
        )
        select
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs,
            array_to_tsvector(terms || ('workflow=' || workflow)), bodies[ordinality]::json
        from incoming inner join target_baselines using (tenant_id, workflow_id, environment)
        order by workflow, run_id collate "C", index
        on conflict do nothing
        returning workflow, baseline, run_id, cardinality(facts) + step_count as weight
    ),
    accepted_runs as (
        select distinct on (inserted_runs.workflow, inserted_runs.run_id)
            inserted_runs.*, incoming.index, incoming.scores
        from incoming
        inner join target_baselines using (tenant_id, workflow_id, environment)
        inner join inserted_runs
            on inserted_runs.baseline = target_baselines.baseline and inserted_runs.run_id = incoming.run_id
        order by inserted_runs.workflow, inserted_runs.run_id, incoming.index
    ),
    inserted_queue_entries as (
        insert into aether.assessment_queue (workflow, baseline, weight, run_id)
        select workflow, baseline, weight, run_id from accepted_runs order by index
    ),
    inserted_scores as (
        -- A score that was sent separately takes precedence, whichever arrived first.
        insert into aether.scores
        select accepted_runs.workflow, accepted_runs.run_id, score.name, score.value, score.label, score.scored_at
        from accepted_runs, jsonb_populate_recordset(null::aether.scores, scores) as score
        on conflict do nothing
    )
    select array(select index from accepted_runs), (select count(*) from incoming) into stored_indexes, batch_size;

    if cardinality(stored_indexes) = batch_size then
        return '[]'::jsonb;
    end if;
    -- A separate statement, so that its snapshot includes a duplicate that a concurrent sender has just committed.
    return (
        select jsonb_agg(case
            when exists (
                select from aether.runs
                where runs.workflow = aether.ensure_workflow(tenant_id, workflow_id) and runs.run_id = submitted.run_id
                    and (runs.body::text = bodies[ordinality] or runs.body::jsonb = bodies[ordinality]::jsonb)
            ) then aether.build_rejection(index, null, null)
            else aether.build_rejection(
                index, 'already_exists', format('run_id: %s is already stored with a different body', to_json(run_id))
            )
        end)
        from rows from (
            jsonb_to_recordset(records) as (index integer, tenant_id text, workflow_id text, run_id text)
        ) with ordinality as submitted
        where index <> all(stored_indexes)
    );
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
        summary = aether.format_shift_summary(compared_with, onset_run_id, report.description, report.causes),
        -- The API returns `causes` as stored, so the internal `label` key moves to a column of its own.
        causes = to_jsonb(array(select cause - 'label' from jsonb_array_elements(report.causes) as cause)),
        cause_labels = (
            select coalesce(jsonb_object_agg(cause ->> 'kind', cause -> 'label'), '{}')
            from jsonb_array_elements(report.causes) as cause where cause ->> 'label' is not null
        )
    where workflow = baseline_row.workflow and id = p_alert_id
    returning alerts;
$function$;

CREATE OR REPLACE FUNCTION aether.subtract_approval_wait_time (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    update aether.runs as run
    set latency_ms = least(run.latency_ms, greatest(0, 1000 * extract(epoch from run.finished_at - run.started_at - (
        select sum(upper(wait_period) - lower(wait_period)) from unnest(waits.wait_periods) as wait_period
    ))))
    from (
        select run_id, range_agg(
            tstzrange(requested_at, greatest(requested_at, used_at, notified_at), '[]')
        ) as wait_periods
        from aether.approvals
        where workflow = p_workflow and outcome_run_id = any(run_ids) and run_id = outcome_run_id
        group by run_id
    ) as waits
    where run.workflow = p_workflow and run.run_id = waits.run_id
        and run.finished_at is not null and run.latency_ms is not null;
end $function$;

CREATE OR REPLACE FUNCTION aether.suggest_call_rules (
  subjects aether.subject[]
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    min_runs constant integer := 5;
    max_listed_values constant integer := 20;
    max_unseen_probability constant numeric := 0.05;
begin
    return (
        with calls as materialized (
            select subject_row.ordinality as run_index, call #>> '{names,0}' as action, call -> 'names' as names,
                call -> 'args' as arguments
            from unnest(subjects) with ordinality as subject_row, jsonb_array_elements(subject_row.calls) as call
            where call ? 'args'
        ),
        -- A rule applies to every call with a matching name, so all such calls are included.
        named_calls as materialized (
            select run_index, name as action, arguments from calls, jsonb_array_elements_text(names) as name
            where name in (
                select action from calls where arguments <> '{}'
                group by action having count(distinct run_index) >= min_runs order by count(*) desc, action limit 100
            )
        ),
        functions as (
            select action, sum(calls) as calls, max(calls) as max_calls_per_run
            from (select action, count(*) as calls from named_calls group by action, run_index) as per_run
            group by action
        ),
        value_counts as (
            select action, key, value, count(*) as calls, count(distinct run_index) as run_count,
                case when jsonb_typeof(value) = 'number' then value::numeric end as number
            from named_calls, jsonb_each(arguments) group by action, key, value
        ),
        argument_keys as (
            select
                action, key, sum(value_counts.calls) = min(function_counts.calls) as is_required,
                sum(run_count) as run_count,
                sum(value_counts.calls) filter (where value <> 'null') < min(function_counts.calls) as is_optional,
                case
                    when sum(run_count) filter (where value <> 'null') < min_runs or length(key) not between 1 and 200
                        then null
                    -- Numeric ids get no bounds.
                    when bool_and(jsonb_typeof(value) in ('number', 'null'))
                        and key !~ '(^|_)[iI][dD]$|[a-z]I[dD]$' then
                        jsonb_build_object(
                            'max', aether.compute_suggested_maximum(max(number)),
                            'min', case when min(number) >= 0 then 0 end
                        )
                    -- Free text, dates and masked values get no list.
                    when bool_and(
                        value = 'null' or jsonb_typeof(value) = 'string' and value #>> '{}' !~ '\s|\[|^\d{4}-\d\d-\d\d'
                    )
                        and count(*) <= max_listed_values
                        and count(*) filter (where run_count = 1) <= max_unseen_probability * sum(run_count) then
                        jsonb_build_object('one_of', jsonb_agg(value order by value) filter (where value <> 'null'))
                end as condition_spec
            from value_counts inner join functions as function_counts using (action) group by action, key
        )
        select jsonb_build_object(
            'function_contracts', (
                select jsonb_object_agg(action, contract) from (
                    select action, jsonb_build_object(
                        'required_keys', jsonb_agg(key order by key) filter (where is_required),
                        'allowed_keys', jsonb_agg(key order by key)
                    ) as contract
                    from argument_keys group by action
                    having count(*) <= 100 and min(run_count) > 1 and max(length(key)) <= 500
                ) as contracts
            ),
            'argument_conditions', (
                select jsonb_agg(condition) from (
                    select condition_spec || jsonb_build_object(
                        'action', action, 'argument', key, 'optional', nullif(is_optional, false)
                    )
                    from argument_keys where condition_spec is not null order by action, key limit 500
                ) as conditions (condition)
            ),
            'limits', (
                select jsonb_agg(
                    jsonb_build_object('action', action, 'max_calls', 2 * max_calls_per_run) order by action
                )
                from functions
            )
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.suggest_lists (
  subjects aether.subject[]
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with fact_counts as (
        select dimension, split_part(fact, e'\t', 2) as fact_subject, split_part(fact, e'\t', 3) as name,
            count(*) as run_count
        from unnest(subjects) as subject_row, unnest(subject_row.facts) as fact, split_part(fact, e'\t', 1) as dimension
        where dimension in ('action', 'tool', 'function', 'model', 'prompt', 'decision', 'dataset')
        group by dimension, fact
    ),

    flat_lists as (
        select
            'allowed_' || dimension || 's' as key,
            jsonb_agg(concat_ws(':', nullif(fact_subject, ''), nullif(name, '')) order by fact_subject, name) as list
        from fact_counts
        where dimension not in ('decision', 'dataset')
        group by dimension having count(*) <= 500
    ),

    per_name_lists as (
        select dimension, fact_subject, jsonb_agg(name order by name) as list
        from fact_counts
        where dimension in ('decision', 'dataset')
        group by dimension, fact_subject
        having count(*) <= 50 and sum(run_count) >= 5 and count(*) filter (where run_count = 1) <= 0.05 * sum(run_count)
    )

    select coalesce(jsonb_object_agg(key, list), '{}') from (
        select key, list from flat_lists
        union all
        select
            case dimension when 'decision' then 'allowed_decisions' else 'dataset_version_policies' end as key,
            jsonb_object_agg(fact_subject, list) as list
        from per_name_lists group by dimension having count(*) <= 500
    ) as lists;
$function$;

CREATE OR REPLACE FUNCTION aether.to_text_array (
  json_array_value jsonb
)
  RETURNS text[]
  LANGUAGE plpgsql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
begin
    return array(select jsonb_array_elements_text(json_array_value));
end $function$;

CREATE OR REPLACE FUNCTION aether.tokenize_search_text (
  source_text text
)
  RETURNS tsvector
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select to_tsvector('english', regexp_replace(source_text, '[!-/:-@[-`{-~]', ' ', 'g'));
$function$;

CREATE OR REPLACE FUNCTION aether.train_allowlist (
  allowlist aether.learned_allowlists,
  subjects  aether.subject[]
)
  RETURNS aether.learned_allowlists
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    allowlist.last_seen_by_fact := allowlist.last_seen_by_fact || coalesce((
        select jsonb_object_agg(
            fact, jsonb_build_array(
                allowlist.training_run_count + run_index,
                greatest(seen_at, (allowlist.last_seen_by_fact -> fact -> 1)::numeric)
            )
        )
        from (
            select fact, max(subject_row.ordinality) as run_index,
                extract(epoch from least(max(subject_row.started_at), now())) as seen_at
            from unnest(subjects) with ordinality as subject_row, unnest(subject_row.facts) as fact
            where starts_with(fact, allowlist.dimension || e'\t') group by fact
        ) as run_facts
    ), '{}');
    allowlist.training_run_count := allowlist.training_run_count + cardinality(subjects);
    allowlist.latest_run_epoch := greatest(allowlist.latest_run_epoch, (
        select max(extract(epoch from least(started_at, now()))) from unnest(subjects)
    ));
    return allowlist;
end $function$;

CREATE OR REPLACE FUNCTION aether.update_decision_totals()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    sign constant integer := tg_argv[0];
begin
    insert into aether.decision_totals as total
    select
        workflow, (decided_at at time zone 'UTC')::date,
        encode(substr(sha256(convert_to(array[name, chosen_action, cheapest_alternative]::text, 'UTF8')), 1, 16), 'hex')
        ::uuid,
        name, chosen_action, cheapest_alternative, sign * count(*), sign * count(chosen_cost - cheapest_cost),
        sign * coalesce(sum(chosen_cost) filter (where cheapest_cost is not null), 0),
        sign * sum(greatest(chosen_cost - cheapest_cost, 0))
    from changed_decisions
    group by 1, 2, name, chosen_action, cheapest_alternative
    order by 1, 2, 3
    on conflict (workflow, day, choice_digest) do update set
        decisions = total.decisions + excluded.decisions,
        priced_decisions = total.priced_decisions + excluded.priced_decisions,
        chosen_cost = total.chosen_cost + excluded.chosen_cost,
        left_on_table = total.left_on_table + excluded.left_on_table;
    if sign < 0 then
        delete from aether.decision_totals
        where decisions <= 0 and workflow in (select workflow from changed_decisions);
    end if;
    return null;
end $function$;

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
        if report.window_size is not null then
            perform aether.store_shift_report(baseline_row, v_alert_id, history, report);
        end if;
    end if;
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
                r.input_tokens + r.output_tokens as tokens, r.model_usage, a.severity, a.guardrail_verdict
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
            sign * count(cost_usd), sign * coalesce(sum(cost_usd), 0)
        from batch, unnest(array['hour', 'day']) as grain
        group by 2, 3, 4
        on conflict (workflow, grain, period, environment) do update set
            runs = total.runs + excluded.runs,
            successes = total.successes + excluded.successes,
            failures = total.failures + excluded.failures,
            flagged = total.flagged + excluded.flagged,
            warned = total.warned + excluded.warned,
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
end $function$;

CREATE OR REPLACE FUNCTION aether.write_audit_log (
  args     jsonb,
  p_action text,
  p_detail jsonb DEFAULT '{}'::jsonb
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.audit_log (tenant_id, workflow_id, actor, action, detail)
    values (args ->> 'tenant_id', args ->> 'workflow_id', args ->> 'actor', p_action, p_detail);
$function$;

CREATE OR REPLACE FUNCTION public.aether_call (
  operation text,
  args      text
)
  RETURNS text
  LANGUAGE plpgsql
  SECURITY DEFINER
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET jit TO 'off'
  SET work_mem TO '32MB'
  AS $function$
declare
    argument_expression text;
    result text;
    error_status integer := 422;
    error_code text := 'invalid_request';
    error_message text;
begin
    perform aether.acquire_shared_migration_lock();
    select '$1::' || proargtypes[0]::regtype into argument_expression
    from pg_proc
    where pronamespace = 'aether'::regnamespace and proname = ('api_' || operation)::name;
    if not found then
        perform aether.raise_api_error(
            503, 'migration_required', format('the database has no %s; run aether-observer db migrate', operation)
        );
    end if;
    execute format('select aether.%I(%s)::text', 'api_' || operation, argument_expression) into result using args;
    return coalesce(result, 'null');
exception when others then
    -- Client errors: raise_api_error (class AE), an invalid value (22) and an exceeded Postgres limit (54).
    if left(sqlstate, 2) not in ('AE', '22', '54') then
        raise;
    end if;
    error_message := sqlerrm;
    if left(sqlstate, 2) = 'AE' then
        error_status := substring(sqlstate from 3)::integer;
        get stacked diagnostics error_code = pg_exception_detail;
    elsif aether.has_cursor(args) then
        -- The cursor is the only argument of a list operation that reaches SQL without validation.
        error_code := 'invalid_cursor';
        error_message := 'cursor: must be the `next` of this list''s previous page';
    end if;
    return json_build_object('refusal', json_build_array(error_status, error_message), 'code', error_code)::text;
end $function$;

CREATE OR REPLACE FUNCTION public.aether_compare (
  tenant_id       text,
  workflow_id     text,
  by              text,
  a               text,
  b               text,
  environment     text             DEFAULT NULL::text,
  confidence      double precision DEFAULT 0.99,
  tolerance       double precision DEFAULT 0.02,
  lower_is_better text[]           DEFAULT '{}'::text[],
  max_runs        integer          DEFAULT 2000
)
  RETURNS TABLE (
    "group"    text,
    metric     text,
    unit       text,
    runs_a     bigint,
    runs_b     bigint,
    value_a    double precision,
    value_b    double precision,
    difference double precision,
    low        double precision,
    high       double precision,
    p_value    double precision,
    verdict    text
  )
  LANGUAGE sql
  STABLE
  SECURITY DEFINER
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET jit TO 'off'
  SET work_mem TO '32MB'
  AS $function$
    with thresholds (min_sample_size, min_indicator_count) as not materialized (values (10, 5)),
    sampled_runs as materialized (
        select side.is_b, r.*
        from aether.find_workflow(jsonb_build_object('tenant_id', $1, 'workflow_id', $2)) as workflow_key,
            (values (false, a, b), (true, b, a)) as side (is_b, variant, other_variant),
            unnest(aether.find_variant_runs(workflow_key, by, side.variant, side.other_variant, $6, max_runs))
                as matched (id),
            lateral (
                select workflow, run_id, status, step_count, latency_ms, input_tokens, output_tokens, cost_usd, facts,
                    measures
                from aether.runs where workflow = workflow_key and run_id = matched.id offset 0
            ) as r
    ),
    sampled_scores as materialized (
        select is_b, s.* from sampled_runs, lateral (
            select * from aether.scores where workflow = sampled_runs.workflow and run_id = sampled_runs.run_id offset 0
        ) as s
    ),
    -- direction is 1 if higher is better, -1 if lower is better, and 0 if a change is neutral.
    numeric_samples (is_b, "group", metric, direction, x) as (
        select is_b, 'outcome', outcome_metric.* from sampled_runs, lateral (
            values
            ('success_rate', 1, (status = 'success')::integer::float8), ('steps', -1, step_count),
            ('latency_ms', -1, latency_ms), ('tokens', -1, input_tokens + output_tokens), ('cost_usd', -1, cost_usd)
        ) as outcome_metric
        union all
        select is_b, 'outcome', 'score: ' || name, case when name = any(lower_is_better) then -1 else 1 end, value
        from sampled_scores
        union all
        select is_b, 'behaviour', key, 0, value::float8 from sampled_runs, jsonb_each(measures)
        where strpos(key, E'\t') = 0
    ),
    numeric_summaries as materialized (
        select "group", metric, direction, count(x) filter (where not is_b) as n_a, count(x) filter (where is_b) as n_b,
            avg(x) filter (where not is_b) as mean_a, avg(x) filter (where is_b) as mean_b,
            var_samp(x) filter (where not is_b) as variance_a, var_samp(x) filter (where is_b) as variance_b,
            bool_and(x in (0, 1)) and (metric = 'success_rate' or metric like 'score: %') as is_share
        -- Rounded, because squaring a very small number raises an underflow error.
        from (select is_b, "group", metric, direction, round(x * 1e15) / 1e15 as x from numeric_samples) as rounded
        where x is not null group by 1, 2, 3
    ),
    -- Binary indicators: a fact in the population of all runs, or a label in that of the runs with that score.
    indicator_counts (metric, population, k_a, k_b) as (
        select replace(
                regexp_replace(fact, E'\t+', ': '), E'\t', case when fact ^@ 'decision' then ' = ' else ' → ' end
            ), '', k_a, k_b
        from (
            select fact, count(*) filter (where not is_b) as k_a, count(*) filter (where is_b) as k_b
            from (select is_b, unnest(facts) as fact from sampled_runs) as run_facts
            group by fact offset 0 -- so that each distinct fact is tested once
        ) as fact_counts
        where split_part(fact, E'\t', 1)
            in ('tool', 'action', 'function', 'decision', 'tool_failure', 'tool_transition')
        union all
        select format('score: %s = %s', name, label), name,
            count(*) filter (where not is_b), count(*) filter (where is_b)
        from sampled_scores where label is not null group by name, label
    ),
    population_sizes (population, n_a, n_b) as (
        select '', count(*) filter (where not is_b), count(*) filter (where is_b) from sampled_runs
        union all
        select name, count(*) filter (where not is_b), count(*) filter (where is_b) from sampled_scores group by name
    ),
    summaries as (
        select * from numeric_summaries
        union all (
            select 'behaviour', metric, 0, n_a, n_b, k_a::float8 / nullif(n_a, 0), k_b::float8 / nullif(n_b, 0),
                null, null, true
            -- One call is often recorded as an action, a function and a tool. Only the tool's row is kept.
            from (
                select distinct on (substring(metric from ': (.*)'), k_a, k_b) * from indicator_counts
                order by substring(metric from ': (.*)'), k_a, k_b, metric desc
            ) as indicator_counts
            inner join population_sizes using (population)
            cross join thresholds
            where k_a + k_b >= min_indicator_count and k_a + k_b < n_a + n_b
            order by k_a + k_b desc, metric limit 200
        )
    ),
    estimates as (
        select summaries.*, estimate.*, 2 * count(*) over (partition by "group") as comparison_count
        from summaries cross join thresholds left join lateral (
            select p_b - p_a as centre, sqrt(greatest(
                p_a * (1 - p_a) / (n_a + 2) + p_b * (1 - p_b) / (n_b + 2),
                pooled * (1 - pooled) / (n_a + 2) + pooled * (1 - pooled) / (n_b + 2)
            )) as standard_error, 1e6::float8 as degrees_of_freedom
            from cast((mean_a * n_a + 1) / (n_a + 2) as float8) as p_a,
                cast((mean_b * n_b + 1) / (n_b + 2) as float8) as p_b,
                cast((mean_a * n_a + mean_b * n_b + 2) / (n_a + n_b + 4) as float8) as pooled
            where is_share and least(n_a, n_b) >= min_sample_size
            union all
            select mean_b - mean_a,
                -- The lower bound prevents rounding errors from making two equal constants differ.
                greatest(sqrt(u + v), sqrt(pooled / n_a + pooled / n_b), 1e-9 * abs(mean_a), 1e-30),
                coalesce((u + v) ^ 2 / nullif(u ^ 2 / (n_a - 1) + v ^ 2 / (n_b - 1), 0), n_a + n_b - 2)
            from cast(variance_a / n_a as float8) as u, cast(variance_b / n_b as float8) as v,
                cast((variance_a * (n_a - 1) + variance_b * (n_b - 1)) / greatest(n_a + n_b - 2, 1) as float8) as pooled
            where not is_share and least(n_a, n_b) >= min_sample_size
        ) as estimate on true
    ),
    test_results as materialized (
        select estimates.*,
            standard_error * aether.compute_student_quantile(
                (1 - confidence) / comparison_count / 2, degrees_of_freedom
            ) as margin,
            2 * comparison_count * aether.compute_student_tail(abs(centre) / standard_error, degrees_of_freedom) as p
        from estimates
    )
    select "group", metric, case when is_share then 'share' else 'mean' end, n_a, n_b, mean_a, mean_b,
        mean_b - mean_a, centre - margin, centre + margin, case when p > 1 then 1 else p end,
        case
            when p is null then 'too_few_runs'
            when p >= 1 - confidence then 'no_difference'
            -- A proportion's tolerance is relative to its rarer outcome: 99.9% to 98% is twenty times the failures.
            when abs(mean_b - mean_a) <= tolerance * least(abs(mean_a), case when is_share then 1 - mean_a end)
                then 'negligible'
            when direction = 0 then 'changed'
            when direction * centre > 0 then 'better'
            else 'worse'
        end
    from test_results
    order by "group" desc, metric <> 'success_rate', case when "group" = 'behaviour' then p end, metric;
$function$;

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
          ORDER BY linked_run."position") AS before_run_ids
   FROM (aether.workflows w
     JOIN aether.alerts a ON ((w.id = a.workflow)));

CREATE OR REPLACE VIEW "public"."aether_facts" WITH (security_invoker=true) AS  WITH facts_with_state AS (
         SELECT f_1.workflow,
            f_1.baseline,
            f_1.group_key,
            f_1.key,
            f_1.run_count,
            f_1.first_position,
            f_1.first_seen,
            f_1.last_seen,
            f_1.recent_positions,
            f_1.dimension,
            f_1.subject,
            f_1.value,
            f_1.first_run_id,
            f_1.step_id,
            b.environment,
            (f_1.first_position > GREATEST((b.assessed_runs - 100), ((b.assessed_runs + 1) / 2))) AS is_new,
            ((((f_1.run_count - 1))::double precision * ln(((((b.assessed_runs - f_1.first_position) + 1))::double precision / (((f_1.recent_positions[cardinality(f_1.recent_positions)] - f_1.first_position) + 1))::double precision))) > ln((1000)::double precision)) AS has_vanished
           FROM (aether.baselines b
             JOIN aether.facts f_1 ON (((b.workflow = f_1.workflow) AND (b.id = f_1.baseline))))
        )
 SELECT w.tenant_id,
    w.workflow_id,
    f.environment,
    int8xor(f.key, f.baseline) AS fact_id,
    f.dimension,
    f.subject,
    f.value,
    f.run_count,
    f.first_seen,
    f.last_seen,
        CASE
            WHEN f.has_vanished THEN f.last_seen
            ELSE NULL::timestamp with time zone
        END AS valid_until,
        CASE
            WHEN f.has_vanished THEN 'vanished'::text
            WHEN f.is_new THEN 'new'::text
            ELSE 'established'::text
        END AS state,
    f.first_run_id,
    f.step_id
   FROM (aether.workflows w
     JOIN facts_with_state f ON ((w.id = f.workflow)));

CREATE OR REPLACE FUNCTION aether.select_facts (
  args jsonb
)
  RETURNS SETOF public.aether_facts
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select * from public.aether_facts
    where tenant_id = args ->> 'tenant_id' and workflow_id = args ->> 'workflow_id'
        and (args ->> 'environment' is null or environment = args ->> 'environment')
        and (args -> 'dimensions' = 'null' or args -> 'dimensions' ? dimension)
        and coalesce((args ->> 'as_of')::timestamptz between first_seen and coalesce(valid_until, 'infinity'), true);
$function$;

CREATE OR REPLACE VIEW "public"."aether_steps" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    r.environment,
    r.run_id,
    r.started_at AS run_started_at,
    item."position",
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
    s.started_at,
        CASE
            WHEN (COALESCE((s.measure_status ->> 'latency'::text), ''::text) <> 'unavailable'::text) THEN COALESCE(s.latency_ms, (
            CASE
                WHEN (s.finished_at >= s.started_at) THEN ((1000)::numeric * EXTRACT(epoch FROM (s.finished_at - s.started_at)))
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
    r.step_costs[item."position"] AS cost_usd,
    s.error,
    item.step
   FROM (((aether.workflows w
     JOIN aether.runs r ON ((w.id = r.workflow)))
     CROSS JOIN LATERAL json_array_elements((r.body -> 'steps'::text)) WITH ORDINALITY item(step, "position"))
     CROSS JOIN LATERAL json_to_record(item.step) s(step_id text, parent_step_id text, name text, kind text, status text, model text, prompt_name text, prompt_version text, tool_name text, decision_name text, decision_value text, selected_action text, started_at timestamp with time zone, finished_at timestamp with time zone, latency_ms double precision, input_tokens bigint, output_tokens bigint, error text, measure_status json));

CREATE TRIGGER reject_tombstoned
  BEFORE INSERT ON aether.approvals
  FOR EACH ROW
  WHEN (aether.is_row_tombstoned(new.workflow, new.run_id, NULL::text, now()))
  EXECUTE FUNCTION aether.reject_tombstoned_row();

CREATE TRIGGER add_inserted_to_totals AFTER INSERT ON aether.decisions
  REFERENCING NEW TABLE AS changed_decisions FOR EACH STATEMENT EXECUTE FUNCTION aether.update_decision_totals (
  '1'
);

CREATE TRIGGER add_updated_to_totals AFTER UPDATE ON aether.decisions REFERENCING NEW TABLE AS changed_decisions FOR EACH STATEMENT EXECUTE FUNCTION aether.update_decision_totals (
  '1'
);

CREATE TRIGGER reject_tombstoned
  BEFORE INSERT ON aether.decisions
  FOR EACH ROW
  WHEN (aether.is_row_tombstoned(new.workflow, new.run_id, NULL::text, new.decided_at))
  EXECUTE FUNCTION aether.reject_tombstoned_row();

CREATE TRIGGER subtract_deleted_from_totals AFTER DELETE ON aether.decisions
  REFERENCING OLD TABLE AS changed_decisions FOR EACH STATEMENT EXECUTE FUNCTION aether.update_decision_totals (
  '-1'
);

CREATE TRIGGER subtract_updated_from_totals AFTER UPDATE ON aether.decisions
  REFERENCING OLD TABLE AS changed_decisions FOR EACH STATEMENT EXECUTE FUNCTION aether.update_decision_totals (
  '-1'
);

CREATE TRIGGER reject_tombstoned
  BEFORE INSERT ON aether.incidents
  FOR EACH ROW
  WHEN (aether.is_row_tombstoned(new.workflow, new.run_id, NULL::text, now()))
  EXECUTE FUNCTION aether.reject_tombstoned_row('skip');

CREATE TRIGGER reject_tombstoned
  BEFORE INSERT ON aether.open_runs
  FOR EACH ROW
  WHEN (aether.is_row_tombstoned(new.workflow, new.run_id, NULL::text, new.started_at))
  EXECUTE FUNCTION aether.reject_tombstoned_row();

CREATE TRIGGER reject_update
  BEFORE UPDATE ON aether.policies
  FOR EACH ROW
  EXECUTE FUNCTION aether.reject_policy_update();

CREATE TRIGGER reject_tombstoned
  BEFORE INSERT ON aether.runs
  FOR EACH ROW
  WHEN (aether.is_row_tombstoned(new.workflow, new.run_id, new.user_id, new.started_at))
  EXECUTE FUNCTION aether.reject_tombstoned_row();

CREATE TRIGGER reject_tombstoned
  BEFORE INSERT ON aether.scores
  FOR EACH ROW
  WHEN (aether.is_row_tombstoned(new.workflow, new.run_id, NULL::text, new.scored_at))
  EXECUTE FUNCTION aether.reject_tombstoned_row();

CREATE TRIGGER reject_tombstoned
  BEFORE INSERT ON aether.traces
  FOR EACH ROW
  WHEN (aether.is_row_tombstoned(new.workflow, new.run_id, NULL::text, now()))
  EXECUTE FUNCTION aether.reject_tombstoned_row();

COMMENT ON VIEW "public"."aether_alerts" IS 'One row for each alert, however many runs it covers.';

COMMENT ON VIEW "public"."aether_facts" IS 'One row for each fact that occurred in the runs of a workflow.';

COMMENT ON VIEW "public"."aether_incidents" IS 'One row for each run that violated a rule, per policy version.';

COMMENT ON VIEW "public"."aether_opportunity_costs" IS 'Opportunity costs by workflow, decision, chosen action and day; highest first.';

COMMENT ON VIEW "public"."aether_steps" IS 'One row for each step. Filter by workflow and by run or time.';

comment on column public.aether_alerts.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_alerts.summary is 'A description of the change and its cause.';
comment on column public.aether_alerts.changes is 'For a shift, the largest changes, with rates before and after.';
comment on column public.aether_alerts.causes is 'For a shift, what else changed at its onset, most likely cause first.';
comment on column public.aether_alerts.imported is 'True when it was detected in imported history, so that no webhook was called.';
comment on column public.aether_alerts.example_run_ids is 'Example runs.';
comment on column public.aether_alerts.before_run_ids is 'For a shift, normal runs from before its onset.';
comment on column public.aether_approvals.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_approvals.id is 'The id of the request.';
comment on column public.aether_approvals.action is 'The action that the agent requests.';
comment on column public.aether_approvals.policy_version is 'The version of the stored policy at the time of the request.';
comment on column public.aether_approvals.requested_at is 'When the agent made the request.';
comment on column public.aether_approvals.expires_at is 'When the request, or the approval, expires.';
comment on column public.aether_approvals.note is 'The note of the operator.';
comment on column public.aether_approvals.used_at is 'When the approved call was allowed to run.';
comment on column public.aether_decisions.workflow_id is 'The workflow; null while a decision without a workflow_id is not linked to a run.';
comment on column public.aether_decisions.run_id is 'The run that made the decision; null when it has no run_id.';
comment on column public.aether_decisions.name is 'The name of the decision point.';
comment on column public.aether_experiments.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_experiments.simulated is 'True when the workflow has demo traffic.';
comment on column public.aether_experiments.workflow_key is 'The key of the workflow, also a column of aether_observations and aether_decisions.';
comment on column public.aether_facts.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_facts.dimension is 'The type of fact, such as model, tool or tool_transition.';
comment on column public.aether_facts.value is 'The observed value. Argument values are digests.';
comment on column public.aether_facts.run_count is 'The number of runs that had it.';
comment on column public.aether_facts.first_seen is 'The start of the earliest run that had it.';
comment on column public.aether_facts.last_seen is 'The start of the latest run that had it.';
comment on column public.aether_facts.step_id is 'The step of that run that had it; null for a fact about the whole run.';
comment on column public.aether_incidents.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_incidents.id is 'The id of the incident.';
comment on column public.aether_incidents.policy_id is 'The policy of its worst violation.';
comment on column public.aether_incidents.policy_version is 'The version of the stored policy that evaluated it; null when there was only an inline one.';
comment on column public.aether_incidents.mode is 'The mode of the policy of its worst violation.';
comment on column public.aether_observations.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_observations.assessed is 'False while the run is queued, and when its assessment failed.';
comment on column public.aether_observations.signal_kinds is 'The kinds of its signals.';
comment on column public.aether_observations.assessment_error is 'The error that made the assessment fail.';
comment on column public.aether_opportunity_costs.workflow_id is 'The workflow; null for decisions without a workflow_id that are not linked to a run.';
comment on column public.aether_opportunity_costs.name is 'The name of the decision point.';
comment on column public.aether_opportunity_costs.rank is '1 for the row with the highest left_on_table in its tenant on that day.';
comment on column public.aether_scores.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_steps.workflow_id is 'The workflow id that the agent sends.';
comment on column public.aether_steps."position" is 'The position of the step in its run, from 1.';
comment on column public.aether_steps.error is 'The error message.';
comment on column public.aether_usage.workflow_id is 'The workflow id that the agent sends.';

insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('secure_new_tables', '00:01:00', '0', '2000-01-01 00:00:00+00', NULL);

-- Splits each shift alert's summary into the parts from which it is rendered again after a deletion.
update aether.alerts set
    shift_description = left(
        substr(summary, length(aether.format_shift_summary(compared_with, onset_run_id, '', '[]')) + 1),
        length(summary) - length(aether.format_shift_summary(compared_with, onset_run_id, '', causes))
    ),
    cause_labels = (
        select coalesce(jsonb_object_agg(cause ->> 'kind', left(
            cause ->> 'summary', -length(aether.format_first_appearance('', cause ->> 'first_run_id'))
        )), '{}')
        from jsonb_array_elements(causes) as cause
        where cause ->> 'kind' <> 'input_mix' and cause ->> 'first_run_id' is not null
    )
where type = 'shift';

select aether.apply_access_rules();
