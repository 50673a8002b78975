"""A task says what a batch is, what the loss is, and which metrics measure a model."""
