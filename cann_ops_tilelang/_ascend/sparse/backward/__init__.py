"""The gradients of queries and of their listed keys, given those of the scores.

    S = Q K^T        dP = dO V^T        X, Y = epilogue(S, dP)
    dQ = X K         dK = X^T Q + Y^T dO

Q is a group of one query's heads, and V is K's first columns. Without values there is no dO and
no dP, and `dK = Y^T Q`. Every pipe of an AI core works on a different tile of keys:

    K        GM -MTE2-> UB -V-> UB -MTE3-> L1                     `../keys.py`
    S, dP    L1 -MTE1-> L0 -M-> L0C -FIX-> UB                     `cube.py`
    X, Y     UB -V-> UB -MTE3-> L1                                `vector.py`
    dQ       L1 -MTE1-> L0 -M-> L0C                               `cube.py`
    dK       L1 -MTE1-> L0 -M-> L0C -FIX-> UB -MTE3-> GM          `cube.py`, `vector.py`

dQ stays in L0C until its list ends. dK is added to GM with atomics, a row at a time. That traffic
bounds the time, so fewer heads than a group are simply padded with zeros.
"""
