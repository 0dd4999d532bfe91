"""Exact top-k of a row of scores, as macros that any op's kernel can call.

`radix` has one thread's steps of a radix select, and `radix_select` runs them on scores that a CTA
holds in registers. `streaming` takes a row of any length, and is built from the other files.
"""
