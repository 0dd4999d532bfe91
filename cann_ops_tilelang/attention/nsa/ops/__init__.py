"""NSA's functions, and their registration."""
