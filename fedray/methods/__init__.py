"""The arithmetic of federated methods, on NumPy vectors."""
