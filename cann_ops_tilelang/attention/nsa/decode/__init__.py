"""The layer's calls with a cache: they append tokens to it, attend, and then commit the tokens."""
