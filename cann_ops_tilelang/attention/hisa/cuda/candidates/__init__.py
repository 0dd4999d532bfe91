"""The indexer with `candidate_topk`, for the rows that are too long to be exact.

Such a row gets a *shortlist*: the keys whose estimates pass a threshold, which are its C candidates
and some more. `select` cuts the shortlist to the candidates, and those to the picks. There are two
routes to it, which give the same bits:

    many rows share their keys   `filter` lists the keys, and `rescore` scores only those
    any other row                the query-major scorer stores every key's score and estimate,
                                 as it reads every key anyway, and `stored` lists from those
"""
