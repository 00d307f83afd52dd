-- Errors of API operations and of rejected records.

-- Aborts the operation. public.aether_call returns the HTTP status, the error code and the message.
create function aether.raise_api_error(status integer, code text, message text) returns void
language plpgsql set search_path = '' as $$
begin
    raise exception using errcode = 'AE' || status, message = message, detail = code;
end $$;

-- Describes a record of a batch that was not stored. A null code and reason mark an identical duplicate.
create function aether.build_rejection(index integer, code text, reason text) returns jsonb
language sql stable set search_path = '' as $$
    select jsonb_build_object('index', index, 'reason', reason, 'code', code);
$$;
