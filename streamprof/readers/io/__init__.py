"""Bytes, JSON and sorting, for readers of any format."""
