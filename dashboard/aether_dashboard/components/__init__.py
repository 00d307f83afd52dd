"""Widgets, charts and formatting that pages share."""
