"""The default vocabulary follows the amount of text, and `prepare` recommends it."""

import itertools
import json
import shutil
import string

import numpy as np
import pytest

from icefall_stable.cli.main import main
from icefall_stable.data.preparation.config import TokenConfig
from icefall_stable.data.preparation.tokens import TokenRate, measure_rates, recommend, suitable_size
from icefall_stable.data.prepared import PreparedData
from icefall_stable.text.vocabulary import DEFAULT_SIZES, size_for_text, train_tokenizer
from icefall_stable.training.plan import plan_run
from icefall_stable.training.state.initial import choose_tokenizer
from icefall_stable.training.state.start import Start
from tests.support.corpus import write_audio


def sentences(count, letters=string.ascii_lowercase):
    """Of 50 characters each, from 300 words of which some are common."""
    generator = np.random.default_rng(0)
    words = ["".join(generator.choice(list(letters), 4)) for _ in range(300)]
    shares = 1 / np.arange(1, 301)
    return [" ".join(row) + "s" for row in generator.choice(words, (count, 10), p=shares / shares.sum())]


@pytest.mark.parametrize(
    ("characters", "size"), [(50, 40), (10_000, 40), (23_000, 60), (95_000, 125), (1_300_000, 500)]
)
def test_the_size_grows_with_the_text(characters, size):
    assert size_for_text(sentences(characters // 50)) == size


def test_repeated_sentences_add_no_text():
    assert size_for_text(sentences(460) * 100) == 60


def test_no_more_is_read_than_the_largest_size_needs():
    assert size_for_text(f"{number:0100}" for number in itertools.count()) == 500


@pytest.mark.parametrize(("first", "count", "size"), [("ക", 36, 60), ("ᐁ", 110, 125), ("一", 5000, 500)])
def test_the_alphabet_fits_or_each_character_is_a_token(first, count, size):
    texts = sentences(100, [chr(ord(first) + number) for number in range(count)])
    assert size_for_text(texts) == size
    tokenizer = train_tokenizer(texts, "unigram", size)
    assert not any(token == tokenizer.unk_id or tokenizer.is_byte(token) for token in tokenizer.encode(" ".join(texts)))


def test_fast_speech_gets_the_first_size_whose_tokens_fit_into_its_frames():
    texts, fast = sentences(100), [(text, 1.6) for text in sentences(100)]
    assert suitable_size(texts, lambda: [(text, 4.0) for text in texts], TokenConfig()) == 40
    place = DEFAULT_SIZES.index(suitable_size(texts, lambda: fast, TokenConfig()))
    tokenizers = [train_tokenizer(texts, "unigram", size) for size in DEFAULT_SIZES[place - 1 : place + 1]]
    assert [measure_rates(fast, TokenConfig(), one)[0].comfortable for one in tokenizers] == [False, True]


@pytest.mark.parametrize(
    ("chosen", "suitable", "advice"), [(500, 60, 60), (100, 60, 100), (60, 500, 500), (5000, 500, 5000)]
)
def test_a_size_is_recommended_unless_it_is_far_from_the_suitable_one(chosen, suitable, advice):
    rates = [TokenRate(TokenConfig(size), size, 4, 0.0, 0.3, 0.5) for size in (chosen, suitable)]
    assert recommend(rates, suitable).startswith(f"Recommended: --vocab-size {advice} with")


@pytest.fixture
def prepare(tmp_path, capsys):
    """Returns the tokenizer's folder, and the log."""

    def prepare(texts, *flags):
        for number, text in enumerate(texts):
            write_audio(tmp_path / f"source/{number}.wav", "ONE " * 12, seed=number).with_suffix(".txt").write_text(
                text
            )
        fixed = "--held-out-share 0 --perturb-speed 0 --store-features 0 --num-jobs 1"
        assert (
            main(["prepare", str(tmp_path / "source"), "--data-dir", str(tmp_path / "data"), *fixed.split(), *flags])
            == 0
        )
        description = json.loads((tmp_path / "data/prepared.json").read_text())
        return description["tokenizer"].partition("/")[0], capsys.readouterr().err

    return prepare


def test_the_default_grows_with_a_folder_and_a_given_size_stays(prepare, monkeypatch):
    monkeypatch.setattr("icefall_stable.text.vocabulary._TOKENS_PER_ROOT", 2.0)
    folder, log = prepare(sentences(8))
    assert folder == "lang_bpe_40" and "Recommended: --vocab-size 40 with" in log
    assert prepare(sentences(16))[0] == "lang_bpe_60"
    assert prepare(sentences(16), "--vocab-size", "35")[0] == prepare(sentences(30))[0] == "lang_bpe_35"


@pytest.mark.parametrize(("flags", "size"), [((), 80), (("--vocab-size", "40"), 40)])
def test_the_default_grows_with_the_data_that_a_run_adds(prepare, tmp_path, monkeypatch, flags, size):
    monkeypatch.setattr("icefall_stable.text.vocabulary._TOKENS_PER_ROOT", 2.0)
    prepare(sentences(30, "abcdefgh"))
    added = (tmp_path / "data").rename(tmp_path / "added")
    shutil.rmtree(tmp_path / "source")
    prepare(sentences(8, "abcdefgh"), *flags)
    config = plan_run({"data_dir": tmp_path / "data", "add_data": (added,), "exp_dir": tmp_path / "exp"})
    assert choose_tokenizer(config, PreparedData(config.corpus), Start()).vocab_size == size


@pytest.mark.parametrize("texts", [["one two", "two six"], sentences(30)], ids=["few-words", "many-words"])
def test_a_size_that_the_texts_do_not_allow_is_not_recommended(prepare, tmp_path, texts):
    folder, log = prepare(texts, "--vocab-size", "500")
    largest = len((tmp_path / "data" / folder / "tokens.txt").read_text(encoding="utf-8").splitlines())
    assert f"The largest size that works is {largest}" in log
    assert f"Recommended: --vocab-size {min(largest, 40)} with" in log
