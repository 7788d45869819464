"""The sum of sparse tensors, which DDP needs for sparse embeddings."""

from collections.abc import Callable

import torch

from cohort._errors import Error

# Joins the ranks' tensors along their first axis, given its length on each rank.
_Gather = Callable[[torch.Tensor, list[int]], torch.Tensor]


def sum_over_ranks(tensor: torch.Tensor, size: int, gather: _Gather) -> torch.Tensor:
    own = tensor.detach().coalesce()
    header = torch.tensor([[own._nnz(), own.sparse_dim(), *own.shape]])
    headers = gather(header, [1] * size)
    for rank, other in enumerate(headers):
        if not torch.equal(other[1:], headers[0, 1:]):
            raise Error(
                f"a sparse tensor has the shape {headers[0, 2:].tolist()} on rank 0 of its group, "
                f"but {other[2:].tolist()} or another layout on rank {rank}"
            )
    lengths = headers[:, 0].tolist()
    indices, values = gather(own.indices().t(), lengths), gather(own.values(), lengths)
    return torch.sparse_coo_tensor(
        indices.t(), values, own.shape, check_invariants=False
    ).coalesce()
