"""The run folder, checkpoints, MLflow and progress."""
