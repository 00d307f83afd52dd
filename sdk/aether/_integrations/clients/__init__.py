"""Integrations of model client libraries, which record model calls and check the tool calls in them."""
