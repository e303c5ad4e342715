"""Watches PyTorch. Imported only once a recording starts."""
