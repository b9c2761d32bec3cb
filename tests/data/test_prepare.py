import errno
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from icefall_stable.cli.main import main
from icefall_stable.common.locks import hold_data
from icefall_stable.data.audio import read_audio
from icefall_stable.data.config import CorpusConfig
from icefall_stable.data.manifests.manifest import read_jsonl
from icefall_stable.data.preparation import manifests, shards
from icefall_stable.data.preparation.config import TokenConfig
from icefall_stable.data.preparation.tokens import TokenRate, recommend, without_outliers
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import UserError
from icefall_stable.features.fbank import compute_fbank
from tests.support.corpus import held_out_splits, load_split, make_prepared, read_split, tone_audio, write_audio

STORAGE_ERROR = 2**-6 + 1e-4


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def prepare(recordings, data, monkeypatch):
    monkeypatch.setattr(shards, "_MAX_SHARD_SIZE", 4)
    return lambda *flags: main(
        ["prepare", str(recordings), "--data-dir", str(data), "--num-jobs", "1", *map(str, flags)]
    )


def archives(data):
    return {path.name: path.stat().st_mtime_ns for path in data.glob("fbank/feats/*.lca")}


def test_prepared_data_has_the_features_of_its_audio_and_splits_by_speaker(prepare, recordings, data, capsys):
    assert prepare("--num-jobs", 2) == 0
    assert "The largest size that works is" in capsys.readouterr().err
    cuts = {split: read_split(data, split) for split in ("train", "dev", "test")}
    assert [len(split) for split in cuts.values()] == [18, 3, 3]
    speakers = [{cut["supervisions"][0]["speaker"] for cut in split.values()} for split in cuts.values()]
    assert sum(map(len, speakers)) == len(set.union(*speakers)) == 4
    assert Counter(round(cut["duration"], 2) for cut in cuts["train"].values()) == {1.3: 6, 1.44: 6, 1.18: 6}
    features, rejected = load_split(data, "dev")
    assert not rejected and set(features) == set(cuts["dev"])
    for name, stored in features.items():
        np.testing.assert_allclose(
            stored, compute_fbank(read_audio(recordings.parent / f"{name}.wav")), atol=STORAGE_ERROR
        )
    tokenizer = PreparedData(CorpusConfig(data_dir=data)).tokenizer
    assert (data / "lang_bpe_40" / "tokens.txt").read_text(encoding="utf-8") == tokenizer.tokens_txt()


def test_lhotse_and_on_the_fly_features_agree_with_what_is_stored(tmp_path, data):
    from lhotse import load_manifest, validate

    soundfile.write(tmp_path / "long.flac", np.stack([tone_audio("ONE TWO " * 9, 44100)] * 2, axis=1), 44100)
    (tmp_path / "t.csv").write_text("audio,text,start,end\nlong.flac,ONE TWO,0.4,6.5\nlong.flac,SIX TWO,6,7.3\n")
    assert main(["prepare", str(tmp_path / "t.csv"), "--data-dir", str(data), "--held-out-share", "0"]) == 0
    stored, computed = (load_split(data, "train", on_the_fly_feats=flag)[0] for flag in (False, True))
    cuts = load_manifest(data / "fbank" / "corpus_cuts_train.jsonl.gz")
    assert len(cuts) == 6
    for cut in cuts:
        validate(cut, read_data=True)
        np.testing.assert_array_equal(cut.load_features(), stored[cut.id])
        assert (computed[cut.id] - stored[cut.id]).abs().mean() < 0.05


def test_a_moved_folder_works_from_any_directory_without_its_audio(prepare, recordings, data, tmp_path, monkeypatch):
    prepare()
    shutil.rmtree(recordings.parent)
    moved = data.rename(tmp_path / "elsewhere ü")
    monkeypatch.chdir(moved / "fbank")
    features, rejected = load_split(moved, "train")
    assert (len(features), rejected) == (18, [])
    assert PreparedData(CorpusConfig(manifest_dir=moved / "fbank")).tokenizer.vocab_size > 10


@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda old: old[:100], "cut short"), (lambda old: old[::-1], "changed")]
)
def test_a_damaged_archive_is_noticed_and_only_it_is_redone(prepare, data, damage, cause):
    prepare()
    before = archives(data)
    victim = data / "fbank" / "feats" / next(iter(read_split(data, "dev").values()))["features"]["storage_path"]
    whole = victim.read_bytes()
    victim.write_bytes(damage(whole))
    assert cause in load_split(data, "dev")[1][0].detail
    assert prepare("--stage", 3) == 2
    assert prepare() == 0
    assert victim.read_bytes() == whole
    assert [name for name, time in archives(data).items() if before[name] != time] == [victim.name]


