-- Which values of a score are better. Comparisons, experiments and alerts all read it from these functions.

-- -1 if the name denotes a fault, such as hallucination_rate, and otherwise 1. A negation, as in no_errors or
-- errorFree, or a remedy, as in error_handling, makes the name denote a quality.
create function aether.infer_score_direction(score_name text) returns integer
language sql immutable set search_path = '' as $$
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
$$;

-- 1 if higher values of the score are better, -1 if lower ones are, and 0 if a change is neutral.
create function aether.get_score_direction(p_workflow bigint, score_name text) returns integer
language sql stable set search_path = '' as $$
    select coalesce((
        select case direction when 'higher' then 1 when 'lower' then -1 else 0 end
        from aether.score_directions where workflow = p_workflow and name = score_name
    ), aether.infer_score_direction(score_name));
$$;

-- 1 if the label is good, -1 if it is bad, and 0 if it is neither. Case is ignored. `yes` is good where higher is
-- better, so it is bad for a score named hallucination.
create function aether.get_label_direction(p_workflow bigint, score_name text, score_label text) returns integer
language sql stable set search_path = '' as $$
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
$$;

-- A score as a number for which higher is better: 1 for a good label, 0 for a bad one, and null for any other label.
create function aether.orient_score(p_workflow bigint, score_name text, score_value float8, score_label text)
returns float8
language sql stable set search_path = '' as $$
    select case
        when score_label is null then score_value * aether.get_score_direction(p_workflow, score_name)
        else (nullif(aether.get_label_direction(p_workflow, score_name, score_label), 0) + 1) / 2
    end;
$$;

-- A score's direction, and those of labels that are good or bad. labels is extended by the stored ones.
create function aether.serialize_score_direction(p_workflow bigint, score_name text, labels text[]) returns jsonb
language sql stable set search_path = '' as $$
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
$$;

-- The direction of each score that has a stored one, or that one of the newest 1,000 runs has.
create function aether.api_score_directions(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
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
$$;

create function aether.api_put_score_direction(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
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
end $$;

-- Restores a score's default direction, and returns it.
create function aether.api_delete_score_direction(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
begin
    delete from aether.score_directions where workflow = v_workflow and name = args ->> 'name';
    if found then
        perform aether.write_audit_log(args, 'score_direction.reset', jsonb_build_object('name', args -> 'name'));
    end if;
    return aether.serialize_score_direction(v_workflow, args ->> 'name', array[]::text[]);
end $$;
