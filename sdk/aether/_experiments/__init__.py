"""Experiments, which run the user's task on each case of a dataset."""
