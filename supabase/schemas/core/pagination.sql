-- Cursor pagination for list operations.

-- Whether an operation's arguments are a JSON object with a non-empty cursor.
create function aether.has_cursor(args text) returns boolean
language plpgsql immutable set search_path = '' as $$
begin
    return coalesce(args::json ->> 'cursor', '') <> '';
exception when data_exception or program_limit_exceeded then
    return false;
end $$;

-- Builds a page from up to limit + 1 items. The extra item only indicates that a next page exists.
create function aether.build_page(items jsonb[], args jsonb, cursor_key text default 'id') returns jsonb
language sql immutable set search_path = '' as $$
    select jsonb_build_object(
        'items', coalesce(items[:page_size], '{}'),
        'next', case when cardinality(items) > page_size then items[page_size] ->> cursor_key end
    )
    from cast(args ->> 'limit' as integer) as page_size;
$$;

-- The cursor of a ranking is the number of items before its page.
create function aether.get_page_offset(args jsonb) returns integer
language sql immutable set search_path = '' as $$
    select coalesce((args ->> 'cursor')::integer, 0);
$$;

-- Builds a page of a ranking that has `total` items.
create function aether.build_ranking_page(items jsonb[], args jsonb, total bigint) returns jsonb
language sql immutable set search_path = '' as $$
    select jsonb_build_object('items', items, 'total', total, 'next', case when page_end < total then page_end::text end)
    from cast(aether.get_page_offset(args)::bigint + cardinality(items) as bigint) as page_end;
$$;
