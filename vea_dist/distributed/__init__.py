"""Processes, ranks and Trainer construction."""
