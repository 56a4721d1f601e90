"""The Lightning jobs, and the caches that they share."""
