"""Tensors that are live at the peak, but past their last use."""
