def toy_accumulate(x, total, count, times):
    total.data.add_(x, alpha=times)  # like a kernel, unseen by autograd
    if count is not None:
        count.data.add_(times)
