"""Handlers keep state from events. Each answers one question."""
