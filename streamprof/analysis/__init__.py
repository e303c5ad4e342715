"""Findings, comparisons and models, built on the live state and on snapshots."""
