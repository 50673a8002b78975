"""Models are built from a recipe, given LoRA adapters, and written to files."""
