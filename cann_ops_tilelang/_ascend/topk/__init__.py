"""Exact top-k on one vector core, for any op.

`ranks` turns scores into integers, `radix_select` selects from a list that fits in UB, and
`streaming` feeds it a row of any length from GM. `multipass` selects more than that list could
hold, from ranks of 16 bits.
"""
