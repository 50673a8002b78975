"""Sources, partitions and metrics."""
