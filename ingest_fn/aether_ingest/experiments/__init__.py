"""Storing the cases of datasets and experiments, and the results of experiments."""
