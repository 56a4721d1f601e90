"""The attacks, on tensors. No file access and no distributed code."""
