"""The constants of E4M3 quantisation, on which every back end must agree to the bit."""

E4M3_MAX = 448.0
MIN_ABSMAX = 1e-4

# Devices make different NaNs, so these are the only ones that a back end writes.
NAN_VALUE_BITS, NAN_SCALE_BITS = 0x7F, 0x7FFFFFFF
