-- Waivers: temporary exemptions from one rule of the stored policy.

-- Whether a waiver for `rule_name` covers a rule. A rule's name gains or loses its digest when another rule with that
-- name is added or removed, and the waiver stays with the rule. Without `rule_digest`, a shared name covers each rule.
create function aether.is_rule_covered(rule_row aether.rule, rule_name text, rule_digest text) returns boolean
language plpgsql immutable set search_path = '' as $$
declare
    digest text;
begin
    if rule_name = rule_row.id or not (starts_with(rule_name, rule_row.id) or starts_with(rule_row.id, rule_name)) then
        return rule_name = rule_row.id;
    end if;
    digest := aether.compute_rule_digest(rule_row.spec);
    return rule_name = rule_row.id || '.' || digest
        or rule_row.id = rule_name || '.' || digest and coalesce(rule_digest, digest) = digest;
end $$;

-- Returns the active waiver for a rule, or null. Rules of an inline policy cannot be waived.
create function aether.find_active_waiver(p_workflow bigint, compiled_policy aether.policy, rule_row aether.rule)
returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return (
        select jsonb_build_object('id', id, 'reason', reason, 'expires_at', expires_at) from aether.waivers
        where compiled_policy.source = 'stored' and workflow = p_workflow and expires_at > now()
            and aether.is_rule_covered(rule_row, rule, rule_digest)
        order by expires_at desc, id desc limit 1
    );
end $$;

-- Serialises a waiver for API responses.
create function aether.serialize_waiver(waiver aether.waivers) returns jsonb
language sql stable set search_path = '' as $$
    select (to_jsonb(waiver) - 'workflow' - 'rule_digest') || jsonb_build_object('active', waiver.expires_at > now());
$$;

-- Creates a waiver for a rule of the current policy.
create function aether.api_create_waiver(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    rules constant aether.rule[] := aether.compile_policy(aether.api_policy(args));
    waiver aether.waivers;
begin
    if not exists (select from unnest(rules) as rule_row where aether.is_rule_covered(rule_row, args ->> 'rule', null))
    then
        perform aether.raise_api_error(
            422, 'invalid_request',
            'rule: the policy has no such rule; it has '
            || array_to_string(array(select id from unnest(rules[:30])), ', ')
        );
    elsif (args ->> 'expires_at')::timestamptz <= now() then
        perform aether.raise_api_error(422, 'invalid_request', 'expires_at: must be in the future');
    end if;
    insert into aether.waivers (workflow, rule, reason, expires_at, created_by, rule_digest)
    values (
        v_workflow, args ->> 'rule', args ->> 'reason', (args ->> 'expires_at')::timestamptz, args ->> 'actor',
        (select aether.compute_rule_digest(spec) from unnest(rules) where id = args ->> 'rule' limit 1)
    )
    returning * into waiver;
    perform aether.write_audit_log(args, 'waiver.create', aether.serialize_waiver(waiver));
    return aether.serialize_waiver(waiver);
end $$;

-- Expires a waiver immediately. Its row is kept. The result says which of its rules apply again, and which other
-- waivers still cover one.
create function aether.api_revoke_waiver(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    waiver aether.waivers;
    covered_rules aether.rule[];
begin
    update aether.waivers set expires_at = now(), revoked_by = args ->> 'actor'
    where workflow = aether.find_workflow(args) and id = (args ->> 'id')::bigint and expires_at > now()
    returning * into waiver;
    if not found then
        perform aether.raise_api_error(404, 'not_found', 'waiver_id: no active waiver has this id');
    end if;
    perform aether.write_audit_log(args, 'waiver.revoke', aether.serialize_waiver(waiver));
    covered_rules := array(
        select rule_row
        from unnest(aether.compile_policy((aether.get_current_policy(waiver.workflow)).document)) as rule_row
        where aether.is_rule_covered(rule_row, waiver.rule, waiver.rule_digest)
    );
    return aether.serialize_waiver(waiver) || (
        with remaining as materialized (
            select other as other_waiver, rule_row.id as rule_id
            from aether.waivers as other, unnest(covered_rules) as rule_row
            -- The transaction of a concurrent revocation may have a later now().
            where other.workflow = waiver.workflow and other.expires_at > now() and other.revoked_by is null
                and aether.is_rule_covered(rule_row, other.rule, other.rule_digest)
        )
        select jsonb_build_object(
            'restored_rules', array(select id from unnest(covered_rules) except select rule_id from remaining),
            'remaining_waivers', array(
                select aether.serialize_waiver(other_waiver) from remaining
                group by other_waiver order by (other_waiver).expires_at desc
            )
        )
    );
end $$;

-- Lists a workflow's waivers, newest first.
create function aether.api_waivers(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.build_page(array(
        select aether.serialize_waiver(waiver) from aether.waivers as waiver
        where workflow = aether.find_workflow(args) and (id >= (args ->> 'cursor')::bigint) is not true
        order by id desc limit (args ->> 'limit')::integer + 1
    ), args);
$$;
