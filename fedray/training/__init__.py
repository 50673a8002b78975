"""Everything that passes images through a model."""
