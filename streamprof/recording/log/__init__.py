"""Writes event logs. Nothing here imports torch."""
