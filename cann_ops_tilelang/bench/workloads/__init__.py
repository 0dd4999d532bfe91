"""What is timed: for each op, its inputs at a shape, its call, and its FLOPs and bytes."""