@pytest.mark.parametrize(("module", "step", "calls"), [(shards, "examine", 6), (manifests, "_manifest_pieces", 1)])
def test_an_interrupted_preparation_is_not_trusted_and_continues(prepare, data, monkeypatch, module, step, calls):
    real, count = getattr(module, step), iter(range(calls, -1, -1))

    def interrupt_later(*args):
        if not next(count):
            raise KeyboardInterrupt
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(module, step, interrupt_later)
        assert prepare() == 130
    with pytest.raises(UserError, match=r"did not finish|has no manifests"):
        PreparedData(CorpusConfig(data_dir=data))
    done = archives(data)
    (litter := data / "fbank" / "feats" / ".partial-1-shard-0.lca").touch()
    assert prepare() == 0
    assert done and done.items() <= archives(data).items()
    assert len(load_split(data, "train")[0]) == 18 and not litter.exists()


@pytest.mark.parametrize("writing", ["*.lca", "shards.json", "*_cuts_dev.jsonl.gz", "problems.jsonl", "bpe.model"])
def test_a_killed_preparation_ends_as_an_unbroken_one(prepare, data, tmp_path, writing):
    def run_until_killed():
        main_process, replace = os.getpid(), Path.replace

        def kill_or_replace(partial, target):
            if target.match(writing):
                os.kill(main_process, signal.SIGKILL)  # from a worker, if it is an archive; that one lives on
            return replace(partial, target)

        torch.set_num_threads(1)
        Path.replace = kill_or_replace
        prepare("--num-jobs", 2)

    def result():
        names = {path.relative_to(data) for path in data.rglob("*")}
        cuts = [read_split(data, split) for split in ("train", "dev", "test")]
        return names, cuts, [path.read_bytes() for path in sorted([*data.rglob("*.lca"), *data.rglob("tokens.txt")])]

    process = multiprocessing.get_context("fork").Process(target=run_until_killed)
    process.start()
    # The workers hold this pipe open too, so it shows that none is left behind.
    assert wait([process.sentinel], timeout=60)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with pytest.raises(UserError):
        PreparedData(CorpusConfig(data_dir=data)).tokenizer  # noqa: B018
    assert prepare() == 0
    continued = result()
    data.rename(tmp_path / "continued")
    assert prepare() == 0
    assert continued == result()


def test_changed_audio_and_texts_are_prepared_again(prepare, recordings, data):
    prepare("--held-out-share", 0, "--token-type", "word")
    soundfile.write(recordings.parent / "u0.wav", tone_audio("ONE"), 16000)
    recordings.write_text(recordings.read_text().replace("SIX", "SEVEN"))
    prepare("--held-out-share", 0, "--token-type", "word", "--remove-unused", 1)
    cuts = read_split(data, "train")
    assert cuts["u0"]["duration"] == 0.5
    assert "▁SEVEN" in (data / "lang_word" / "tokens.txt").read_text(encoding="utf-8")
    assert len(archives(data)) == len({cut["features"]["storage_path"] for cut in cuts.values()})


def test_tokenizers_live_side_by_side_and_the_last_is_the_default(prepare, data):
    prepare("--vocab-size", 16)
    prepare("--stage", 5, "--token-type", "char")
    sizes = [
        PreparedData(CorpusConfig(data_dir=data, bpe_model=path)).tokenizer.vocab_size
        for path in (None, data / "lang_bpe_16" / "bpe.model")
    ]
    assert sizes == [14, 16]


def test_given_splits_are_kept(prepare, recordings, data):
    (recordings.parent / "test.csv").write_text("id,audio,text\nextra,u0.wav,ONE\n")
    prepare("--test-source", recordings.parent / "test.csv")
    assert list(read_split(data, "test")) == ["extra"] and len(read_split(data, "dev")) == 3
    assert "u0" not in read_split(data, "train")
    assert ("u0", "leakage", True) in [
        (one["id"], one["kind"], one["unusable"]) for one in read_jsonl(data / "problems.jsonl")
    ]


