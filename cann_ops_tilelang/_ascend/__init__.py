"""What the Ascend 950 kernels of several ops share. Nothing here imports an op.

An AI core is one cube core, which multiplies matrices, and two vector cores. GM is the device's
memory, UB a vector core's buffer, and L1, L0A, L0B and L0C are the cube core's. A core's pipes work
concurrently: S is the scalar unit, V the vector unit and M the cube; MTE2 copies from GM, MTE1 from
L1 to L0, MTE3 out of UB, and FIX out of L0C.
"""
