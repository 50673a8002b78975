"""The catalogue, LoRA, and a model's state as flat vectors."""
