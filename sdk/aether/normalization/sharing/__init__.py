"""The shared form of a run: a table of the values that its payloads repeat, and references to them."""
