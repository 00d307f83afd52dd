"""Recording of runs, steps and decisions."""
