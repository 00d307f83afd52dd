"""The HTTP layer: authentication, request parsing and routes."""
