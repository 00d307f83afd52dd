-- Rendering the sentences of a shift alert that name a run. They are rendered again when that run is deleted.

-- Names a run in a sentence. A null p_run_id is a deleted run.
create function aether.format_run_reference(p_run_id text) returns text
language sql immutable set search_path = '' as $$
    select coalesce(aether.prefix_with_noun('run', p_run_id), 'a deleted run');
$$;

-- The summary of a cause that first appeared in a run: "Model small-2 first appeared in run 7."
create function aether.format_first_appearance(cause_label text, first_run_id text) returns text
language sql immutable set search_path = '' as $$
    select cause_label || ' first appeared in ' || aether.format_run_reference(first_run_id) || '.';
$$;

-- A shift's summary: the comparison period, the description of its changes, and its most likely cause. A new topic
-- comes first, unless something fails.
create function aether.format_shift_summary(
    compared_with text, onset_run_id text, description text, causes jsonb, severity text
) returns text
language sql immutable set search_path = '' as $$
    select case when is_new_topic then cause_summary || ' ' || rtrim(finding) else finding || cause_summary end
    from concat(case
        when compared_with in ('preceding', 'concurrent')
            then 'Since ' || aether.format_run_reference(onset_run_id) || ', '
        when compared_with = 'pinned' then 'Compared with the pinned reference period, '
        else 'Compared with the reference period, '
    end, description) as finding, coalesce(causes #>> '{0,summary}', '') as cause_summary, lateral (
        select severity <> 'high' and causes @? '$[0] ? (@.kind == "input_mix" && @.after > @.before)'
    ) as lead (is_new_topic);
$$;
