"""The API's routes. Each module has a `router`."""
