"""The Ascend 950 on a CPU: `include` stands in for CANN's headers, and `src` for the chip."""
