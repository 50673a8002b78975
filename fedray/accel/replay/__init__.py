"""A step that keeps recurring is recorded, and then repeated without the model's Python."""
