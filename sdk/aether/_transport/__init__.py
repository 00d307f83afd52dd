"""Durable delivery of records to a deployment."""
