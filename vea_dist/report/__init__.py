"""Evaluation results as tables, figures and an HTML page."""
