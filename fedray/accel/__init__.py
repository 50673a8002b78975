"""The accelerator trains several clients at once. It adds only speed, and only the worker imports it."""
