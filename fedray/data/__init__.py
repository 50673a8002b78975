"""Examples and their splits, partitions among clients, and the store that workers read them from."""