def test_it_stops_when_most_records_are_bad(prepare, recordings, data, capsys):
    for number in range(7):
        (recordings.parent / f"u{number}.wav").unlink()
    assert prepare() == 2
    assert "Most records are bad: 7 of 12" in capsys.readouterr().err
    assert len(list(read_jsonl(data / "problems.jsonl"))) == 7 and not read_split(data, "train")


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        (None, "prepared in another way"),
        ({"corpus": "an4"}, "holds the corpus 'an4'"),
        ({"format_version": 2}, "newer"),
    ],
)
def test_other_data_is_never_overwritten(prepare, data, capsys, description, cause):
    path = make_prepared(data) / "prepared.json"
    path.write_text(json.dumps({"format_version": 1} | description)) if description else path.unlink()
    assert prepare() == 2
    assert cause in capsys.readouterr().err
    assert len(read_split(data, "train")) == 24


def test_two_preparations_do_not_share_a_folder(prepare, data, capsys):
    data.mkdir()
    script = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    command = [sys.executable, "-c", script, data / ".prepare.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert prepare() == 2
        other.communicate(b"\n")
    assert "Another preparation" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("num_speakers", "num_texts", "grouping"), [(40, 400, "speaker"), (1, 300, "text"), (2, 10, "id")]
)
def test_what_is_held_out(num_speakers, num_texts, grouping):
    entries = [
        {"id": f"u{n}", "speaker": f"s{n % num_speakers}", "text": f"t{n % num_texts}", "split": None}
        for n in range(400)
    ]
    hold_out, splits = held_out_splits(entries, 0.1)
    sizes = Counter(splits)
    assert 38 <= sizes["dev"] <= 41 and 38 <= sizes["test"] <= 41
    groups = {(entry[grouping], split) for entry, split in zip(entries, splits, strict=True)}
    assert hold_out.grouping == grouping and len(groups) == len({group for group, _ in groups})


@pytest.mark.parametrize(
    ("shares", "advice"),
    [
        ([0, 0, 0], "--vocab-size 100 with --subsampling-factor 4"),
        ([0.02, 0, 0], "--vocab-size 500 with --subsampling-factor 4"),
        ([0.02, 0.01, 0], "--vocab-size 100 with --subsampling-factor 2"),
        ([0.02, 0.01, 0.01], "--t-less-than-s keep"),
    ],
)
def test_the_recommended_setting(shares, advice):
    settings = zip([100, 500, 100], [4, 4, 2], shares, strict=True)
    rates = [TokenRate(TokenConfig(size), size, factor, share, 0.5, 0.7) for size, factor, share in settings]
    assert advice in recommend(rates, 100)


def test_a_few_wrong_labels_do_not_choose_the_setting():
    usual = [("x" * (20 + number % 9), 2.0) for number in range(300)]
    assert without_outliers([*usual, *[("x" * 70, 1.0)] * 6]) == usual
    assert len(without_outliers([*usual, *[("x" * 70, 1.0)] * 30])) == 330


def roles(data):
    """The split of each utterance's audio file."""
    cuts = ((split, cut) for split in ("train", "dev", "test") for cut in read_split(data, split).values())
    return {Path(cut["recording"]["sources"][0]["source"]).stem: split for split, cut in cuts}


@pytest.fixture
def prepare_rows(tmp_path, data):
    """Prepares the clips of these numbers, from a table whose ids are its row numbers."""

    def run(numbers, *flags, columns=lambda number: ","):
        rows = ["id,audio,text,speaker,labelled_by"]
        for row, number in enumerate(numbers):
            if not (path := tmp_path / "clips" / f"c{number}.wav").exists():
                write_audio(path, "ONE", seed=number)
            rows.append(f"{row},{path},{''.join('abcdefghij'[int(d)] for d in str(number))},{columns(number)}")
        (tmp_path / "t.csv").write_text("\n".join(rows))
        options = ["--num-jobs", "1", "--perturb-speed", "0", "--stop-stage", "3", "--held-out-share", "0.1"]
        return main(["prepare", str(tmp_path / "t.csv"), "--data-dir", str(data), *options, *flags])

    return run


@pytest.mark.parametrize("has_history", [True, False])
@pytest.mark.parametrize("columns", [lambda n: ",", lambda n: f"s{n // 2 % 35},"], ids=["sentences", "speakers"])
def test_utterances_keep_their_split(prepare_rows, data, columns, has_history):
    prepare_rows(range(20, 60), columns=columns)
    first = roles(data)
    if not has_history:  # as in a folder from an earlier release
        (data / "stages" / "splits.npz").unlink()
    prepare_rows(range(50), columns=columns)
    prepare_rows(range(80), columns=columns)
    last = roles(data)
    assert first.items() <= last.items()
    assert all(4 <= count <= 14 for split, count in Counter(last.values()).items() if split != "train")
    assert not (data / "problems.jsonl").read_text()


