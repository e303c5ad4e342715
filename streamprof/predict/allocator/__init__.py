"""A model of PyTorch's CUDA caching allocator, to predict reserved memory with no GPU."""
