"""Measurements of speed, memory and success rate. Run each as `python -m benchmarks.NAME`."""
