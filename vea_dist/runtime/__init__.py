"""Precision, backends, batch sizes and memory."""
