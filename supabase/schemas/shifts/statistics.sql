-- Distribution functions and test statistics.

-- Returns P(Z > z) for a standard normal Z. Uses a power series for |z| < 3, and otherwise Laplace's continued
-- fraction.
create function aether.compute_normal_tail(z float8) returns float8
language plpgsql immutable strict parallel safe set search_path = '' as $$
declare
    x constant float8 := abs(z);
    density float8;
    term float8 := x;
    total float8 := x;
    tail float8;
begin
    -- Postgres raises an error on floating-point underflow.
    if x > 37 then
        return (z < 0)::integer;
    elsif x < 1e-16 then
        return 0.5;
    end if;
    density := exp(-x * x / 2) / sqrt(2 * pi());
    if x < 3 then
        for i in 1..60 loop
            term := term * x * x / (2 * i + 1);
            total := total + term;
            exit when term < total * 1e-17;
        end loop;
        tail := 0.5 - density * total;
    else
        for i in reverse 60..1 loop
            total := x + i / total;
        end loop;
        tail := density / total;
    end if;
    return case when z < 0 then 1 - tail else tail end;
end $$;

-- Returns the G statistic (twice the log-likelihood ratio) for the rates k1 / n1 and k2 / n2. If the true rates are
-- equal, it is approximately chi-squared with one degree of freedom.
create function aether.compute_g_statistic(k1 float8, n1 float8, k2 float8, n2 float8) returns float8
language plpgsql immutable strict parallel safe set search_path = '' as $$
declare
    p constant float8 := (k1 + k2) / greatest(n1 + n2, 1);
begin
    return greatest(0, 2 * (
        case when k1 > 0 then k1 * ln(k1 / (n1 * p)) else 0 end
        + case when k2 > 0 then k2 * ln(k2 / (n2 * p)) else 0 end
        + case when k1 < n1 and p < 1 then (n1 - k1) * ln((n1 - k1) / (n1 * (1 - p))) else 0 end
        + case when k2 < n2 and p < 1 then (n2 - k2) * ln((n2 - k2) / (n2 * (1 - p))) else 0 end
    ));
end $$;

-- Returns the variance inflation factor (1 + r) / (1 - r), where r is the lag-1 autocorrelation of `outcomes`: the
-- number of outcomes equivalent to one independent outcome. Returns 1 unless r is significant at the 0.001 level.
create function aether.compute_burstiness(outcomes varbit) returns float8
language plpgsql immutable strict parallel safe set search_path = '' as $$
declare
    critical_z constant float8 := 3.09; -- one-sided, p = 0.001
    n constant integer := length(outcomes);
    k constant float8 := bit_count(outcomes);
    r float8;
begin
    if k = 0 or k = n then
        return 1;
    end if;
    r := 1 - bit_count(substring(outcomes from 2) # substring(outcomes for n - 1)) / (2 * k * (n - k) / n);
    return case when r * sqrt(n) > critical_z then (1 + r) / (1 - r) else 1 end;
end $$;

-- Returns the over-dispersion of a rate across eight consecutive segments of `outcomes`: Pearson's chi-squared per
-- degree of freedom. Returns 1 unless it is significant at the 0.001 level.
create function aether.compute_dispersion(outcomes varbit, observed_bits varbit) returns float8
language plpgsql immutable strict parallel safe set search_path = '' as $$
declare
    critical_chi_squared constant float8 := 24.32; -- 7 degrees of freedom, p = 0.001
    bit_length constant integer := length(outcomes);
    p constant float8 := bit_count(outcomes)::float8 / greatest(bit_count(observed_bits), 1);
    chi_squared float8;
begin
    select sum((k - n * p) ^ 2 / (n * p * (1 - p))) into chi_squared
    from (
        select
            bit_count(
                substring(outcomes from i * bit_length / 8 + 1 for (i + 1) * bit_length / 8 - i * bit_length / 8)
            ) as k,
            bit_count(
                substring(observed_bits from i * bit_length / 8 + 1 for (i + 1) * bit_length / 8 - i * bit_length / 8)
            ) as n
        from generate_series(0, 7) as i
    ) as segments
    where n > 0 and p > 0 and p < 1;
    return case when chi_squared > critical_chi_squared then chi_squared / 7 else 1 end;
end $$;
