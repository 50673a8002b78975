"""A process of its own mirrors run folders into MLflow."""
