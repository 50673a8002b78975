"""This code runs in the client actors."""
