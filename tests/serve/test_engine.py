import numpy as np
import pytest

from icefall_stable import Transcriber
from icefall_stable.cli.main import main
from icefall_stable.decoding.transcribe.recordings import open_clip
from icefall_stable.errors import UserError
from icefall_stable.serve.engine import Dropped, Engine, Job
from tests.decoding.test_published_models import save_lively
from tests.support.corpus import tone_audio
from tests.support.pretrained_models import save_tiny_whisper

TEXTS = ["ONE TWO", "SIX ONE FOUR", "THREE FIVE TWO SIX"]


@pytest.fixture
def transcriber(tone_checkpoint):
    return Transcriber(tone_checkpoint)


def job_of(transcriber, samples, language=None):
    return Job(transcriber, open_clip(samples, None), language)


def run_together(transcriber, jobs):
    """Returns the jobs in the order in which they ended."""
    engine, order = Engine(transcriber), []

    def note(job):
        order.append(job)
        if len(order) == len(jobs):
            engine.stop()

    for job in jobs:
        job.result.add_done_callback(lambda _, job=job: note(job))
        engine.submit(job)
    engine.run()
    return order


def watch_batches(transcriber, monkeypatch, poisoned=None):
    parts, sizes = transcriber.parts, []

    def watched(pool):
        sizes.append(len(pool))
        if any(source is poisoned for source, _ in pool):
            raise MemoryError
        return parts(pool)

    monkeypatch.setattr(transcriber, "parts", watched)
    return sizes


def test_what_waits_is_one_batch_without_what_was_dropped(transcriber, monkeypatch):
    sizes, jobs = watch_batches(transcriber, monkeypatch), [job_of(transcriber, tone_audio(one)) for one in TEXTS * 2]
    jobs[-1].dropped = True
    run_together(transcriber, jobs)
    assert sizes == [5]
    assert isinstance(jobs.pop().result.exception(), Dropped)
    assert [job.result.result().text for job in jobs] == [*TEXTS, *TEXTS[:2]]


def test_a_clip_that_breaks_its_batch_fails_alone(transcriber, monkeypatch):
    jobs = [job_of(transcriber, tone_audio(text)) for text in TEXTS]
    watch_batches(transcriber, monkeypatch, jobs[1].source)
    run_together(transcriber, jobs)
    assert isinstance(jobs[1].result.exception(), MemoryError)
    assert [job.result.result().text for job in jobs[::2]] == TEXTS[::2]


def test_a_long_recording_holds_up_no_short_one(transcriber, monkeypatch):
    monkeypatch.setattr("icefall_stable.serve.engine._ROUND_SECONDS", 6)
    samples = np.tile(np.concatenate([tone_audio(TEXTS[2]), np.zeros(32000)]), 6)
    long, short = job_of(transcriber, samples), job_of(transcriber, tone_audio(TEXTS[0]))
    assert run_together(transcriber, [long, short]) == [short, long]
    assert long.result.result().text == transcriber.transcribe(samples).text


def test_a_long_silence_holds_up_nothing_either(transcriber, monkeypatch):
    monkeypatch.setattr("icefall_stable.serve.engine._ROUND_SECONDS", 20)
    long, short, read = job_of(transcriber, np.zeros(120 * 16000)), job_of(transcriber, tone_audio(TEXTS[0])), []
    short.result.add_done_callback(lambda _: read.append(long.source.duration))
    run_together(transcriber, [long, short])
    assert read[0] <= 45
    assert (long.result.result().text, long.result.result().silence) == ("", 120)


def test_each_request_has_its_own_language(tmp_path):
    model = save_lively(tmp_path / "model", "nemotron-3.5")
    samples, transcriber = tone_audio(TEXTS[2]), Transcriber(model, "de")
    jobs = [job_of(transcriber, samples, language) for language in ("en", "ml", None, "en")]
    run_together(transcriber, jobs)
    assert isinstance(jobs.pop(1).result.exception(), UserError)
    english, german = (Transcriber(model, language).transcribe(samples) for language in ("en", "de"))
    assert english.text != german.text
    assert [job.result.result().text for job in jobs] == [english.text, german.text, english.text]


def test_whisper_is_served_in_the_languages_that_it_knows(tmp_path):
    samples, transcriber = tone_audio(TEXTS[0]), Transcriber(save_tiny_whisper(tmp_path / "model"))
    expected = transcriber.transcribe(samples).text
    jobs = [job_of(transcriber, samples, language) for language in ("de", "en", None)]
    run_together(transcriber, jobs)
    assert "does not know" in str(jobs.pop(0).result.exception())
    assert [job.result.result().text for job in jobs] == [expected] * 2 != [""] * 2


def test_all_languages_share_one_language_model(tone_checkpoint, tmp_path):
    (tmp_path / "text").write_text("\n".join(TEXTS))
    lm = tmp_path / "lm.arpa"
    assert main(["train-lm", str(tmp_path / "text"), "--checkpoint", str(tone_checkpoint), "--out", str(lm)]) == 0
    transcriber = Transcriber(tone_checkpoint, lm=lm)
    expected = transcriber.transcribe(tone_audio(TEXTS[1]))
    lm.unlink()
    transcriber.set_language("de")
    assert transcriber.transcribe(tone_audio(TEXTS[1])) == expected
