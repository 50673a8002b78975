"""A run folder holds a run's results, its checkpoints and its clients' states."""
