"""How the ranks of one start find each other in a store that earlier starts have used too."""

import logging
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from icefall_stable.training.cluster.config import ClusterConfig
from icefall_stable.training.cluster.placement import Placement
from icefall_stable.training.cluster.watchdog import RankLost

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.02


def meet(placement: Placement, config: ClusterConfig) -> Any:
    """A part of the store that only this start's ranks use, once all have come.

    torchrun's store outlives a restart and would hand out the addresses of ranks that have died. Its count of restarts
    differs between machines, so rank 0 numbers the start, and answers the newest ticket that each rank has drawn.
    """
    where = f"{placement.address}:{placement.port}"
    is_host = placement.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        timeout = timedelta(seconds=config.stall_timeout)
        store = dist.TCPStore(placement.address, placement.port, None, is_host, timeout, wait_for_workers=False)
        if placement.rank == 0:
            attempt = store.add("attempts", 1)
            _wait_until_none(lambda: _admit(store, attempt, placement.world_size), where, config)
        else:
            answer = f"answer-{placement.rank}-{store.add(f'tickets-{placement.rank}', 1)}"
            _wait_until_none(lambda: [] if store.add(answer, 0) else [0], where, config)
            attempt = store.add(answer, 0)
            store.add(f"joined-{attempt}-{placement.rank}", 1)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:200]
        raise RankLost(
            f"Rank {placement.rank} cannot meet the others at {where} ({cause}). "
            "Check that rank 0 runs there and can be reached, or choose another --master-port."
        ) from None
    return dist.PrefixStore(f"attempt-{attempt}", store)


def _admit(store: Any, attempt: int, world_size: int) -> list[int]:
    """Returns the ranks that are still missing. Adding 0 reads a number without blocking."""
    missing = [rank for rank in range(1, world_size) if not store.add(f"joined-{attempt}-{rank}", 0)]
    for rank in missing:
        store.set(f"answer-{rank}-{store.add(f'tickets-{rank}', 0)}", str(attempt))
    return missing


def _wait_until_none(missing_ranks: Callable[[], list[int]], where: str, config: ClusterConfig) -> None:
    started, warn_after = time.monotonic(), config.stall_warning
    while missing := missing_ranks():
        waited = time.monotonic() - started
        what = f"Rank {', '.join(map(str, missing))} has not joined at {where} within {waited:.0f} s"
        if waited > config.stall_timeout:
            raise RankLost(f"{what} (--stall-timeout). Check that every rank was started, and see their output.")
        if waited > warn_after:
            logger.warning("%s.", what)
            warn_after *= 2
        time.sleep(_SECONDS_BETWEEN_LOOKS)
