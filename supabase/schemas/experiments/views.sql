-- The public views of datasets and experiments. aether_experiments, despite its name, lists workflows.

create view public.aether_dataset_cases with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, d.name as dataset, c.case_id, v.input::jsonb as input,
    v.expected_output::jsonb as expected_output, v.turns::jsonb as turns, v.metadata::jsonb as metadata,
    v.source_run_ids, v.source_user_ids
from aether.workflows as w
inner join aether.datasets as d on w.id = d.workflow
inner join aether.dataset_cases as c on d.workflow = c.workflow and d.id = c.dataset
inner join aether.case_versions as v on c.workflow = v.workflow and c.version = v.id;

select aether.comment_on_view('aether_dataset_cases', 'One row for each case of a dataset.', '{
    "dataset": "The name of the dataset.",
    "case_id": "The case, unique within its dataset.",
    "input": "What the task receives.",
    "expected_output": "What the task should return; null if nothing is expected.",
    "turns": "The text of each user message, in order.",
    "metadata": "Other values of the case, such as the remaining columns of an imported file.",
    "source_run_ids": "The runs that the case was copied from, which retention may have deleted.",
    "source_user_ids": "The users of those runs."
}');

create view public.aether_experiment_results with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, e.name as experiment, e.dataset, e.created_at, r.case_id, r.is_recorded, r.trial,
    r.status, v.input::jsonb as input, v.expected_output::jsonb as expected_output, r.output::jsonb as output, r.error,
    r.step_count, r.latency_ms, r.input_tokens, r.output_tokens, r.cost_usd
from aether.workflows as w
inner join aether.experiments as e on w.id = e.workflow
inner join aether.experiment_cases as c on e.workflow = c.workflow and e.id = c.experiment
inner join aether.case_versions as v on c.workflow = v.workflow and c.version = v.id
inner join aether.experiment_results as r
    on c.workflow = r.workflow and c.experiment = r.experiment and c.case_id = r.case_id;

select aether.comment_on_view('aether_experiment_results', 'One row for each trial of a case in an experiment.', '{
    "experiment": "The name of the experiment.",
    "dataset": "The dataset that its cases were copied from, if any.",
    "created_at": "When the experiment started.",
    "case_id": "The case, unique within its experiment.",
    "is_recorded": "True for the outcome of the production runs that the case was copied from.",
    "trial": "The repetition, counted from 0.",
    "status": "success, failed, diverged, stopped or timeout.",
    "input": "The input of the case when the experiment ran.",
    "expected_output": "Its expected output at that time.",
    "output": "What the task returned.",
    "error": "Why the task did not succeed.",
    "step_count": "The steps of its runs.",
    "latency_ms": "The duration of its runs, in milliseconds.",
    "input_tokens": "Input tokens; null if unknown.",
    "output_tokens": "Output tokens; null if unknown.",
    "cost_usd": "The cost of its model calls, in US dollars; null if unknown."
}');

create view public.aether_experiment_scores with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, e.name as experiment, s.case_id, s.is_recorded, s.trial, s.name, s.value, s.label,
    s.reason, s.error
from aether.workflows as w
inner join aether.experiments as e on w.id = e.workflow
inner join aether.experiment_scores as s on e.workflow = s.workflow and e.id = s.experiment;

select aether.comment_on_view('aether_experiment_scores', 'One row for each score of a result of an experiment.', '{
    "experiment": "The name of the experiment.",
    "case_id": "The case, unique within its experiment.",
    "is_recorded": "True for a score of the production runs that the case was copied from.",
    "trial": "The repetition, counted from 0.",
    "name": "The score.",
    "value": "Its number, with true as 1 and false as 0; null for a label or an error.",
    "label": "Its text; null for a number or an error.",
    "reason": "The explanation that the scorer gave.",
    "error": "Why the scorer gave no value."
}');
