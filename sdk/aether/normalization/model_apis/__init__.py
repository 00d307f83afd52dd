"""Reads the JSON requests, responses and stream events of model APIs. One module per API."""
