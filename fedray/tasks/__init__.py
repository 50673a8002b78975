"""A task says what the loss is, and which metrics measure a model. Each has its own file."""
