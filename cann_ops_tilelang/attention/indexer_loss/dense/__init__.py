"""The indexer's loss over every key of each query's window, against the teacher's attention."""
