"""Renderers draw finished results. They never see events."""
