"""The peak that a change would leave, worked out by rewriting recorded lifetimes."""
