"""Conversion of application values to masked JSON."""
