-- The rows of the seed tables: detection rules and periodic jobs.

insert into aether.dimensions values
('model', 'model_drift', 'declared', 1, 0.5, true, 'value', false, 'Model %2$s was used'),
('prompt', 'prompt_drift', 'declared', 1, 0.5, true, 'value', false, 'Prompt %3$s was used'),
('dataset', 'dataset_version_drift', 'declared', 1, 0.5, true, 'subject', false, 'Dataset %3$s was read'),
('dataset_schema', 'dataset_version_drift', 'declared', 1, 0.5, true, 'subject', false, 'Dataset %s had schema %s'),
('decision', 'decision_outcome_drift', 'runs', 0.25, 0.5, true, 'subject', false, 'Decision %s chose %s'),
('action', 'action_route_drift', 'runs', 0.25, 0.5, false, 'value', false, 'Action %2$s was taken'),
('action_transition', 'action_route_drift', 'uses', 0.25, 0.5, false, 'value', false, 'The route went from %s to %s'),
('candidate_action', 'action_route_drift', 'runs', 0.25, 0.5, false, 'value', false, 'Action %2$s was a candidate'),
('function', 'function_call_drift', 'runs', 0.25, 0.5, false, 'value', false, 'Function %2$s was called'),
('argument_shape', 'function_arguments_drift', 'uses', 0.25, 0.5, false, 'subject', false, '%s was called with (%s)'),
('tool', 'tool_sequence_drift', 'runs', 0.25, 0.5, false, 'value', false, 'Tool %2$s was called'),
('tool_transition', 'tool_sequence_drift', 'uses', 0.25, 0.5, false, 'value', false, 'Tool calls went from %s to %s'),
('input_schema', 'input_schema_drift', 'runs', 0.25, 0.5, true, null, false, 'The input had field %2$s'),
('input_shape', 'input_schema_drift', 'runs', 0.25, 0.5, true, null, false, 'The input consisted of (%2$s)'),
('output_schema', 'output_schema_drift', 'runs', 0.25, 0.5, true, null, false, 'The output had field %2$s'),
('output_shape', 'output_schema_drift', 'runs', 0.25, 0.5, true, null, false, 'The output consisted of (%2$s)'),
('result_shape', 'output_schema_drift', 'uses', 0.25, 0.5, true, 'subject', false, 'Tool %s returned fields (%s)'),
('status', 'status_drift', 'runs', 0.25, 0.5, false, 'value', false, 'The run ended with status %2$s'),
('tool_failure', 'tool_failure', 'runs', 0.25, 0.5, false, 'value', false, 'Tool %2$s failed'),
('loop', 'call_loop', 'runs', 0.25, 0.5, false, 'subject', false, '%s got the same arguments %s or more times'),
('argument_value', 'new_argument_value', 'uses', 0.25, 0.5, false, 'subject', true, 'Argument %s held a value'),
('side_effect', 'unusual_side_effect', 'runs', 1, 0.5, false, 'value', false, 'Tool %2$s, which may write, was called'),
(
    'request_side_effect', 'unusual_side_effect', 'uses', 1, 2, false, 'value', true,
    'A request like this one led to %2$s'
),
('argument_flow', 'argument_flow', 'uses', 1, 0.5, false, 'value', true, 'Argument %2$s was taken from text'),
('target', 'new_target', 'uses', 1, 0.5, false, 'subject', true, 'Argument %s held a value not in the request'),
('write_target', 'new_target', 'uses', 1, 0.5, false, 'subject', true, 'Argument %s held a value not in the request');

insert into aether.regression_thresholds values
('step_count', 'step_count_regression', 1.25, 1, 'The run took %s steps'),
('latency_ms', 'latency_regression', 1.5, 100, 'The run took %s'),
('payload_bytes', 'payload_volume_drift', 1.5, 500, 'Payloads came to %s bytes'),
('tokens', 'token_regression', 1.5, 100, 'The run used %s tokens'),
('cost_usd', 'cost_regression', 1.5, 0.001, 'The run cost %s');

