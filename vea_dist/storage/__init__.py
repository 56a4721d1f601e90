"""File systems, and the formats of stored files."""
