"""Converts OpenTelemetry spans to steps, for the OTLP adapter and for the SDK's span processor."""
