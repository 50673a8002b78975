"""What users may set, and how it is read."""
