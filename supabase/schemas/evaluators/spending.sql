-- Daily budgets for model calls. A call reserves its maximum cost first, so concurrent calls cannot exceed a budget.

-- Reserves amount_usd if it fits budget_usd. Returns the day that was charged or else null, and whether the amount
-- would not fit even if the calls in progress cost nothing.
create function aether.api_reserve_model_cost(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    retained_days constant integer := 30;
    v_workflow constant bigint := aether.find_workflow(args);
    v_account constant text := args ->> 'account';
    amount constant numeric := (args -> 'amount_usd')::numeric;
    budget constant numeric := (args -> 'budget_usd')::numeric;
    spending aether.model_spending;
begin
    if v_workflow is null then
        perform aether.raise_api_error(
            404, 'not_found', format('workflow_id: there is no workflow %s', args -> 'workflow_id')
        );
    end if;
    insert into aether.model_spending values (v_workflow, v_account, current_date) on conflict do nothing;
    if found then
        delete from aether.model_spending where workflow = v_workflow and day < current_date - retained_days;
    end if;
    select * into spending from aether.model_spending
    where workflow = v_workflow and account = v_account and day = current_date for no key update;
    if spending.spent_usd + spending.reserved_usd + amount > budget then
        return jsonb_build_object('day', null, 'is_exhausted', spending.spent_usd + amount > budget);
    end if;
    update aether.model_spending set reserved_usd = reserved_usd + amount
    where workflow = v_workflow and account = v_account and day = current_date;
    return jsonb_build_object('day', current_date, 'is_exhausted', false);
end $$;

-- Replaces a reservation with the call's cost. The reservation of a process that died stays until the day ends.
create function aether.api_settle_model_cost(args jsonb) returns jsonb
language sql set search_path = '' as $$
    update aether.model_spending set
        reserved_usd = reserved_usd - (args -> 'amount_usd')::numeric,
        spent_usd = spent_usd + (args -> 'cost_usd')::numeric
    where workflow = (select aether.find_workflow(args)) and account = args ->> 'account'
        and day = (args ->> 'day')::date;
    select '{}'::jsonb;
$$;
