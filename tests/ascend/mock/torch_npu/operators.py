"""torch_npu's peers on a 950. Attention takes packed queries, on paged keys or one sequence's."""

import torch

BF16, FP8, INT32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32


def _take(tensor, dtype, *shape):
    assert (tensor.device.type, tensor.dtype, tensor.shape) == ("npu", dtype, shape)
    assert tensor.is_contiguous()
    return tensor.cpu() if dtype == INT32 else tensor.cpu().float()


def _rows(block_table, query_ends, key_lengths, page, sparse_mode):
    """The slots that each query may see. Mode 3 is causal, with the queries as the last tokens."""
    requests, start = len(block_table), 0
    tables = _take(block_table, INT32, requests, block_table.shape[1])
    ends, lengths = (_take(each, INT32, requests).tolist() for each in (query_ends, key_lengths))
    for table, end, length in zip(tables, ends, lengths, strict=True):
        slots = (table[:, None] * page + torch.arange(page)).flatten()
        assert length <= len(slots)
        for later in reversed(range(end - start)):
            yield slots[: length - {0: 0, 3: later}[sparse_mode]]
        start = end


def npu_quant_lightning_indexer(
    query,
    key,
    weights,
    query_dequant_scale,
    key_dequant_scale,
    query_quant_mode,
    key_quant_mode,
    *,
    actual_seq_lengths_query=None,
    actual_seq_lengths_key=None,
    block_table=None,
    layout_query="BSND",
    layout_key="BSND",
    sparse_count=2048,
    sparse_mode=3,
):
    (tokens, heads, _), (pages, page, *_) = query.shape, key.shape
    assert (query_quant_mode, key_quant_mode, layout_query, layout_key) == (0, 0, "TND", "PA_BSND")
    assert heads in (8, 16, 24, 32, 64)
    assert 1 <= sparse_count <= 2048
    q = _take(query, FP8, tokens, heads, 128)
    q *= _take(query_dequant_scale, torch.float32, tokens, heads)[..., None]
    k = _take(key, FP8, pages, page, 1, 128)
    k = (k * _take(key_dequant_scale, torch.float32, pages, page, 1)[..., None]).view(-1, 128)
    rows = _rows(block_table, actual_seq_lengths_query, actual_seq_lengths_key, page, sparse_mode)
    out = torch.full((tokens, 1, sparse_count), -1, dtype=INT32)
    for row, (w, slots) in enumerate(zip(_take(weights, BF16, tokens, heads), rows, strict=True)):
        best = (w @ (q[row] @ k[slots].T).relu()).topk(min(sparse_count, len(slots))).indices
        out[row, 0, : len(best)] = best
    return out.to(query.device)


def npu_sparse_flash_attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    *,
    block_table=None,
    actual_seq_lengths_query=None,
    actual_seq_lengths_kv=None,
    query_rope=None,
    key_rope=None,
    sparse_block_size=1,
    layout_query="BSND",
    layout_kv="BSND",
    sparse_mode=3,
    attention_mode=0,
    return_softmax_lse=False,
):
    if layout_kv == "TND":
        assert (layout_query, attention_mode, sparse_mode, return_softmax_lse) == (
            "TND",
            2,
            0,
            True,
        )
        lengths = actual_seq_lengths_query, actual_seq_lengths_kv
        q, k, lists = _one_sequence(query, query_rope, key, key_rope, sparse_indices, lengths)
        logits = scale_value * q @ k[lists].mT
        out, most = logits.softmax(-1) @ k[lists, :512], logits.amax(-1)[None]
        total = (logits - most[0, ..., None]).exp().sum(-1)[None]
        return tuple(each.to(query.device) for each in (out.to(BF16), most, total))
    (tokens, heads, _), (pages, page, *_) = query.shape, key.shape
    assert (sparse_block_size, layout_query, layout_kv, attention_mode) == (1, "TND", "PA_BSND", 2)
    assert value.data_ptr() == key.data_ptr()
    q = [_take(x, BF16, tokens, heads, dim) for x, dim in ((query, 512), (query_rope, 64))]
    k = [_take(x, BF16, pages, page, 1, dim) for x, dim in ((key, 512), (key_rope, 64))]
    q, k = torch.cat(q, -1), torch.cat(k, -1).view(-1, 576)
    lists = _take(sparse_indices, INT32, tokens, 1, sparse_indices.shape[-1])
    rows = _rows(block_table, actual_seq_lengths_query, actual_seq_lengths_kv, page, sparse_mode)
    out = torch.empty(tokens, heads, 512, dtype=BF16)
    for row, ((listed,), slots) in enumerate(zip(lists, rows, strict=True)):
        keys = k[slots[listed[(listed >= 0) & (listed < len(slots))]]]
        out[row] = (scale_value * q[row] @ keys.T).softmax(-1) @ keys[:, :512]
    nothing = torch.empty(0, device=query.device)
    return out.to(query.device), nothing, nothing


def _one_sequence(query, query_rope, key, key_rope, sparse_indices, lengths):
    """The whole queries and keys, and the lists, which must have no holes."""
    (tokens, heads, _), keys = query.shape, len(key)
    assert [_take(each, INT32, 1).item() for each in lengths] == [tokens, keys]
    q = [_take(x, BF16, tokens, heads, dim) for x, dim in ((query, 512), (query_rope, 64))]
    k = [_take(x, BF16, keys, 1, dim) for x, dim in ((key, 512), (key_rope, 64))]
    lists = _take(sparse_indices, INT32, tokens, 1, sparse_indices.shape[-1])
    return torch.cat(q, -1), torch.cat(k, -1)[:, 0], lists[:, 0].long()


