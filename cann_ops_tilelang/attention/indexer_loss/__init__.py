"""The loss that trains DSA's indexer: the KL divergence from the attention to the indexer's scores.

For one query, over a set S of keys, with `p` the attention's distribution over them:

    I[s] = sum_h weights[h] * relu(q[h] . k[s])
    KL   = sum_S p[s] * (log p[s] - log softmax_S(I)[s])

S is the query's picks in `sparse/`, and every key of its window in `dense/`. The loss is a scalar,
so the forward pass makes the gradients too, and the backward pass only scales them. With
``G = row_weight * (softmax_S(I) - p)`` and ``A[h, s] = G[s] * [q[h] . k[s] > 0]``:

    U[h] = sum_s A[h, s] * k[s]         grad_q[h]       = weights[h] * U[h]
                                        grad_weights[h] = q[h] . U[h]
    grad_k[s] += sum_h weights[h] * A[h, s] * q[h]
"""
