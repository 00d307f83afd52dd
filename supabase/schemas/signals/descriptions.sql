-- Formatting facts as text, and the size of the baseline window.

-- Prefixes `name` with `noun` unless it already starts with it: ('run', '7') is "run 7", and ('run', 'run-7') is
-- "run-7".
create function aether.prefix_with_noun(noun text, name text) returns text
language plpgsql immutable set search_path = '' as $$
begin
    return case when starts_with(lower(name), lower(noun)) then name else trim(noun || ' ' || name) end;
end $$;

-- Formats a fact as a sentence without the final period: "Tool refund was called".
create function aether.describe_fact(p_dimension text, subject text, value text) returns text
language plpgsql stable set search_path = '' as $$
#variable_conflict use_column
begin
    return (
        select case
            when value = '' and dimension in ('input_shape', 'output_shape')
                then 'The run had no ' || replace(dimension, '_shape', '')
            else replace(format(template, subject, value, aether.prefix_with_noun(subject, value)), '  ', ' ')
        end
        from aether.dimensions where dimension = p_dimension
    );
end $$;

-- The maximum number of earlier runs that a run is compared with.
create function aether.get_baseline_window_size() returns integer
language sql immutable set search_path = '' as $$
    select 500;
$$;
