"""An op that mutates, laid out like those of the package."""
