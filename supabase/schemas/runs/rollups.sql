-- Totals that are updated as runs are assessed, so that no overview scans the runs.

-- Adds assessed runs to the totals (sign 1) or subtracts them (sign -1).
create function aether.update_rollups(p_workflow bigint, run_ids text[], sign integer) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_generic_plan as $$
begin
    with batch as materialized (
        select assessed_run.* from unnest(run_ids) as id, lateral (
            select * from aether.assessed_runs where workflow = p_workflow and run_id = id offset 0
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
    from batch, jsonb_populate_recordset(null::aether.model_usage, model_usage) as model_totals
    group by 2, 3, 4, 5
    on conflict (workflow, day, environment, model, user_id) do update set
        calls = total.calls + excluded.calls,
        unpriced_calls = total.unpriced_calls + excluded.unpriced_calls,
        input_tokens = total.input_tokens + excluded.input_tokens,
        output_tokens = total.output_tokens + excluded.output_tokens,
        cached_input_tokens = total.cached_input_tokens + excluded.cached_input_tokens,
        cost_usd = total.cost_usd + excluded.cost_usd;
    perform aether.update_usage_rollups(p_workflow, run_ids, sign);
    perform aether.update_minute_rollups(p_workflow, run_ids, sign);
end $$;

-- The start of the earliest run that usage_rollups and minute_rollups count.
create function aether.get_backfill_start(p_workflow bigint) returns timestamptz
language plpgsql stable set search_path = '' as $$
begin
    return coalesce((select counted_since from aether.rollup_backfills where workflow = p_workflow), '-infinity');
end $$;

create function aether.update_usage_rollups(p_workflow bigint, run_ids text[], sign integer) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_generic_plan as $$
declare
    counted_since constant timestamptz := aether.get_backfill_start(p_workflow);
begin
    with hourly_usage as (
        select
            date_trunc('hour', started_at, 'UTC') as hour_start, environment, model, sum(calls) as calls,
            sum(unpriced_calls) as unpriced_calls, sum(input_tokens) as input_tokens,
            sum(output_tokens) as output_tokens, sum(cached_input_tokens) as cached_input_tokens,
            sum(cost_usd) as cost_usd
        from unnest(run_ids) as id, lateral (
            select started_at, environment, model_usage from aether.assessed_runs
            where workflow = p_workflow and run_id = id offset 0
        ) as assessed_run, jsonb_populate_recordset(null::aether.model_usage, model_usage)
        where started_at >= counted_since group by 1, 2, 3
    )
    insert into aether.usage_rollups as total
    select
        p_workflow, grain, date_trunc(grain, hour_start, 'UTC'), environment, model, sign * sum(calls),
        sign * sum(unpriced_calls), sign * sum(input_tokens), sign * sum(output_tokens),
        sign * sum(cached_input_tokens), sign * sum(cost_usd)
    from hourly_usage, unnest(array['hour', 'day']) as grain
    group by 2, 3, 4, 5
    on conflict (workflow, grain, period, environment, model) do update set
        calls = total.calls + excluded.calls,
        unpriced_calls = total.unpriced_calls + excluded.unpriced_calls,
        input_tokens = total.input_tokens + excluded.input_tokens,
        output_tokens = total.output_tokens + excluded.output_tokens,
        cached_input_tokens = total.cached_input_tokens + excluded.cached_input_tokens,
        cost_usd = total.cost_usd + excluded.cost_usd;
end $$;

-- Deletes the totals that no run contributes to any more, on these days in UTC.
create function aether.delete_empty_rollups(p_workflow bigint, days date[]) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    since constant timestamptz := (select min(day)::timestamp at time zone 'UTC' from unnest(days) as day);
    until constant timestamptz := (select (max(day) + 1)::timestamp at time zone 'UTC' from unnest(days) as day);
begin
    delete from aether.rollups
    where workflow = p_workflow and grain in ('hour', 'day') and period >= since and period < until and runs = 0;
    delete from aether.usage_rollups
    where workflow = p_workflow and grain in ('hour', 'day') and period >= since and period < until and calls = 0;
    delete from aether.daily_usage where workflow = p_workflow and day = any(days) and calls = 0;
end $$;

-- Job: counts one batch of the runs in rollup_backfills, newest first across workflows.
create function aether.backfill_rollups() returns integer
language plpgsql set search_path = '' as $$
declare
    batch_size constant integer := 500;
    backfill aether.rollup_backfills;
    batch_start timestamptz;
    run_ids text[];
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
    run_ids := array(
        select run_id from aether.runs
        where workflow = backfill.workflow and started_at >= batch_start and started_at < backfill.counted_since
    );
    perform aether.update_usage_rollups(backfill.workflow, run_ids, 1);
    perform aether.update_minute_rollups(backfill.workflow, run_ids, 1);
    delete from aether.rollup_backfills where workflow = backfill.workflow and counted_since = '-infinity';
    return 1;
end $$;
