"""What a run would need if something were changed."""
