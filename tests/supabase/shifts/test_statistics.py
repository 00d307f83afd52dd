import math
import random

import numpy as np
import pytest
from scipy import stats


def to_bit_string(outcomes):
    return "".join(str(int(outcome)) for outcome in outcomes)


def call_sql_function(api, call, *arguments):
    return api.execute_sql(f"select aether.{call} as value", *arguments)[0]["value"]


def test_the_normal_tail_matches_scipy(api):
    points = [-50, -8, -3, -1, -1e-200, 0, 1e-9, 0.5, 1.96, 2.999, 3, 4.7, 10, 36.9, 1e6]
    rows = api.execute_sql(
        "select aether.compute_normal_tail(z) as p from unnest(%s::float8[]) as z", [*map(float, points)]
    )
    assert [row["p"] for row in rows] == pytest.approx(stats.norm.sf(points), rel=1e-11, abs=0)


@pytest.mark.parametrize("table", [(24, 200, 12, 20), (0, 315, 5, 5), (300, 300, 70, 80), (10, 100, 1, 10)])
def test_the_g_statistic_matches_scipy(api, table):
    k1, n1, k2, n2 = table
    test = stats.chi2_contingency([[k1, n1 - k1], [k2, n2 - k2]], correction=False, lambda_="log-likelihood")
    assert call_sql_function(api, "compute_g_statistic(%s, %s, %s, %s)", *table) == pytest.approx(
        test.statistic, abs=1e-9
    )


@pytest.mark.parametrize("table", [(0, 50, 0, 5), (50, 50, 5, 5), (0, 0, 3, 5), (0, 0, 0, 0)])
def test_the_g_statistic_is_zero_for_a_constant_outcome_or_an_empty_sample(api, table):
    assert call_sql_function(api, "compute_g_statistic(%s, %s, %s, %s)", *table) == 0


def test_dispersion_is_pearsons_statistic_when_the_rate_varies(api):
    outcomes = np.random.default_rng(0).random((8, 30)) < np.linspace(0.1, 0.9, 8)[:, None]
    counts = outcomes.sum(axis=1)
    expected = stats.chi2_contingency([counts, 30 - counts]).statistic / 7
    actual = call_sql_function(
        api, "compute_dispersion(%s::varbit, %s::varbit)", to_bit_string(outcomes.flat), "1" * 240
    )
    assert actual == pytest.approx(expected)


def test_burstiness_is_derived_from_the_lag_1_autocorrelation(api):
    outcomes = np.repeat(np.random.default_rng(0).random(60) < 0.5, 5)
    r = stats.pearsonr(outcomes[1:], outcomes[:-1]).statistic
    assert call_sql_function(api, "compute_burstiness(%s::varbit)", to_bit_string(outcomes)) == pytest.approx(
        (1 + r) / (1 - r), rel=0.05
    )


@pytest.mark.parametrize("rate", [0, 0.3, 1])
def test_independent_outcomes_are_neither_bursty_nor_dispersed(api, rate):
    outcomes = to_bit_string(np.random.default_rng(0).random(300) < rate)
    assert call_sql_function(api, "compute_burstiness(%s::varbit)", outcomes) == 1
    assert call_sql_function(api, "compute_dispersion(%s::varbit, %s::varbit)", outcomes, "1" * 300) == 1


def test_the_pearson_prefilter_keeps_every_feature_that_the_g_test_finds(api):
    rng, total, sizes = random.Random(0), 200, (5, 20, 100)
    features = {}
    for n in range(400):
        onset, before, after = total - rng.choice(sizes), rng.random() ** 3, 1 - rng.random() ** 3
        features[f"tool\t\t{n}"] = [rng.random() < (before if run < onset else after) for run in range(total)]

    def is_shifted(outcomes, size):
        k0, k1 = sum(outcomes[:-size]), sum(outcomes[-size:])
        rate_difference = abs(k1 / size - k0 / (total - size))
        if rate_difference * size < 4 - 1e-9 or rate_difference < 0.05 or not 4 <= k0 + k1 <= total - 4:
            return False
        table = [[k0, total - size - k0], [k1, size - k1]]
        return stats.chi2_contingency(table, correction=False, lambda_="log-likelihood").statistic >= 22

    actual = api.execute_sql(
        "select feature, window_size from aether.find_shifted_features("
        "(%s::bigint[], %s::text[], %s::integer[], %s::varbit[])::aether.feature_history, %s::integer[], 22)",
        *(
            list(range(total)),
            list(features),
            [0] * len(features),
            [*map(to_bit_string, features.values())],
            list(sizes),
        ),
    )
    expected = {
        (name, size) for name, outcomes in features.items() for size in sizes if is_shifted(outcomes, size)
    }
    assert len(expected) > 100
    assert {(row["feature"], row["window_size"]) for row in actual} == expected


@pytest.mark.parametrize(
    ("x", "text"), [(0, "0"), (0.06321, "0.0632"), (44.5, "44.5"), (1e4 * math.pi, "31,416")]
)
def test_numbers_are_formatted_to_three_significant_digits(api, x, text):
    assert call_sql_function(api, "format_number(%s)", x) == text
