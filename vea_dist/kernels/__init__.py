"""Functions of tensors, each tested against plain torch."""
