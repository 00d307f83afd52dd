"""Records OpenTelemetry spans as steps, and loads the instrumentors of libraries that have no integration."""
