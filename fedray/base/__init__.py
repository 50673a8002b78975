"""Foundations that every process uses: errors, files, randomness, settings' base classes, and vectors."""
