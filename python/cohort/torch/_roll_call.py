"""Finds all ranks that have missed a `monitored_barrier`, where cohort's error has only one."""

import torch.distributed as dist


class RollCall:
    """Each rank of a group notes in the group's store how many it has attended."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._attended = 0

    def attend(self) -> None:
        self._attended += 1
        self._store.set(f"cohort/attended/{self._rank}", str(self._attended))

    def absent_ranks(self) -> list[int]:
        try:
            return [rank for rank in range(self._size) if not self._is_present(rank)]
        except dist.DistError:  # The store's rank may have gone by now.
            return []

    def _is_present(self, rank: int) -> bool:
        key = f"cohort/attended/{rank}"
        return self._store.check([key]) and int(self._store.get(key)) >= self._attended
