"""Turn audio files, or folders of them, into text. The exit status is 1 if any file could not be transcribed."""

import argparse
import dataclasses
import json
import logging
import os
import re
import sys
from pathlib import Path

from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.checkpoint.trained import (
    BPE_MODEL_HELP,
    CHECKPOINT_HELP,
    DEVICE_HELP,
    bpe_model_beside,
    choose_source,
)
from icefall_stable.cli.flags import add_flags, config_from_flags
from icefall_stable.console import track
from icefall_stable.decoding.search.config import METHODS, SearchConfig
from icefall_stable.decoding.segments import FRAMES_PER_SECOND, SegmentConfig
from icefall_stable.decoding.transcribe.transcriber import Transcriber
from icefall_stable.decoding.transcribe.transcript import Failure, Transcript
from icefall_stable.errors import UserError
from icefall_stable.features.frames import MIN_FEATURE_FRAMES
from icefall_stable.files import write_text

logger = logging.getLogger(__name__)

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", nargs="+", type=Path, metavar="AUDIO", help="audio files or folders")
    parser.add_argument("--checkpoint", type=Path, metavar="PATH", help=CHECKPOINT_HELP)
    parser.add_argument("--bpe-model", type=Path, metavar="PATH", help=BPE_MODEL_HELP)
    parser.add_argument("--device", default="auto", help=DEVICE_HELP)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="a JSON object per file, with word times and confidences")
    formats.add_argument("--srt", action="store_true", help="subtitles; for several files, also give --out-dir")
    formats.add_argument("--names", action="store_true", help="start each line with the path and a tab, as for folders")
    parser.add_argument("--out-dir", type=Path, metavar="PATH", help="write a file for each recording here instead")
    for config_class in (CheckpointChoice, SearchConfig, SegmentConfig):
        add_flags(parser, config_class)
    # The names that icefall's pretrained.py uses.
    parser.add_argument("--method", dest="decoding_method", choices=METHODS, help=argparse.SUPPRESS)
    parser.add_argument("--tokens", dest="bpe_model", type=bpe_model_beside, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    has_folder = any(map(os.path.isdir, args.audio))
    if args.srt and args.out_dir is None and (has_folder or len(args.audio) > 1):
        raise UserError("--srt prints the subtitles of one file. For several, add --out-dir.")
    transcriber = Transcriber(
        choose_source(args.checkpoint, config_from_flags(CheckpointChoice, args)),
        bpe_model=args.bpe_model,
        device=args.device,
        **dataclasses.asdict(config_from_flags(SegmentConfig, args)),
        **dataclasses.asdict(config_from_flags(SearchConfig, args)),
    )
    folder = _OutputFolder(args) if args.out_dir else None
    failed = total = 0
    for result in track(transcriber.transcribe_files(args.audio), "Transcribing"):
        if isinstance(result, Transcript):
            _mention_undecoded(result)
            result = folder.write(result) if folder else result
        if isinstance(result, Failure):
            print(f"error: {_one_line(result.error)}", file=sys.stderr)
        if not folder:
            print(_render(result, args, with_name=args.names or has_folder), end="", flush=True)
        failed, total = failed + isinstance(result, Failure), total + 1
    if failed and total > 1:
        print(f"error: {failed} of {total} files could not be transcribed.", file=sys.stderr)
    return 1 if failed else 0


def _mention_undecoded(transcript: Transcript) -> None:
    name, seconds = _one_line(str(transcript.path)), transcript.duration
    if seconds < MIN_FEATURE_FRAMES / FRAMES_PER_SECOND:
        logger.warning("%s: its %.2f s are too short to decode.", name, seconds)
    elif transcript.silence == seconds:
        logger.warning("%s: all %.1f s are silence or steady noise, and were not decoded.", name, seconds)
    elif transcript.silence:
        logger.info("%s: %.1f of %.1f s were taken for silence and not decoded.", name, transcript.silence, seconds)


def _render(result: Transcript | Failure, args: argparse.Namespace, with_name: bool) -> str:
    """A failure still gets its line, so that lines and files stay in step."""
    if args.json:
        return _one_line(json.dumps(result.to_dict(), ensure_ascii=False)) + "\n"
    if args.srt:
        return result.to_srt() if isinstance(result, Transcript) else ""
    name = f"{_one_line(str(result.path))}\t" if with_name else ""
    return f"{name}{result.text if isinstance(result, Transcript) else ''}\n"


def _one_line(text: str) -> str:
    """Line breaks, tabs and undecodable bytes in a file's name become escapes, as JSON writes them."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class _OutputFolder:
    """Mirrors the folders that were given, and never lets one recording's output replace another's."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.suffix = ".json" if args.json else ".srt" if args.srt else ".txt"
        self.roots = [path for path in args.audio if os.path.isdir(path)]  # noqa: PTH112  # never raises
        self.written: set[Path] = set()
        args.out_dir.mkdir(parents=True, exist_ok=True)

    def write(self, transcript: Transcript) -> Transcript | Failure:
        source = Path(str(transcript.path))
        root = next((root for root in self.roots if source.is_relative_to(root)), source.parent)
        relative = source.relative_to(root)
        target = self.args.out_dir / (source.name if ".." in relative.parts else relative)
        target = target.with_suffix(self.suffix)
        if target in self.written:
            return Failure(transcript.path, f"{source}: {target} was just written for another recording. Rename one.")
        if target.exists() and target.parent.samefile(source.parent):  # it may be the true transcript
            return Failure(transcript.path, f"{source}: {target} lies beside it. Remove that, or change --out-dir.")
        write_text(target, _render(transcript, self.args, with_name=False))
        self.written.add(target)
        return transcript
