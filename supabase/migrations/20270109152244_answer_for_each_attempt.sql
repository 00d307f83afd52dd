select aether.begin_migration();

SET local check_function_bodies = off;

DROP FUNCTION "aether"."get_resumed_runs"(bigint, text);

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
    from aether.find_requested_attempts(args -> 'runs'),
        lateral (select baseline from aether.runs where workflow = workflow_key and run_id = attempt_id) as stored_run
    where not exists (select from aether.assessments where workflow = workflow_key and run_id = attempt_id)
    limit 1;
    if found and args ->> 'wait' is distinct from 'false' then
        if aether.assess_baseline(v_baseline) > 0 then
            return null;
        end if;
    end if;
    return (
        select coalesce(jsonb_agg(run_key || aether.get_assessment(workflow_key, attempt_id)), '[]')
        from aether.find_requested_attempts(args -> 'runs')
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_import_waived_rules (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    item jsonb;
    v_workflow bigint;
    rejections jsonb := '[]'::jsonb;
begin
    for item in select jsonb_array_elements(batch) loop
        if aether.is_tombstoned(
            item ->> 'tenant_id', item ->> 'workflow_id', item ->> 'run_id', null,
            coalesce((item ->> 'run_started_at')::timestamptz, now())
        ) then
            rejections := rejections
                || aether.build_rejection((item -> 'index')::integer, 'record_deleted', aether.get_tombstone_message());
            continue;
        end if;
        v_workflow := aether.ensure_workflow(item ->> 'tenant_id', item ->> 'workflow_id');
        insert into aether.imported_waivers (workflow, run_id, rule, waiver)
        select
            v_workflow,
            aether.register_imported_attempt(v_workflow, item ->> 'run_id', (item ->> 'run_started_at')::timestamptz),
            waiver ->> 'rule', waiver - 'rule'
        from jsonb_array_elements(item -> 'waivers') as waiver
        on conflict do nothing;
        if found then
            perform aether.write_audit_log(item, 'waiver.import', jsonb_build_object('run_id', item -> 'run_id'));
        else
            rejections := rejections || aether.build_rejection((item -> 'index')::integer, null, null);
        end if;
    end loop;
    return rejections;
end $function$;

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
        select aether.assess_run_immediately(workflow, aether.find_attempt(workflow, run_id, started_at))
        from jsonb_to_recordset(records) as (tenant_id text, workflow_id text, run_id text, started_at timestamptz),
            aether.ensure_workflow(tenant_id, workflow_id) as workflow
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

CREATE OR REPLACE FUNCTION aether.export_waived_rules (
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
    select jsonb_build_array(id), json_build_object(
        'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
        'run_id', aether.get_run_id(run_id), 'run_started_at', aether.get_attempt_start(workflow, run_id),
        'waivers', waived.waivers
    )
    from aether.incidents, lateral (
        select jsonb_agg(distinct violation -> 'waiver' || jsonb_build_object('rule', violation -> 'rule')) as waivers
        from jsonb_array_elements(violations) as violation
        where violation ? 'waiver' and not violations @> jsonb_build_array(
            jsonb_build_object('rule', violation -> 'rule', 'source', 'stored', 'waived', false)
        )
    ) as waived
    where workflow = workflow_row.id and id > coalesce(after_id, 0) and run_id is not null
        and waived.waivers is not null
    order by id limit max_records;
$function$;

CREATE OR REPLACE FUNCTION aether.find_requested_attempts (
  runs jsonb
)
  RETURNS TABLE (
    run_key      jsonb,
    workflow_key bigint,
    attempt_id   text
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select run - 'started_at', workflow,
        aether.find_attempt(workflow, run ->> 'run_id', (run ->> 'started_at')::timestamptz)
    from jsonb_array_elements(runs) as run, aether.find_workflow(run) as workflow;
$function$;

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
            'run_id', aether.get_run_id(p_run_id), 'assessed', false,
            'reason', coalesce('set aside after an error: ' || assessment.error, 'waiting for its turn')
        );
    end if;
    return jsonb_build_object(
        'run_id', aether.get_run_id(p_run_id), 'assessed', true,
        'risk_score', assessment.risk_score, 'severity', assessment.severity,
        'baseline_run_count', assessment.baseline_run_count, 'lag', assessment.lag,
        'signals', coalesce(assessment.signals, '[]'), 'graph_explanations', coalesce(assessment.explanations, '[]'),
        'guardrail_result', assessment.guardrail_result
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.get_resumed_runs (
  p_workflow     bigint,
  resumed_run_id text,
  resumed_at     timestamp with time zone DEFAULT 'infinity'::timestamp WITH time zone,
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
    while resumed_run_id is not null loop
        resumed_run_id := aether.find_attempt_at(p_workflow, resumed_run_id, resumed_at - interval '1 microsecond');
        exit when resumed_run_id = any(resumed) or cardinality(resumed) >= max_chain_length;
        resumed := resumed || resumed_run_id;
        select calls, started_at into paused_calls, resumed_at from aether.runs
        where workflow = p_workflow and run_id = resumed_run_id;
        succeeded := succeeded || aether.to_text_array(
            jsonb_path_query_array(paused_calls, '$[*] ? (!exists(@.status)).names[*]')
        );
        resumed_run_id := paused_calls -> 0 ->> 'resumes';
    end loop;
end $function$;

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
            select *, aether.get_resumed_runs(workflow, calls -> 0 ->> 'resumes', started_at) as resume_chain
            from aether.runs where workflow = p_workflow and run_id = requested_run_id offset 0
        ) as run, lateral (
            select array_agg(approval) as used from aether.approvals as approval
            where has_approvals and workflow = p_workflow and outcome_run_id = requested_run_id and state = 'used'
        ) as approvals
    );
end $function$;

select aether.apply_access_rules();
