-- The time range of a request.

-- The range from args.since, inclusive, to args.until, exclusive. A null bound is open, and a reversed range is empty.
create function aether.get_time_range(args jsonb) returns tstzrange
language sql stable set search_path = '' as $$
    select case when since > until then 'empty' else tstzrange(since, until) end
    from cast(args ->> 'since' as timestamptz) as since, cast(args ->> 'until' as timestamptz) as until;
$$;
