"""Devices, precision, cores and memory."""
