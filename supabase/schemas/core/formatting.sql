-- Numbers as they appear in the summaries of signals, violations and alerts.

-- Separates the thousands of a number, and keeps every decimal.
create function aether.format_exact_number(x numeric) returns text
language sql immutable set search_path = '' as $$
    select reverse(regexp_replace(reverse(parts[1]), '\d{3}(?=\d)', '\&,', 'g')) || coalesce('.' || parts[2], '')
    from string_to_array(trim_scale(x)::text, '.') as parts;
$$;

-- Formats a number with three significant digits, without rounding its integer part.
create function aether.format_number(x float8) returns text
language sql immutable set search_path = '' as $$
    select aether.format_exact_number(round(x::numeric, greatest(0, 2 - floor(log(greatest(abs(x), 1e-9)))::integer)));
$$;

-- Formats dollars with every decimal, and at least two.
create function aether.format_exact_usd(amount numeric) returns text
language sql immutable set search_path = '' as $$
    select '$' || aether.format_exact_number(amount)
        || case min_scale(amount) when 0 then '.00' when 1 then '0' else '' end;
$$;

create function aether.format_usd(amount float8) returns text
language sql immutable set search_path = '' as $$
    select case
        when amount >= 0.1 then aether.format_exact_usd(round(amount::numeric, 2))
        else '$' || aether.format_number(amount)
    end;
$$;

create function aether.format_milliseconds(duration_ms float8) returns text
language sql immutable set search_path = '' as $$
    select case
        when duration_ms < 1000 then aether.format_number(duration_ms) || ' ms'
        when duration_ms < 120000 then aether.format_number(duration_ms / 1000) || ' s'
        when duration_ms < 3600000 then aether.format_number(duration_ms / 60000) || ' min'
        else aether.format_number(duration_ms / 3600000) || ' h'
    end;
$$;

-- Formats a value of a run's measure, such as latency_ms, with the unit of a duration or a cost.
create function aether.format_measure(measure text, value float8) returns text
language sql immutable set search_path = '' as $$
    select case measure
        when 'latency_ms' then aether.format_milliseconds(value)
        when 'cost_usd' then aether.format_usd(value)
        else aether.format_number(value)
    end;
$$;

-- Formats an amount in a budget's unit: steps, ms, tokens or USD.
create function aether.format_budget_amount(unit text, amount numeric) returns text
language sql immutable set search_path = '' as $$
    select case
        when unit not in ('steps', 'ms', 'tokens') then aether.format_exact_usd(amount)
        else aether.format_exact_number(amount) || ' '
            || case when amount = 1 and unit <> 'ms' then rtrim(unit, 's') else unit end
    end;
$$;
