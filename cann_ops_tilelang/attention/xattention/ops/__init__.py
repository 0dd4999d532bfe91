"""XAttention's public functions, and their registration."""
