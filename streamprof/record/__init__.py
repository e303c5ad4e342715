"""Producers of event logs."""
