-- Removing deleted runs from the degradation tests.

-- Deletes the tests of labels that only these runs have, because a label is the sender's text. Call it before their
-- scores are deleted. A test with an open alert is kept: several runs caused it, and it resolves that alert.
create function aether.delete_label_tests(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_custom_plan as $$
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
end $$;
