"""Folder, and the one driver that takes them through a collector."""
