"""`candidate_topk` on the Ascend 950. For the long rows of each chunk:

    sum_queries        q, weights           -> the summed queries
    estimate_keys      those, and all keys  -> each key's estimate, as a 16-bit rank
    choose_candidates  the ranks            -> the candidates' positions, slots and scales
    rescore            the slots' keys      -> their full scores

The short rows take the exact mode's scorer, and one selection then serves both.
"""
