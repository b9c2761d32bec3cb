import io
import os
import re
import sys
from datetime import timedelta

import numpy as np
import pytest
import soundfile

from icefall_stable.cli.main import main
from icefall_stable.common import console
from icefall_stable.decoding.transcribe import recordings
from tests.support.corpus import tone_audio, write_audio
from tests.support.runs import command_flags, log_text


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_estimate_weighs_by_audio_and_leaves_the_start_out(monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: now[0])
    caplog.set_level("INFO", "icefall_stable")
    with console.showing(console.Meter("Decoding", 1000, is_audio=True)) as meter:
        now[0] = 400
        console.note_audio(100)
        assert meter.time_left() is None
        now[0] = 440
        console.note_audio(400)
        assert meter.time_left() == timedelta(seconds=50)
    assert caplog.messages[-1] == "Decoding: 0:08:20 of 0:16:40 of audio, 0:00:50 left"


def test_the_parts_of_a_piece_count_once_and_a_sliver_gives_no_estimate(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: now[0])
    meter = console.Meter("Decoding", 1000, is_audio=True)
    for now[0], amount, is_part in [(10, 99, True), (15, 100, False)]:
        meter.advance(amount, is_part)
    assert meter.beside_bar() == "10% after 0:00:15"
    for now[0], amount, is_part in [(20, 50, True), (30, 50, True), (30, 199, False)]:
        meter.advance(amount, is_part)
    assert meter.beside_bar() == "29% after 0:00:30, 0:01:10 left"


def test_the_cursor_stays_and_a_forked_worker_writes_past_the_bar(monkeypatch, capfd):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with console.showing(console.Meter("Reading", 2)):
        assert re.findall(r"\x1b\[\?25([hl])", screen.getvalue())[-1] == "h"
        if not (child := os.fork()):
            print("from a worker", file=sys.stderr)
            os._exit(0)
        os.waitpid(child, 0)
    assert capfd.readouterr().err == "from a worker\n"


def test_a_terminal_that_cannot_draw_gets_lines(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(sys, "stderr", Terminal())
    with console.showing(console.Meter("Reading", 2)) as meter:
        assert meter.logs


def test_a_terminal_gets_bars_and_short_lines_and_the_log_icefalls(tones, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "_meters", [])
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    drawn, advance = [], console.Meter.advance

    def draw_each(meter, *amount):
        advance(meter, *amount)
        console._bars[0].refresh()
        drawn.append([one.description for one in console._meters])

    monkeypatch.setattr(console.Meter, "advance", draw_each)
    assert main(["train", *command_flags(tones, tmp_path / "exp")]) == 0
    shown, log = screen.getvalue(), log_text(tmp_path / "exp")
    assert re.search(r"Epoch 1, batch 1/\d+, loss: [\d.]+, lr: \S+\n", shown)
    assert "tot_loss[" not in shown and "Environment" not in shown
    assert "tot_loss[" in log and "Environment" in log and "time left: unknown" in log
    assert any(len(bars) == 2 and bars[1] == "Scoring dev" for bars in drawn) and "100% after" in shown
    assert sys.stderr is screen and not console._meters


def test_transcribing_counts_the_seconds_of_files_of_any_length(tone_checkpoint, tmp_path, monkeypatch):
    for number, words in enumerate([1, 9, 4, 2]):
        write_audio(tmp_path / f"{number}.wav", "ONE " * words)
    states, advance = [], console.Meter.advance
    monkeypatch.setattr(recordings, "POOL_SECONDS", 1)
    monkeypatch.setattr(
        console.Meter, "advance", lambda one, *more: (advance(one, *more), states.append(vars(one).copy()))
    )
    assert main(["transcribe", "--checkpoint", str(tone_checkpoint), str(tmp_path)]) == 0
    assert states[0]["total"] == pytest.approx(6.8)
    assert [state["done"] for state in states if not state["_parts"]] == pytest.approx([4.2, 5.9], abs=0.05)
    assert states[-1]["done"] == pytest.approx(6.8, abs=0.35)  # within a pool, the encoder's batches count


def test_a_calls_turns_come_in_order_of_time(tone_checkpoint, tmp_path, capsys):
    said = [(1, "SIX TWO"), (0, "ONE THREE"), (1, "FOUR FIVE"), (0, "TWO ONE")]
    call = np.random.default_rng(0).normal(0, 1e-3, (2 * 16000 * len(said), 2))
    for number, (channel, text) in enumerate(said):
        call[2 * 16000 * number :][: len(samples), channel] = (samples := tone_audio(text))
    soundfile.write(path := tmp_path / "call.wav", call, 16000)
    assert main(["transcribe", "--checkpoint", str(tone_checkpoint), "--channel", "each", str(path), str(path)]) == 0
    assert capsys.readouterr().out.splitlines() == [f"{channel}\t{text}" for channel, text in said] * 2
