"""Bayesian optimisation of the augmentation parameters."""
