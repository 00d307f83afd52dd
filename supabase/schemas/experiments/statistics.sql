-- Student's t distribution.

-- P(T > t) for Student's t and t >= 0, by Hill's transformation to a normal deviate.
create function aether.compute_student_tail(t float8, degrees_of_freedom float8) returns float8
language sql immutable strict set search_path = '' as $$
    select aether.compute_normal_tail(w + (w ^ 3 + 3 * w) / (48 * (degrees_of_freedom - 0.5) ^ 2))
    from sqrt((degrees_of_freedom - 0.5) * ln(1 + t * t / degrees_of_freedom)) as w;
$$;

-- The t for which P(T > t) = tail_probability, by bisection.
create function aether.compute_student_quantile(tail_probability float8, degrees_of_freedom float8) returns float8
language plpgsql immutable strict set search_path = '' as $$
declare
    t float8 := 32;
begin
    for i in 1..18 loop
        t := t + sign(aether.compute_student_tail(t, degrees_of_freedom) - tail_probability) * 32 / 2 ^ i;
    end loop;
    return t;
end $$;
