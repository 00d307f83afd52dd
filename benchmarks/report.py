"""Times calls, and prints each metric with its target."""

import time
from statistics import median

missed_targets = []


def report_metric(name, value, unit="", at_least=None, at_most=None):
    target = ""
    if at_least is not None or at_most is not None:
        is_met = value >= at_least if at_most is None else value <= at_most
        bound = f"at least {at_least}" if at_most is None else f"at most {at_most}"
        target = f"{'met' if is_met else 'MISSED'}: {bound}"
        missed_targets.extend([] if is_met else [name])
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    print(f"{name:<66}{value:>10,.{digits}f} {unit:<8} {target}".rstrip(), flush=True)
    return value


def report_ratios(name, numerators, denominators, **target):
    """Report the median of the rounds' ratios, and their range."""
    ratios = sorted(a / b for a, b in zip(numerators, denominators, strict=True))
    report_metric(
        f"  {name}; the rounds gave {ratios[0]:.2f} to {ratios[-1]:.2f}", median(ratios), "times", **target
    )


def time_calls_ms(action, repetitions):
    """Return the sorted durations of `action(n)` in milliseconds, after one untimed warm-up call."""
    action(repetitions)
    timings = []
    for n in range(repetitions):
        start_time = time.perf_counter()
        action(n)
        timings.append((time.perf_counter() - start_time) * 1000)
    return sorted(timings)


def get_p95(timings):
    return timings[round(0.95 * (len(timings) - 1))]
