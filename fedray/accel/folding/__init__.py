"""Folding runs one unchanged module for several clients, whose tensors lie side by side."""
