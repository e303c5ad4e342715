"""Memory that grows step after step."""
