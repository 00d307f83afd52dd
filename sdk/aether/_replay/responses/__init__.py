"""Builds the HTTP response of a model API from a recorded step. Each API has a module."""