insert into aether.feature_dimensions values
('tool_failure', 3.1, false, '`%2$s` fails'),
('status', 3, true, 'the status is %2$s'),
('skipped_tool', 2.9, false, '`%1$s` is called without `%2$s`'),
('tool', 2.3, false, '`%2$s` is called'),
('decision', 2.2, false, 'the decision `%s` is `%s`'),
('action', 2.1, true, 'the action `%2$s` is chosen'),
('function', 2, true, '`%2$s` is called'),
('loop', 1.6, true, '`%s` is repeated %s times'),
('measure', 1, false, '%2$s'),
('output_schema', 1.4, false, 'the output has `%2$s`'),
('result_shape', 1.35, true, '`%s` returns (%s)'),
('argument_shape', 1.3, true, '`%s` is called with (%s)'),
('tool_transition', 1.2, true, '`%2$s` is called after `%1$s`'),
('action_transition', 1.1, true, '`%2$s` is chosen after `%1$s`'),
('candidate_action', 1, true, '`%2$s` is considered'),
('opening', 0.9, true, 'the answer opens with "%2$s"'),
('ending', 0.8, true, 'the answer ends with "%2$s"'),
('mark', 0.7, true, 'the answer contains "%2$s"');

insert into aether.degradation_kinds values
('tool_error', 'tool', 1, 'high', false, true, 0.4, null, null, null, null, null, null, null, '`%s` fails'),
('tool_outage', 'tool', 2, 'high', false, false, 0.2, null, null, null, null, null, null, null, '`%s` is unavailable'),
('tool_empty', 'tool', 3, 'high', false, true, null, null, null, null, null, null, null, null, '`%s` returns nothing'),
(
    'run_failure', 'failure', 4, 'high', true, false, 0.2, null, null, null, null, null, null, null,
    'the status is failed'
),
('refusal', 'answer', 5, 'high', true, true, 0.4, null, null, null, null, null, null, null, 'the answer is a refusal'),
('score_low', 'score', 6, 'high', true, true, null, 0.85, null, null, null, null, null, null, 'the score `%s` is %s'),
('score_high', 'score', 7, 'high', true, true, null, 0.85, null, null, null, null, null, null, 'the score `%s` is %s'),
(
    'score_label', 'score', 8, 'high', true, true, null, null, null, null, null, null, null, null,
    'the score `%s` is "%s"'
),
('cost', 'cost', 9, 'medium', true, true, null, 0.85, 1, 1.3, 0, 1.6, null, 'cost_usd', 'cost of a run'),
(
    'call_cost', 'cost', 10, 'medium', true, true, null, 0.9, 1, 1.3, 0, 1.6, null, 'call_cost_usd',
    'cost of a model call'
),
(
    'extreme_latency', 'latency', 11, 'medium', true, true, null, 0.99, 1.4, 1.5, 100, 2.5, 10000, 'latency_ms',
    'latency of a slow run'
),
(
    'latency', 'latency', 12, 'medium', true, true, null, 0.98, 1, 1.5, 100, 2.5, 10000, 'latency_ms',
    'latency of a slow run'
),
(
    'apology', 'answer', 13, 'medium', true, true, null, null, null, null, null, null, null, null,
    'the answer has an apology'
);

insert into aether.jobs (name, run_interval) values
('assess_late_scores', '5 seconds'),
('expire_degradation_tests', '1 hour'),
('prune_auth_state', '10 minutes'),
('prune_open_runs', '1 minute'),
('expire_alerts', '1 minute'),
('detect_silence', '1 minute'),
('count_stale_scores', '5 seconds'),
('evaluate_monitors', '15 seconds'),
('backfill_rollups', '1 minute'),
('prune_minute_rollups', '1 hour'),
('prune_limit_usage', '1 hour'),
('backfill_stopped_flags', '1 hour'),
('backfill_run_texts', '1 hour'),
('backfill_run_names', '1 hour'),
('link_due_decisions', '5 seconds'),
('continue_deletions', '1 minute'),
('prune_released_blocks', '10 seconds'),
('secure_new_tables', '1 minute'),
('apply_retention', '1 hour');
