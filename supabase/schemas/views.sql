-- The public views, for direct SQL queries.

-- Sets the comments of a public view and its columns. Columns that many views share have their comment here.
create function aether.comment_on_view(view_name text, view_comment text, column_comments jsonb) returns void
language plpgsql set search_path = '' as $$
declare
    all_column_comments constant jsonb := jsonb_build_object(
        'tenant_id', 'The tenant that owns the workflow.',
        'workflow_id', 'The workflow id that the agent sends.',
        'environment', 'Where the run happened, such as prod. Each environment has its own baseline.',
        'run_id', 'The run, unique within its workflow. An earlier attempt has ~attempt- and its start time appended.'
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
end $$;

-- A fact that occurred c times in a span of runs is absent for a further gap with probability (span / (span + gap)) ^
-- (c - 1). Below 0.001, its state is vanished.
create view public.aether_facts with (security_invoker = true) as
with facts_with_state as (
    select
        f.*, b.environment,
        f.first_position > greatest(b.assessed_runs - 100, (b.assessed_runs + 1) / 2) as is_new,
        (f.run_count - 1) * ln(
            (b.assessed_runs - f.first_position + 1)::float8
            / (f.recent_positions[cardinality(f.recent_positions)] - f.first_position + 1)
        ) > ln(1000::float8) as has_vanished
    from aether.baselines as b inner join aether.facts as f on b.workflow = f.workflow and b.id = f.baseline
)

select
    w.tenant_id, w.workflow_id, f.environment, int8xor(f.key, f.baseline) as fact_id, f.dimension, f.subject, f.value,
    f.run_count, f.first_seen, f.last_seen, case when f.has_vanished then f.last_seen end as valid_until,
    case when f.has_vanished then 'vanished' when f.is_new then 'new' else 'established' end as state,
    f.first_run_id, f.step_id
from aether.workflows as w inner join facts_with_state as f on w.id = f.workflow;

select aether.comment_on_view('aether_facts', 'One row for each fact that occurred in the runs of a workflow.', '{
    "fact_id": "Identifies the fact within its workflow.",
    "dimension": "The type of fact, such as model, tool or tool_transition.",
    "subject": "What it is about, such as the function or the tool that came before; often empty.",
    "value": "The observed value. Argument values are digests.",
    "run_count": "The number of runs that had it.",
    "first_seen": "The start of the earliest run that had it.",
    "last_seen": "The start of the latest run that had it.",
    "valid_until": "last_seen once the fact has vanished, and null until then.",
    "state": "new (first seen in the last 100 runs, and in the later half of all), vanished or established.",
    "first_run_id": "The first run to arrive with it.",
    "step_id": "The step of that run that had it; null for a fact about the whole run."
}');

create view public.aether_alerts with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, a.environment, a.id, a.type, a.state, a.severity, a.summary, a.onset_run_id,
    a.onset_at, a.detected_run_id, a.detected_at, a.last_seen_at, a.run_count, a.signal_kind, a.compared_with,
    a.changes, a.causes, a.imported, a.snoozed_until, a.changed_by, a.note, a.created_at, a.closed_at,
    array(
        select linked_run.run_id from aether.alert_runs as linked_run
        where linked_run.workflow = a.workflow and linked_run.alert = a.id and linked_run.is_example
        order by linked_run.position
    ) as example_run_ids,
    array(
        select linked_run.run_id from aether.alert_runs as linked_run
        where linked_run.workflow = a.workflow and linked_run.alert = a.id and not linked_run.is_example
        order by linked_run.position
    ) as before_run_ids,
    a.monitor_id,
    to_jsonb(array(
        select to_jsonb(entry) - '{workflow,alert,id}'::text[] from aether.alert_actions as entry
        where entry.workflow = a.workflow and entry.alert = a.id
        order by entry.id
    )) as history
from aether.workflows as w
inner join aether.alerts as a on w.id = a.workflow;

select aether.comment_on_view('aether_alerts', 'One row for each alert, however many runs it covers.', '{
    "id": "The alert, as routes and commands name it.",
    "type": "shift (the workflow behaves differently), run (flagged runs with one cause), silence or monitor.",
    "state": "open, acknowledged, snoozed, resolved or accepted.",
    "severity": "low, medium, high or critical.",
    "summary": "A description of the change and its cause.",
    "onset_run_id": "The first run that it covers, estimated for a shift; for silence, the last run before it.",
    "onset_at": "When that run started; for silence, when it ended.",
    "detected_run_id": "The run at which the alert was raised; null for silence.",
    "detected_at": "When that run started; for silence, when the alert was raised.",
    "last_seen_at": "When the latest run that it covers started.",
    "run_count": "How many runs it covers.",
    "signal_kind": "For a run alert, the kind of signal that its runs share.",
    "compared_with": "For a shift: the preceding or concurrent runs, the automatic reference or the pinned one.",
    "changes": "For a shift, the largest changes, with rates before and after.",
    "causes": "For a shift, what else changed at its onset, most likely cause first.",
    "imported": "True when it was detected in imported history, so that no webhook was called.",
    "snoozed_until": "When a snoozed alert opens again.",
    "changed_by": "Who last changed its state; null when Aether did.",
    "note": "The note that changed_by wrote with that change.",
    "created_at": "When Aether stored the alert.",
    "closed_at": "When it was resolved or accepted.",
    "example_run_ids": "Example runs.",
    "before_run_ids": "For a shift, normal runs from before its onset.",
    "monitor_id": "The monitor that raised it; null for other types.",
    "history": "Its state changes, oldest first: action, actor (null for Aether), note, snoozed_until, created_at."
}');

create view public.aether_incidents with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, i.environment, i.run_id, i.id, i.created_at, i.policy_id,
    nullif(i.policy_version, 0) as policy_version, i.mode, i.verdict, i.stopped_calls, i.violations,
    i.violations #>> '{0,summary}' as summary, i.accepted_at, i.accepted_by, i.note,
    coalesce(i.stopped, i.stopped_calls > 0) as stopped
from aether.workflows as w inner join aether.incidents as i on w.id = i.workflow;

select aether.comment_on_view('aether_incidents', 'One row for each run that violated a rule, per policy version.', '{
    "id": "The id of the incident.",
    "created_at": "When its first violation was found.",
    "policy_id": "The policy of its worst violation.",
    "policy_version": "The version of the stored policy that evaluated it; null when there was only an inline one.",
    "mode": "The mode of the policy of its worst violation.",
    "verdict": "block or warn; pass when every violation was waived or only observed.",
    "stopped_calls": "How many calls were stopped before they ran.",
    "violations": "Up to 100 violations, worst first.",
    "summary": "The worst violation, in a sentence.",
    "accepted_at": "When an operator accepted the run as normal.",
    "accepted_by": "Who accepted it.",
    "note": "Why it was accepted.",
    "stopped": "True if its worst violation was stopped; false if it was violated and not stopped."
}');

create view public.aether_approvals with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, a.environment, a.run_id, a.id, a.user_id, a.action, a.arguments, a.policy_version,
    case when a.state in ('pending', 'approved') and a.expires_at <= now() then 'expired' else a.state end as state,
    a.requested_at, a.expires_at, a.decided_at, a.decided_by, a.note, a.used_at, a.reason
from aether.workflows as w inner join aether.approvals as a on w.id = a.workflow;

select aether.comment_on_view('aether_approvals', 'One row for each request to approve a call.', '{
    "id": "The id of the request.",
    "user_id": "The end user that the run served.",
    "action": "The action that the agent requests.",
    "arguments": "The arguments of the call, with secrets masked.",
    "policy_version": "The version of the stored policy at the time of the request.",
    "state": "pending, approved, used, denied, timed_out (the agent stopped waiting) or expired.",
    "requested_at": "When the agent made the request.",
    "expires_at": "When the request, or the approval, expires.",
    "decided_at": "When an operator approved or denied it.",
    "decided_by": "Who approved or denied it.",
    "note": "The note of the operator.",
    "used_at": "When the approved call was allowed to run.",
    "reason": "Where an argument came from, if an argument_sources rule required the approval."
}');

create view public.aether_opportunity_costs with (security_invoker = true) as
select
    w.tenant_id, nullif(w.workflow_id, '') as workflow_id, t.day, t.name, t.chosen_action,
    sum(t.decisions)::bigint as decisions,
    sum(t.priced_decisions)::bigint as priced_decisions,
    sum(t.chosen_cost) filter (where t.priced_decisions > 0) as chosen_cost,
    sum(t.left_on_table) filter (where t.priced_decisions > 0) as left_on_table,
    (
        array_agg(t.cheapest_alternative order by t.left_on_table desc) filter (where t.left_on_table > 0)
    )[1] as cheapest_alternative,
    rank() over (partition by w.tenant_id, t.day order by sum(t.left_on_table) desc) as rank
from aether.workflows as w
inner join aether.decision_totals as t on w.id = t.workflow
group by w.tenant_id, w.workflow_id, t.day, t.name, t.chosen_action
order by sum(t.left_on_table) desc;

select aether.comment_on_view(
    'aether_opportunity_costs', 'Opportunity costs by workflow, decision, chosen action and day; highest first.', '{
    "workflow_id": "The workflow; null for decisions without a workflow_id that are not linked to a run.",
    "day": "The day of the decisions, in UTC.",
    "name": "The name of the decision point.",
    "chosen_action": "The action that was taken.",
    "decisions": "How often it was chosen.",
    "priced_decisions": "How many of those had a cost for the chosen action and for an alternative.",
    "chosen_cost": "What the priced decisions cost; null when none was priced.",
    "left_on_table": "What always taking the cheapest option would have saved; null when none was priced.",
    "cheapest_alternative": "The discarded action that would have saved the most; null when none was cheaper.",
    "rank": "1 for the row with the highest left_on_table in its tenant on that day."
}');

create view public.aether_decisions with (security_invoker = true) as
select
    w.tenant_id, nullif(w.workflow_id, '') as workflow_id, d.run_id, d.decision_id, d.name, d.decided_at,
    d.chosen_action, d.chosen_cost, d.cheapest_alternative, d.cheapest_cost, d.opportunity_costs, d.body as decision,
    case
        when d.chosen_cost > d.cheapest_cost then d.chosen_cost - d.cheapest_cost
        when d.chosen_cost <= d.cheapest_cost then 0
    end as left_on_table,
    d.workflow as workflow_key
from aether.workflows as w
inner join aether.decisions as d on w.id = d.workflow;

select aether.comment_on_view('aether_decisions', 'One row for each decision.', '{
    "workflow_id": "The workflow; null while a decision without a workflow_id is not linked to a run.",
    "run_id": "The run that made the decision; null when it has no run_id.",
    "decision_id": "The decision, unique within its tenant.",
    "name": "The name of the decision point.",
    "decided_at": "When it was made, by the clock of the agent.",
    "chosen_action": "The action that was taken.",
    "chosen_cost": "Its cost, in the unit that the agent uses; null when unknown.",
    "cheapest_alternative": "The discarded action with the lowest cost; null when none has a cost.",
    "cheapest_cost": "The cost of that alternative.",
    "opportunity_costs": "For each alternative: its action, its cost, and its cost minus the chosen cost.",
    "decision": "The whole record, with secrets masked.",
    "left_on_table": "How much more the chosen action cost than the cheapest option; null when a cost is unknown.",
    "workflow_key": "The key from aether_experiments. Filter by it to read a few decisions in order of time."
}');

-- Runs with the names of their workflow. The second branch has the runs that lack their own copy of the names, and is
-- skipped if there is none. A branch with a predicate could not be read in index order, so both predicates are outside.
create view aether.named_runs with (security_invoker = true) as
select all_runs.* from ( -- noqa: AM04
    select true as has_names, r.tenant_name as tenant_id, r.workflow_name as workflow_id, r.* from aether.runs as r
    union all
    select
        false as has_names,
        -- Each object is built once. A correlated subquery would run for every row, and is several times slower.
        (select jsonb_object_agg(w.id, w.tenant_id) from aether.workflows as w) ->> r.workflow::text as tenant_id,
        (select jsonb_object_agg(w.id, w.workflow_id) from aether.workflows as w) ->> r.workflow::text as workflow_id,
        r.*
    from aether.runs as r
) as all_runs
where case
    when all_runs.has_names then all_runs.tenant_name is not null
    else all_runs.tenant_name is null and all_runs.workflow_name is null
        and (
            select true from aether.runs as r
            where r.tenant_name is null
            order by r.tenant_name desc limit 1
        )
end;

-- The join with workflows lets a filter on an assessment use the indexes of assessments, and hides the runs of a tenant
-- that is being deleted. `coalesce` keeps it a left join: for an inner one, the planner would expect few runs.
create view public.aether_observations with (security_invoker = true) as
select
    r.tenant_id, r.workflow_id, r.environment, r.run_id, r.agent_name, r.workflow_version, r.session_id, r.user_id,
    r.tags, r.status, r.started_at, r.finished_at, r.received_at, r.step_count, r.latency_ms, r.payload_bytes,
    r.input_tokens, r.output_tokens, r.cost_usd, r.incomplete, r.simulated, a.position is not null as assessed,
    a.risk_score, a.severity, a.baseline_run_count, a.signal_kinds, a.signals, a.guardrail_verdict,
    a.guardrail_result, a.error as assessment_error,
    case when r.marker is null then r.body else (
        select c.expanded_body from aether.run_contents as c
        where c.workflow = r.workflow and c.run_id = r.run_id
    ) end as run,
    r.workflow as workflow_key,
    regexp_replace(r.run_id, '~attempt-[0-9]{8}T[0-9]{12}Z$', '') as original_run_id,
    a.guardrail_stopped
from aether.named_runs as r
left join aether.workflows as w on r.tenant_id = w.tenant_id and r.workflow_id = w.workflow_id
left join aether.assessments as a on w.id = a.workflow and r.workflow = a.workflow and r.run_id = a.run_id
where coalesce(w.id = r.workflow, false);

select aether.comment_on_view('aether_observations', 'One row for each attempt of a run, with its assessment.', '{
    "agent_name": "The agent that made the run.",
    "workflow_version": "The release of the workflow.",
    "session_id": "The conversation or job that the run belongs to.",
    "user_id": "The end user that the run served.",
    "tags": "The labels that the run was sent with.",
    "status": "success, warning, failed, cancelled, paused or blocked.",
    "started_at": "When the run began, by the clock of the agent.",
    "finished_at": "When the run ended, by the clock of the agent.",
    "received_at": "When Aether stored the run.",
    "step_count": "The number of steps.",
    "latency_ms": "The duration; null when unknown.",
    "payload_bytes": "The size of all inputs, outputs and arguments as JSON.",
    "input_tokens": "Input tokens, cached ones included; null when a model call reported none.",
    "output_tokens": "Output tokens; null when a model call reported none.",
    "cost_usd": "The cost in US dollars; null when a model call has no known price.",
    "incomplete": "True when some steps never arrived.",
    "simulated": "True for demo traffic.",
    "assessed": "False while the run is queued, and when its assessment failed.",
    "risk_score": "How unusual the run is for its workflow, from 0 to 1.",
    "severity": "info, low, medium, high or critical. From medium up, the run is flagged.",
    "baseline_run_count": "How many earlier runs it was compared with.",
    "signal_kinds": "The kinds of its signals.",
    "signals": "The signals in full; null when there are none.",
    "guardrail_verdict": "pass, warn or block; null when no policy covered the run.",
    "guardrail_result": "The verdict with its violations.",
    "assessment_error": "The error that made the assessment fail.",
    "run": "The run as it was sent, with secrets masked and default values left out.",
    "workflow_key": "The key from aether_experiments.",
    "original_run_id": "The run_id that was sent, which all attempts of a run share.",
    "guardrail_stopped": "True if its worst violation was stopped, false if it was not; null with no violation."
}');

create view public.aether_steps with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, s.environment, s.run_id, s.started_at as run_started_at, s.position,
    s.fields ->> 'step_id' as step_id, s.fields ->> 'parent_step_id' as parent_step_id, s.fields ->> 'name' as name,
    coalesce(s.fields ->> 'kind', 'other') as kind, coalesce(s.fields ->> 'status', 'success') as status,
    s.fields ->> 'model' as model, s.fields ->> 'prompt_name' as prompt_name,
    s.fields ->> 'prompt_version' as prompt_version, s.fields ->> 'tool_name' as tool_name,
    s.fields ->> 'decision_name' as decision_name, s.fields ->> 'decision_value' as decision_value,
    s.fields ->> 'selected_action' as selected_action, times.started_at,
    case when not s.fields @> '{"measure_status": {"latency": "unavailable"}}' then
        coalesce((s.fields ->> 'latency_ms')::double precision, case
            when times.finished_at >= times.started_at
                then 1000 * extract(epoch from times.finished_at - times.started_at)
        end)
    end as latency_ms,
    case when counts.has_tokens then (s.fields ->> 'input_tokens')::bigint end as input_tokens,
    case when counts.has_tokens then (s.fields ->> 'output_tokens')::bigint end as output_tokens,
    s.step_costs[s.position] as cost_usd, s.fields ->> 'error' as error, s.expanded_step as step
from aether.workflows as w
inner join aether.step_rows as s on w.id = s.workflow
cross join lateral ( -- noqa: ST05
    select
        (s.fields ->> 'started_at')::timestamptz as started_at, (s.fields ->> 'finished_at')::timestamptz as finished_at
) as times
cross join lateral ( -- noqa: ST05
    select not s.fields @> '{"measure_status": {"tokens": "unavailable"}}' as has_tokens
) as counts;

select aether.comment_on_view('aether_steps', 'One row for each step. Filter by workflow and by run or time.', '{
    "run_started_at": "When the run began. Filters on it use an index.",
    "position": "The position of the step in its run, from 1.",
    "step_id": "The step, within its run.",
    "parent_step_id": "The step that this one ran inside.",
    "name": "The name that the agent gave the step.",
    "kind": "llm, tool, retrieval, handoff, guardrail, system or other.",
    "status": "success, warning, failed, cancelled, paused or blocked.",
    "model": "The model that was called.",
    "prompt_name": "The prompt that was used.",
    "prompt_version": "The version of that prompt.",
    "tool_name": "The tool that was called.",
    "decision_name": "The decision that was made.",
    "decision_value": "Its outcome.",
    "selected_action": "The action that was chosen.",
    "started_at": "When the step began.",
    "latency_ms": "The duration; null when unknown.",
    "input_tokens": "Input tokens as the step reported them. A parent may repeat those of its children.",
    "output_tokens": "Output tokens as the step reported them.",
    "cost_usd": "The cost counted for this step; null when unknown or counted in its children.",
    "error": "The error message.",
    "step": "The whole step."
}');

-- The one definition of a run's value of a score. Feedback takes precedence over what a program sent. Several people's
-- numbers are averaged. If none gave a number, the value is the most frequent label, and the latest of those that tie.
create view public.aether_scores with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, s.run_id, s.name, s.value, s.label, s.scored_at, s.comment,
    0::bigint as author_count, s.workflow as workflow_key
from aether.workflows as w
inner join aether.scores as s on w.id = s.workflow
where not exists (
    select from aether.feedback as f
    where f.workflow = s.workflow and f.run_id = s.run_id and f.scores ? s.name
)
union all
select
    tenant_id, workflow_id, run_id, name, avg(value)::double precision as value,
    case
        when count(value) = 0 then (array_agg(label order by vote_count desc, scored_at desc, label asc))[1]
    end as label,
    max(scored_at) as scored_at,
    (array_agg(comment order by scored_at desc) filter (where comment is not null))[1] as comment,
    count(*) as author_count, workflow as workflow_key
from (
    select
        w.tenant_id, w.workflow_id, f.workflow, f.run_id, score.key as name, f.scored_at, f.comment,
        case jsonb_typeof(score.value)
            when 'number' then score.value::numeric
            when 'boolean' then score.value::boolean::integer
        end as value,
        score.value #>> '{}' as label,
        count(*) over (
            partition by f.workflow, f.run_id, w.tenant_id, w.workflow_id, score.key, score.value
        ) as vote_count
    from aether.workflows as w
    inner join aether.feedback as f on w.id = f.workflow
    cross join jsonb_each(f.scores) as score
) as votes
group by workflow, run_id, tenant_id, workflow_id, name;

select aether.comment_on_view('aether_scores', 'The value of each score of a run, from people or a program.', '{
    "name": "The score.",
    "value": "Its number, with true as 1 and false as 0; null for a label.",
    "label": "Its text; null for a number.",
    "scored_at": "When the score was given.",
    "comment": "The explanation that was sent with the value; for feedback, the latest one.",
    "author_count": "How many people gave the score; 0 when the value is from a program.",
    "workflow_key": "The key from aether_experiments."
}');

create view public.aether_feedback with (security_invoker = true) as
select w.tenant_id, w.workflow_id, f.run_id, f.author, f.author_name, f.scores, f.comment, f.scored_at
from aether.workflows as w
inner join aether.feedback as f on w.id = f.workflow;

select aether.comment_on_view('aether_feedback', 'One row for each person who gave feedback on a run.', '{
    "author": "The username of the key that gave the feedback.",
    "author_name": "The name of that key.",
    "scores": "A number, boolean or label by score name.",
    "comment": "What the author wrote.",
    "scored_at": "When the author last changed the feedback."
}');

create view public.aether_usage with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, u.environment, u.day, nullif(u.model, '') as model, nullif(u.user_id, '') as user_id,
    u.calls, u.unpriced_calls, u.input_tokens, u.output_tokens, u.cached_input_tokens,
    case when u.calls > u.unpriced_calls then u.cost_usd end as cost_usd
from aether.workflows as w
inner join aether.daily_usage as u on w.id = u.workflow
where u.calls > 0;

select aether.comment_on_view('aether_usage', 'Tokens and cost of assessed runs, by day, model and user.', '{
    "day": "The day in UTC on which the runs began.",
    "model": "The model; null for costs of other steps.",
    "user_id": "The end user.",
    "calls": "Steps that used tokens or cost money.",
    "unpriced_calls": "Those whose cost is unknown, and so is missing from cost_usd.",
    "input_tokens": "Input tokens, cached ones included.",
    "output_tokens": "Output tokens.",
    "cached_input_tokens": "Input tokens read from the cache of the provider.",
    "cost_usd": "The cost of the priced calls in US dollars; null when none was priced."
}');

create view public.aether_experiments with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, totals.runs, totals.success_rate, totals.flagged_runs, totals.violating_runs,
    totals.mean_latency_ms, totals.cost_usd, totals.priced_runs, totals.simulated,
    (
        select max(r.started_at) from aether.runs as r
        where r.workflow = w.id
    ) as last_seen_at,
    (
        select count(*) from aether.alerts as a
        where a.workflow = w.id and a.closed_at is null and a.state = 'open'
    ) as open_alerts,
    w.id as workflow_key,
    totals.stopped_runs
from aether.workflows as w
cross join lateral (
    select
        coalesce(sum(d.runs), 0)::bigint as runs,
        sum(d.successes)::double precision / nullif(sum(d.runs), 0) as success_rate,
        coalesce(sum(d.flagged), 0)::bigint as flagged_runs,
        coalesce(sum(d.warned + d.blocked), 0)::bigint as violating_runs,
        coalesce(sum(d.stopped), 0)::bigint as stopped_runs,
        sum(d.latency_ms) / nullif(sum(d.runs_with_latency), 0) as mean_latency_ms,
        case when sum(d.priced_runs) > 0 then sum(d.cost_usd) end as cost_usd,
        coalesce(sum(d.priced_runs), 0)::bigint as priced_runs,
        coalesce(sum(d.simulated) > 0, false) as simulated
    from aether.rollups as d
    where d.workflow = w.id and d.grain = 'day'
) as totals
where w.workflow_id <> ''; -- the unnamed workflow has only staged spans and unlinked decisions

select aether.comment_on_view('aether_experiments', 'One row for each workflow, with totals over its assessed runs.', '{
    "runs": "The number of assessed runs.",
    "success_rate": "The share with status success.",
    "flagged_runs": "Runs of severity medium or above.",
    "violating_runs": "Runs with the verdict warn or block.",
    "mean_latency_ms": "The mean duration of the runs that have one.",
    "cost_usd": "The cost of the priced runs in US dollars; null when none was priced.",
    "priced_runs": "Runs whose whole cost is known.",
    "simulated": "True when the workflow has demo traffic.",
    "last_seen_at": "When the latest run began.",
    "open_alerts": "Alerts that nobody has acknowledged.",
    "workflow_key": "The key of the workflow, also a column of aether_observations and aether_decisions.",
    "stopped_runs": "The violating runs that were stopped. The others were violated and not stopped."
}');
