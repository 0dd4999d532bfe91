"""The benchmark driver: cases, timing and reports. It checks no results; the tests do that."""
