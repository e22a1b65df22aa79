"""Other libraries' kernels on the same problems, through PyTorch. Each function returns one launch."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.common.kernel_cases import PAGE_SIZE, AttentionCase, GatedCase, MatmulCase


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _workspace() -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def _ints(values: object) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _page_lists(case: AttentionCase) -> tuple[torch.Tensor, torch.Tensor]:
    """Offsets into a flat list of pages, for contexts of one length that fill their pages."""
    table = case.page_table()
    return _ints(range(0, table.size + 1, table.shape[1])), _ints(table.ravel())


def flashinfer_gqa(case: AttentionCase) -> Callable[[], object]:
    import flashinfer

    rows, heads = len(case.contexts), case.kv_heads * case.group
    q, pool = (
        _random(rows * case.new, heads, case.dim),
        _random(case.page_table().size, 2, PAGE_SIZE, case.kv_heads, case.dim),
    )
    problem = (*_page_lists(case), _ints([PAGE_SIZE] * rows), heads, case.kv_heads, case.dim, PAGE_SIZE)
    if case.new == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True)
        wrapper.plan(*problem, q_data_type=q.dtype, kv_data_type=q.dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend="fa2")
        wrapper.plan(_ints(range(0, len(q) + 1, case.new)), *problem, causal=True, q_data_type=q.dtype)
    return lambda: wrapper.run(q, pool)


def cudnn_unpaged(case: AttentionCase) -> Callable[[], object]:
    rows = len(case.contexts)
    q = _random(rows, case.kv_heads * case.group, case.new, case.dim)
    k, v = (_random(rows, case.kv_heads, case.contexts[0], case.dim) for _ in range(2))

    def launch() -> object:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=case.new > 1, enable_gqa=True)

    return launch


def flashinfer_mla(case: AttentionCase) -> Callable[[], object]:
    import flashinfer

    rows = len(case.contexts)
    arguments = [
        _random(*shape, dim) for shape in ((rows, case.group), (case.page_table().size, PAGE_SIZE)) for dim in (512, 64)
    ]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    sizes = (case.group, 512, 64, PAGE_SIZE)
    wrapper.plan(
        _ints(range(rows + 1)),
        *_page_lists(case),
        _ints(case.contexts),
        *sizes,
        False,
        192**-0.5,
        torch.bfloat16,
        torch.bfloat16,
    )
    return lambda: wrapper.run(*arguments)


def torch_product_alone(case: GatedCase) -> Callable[[], object]:
    x, weight = _random(case.rows, case.inputs), _random(2 * case.width, case.inputs) * 0.02
    return lambda: x @ weight.T


def torch_grouped_mm(case: MatmulCase) -> Callable[[], object]:
    x, weights = _random(case.rows, case.inputs), _random(case.experts, case.outputs, case.inputs) * 0.02
    ends = _ints(np.bincount(case.chosen().ravel(), minlength=case.experts).cumsum())
    return lambda: torch._grouped_mm(x, weights.mT, ends)
