-- Opportunity costs: how much more the chosen actions cost than the cheapest discarded alternatives.

-- Trigger: adds the changed decisions to the totals (argument 1) or subtracts them (-1), so that code which moves or
-- deletes a decision does not have to update the totals.
create function aether.update_decision_totals() returns trigger
language plpgsql set search_path = '' as $$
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
end $$;

create trigger add_inserted_to_totals after insert on aether.decisions referencing new table as changed_decisions
for each statement execute function aether.update_decision_totals('1');
create trigger subtract_deleted_from_totals after delete on aether.decisions referencing old table as changed_decisions
for each statement execute function aether.update_decision_totals('-1');
create trigger subtract_updated_from_totals after update on aether.decisions referencing old table as changed_decisions
for each statement execute function aether.update_decision_totals('-1');
create trigger add_updated_to_totals after update on aether.decisions referencing new table as changed_decisions
for each statement execute function aether.update_decision_totals('1');

-- The totals of the decisions before whole_start and from whole_end, in the at most two UTC days that a range cuts.
create function aether.list_edge_decision_totals(
    workflow_keys bigint[], since timestamptz, whole_start timestamptz, whole_end timestamptz, until timestamptz
) returns setof aether.decision_totals
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan set enable_nestloop = on as $$
begin
    return query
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
end $$;

-- Rows that convert the totals of utc_day to days of time_zone when they are added to them. Only the decisions that
-- have another date in time_zone are read.
create function aether.list_day_corrections(
    p_workflow bigint, utc_day date, since timestamptz, until timestamptz, time_zone text
) returns setof aether.decision_totals
language plpgsql stable set search_path = '' set enable_nestloop = on as $$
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
end $$;

-- A page of the opportunity costs in a range: one item per workflow, decision name and chosen action, with its daily
-- totals. The planner cannot estimate the size of its inputs, so nested loops are disabled.
create function aether.api_opportunity_costs(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan set enable_nestloop = off as $$
declare
    workflow_keys constant bigint[] := array(select id from aether.select_workflows(args));
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    whole_start constant timestamptz :=
        least(date_trunc('day', since - interval '1 microsecond', 'UTC') + interval '24 hours', until);
    whole_end constant timestamptz := greatest(date_trunc('day', until, 'UTC'), whole_start);
    time_zone constant text := aether.get_period_zone(args, 'day');
    max_local_days constant integer := 14; -- before the latest day, outside UTC
begin
    return (
        with edge_totals as materialized (
            select * from aether.list_edge_decision_totals(workflow_keys, since, whole_start, whole_end, until)
        ),
        -- Reading the table twice is faster than storing its rows.
        period_totals as not materialized (
            select * from aether.decision_totals
            where workflow = any(workflow_keys) and day >= (whole_start at time zone 'UTC')::date
                and day < (whole_end at time zone 'UTC')::date
            union all
            select * from edge_totals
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
end $$;
