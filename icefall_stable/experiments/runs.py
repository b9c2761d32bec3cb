"""What the experiments share: training one run, and scoring it."""

import socket
from pathlib import Path

from icefall_stable.data.config import DataConfig
from icefall_stable.decoding.decode import DecodeConfig, decode
from icefall_stable.decoding.scoring import Score
from icefall_stable.decoding.search_config import SearchConfig
from icefall_stable.model.averaging import CheckpointChoice


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def score_run(data_dir: Path, exp_dir: Path, split: str | None = None, method: str = "modified_beam_search") -> Score:
    """Decode the run's newest checkpoints on `split`, or on the first test split."""
    config = DecodeConfig(
        splits=split,
        checkpoints=CheckpointChoice(exp_dir=exp_dir),
        search=SearchConfig(decoding_method=method),
        data=DataConfig(data_dir=data_dir),
    )
    return next(iter(decode(config).values()))