def test_what_was_trained_on_is_held_out_only_on_request(prepare_rows, data, capsys):
    prepare_rows(range(10), "--held-out-share", "0")
    prepare_rows(range(10))
    assert set(roles(data).values()) == {"train"} and "--replace true draws" in capsys.readouterr().err
    prepare_rows(range(10), "--replace", "true")
    assert set(roles(data).values()) == {"train", "dev", "test"}


def test_another_source_replaces_a_corpus_only_on_request(prepare_rows, data, capsys):
    prepare_rows(range(10))
    before = roles(data)
    assert prepare_rows(range(10, 20)) == 2
    assert "prepared from another source" in capsys.readouterr().err and roles(data) == before
    assert prepare_rows(range(10, 20), "--replace", "true") == 0
    assert Counter(roles(data).values()) == {"train": 8, "dev": 1, "test": 1} and "c10" in roles(data)


def test_a_models_labels_are_marked_and_only_trained_on(prepare_rows, data):
    prepare_rows(range(20), columns=lambda number: ",model" * (number >= 4) or ",")
    marked = [cut for cut in read_split(data, "train").values() if cut["supervisions"][0].get("custom")]
    assert len(marked) == 16 and marked[0]["supervisions"][0]["custom"] == {"labelled_by": "model"}
    assert len(read_split(data, "dev")) == len(read_split(data, "test")) == 1
    assert json.loads((data / "prepared.json").read_text())["splits"]["train"]["model_labelled"] == 16


def test_a_folder_that_a_run_holds_is_not_prepared_again(prepare, data, capsys):
    prepare()
    context = multiprocessing.get_context("fork")
    held, done = context.Event(), context.Event()

    def run():
        with hold_data(data):
            held.set()
            done.wait(60)

    (process := context.Process(target=run)).start()
    assert held.wait(60)
    statuses = [prepare(), prepare("--stage", 5, "--token-type", "char")]
    done.set()
    process.join()
    assert statuses == [2, 0] and "A run is using" in capsys.readouterr().err
    assert prepare() == 0


def test_audio_that_moved_with_its_folder_is_found(prepare, recordings, data, tmp_path_factory):
    prepare()
    before, moved = roles(data), tmp_path_factory.mktemp("moved")
    for folder in (data, recordings.parent):
        shutil.move(folder, moved)
    features, rejected = load_split(moved / "data", "train", on_the_fly_feats=True)
    assert (len(features), rejected) == (18, [])
    assert main(["prepare", str(moved / "source/table.csv"), "--data-dir", str(moved / "data"), "--num-jobs", "1"]) == 0
    assert roles(moved / "data") == before


def test_noise_from_any_folder(prepare, data, tmp_path):
    for name, text in [("door", "ONE"), ("street/cars", "SIX " * 30)]:
        write_audio(tmp_path / "noise" / f"{name}.flac", text, rate=22050)
    assert prepare("--noise-dir", tmp_path / "noise") == 0
    np.testing.assert_allclose(PreparedData(CorpusConfig(data)).noise_cuts(True).durations(), [0.5, 10, 2.1], atol=1e-3)


def test_a_guessed_text_is_reported_or_dropped_and_a_long_recording_points_to_align(prepare, recordings, data, capsys):
    write_audio(recordings.parent / "long.wav", "ONE " * 160, rate=2000)
    recordings.write_text(recordings.read_text().replace("u0.wav,ONE", "u0.wav,* ONE") + f"long,long,{'ONE ' * 160},\n")
    for policy in ("keep", "drop"):
        prepare("--language", "en", "--uncertain-text", policy, "--stop-stage", 3, "--perturb-speed", 0)
        (problem,) = (one for one in read_jsonl(data / "problems.jsonl") if one["id"] == "u0")
        assert problem["kind"] == "uncertain-text" and ("u0" in roles(data)) == (policy == "keep")
    assert "`icefall-stable align` cuts" in capsys.readouterr().err


def test_a_full_disk_names_the_file(prepare, data, monkeypatch, capsys):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shards, "store_features", fill_disk)
    assert prepare() == 2
    assert f"error: {data}/fbank/feats/shard-" in capsys.readouterr().err
