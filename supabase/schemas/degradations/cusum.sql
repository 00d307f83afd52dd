-- A self-starting Bernoulli CUSUM. It sums the log-likelihood ratio of a degraded hit rate against an acceptable one,
-- and restarts at zero. While the true rate is acceptable, false detections are at least e ^ threshold observations
-- apart on average (Lorden's bound). Every function here is pure, so batching cannot change a result.

create function aether.create_excursion() returns aether.excursion
language sql immutable set search_path = '' as $$
    select row(0, 0, 0, 0, null, '{}', '{}', '{}')::aether.excursion;
$$;

create function aether.create_daily_profile() returns aether.daily_profile
language sql immutable set search_path = '' as $$
    select row(0, zeros, zeros, zeros, zeros, 0)::aether.daily_profile from array_fill(0, array[8]) as zeros;
$$;

create function aether.create_cusum_state() returns aether.cusum_state
language sql immutable set search_path = '' as $$
    select row(
        0, false, false, 0, 0, 0, aether.create_excursion(), null, aether.create_daily_profile(), '{}', null, 0, null, 0
    )::aether.cusum_state;
$$;

-- Discards the current excursion, so that its observations never become part of the reference.
create function aether.discard_excursion(state aether.cusum_state) returns aether.cusum_state
language plpgsql immutable set search_path = '' as $$
begin
    state.samples := state.samples[:cardinality(state.samples) - (state.excursion).sample_count];
    state.excursion := aether.create_excursion();
    state.statistic := 0;
    state.is_degraded := false;
    state.was_hit := false;
    return state;
end $$;

create function aether.start_profile_day(profile aether.daily_profile, new_day integer) returns aether.daily_profile
language sql immutable set search_path = '' as $$
    select row(
        new_day, array_agg(0), array_agg(0),
        array_agg(case when slot_count > 0 then rate else last_rate end order by slot),
        array_agg(case when slot_count > 0 then least(rate, last_rate) else recurring_rate end order by slot),
        sum(slot_count)
    )::aether.daily_profile
    from unnest(profile.counts, profile.hit_counts, profile.last_rates, profile.recurring_rates)
        with ordinality as slots (slot_count, hit_count, last_rate, recurring_rate, slot),
        lateral (select hit_count::real / (slot_count + 3)) as shrunk (rate);
$$;

-- The value above which an observation is a hit, and the share of `samples` above it. If the quantile is a score's
-- worst value, as for a boolean that is often false, the cutoff is the next better value.
create function aether.compute_cutoff(
    test_kind aether.degradation_kinds, samples real[], out cutoff real, out cutoff_rate float8
)
language plpgsql immutable set search_path = '' as $$
declare
    sorted constant real[] := array(select sample from unnest(samples) as sample order by sample);
    sample_count constant integer := cardinality(sorted);
    median constant real := sorted[(sample_count + 1) / 2];
begin
    cutoff := sorted[ceil(test_kind.quantile * sample_count)];
    if test_kind.min_median_ratio is not null then
        cutoff := greatest(
            test_kind.quantile_ratio * cutoff, test_kind.min_median_ratio * median, median + test_kind.min_median_excess
        );
    elsif cutoff = sorted[sample_count] then
        cutoff := sorted[greatest(array_position(sorted, cutoff) - 1, 1)];
    end if;
    cutoff_rate := 1 - width_bucket(cutoff, sorted)::float8 / sample_count;
end $$;

-- The medians of a measure before an excursion and in it. For latency the second is that of the slow runs.
create function aether.compute_typical_values(
    test_kind aether.degradation_kinds, state aether.cusum_state, excursion aether.excursion,
    out before_value float8, out after_value float8
)
language sql immutable set search_path = '' as $$
    select (
        select percentile_cont(0.5) within group (order by sample)
        from unnest(state.samples[:cardinality(state.samples) - excursion.sample_count]) as sample
    ), (
        select percentile_cont(0.5) within group (order by sample) from unnest(excursion.latest_values) as sample
        where test_kind.family <> 'latency' or sample > state.cutoff
    )
    where test_kind.measure is not null;
$$;

create type aether.cusum_result as (state aether.cusum_state, event text, last_observation aether.observation);

-- Processes `observations` in order, up to the first that causes an event: 'degraded', 'recovered', or 'revised' when
-- a degradation has lasted long enough for a more precise report.
create function aether.advance_cusum(
    test_kind aether.degradation_kinds, is_initial boolean, observations aether.observation[], state aether.cusum_state
) returns aether.cusum_result
language plpgsql immutable set search_path = '' as $$
declare
    warm_up_count constant integer := 20;
    initial_run_count constant integer := 50; -- after which a steady rate is the workflow's normal one
    min_acceptable_rate constant float8 := 0.01;
    max_acceptable_rate constant float8 := 0.9; -- at this rate hits are normal, and nothing is tested
    tolerated_odds_ratio constant float8 := 1.25; -- between the acceptable rate and the reference rate
    degraded_odds_ratio constant float8 := 6; -- between the degraded rate and the acceptable rate
    min_degraded_rate constant float8 := 0.15;
    min_threshold constant float8 := 8.5;
    days_per_month constant float8 := 30;
    max_autocorrelation constant float8 := 0.7;
    min_hit_count constant integer := 4;
    max_evidence_per_recovery constant float8 := 1; -- so that a few good observations resolve nothing
    repeated_session_weight constant float8 := 0.3;
    max_immaterial_count constant integer := 40; -- after which an immaterial change joins the reference
    revision_counts constant integer[] := array[20, 40, 80];
    max_latest_entries constant integer := 50;
    max_samples constant integer := 300;
    sampling_interval constant interval := interval '10 minutes'; -- once max_samples is reached
    min_count_for_decay constant integer := 1000;
    daily_decay constant float8 := 0.85;
    excursion aether.excursion := state.excursion;
    profile aether.daily_profile := state.profile;
    empty_excursion constant aether.excursion := row(0, 0, 0, 0, null, '{}', '{}', '{}')::aether.excursion;
    is_measure constant boolean := test_kind.quantile is not null;
    observed aether.observation;
    event text;
    epoch_hours integer;
    slot integer;
    is_hit boolean;
    initial_rate float8;
    acceptable_rate float8;
    degraded_rate float8;
    evidence float8;
    threshold float8;
    autocorrelation float8;
begin
    foreach observed in array observations loop
        epoch_hours := floor(date_part('epoch', observed.started_at) / 3600);
        if epoch_hours / 24 > profile.day then
            profile := aether.start_profile_day(profile, epoch_hours / 24);
            if state.reference_count > min_count_for_decay and not state.is_degraded then
                state.reference_count := state.reference_count * daily_decay;
                -- Rounded, because repeated multiplication would end in an underflow error.
                state.reference_hits := round((state.reference_hits * daily_decay)::numeric, 6);
                state.reference_repeats := round((state.reference_repeats * daily_decay)::numeric, 6);
            end if;
        end if;
        is_hit := coalesce(observed.value > case when is_measure then state.cutoff else 0 end, false);
        slot := abs(epoch_hours) % 24 / 3 + 1;
        profile.counts[slot] := profile.counts[slot] + 1;
        if is_hit then
            profile.hit_counts[slot] := profile.hit_counts[slot] + 1;
        end if;
        if is_measure and not state.is_degraded and (
            cardinality(state.samples) < max_samples or observed.started_at >= state.sampled_at + sampling_interval
        ) then
            state.samples := state.samples || observed.value;
            state.sampled_at := observed.started_at;
            state.new_sample_count := state.new_sample_count + 1;
            excursion.sample_count := excursion.sample_count + 1;
        end if;

        if is_hit or excursion.observation_count > 0 then
            initial_rate := case
                when is_initial and state.reference_count < warm_up_count
                    and (state.is_degraded or observed.position <= initial_run_count) then test_kind.max_initial_rate
            end;
            -- One standard error above the reference rate, which covers the uncertainty of a young reference.
            acceptable_rate := least(1, greatest(
                (state.reference_hits + 1 + sqrt(state.reference_hits + 1)) / (state.reference_count + 2),
                state.cutoff_rate,
                case when test_kind.is_seasonal and not state.is_degraded then profile.recurring_rates[slot] end
            ));
            acceptable_rate := least(
                greatest(
                    tolerated_odds_ratio * acceptable_rate / (1 + (tolerated_odds_ratio - 1) * acceptable_rate),
                    min_acceptable_rate
                ),
                max_acceptable_rate, initial_rate
            );
            degraded_rate := greatest(
                degraded_odds_ratio * acceptable_rate / (1 + (degraded_odds_ratio - 1) * acceptable_rate),
                min_degraded_rate,
                -- A severe degradation recovers sooner, because fewer good observations contradict it.
                case when state.is_degraded then 0.8 * excursion.hit_count / (excursion.observation_count + 5) end
            );
            evidence := case
                when is_hit then ln(degraded_rate / acceptable_rate)
                else ln((1 - degraded_rate) / (1 - acceptable_rate))
            end;
            if state.is_degraded then
                evidence := least(-evidence, max_evidence_per_recovery);
            elsif acceptable_rate = max_acceptable_rate
                or state.reference_count < warm_up_count and initial_rate is null then
                evidence := -state.statistic;
            elsif observed.session_hash = any(excursion.hit_sessions) then
                evidence := evidence * repeated_session_weight; -- the turns of a session are not independent
            end if;
            state.statistic := greatest(0, state.statistic + evidence);

            -- The observations of a recovery do not dilute the degradation's rate.
            if is_hit or not state.is_degraded or state.statistic < min_threshold / 2 then
                excursion.observation_count := excursion.observation_count + 1;
                if is_measure then
                    excursion.latest_values := observed.value || excursion.latest_values[:max_latest_entries - 1];
                end if;
                if state.is_degraded and excursion.observation_count = any(revision_counts) then
                    event := 'revised';
                end if;
            end if;
            if is_hit then
                excursion.hit_count := excursion.hit_count + 1;
                excursion.repeat_count := excursion.repeat_count + state.was_hit::integer;
                excursion.onset_position := least(excursion.onset_position, observed.position);
                excursion.hit_positions := observed.position || excursion.hit_positions[:max_latest_entries - 1];
                excursion.hit_sessions := observed.session_hash || excursion.hit_sessions[:max_latest_entries - 1];
            end if;
        elsif is_measure then
            excursion.observation_count := 1;
        else -- the most frequent case, in which the statistic stays zero
            state.reference_count := state.reference_count + 1;
            state.was_hit := false;
            continue;
        end if;
        state.was_hit := is_hit;

        if state.statistic >= min_threshold then
            -- The logarithm of a month's observations, so that false detections scale with time and not with volume.
            threshold := greatest(min_threshold, ln(days_per_month * greatest(
                profile.last_day_count, (select sum(slot_count) from unnest(profile.counts) as slot_count)
            )));
            -- Hits that come in bursts carry less information, by the variance inflation factor (1 + r) / (1 - r).
            autocorrelation := least(max_autocorrelation, greatest(
                0, (state.reference_repeats - state.reference_hits ^ 2 / (state.reference_count + 1))
                / (state.reference_hits + 10)
            ));
            if state.statistic >= threshold * (1 + autocorrelation) / (1 - autocorrelation) then
                if state.is_degraded then
                    event := 'recovered';
                    -- A degradation of several days is no daily cycle, and must not mask a relapse.
                    if profile.day > state.degraded_day + 1 then
                        profile := aether.create_daily_profile();
                    end if;
                elsif (
                    select after_value < test_kind.material_ratio * before_value
                        and (after_value < before_value + test_kind.material_excess) is not false
                    from aether.compute_typical_values(test_kind, state, excursion)
                ) then
                    state.statistic := case
                        when excursion.observation_count < max_immaterial_count then state.statistic else 0
                    end;
                elsif excursion.hit_count >= min_hit_count then
                    event := 'degraded';
                    state.is_degraded := true;
                    state.degraded_day := profile.day;
                    state.statistic := 0;
                end if;
            end if;
        end if;
        if state.statistic = 0 and not state.is_degraded then
            state.reference_count := state.reference_count + excursion.observation_count;
            state.reference_hits := state.reference_hits + excursion.hit_count;
            state.reference_repeats := state.reference_repeats + excursion.repeat_count;
            excursion := empty_excursion;
            if state.new_sample_count >= warm_up_count then
                state.samples := state.samples[cardinality(state.samples) - max_samples + 1:];
                state.new_sample_count := 0;
                select cutoff, cutoff_rate into state.cutoff, state.cutoff_rate
                from aether.compute_cutoff(test_kind, state.samples);
            end if;
        end if;
        exit when event is not null;
    end loop;
    state.excursion := excursion;
    state.profile := profile;
    if event = 'recovered' then
        state := aether.discard_excursion(state);
    end if;
    return row(state, event, observed)::aether.cusum_result;
end $$;