def _probabilities(logits, softmax_max, softmax_sum):
    most, total = (
        _take(x, torch.float32, 1, *logits.shape[:2]) for x in (softmax_max, softmax_sum)
    )
    return (logits - most[0, ..., None]).exp() / total[0, ..., None]


def npu_sparse_flash_attention_grad(
    query,
    key,
    value,
    sparse_indices,
    d_out,
    out,
    softmax_max,
    softmax_sum,
    scale_value,
    sparse_block_size,
    *,
    query_rope=None,
    key_rope=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    layout="BSND",
    sparse_mode=3,
    attention_mode=0,
):
    assert (sparse_block_size, layout, sparse_mode, attention_mode) == (1, "TND", 0, 2)
    assert value.data_ptr() == key.data_ptr()
    lengths = actual_seq_qlen, actual_seq_kvlen
    q, k, lists = _one_sequence(query, query_rope, key, key_rope, sparse_indices, lengths)
    d_out, out = (_take(x, BF16, *query.shape) for x in (d_out, out))
    p = _probabilities(scale_value * q @ k[lists].mT, softmax_max, softmax_sum)
    ds = scale_value * p * (d_out @ k[lists, :512].mT - (d_out * out).sum(-1, keepdim=True))
    dq = ds @ k[lists]
    dk, dv = (
        x.new_zeros(len(k), x.shape[-1]).index_add_(0, lists.flatten(), x.flatten(0, 1))[:, None]
        for x in (ds.mT @ q, p.mT @ d_out)
    )
    gradients = dq[..., :512], dk[..., :512], dv, dq[..., 512:], dk[..., 512:]
    return tuple(each.to(BF16).to(query.device) for each in gradients)


def npu_sparse_lightning_indexer_grad_kl_loss(
    query,
    key,
    query_index,
    key_index,
    weights,
    sparse_indices,
    softmax_max,
    softmax_sum,
    scale_value,
    *,
    query_rope=None,
    key_rope=None,
    actual_seq_qlen=None,
    actual_seq_klen=None,
    layout="BSND",
    sparse_mode=3,
):
    assert (layout, sparse_mode) == ("TND", 3)
    lengths = [sparse_indices.new_tensor(each) for each in (actual_seq_qlen, actual_seq_klen)]
    q, k, lists = _one_sequence(query, query_rope, key, key_rope, sparse_indices, lengths)
    assert (lists.amax(1) <= len(k) - len(q) + torch.arange(len(q))).all()
    target = _probabilities(scale_value * q @ k[lists].mT, softmax_max, softmax_sum).mean(1)
    leaves = index_q, index_k, w = (
        _take(query_index, BF16, *weights.shape, 128).requires_grad_(),
        _take(key_index, BF16, len(k), 1, 128).requires_grad_(),
        _take(weights, torch.float32, len(q), weights.shape[1]).requires_grad_(),
    )
    with torch.enable_grad():
        scores = (w[:, None] @ (index_q @ index_k[lists, 0].mT).relu())[:, 0]
        loss = torch.nn.functional.kl_div(scores.log_softmax(1), target, reduction="sum")
    dq, dk, dw = torch.autograd.grad(loss, leaves)
    results = dq.to(BF16), dk.to(BF16), dw, loss.detach()[None]
    return tuple(each.to(query.device) for each in results)


def npu_mhc_pre(x, phi, alpha, bias, *, norm_eps=1e-6, hc_eps=1e-6):
    tokens, n, channels = x.shape
    assert (n in (4, 6, 8), channels % 16) == (True, 0)
    streams, sizes = _take(x, BF16, tokens, n, channels), [n, n, n * n]
    normed = torch.nn.functional.rms_norm(streams.flatten(1), [n * channels], eps=norm_eps)
    m = normed @ _take(phi, torch.float32, sum(sizes), n * channels).T
    m *= _take(alpha, torch.float32, 3).repeat_interleave(torch.tensor(sizes))
    pre, post, res = (m + _take(bias, torch.float32, sum(sizes))).split(sizes, 1)
    h_in = ((pre.sigmoid() + hc_eps)[..., None] * streams).sum(1).to(BF16)
    results = h_in, 2 * post.sigmoid(), res.reshape(tokens, n, n).contiguous()
    return *(each.to(x.device) for each in results), *[torch.empty(0, device=x.device)] * 3


def npu_mhc_sinkhorn(x, eps=1e-6, num_iters=20):
    y = _take(x, torch.float32, len(x), x.shape[1], x.shape[1]).softmax(2) + eps
    for axis in [1] + [2, 1] * (num_iters - 1):
        y = y / (y.sum(axis, keepdim=True) + eps)
    return y.to(x.device), *[torch.empty(0, device=x.device)] * 2


def npu_rms_norm(x, gamma, epsilon=1e-6):
    rows = _take(x, BF16, len(x), len(gamma))
    rstd = (rows.square().mean(1, keepdim=True) + epsilon).rsqrt()
    return (rows * rstd * _take(gamma, BF16, len(gamma))).to(x.device, BF16), rstd.to(x.device)
