"""The indexer with `candidate_topk`, for the *long* rows, which see too many keys to be exact.

    sum_queries --> filter, where thousands of rows share their keys --> rescore
                `-> stored_rows, for all other long rows ------------'

Both routes give a row a *shortlist*: the keys whose estimates pass a sampled threshold, which are
its C candidates and about a fifth more. `rescore` scores those, and cuts them exactly. So neither
the route nor the threshold can change a result.

A decoding step reads every key from memory anyway, so it takes a third route. `estimator` has the
exact mode's scorer store the estimates too, and `decode` looks up the scores of the shortlist.
"""
