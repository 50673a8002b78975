"""Devices, schedules and clocks. Nothing here knows of tensors."""
