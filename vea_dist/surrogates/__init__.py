"""Everything that rewrites a model. Nothing here is applied to a target."""
