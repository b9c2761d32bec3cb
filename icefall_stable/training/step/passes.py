"""Forward and backward passes over one rank's examples, in as many pieces as memory demands."""

import logging
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from icefall_stable.model.speed import is_compiler_failure, uncompile_layers
from icefall_stable.optim.lists import tensor_norms
from icefall_stable.training.step.exchange import GradientExchange
from icefall_stable.training.step.metrics import Totals
from icefall_stable.training.step.objective import Examples, Objective

logger = logging.getLogger(__name__)

# A transcript this long, with more tokens than twice any encoder length, runs alone: the rest would be padded to it.
_OUTLIER_TOKENS = 200


@dataclass
class Pass:
    """What one pass found. The dictionaries map an utterance's index to the reason why it failed."""

    totals: Totals = field(default_factory=Totals)
    gradient_norm: float = 0.0
    non_finite: dict[int, str] = field(default_factory=dict)
    out_of_memory: dict[int, str] = field(default_factory=dict)
    pieces_after_split: int = 0


@dataclass(frozen=True)
class Accumulation:
    """--accum-grad: a batch is `count` times the usual size, and runs in pieces of at most `seconds`."""

    count: int = 1
    seconds: float = math.inf

    def pieces(self, indices: list[int], longest_seconds: float) -> list[list[int]]:
        """Equal pieces. There are more than `count` if whole utterances do not fit otherwise."""
        if self.count == 1:
            return [indices]
        fitting = max(1, int(min(len(indices), self.seconds / max(longest_seconds, 1e-3))))
        count = max(self.count, math.ceil(len(indices) / fitting))
        return [indices[start:end] for start, end in pairwise(len(indices) * n // count for n in range(count + 1))]


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def preserved_random_state(device: torch.device) -> Iterator[None]:
    state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(state)


def is_out_of_memory(error: BaseException) -> bool:
    signs: tuple[str, ...] = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
    # torch swallows the failures to allocate a workspace for cuDNN, and then says only this.
    signs += ("unable to find an engine", "unable to find a valid cudnn algorithm")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )


class Passes:
    """Runs the objective. The same examples, step and seed give the same pass, which is what makes dumps replay."""

    def __init__(
        self, objective: Objective, measure_gradient: bool = True, accumulation: Accumulation | None = None
    ) -> None:
        self.objective = objective
        self.measure_gradient = measure_gradient
        self.accumulation = accumulation or Accumulation()
        self.parameters = [parameter for parameter in objective.model.parameters() if parameter.requires_grad]
        self.exchange: GradientExchange | None = None  # among several ranks
        self.compiler_failure: str | None = None  # until it has been reported

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        if self.exchange:
            self.exchange.discard()

    def scale_gradients(self, factor: float) -> None:
        if factor != 1.0 and (gradients := self.gradients()):
            torch._foreach_mul_(gradients, factor)

    def run(self, examples: Examples, step: int | None, seed: int, loss_scale: float = 1.0) -> Pass:
        """Leave the gradient of the summed loss in the parameters, unless autograd is off.

        A piece that runs out of memory is halved, and the pass starts again because the gradients hold a part of it.
        """
        pieces, result = self._first_pieces(examples), Pass()
        while True:
            seed_everything(seed)
            self.clear_gradients()
            try:
                terms, failed = self._run_pieces(examples, pieces, step, loss_scale)
            except Exception as error:
                if not (is_compiler_failure(error) and self.give_up_compiling(error)):
                    raise
                continue
            if failed is None:
                break
            piece = pieces.pop(len(terms))
            if len(piece) == 1:
                result.out_of_memory[piece[0]] = failed
            else:
                pieces[len(terms) : len(terms)] = [piece[: len(piece) // 2], piece[len(piece) // 2 :]]
                result.pieces_after_split = len(pieces)
        if pieces:
            self.scale_gradients(1 / loss_scale)
            result.gradient_norm, losses = self._read(terms)
            self._add_losses(result, examples, [index for piece in pieces for index in piece], losses)
        return result

    def norms_alone(self, examples: Examples, step: int, seed: int, loss_scale: float = 1.0) -> list[float | None]:
        """Each utterance's own gradient norm, or None where its pass raises."""
        norms: list[float | None] = []
        for index in range(len(examples)):
            try:
                norms.append(self.run(examples.select([index]), step, seed, loss_scale).gradient_norm)
            except Exception:
                norms.append(None)
        return norms

    def give_up_compiling(self, error: BaseException) -> bool:
        """A new kind of batch can call the compiler at any step, and its failure is no fault of that batch."""
        if not uncompile_layers(self.objective.model):
            return False
        logger.info("The compiler's error:", exc_info=error)
        cause = " ".join(str(error).partition("\n\n")[0].split())[:200]
        self.compiler_failure = f"--compile failed ({type(error).__name__}: {cause})"
        return True

    def _first_pieces(self, examples: Examples) -> list[list[int]]:
        if len(examples) == 0:
            return []
        encoder, feature_frames = self.objective.model.encoder, int(examples.batch.lengths.max())
        longest = feature_frames // encoder.subsampling_factor
        alone = [index for index, row in enumerate(examples.tokens) if len(row) > max(_OUTLIER_TOKENS, 2 * longest)]
        together = [index for index in range(len(examples)) if index not in alone]
        pieces = [together]
        if torch.is_grad_enabled():
            pieces = self.accumulation.pieces(together, feature_frames / encoder.front_end.frames_per_second)
        return [piece for piece in (*pieces, *([index] for index in alone)) if piece]

    def _run_pieces(
        self, examples: Examples, pieces: list[list[int]], step: int | None, loss_scale: float
    ) -> tuple[list[dict[str, Tensor]], str | None]:
        """The losses of the pieces that finished, and the message of the one that then ran out of memory."""
        terms = []
        try:
            for piece in pieces:
                terms.append(self._run_piece(examples.select(piece), step, loss_scale, piece is pieces[-1]))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return terms, (str(error) or "out of memory").splitlines()[0][:200]
        return terms, None

    def _run_piece(self, examples: Examples, step: int | None, loss_scale: float, last: bool) -> dict[str, Tensor]:
        losses = self.objective(examples, step)
        if torch.is_grad_enabled():
            loss = losses.total.sum() * loss_scale
            if self.exchange and last:
                self.exchange.backward(loss, loss_scale)
            else:
                loss.backward()
        return {name: term.detach() for name, term in losses.terms.items()}

    def _read(self, pieces: list[dict[str, Tensor]]) -> tuple[float, list[dict[str, float]]]:
        """The gradient's norm, and each utterance's losses. This is a step's one wait for a GPU."""
        gradients = self.gradients() if self.measure_gradient else []
        names, norm = list(pieces[0]), tensor_norms(gradients).norm() if gradients else pieces[0]["loss"].new_zeros(())
        values = torch.cat([norm[None], *(piece[name] for name in names for piece in pieces)]).cpu()
        rows = values[1:].view(len(names), -1).T.tolist()
        return float(values[0]), [dict(zip(names, row, strict=True)) for row in rows]

    def _add_losses(self, result: Pass, examples: Examples, order: list[int], terms: list[dict[str, float]]) -> None:
        frames = (examples.batch.lengths // self.objective.model.encoder.subsampling_factor).tolist()
        for index, losses in zip(order, terms, strict=True):
            if all(map(math.isfinite, losses.values())):
                result.totals += Totals(losses, frames[index], utterances=1)
            else:
                bad = [f"{name} is {value}" for name, value in losses.items() if not math.isfinite(value)]
                result.non_finite[index] = ", ".join(bad[1:] or bad)
