"""Options and their validation. Nothing in this package imports torch."""
