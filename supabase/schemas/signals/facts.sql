-- Recording and pruning the facts of a baseline.

-- Upserts the facts of the runs after position `position_offset`. Returns the occurrences of facts that occurred
-- fewer than three times in their run's window. Each run is evaluated only against lower positions, so the result is
-- independent of batching.
create function aether.record_facts(
    baseline_row aether.baselines, position_offset bigint, run_ids text[], window_sizes integer[]
) returns setof aether.rare_fact_occurrence
language plpgsql set search_path = '' as $$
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
end $$;

-- Deletes the least recently seen facts beyond the limits per subject (one argument, for example) and per dimension,
-- and the fact groups that become empty.
create function aether.prune_facts(baseline_row aether.baselines) returns void
language plpgsql set search_path = '' as $$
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
end $$;

-- Records the facts of a batch and returns the rare occurrences. Pruning happens at fixed positions, so the result is
-- independent of batching.
create function aether.record_and_prune_facts(baseline_row aether.baselines, run_ids text[], window_sizes integer[])
returns setof aether.rare_fact_occurrence
language plpgsql set search_path = '' as $$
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
end $$;
