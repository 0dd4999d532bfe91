"""What prepares attention's inputs: `compress`, the positions of tokens and entries, and RoPE."""
