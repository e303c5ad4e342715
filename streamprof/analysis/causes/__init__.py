"""The causes that `diagnose` can name, one to a module."""
