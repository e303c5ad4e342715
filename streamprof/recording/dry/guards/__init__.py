"""Keeps a dry run from reading weights, and from spoiling files."""
