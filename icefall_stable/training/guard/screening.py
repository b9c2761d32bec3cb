"""Checks of each utterance's features and lengths, before the model sees them."""

from dataclasses import dataclass, replace

from torch import Tensor

from icefall_stable.errors import UserError
from icefall_stable.model.topology import CTC
from icefall_stable.model.transducer import Transducer
from icefall_stable.training.guard.incidents import Incident, blame
from icefall_stable.training.step.objective import Examples

MAX_TOKENS = 10_000
# Features are logarithms of float32 energies, which lie within ±104. Anything far beyond is corruption.
MAX_FEATURE = 1000.0


@dataclass(frozen=True)
class Screen:
    """Decides which utterances of a batch go on, and names those that do not."""

    model: Transducer
    t_less_than_s: str
    with_ctc: bool
    check_features: bool = True

    def __call__(self, examples: Examples) -> tuple[Examples, list[Incident]]:
        batch = examples.batch
        incidents = [blame(cut.kind, "drop", cut.cut_id, cut.detail) for cut in batch.rejected]
        suspect = self.check_features and len(batch) > 0 and not batch.is_sound and not _plausible(batch.features)
        frames = self.model.encoder.output_frames(batch.lengths).tolist()
        rate = self.model.encoder.front_end.frames_per_second
        passed = []
        for index, cut_id in enumerate(batch.cut_ids):
            length = int(batch.lengths[index])
            found = _feature_faults(cut_id, batch.features[index], length, rate) if suspect else []
            if not any(incident.action == "drop" for incident in found):
                found += self._length_faults(cut_id, length, frames[index], examples.tokens[index])
            if not any(incident.action == "drop" for incident in found):
                passed.append(index)
            incidents += found
        if any(incident.action == "skip" for incident in incidents):
            return examples.select([]), [incident for incident in incidents if incident.action in ("skip", "drop")]
        return examples.select(passed), incidents

    def lenient(self) -> "Screen":
        """For passes that do not train, where one utterance should cost neither the batch nor the run."""
        return self if self.t_less_than_s == "keep" else replace(self, t_less_than_s="drop")

    def _length_faults(self, cut_id: str, feature_frames: int, frames: int, tokens: list[int]) -> list[Incident]:
        if frames == 0:
            return [blame("too-short", "drop", cut_id, f"{feature_frames} feature frames give no encoder frame")]
        if len(tokens) > MAX_TOKENS:
            return [blame("too-many-tokens", "drop", cut_id, f"{len(tokens)} tokens; the limit is {MAX_TOKENS}")]
        found = []
        if frames < len(tokens):
            detail = f"{len(tokens)} tokens in {frames} encoder frames"
            if self.t_less_than_s == "error":
                raise UserError(
                    f"Cut {cut_id} has {detail}, and --t-less-than-s is error. Correct its transcript, choose keep or "
                    "drop, or use a larger vocabulary or --subsampling-factor 2."
                )
            action = "skip" if self.t_less_than_s == "skip-batch" else self.t_less_than_s
            if action == "keep" and frames < self.model.topology.frames_needed(tokens):
                action = "drop"
            found.append(blame("t-less-than-s", action, cut_id, detail))
            if action != "keep":
                return found
        if self.with_ctc and frames < (needed := CTC.frames_needed(tokens)):
            found.append(blame("too-short-for-ctc", "drop-ctc", cut_id, f"CTC needs {needed} frames and has {frames}"))
        return found


def describe_bad_features(features: Tensor, frames_per_second: float) -> str | None:
    """What is wrong with one utterance's (T0, dim) features, or None."""
    if _plausible(features):
        return None
    bad = (~(features.abs() <= MAX_FEATURE)).nonzero()
    frame, channel = bad[0].tolist()
    return (
        f"feature {channel} of frame {frame} (at {frame / frames_per_second:.2f} s) is "
        f"{float(features[frame, channel]):.3g}; {len(bad)} of {features.numel()} values are bad"
    )


def _plausible(features: Tensor) -> bool:
    return features.numel() == 0 or all(abs(end) <= MAX_FEATURE for end in features.aminmax())  # false for NaN


def _feature_faults(cut_id: str, padded: Tensor, length: int, frames_per_second: float) -> list[Incident]:
    if detail := describe_bad_features(padded[:length], frames_per_second):
        kind = "implausible-features" if padded[:length].isfinite().all() else "non-finite-features"
        return [blame(kind, "drop", cut_id, detail)]
    if not _plausible(padded[length:]):
        return [blame("bad-padding", "keep", cut_id, "the padding after its last frame is bad; the encoder ignores it")]
    return []
