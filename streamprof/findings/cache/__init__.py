"""Memory that the allocator reserved, and no tensor could use."""
