"""The fast path: all twins as one batched network, stepped by a recording."""
