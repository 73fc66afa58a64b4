"""The two FlashAttention modules in plain torch, with their signatures and their quirks."""

from types import SimpleNamespace

import torch


def _attend(q, k, v, pages, length, causal, window):
    """One sequence. The mask is aligned to the bottom right."""
    assert length > 0
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert (k.shape[1], k.stride(-1), pages.dtype) == (16, 1, torch.int32)
    keys, values = (
        side[pages].flatten(0, 1)[:length].float().repeat_interleave(q.shape[1] // k.shape[2], 1)
        for side in (k, v)
    )
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * q.shape[2] ** -0.5
    behind = (torch.arange(len(q))[:, None] + length - len(q) - torch.arange(length)).to(q.device)
    hidden = (behind < 0) & causal | (behind > window[0]) & (window[0] >= 0)
    scores = scores.masked_fill(hidden, -torch.inf)
    log_sums = scores.logsumexp(-1).nan_to_num(neginf=torch.inf, posinf=torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(q.dtype), log_sums


def _ragged(q, k, v, starts, lengths, table, causal, window, out):
    assert starts.dtype == lengths.dtype == torch.int32
    out = torch.full_like(q, torch.nan) if out is None else out
    log_sums = q.new_full(q.shape[1::-1], torch.nan).float()
    for index, length in enumerate(lengths.tolist()):
        rows = slice(*starts[index : index + 2].tolist())
        out[rows], log_sums[:, rows] = _attend(q[rows], k, v, table[index], length, causal, window)
    return out, log_sums


def in_vllm(supported):
    """On a card that supports these versions. It notes in `ran` the version of each call."""

    def varlen(
        q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None,
        causal=False, window_size=None, block_table=None, return_softmax_lse=False, out=None,
        fa_version=2,
    ):  # fmt: skip
        assert fa_version in supported
        assert cu_seqlens_k is None
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        assert seqused_k.max() <= max_seqlen_k
        module.ran.append(fa_version)
        window = window_size or (-1, -1)
        both = _ragged(q, k, v, cu_seqlens_q, seqused_k, block_table, causal, window, out)
        return both if return_softmax_lse else both[0]

    module = SimpleNamespace(
        __name__="vllm.vllm_flash_attn",
        flash_attn_varlen_func=varlen,
        is_fa_version_supported=supported.__contains__,
        ran=[],
    )
    return module


def _varlen_alone(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    causal=False, window_size=(-1, -1), block_table=None, *, out=None,
):  # fmt: skip
    lengths = cu_seqlens_k.diff()
    return _ragged(q, k, v, cu_seqlens_q, lengths, block_table, causal, window_size, out)[0]


def _with_kvcache(q, k_cache, v_cache, *, cache_seqlens, block_table, causal, return_softmax_lse):
    assert return_softmax_lse
    each = (
        _attend(rows, k_cache, v_cache, pages, length, causal, (-1, -1))
        for rows, pages, length in zip(q, block_table, cache_seqlens.tolist(), strict=True)
    )
    return tuple(map(torch.stack, zip(*each, strict=True)))


STAND_INS = [
    in_vllm({2, 3}),
    SimpleNamespace(
        __name__="vllm_flash_attn",
        flash_attn_varlen_func=_varlen_alone,
        flash_attn_with_kvcache=_with_kvcache,
    ),
]
