"""`tail`: following logs while they are written."""
