"""This code runs in the user's own process, and drives one run from its settings to its result."""
