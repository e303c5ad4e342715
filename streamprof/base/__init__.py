"""Errors, units, files and text. Nothing here knows of events."""
