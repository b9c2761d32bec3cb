"""The page in headless Chromium, opened from disk."""

import csv
import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from icefall_stable.cli.main import main
from icefall_stable.data.manifests.cuts import cut_text
from icefall_stable.data.sources.source import SourceConfig
from icefall_stable.decoding.align.mismatch import find_mismatches
from icefall_stable.decoding.recognizer import Recognizer
from icefall_stable.decoding.scoring.rates import Result, score_results
from icefall_stable.review.page import render
from icefall_stable.review.utterances import confusions, rows_of
from tests.support.corpus import read_split, write_audio
from tests.support.runs import run

NASTY_ID = '=HYPERLINK("x")</script><img src=x onerror=alert(1)>'
# id, speaker, what is said, and its label
TEST_SET = [
    ("right", "ann", "ONE TWO THREE", "ONE TWO THREE"),
    ("007", "ann", "SIX FOUR", "SIX FIVE"),
    (NASTY_ID, "<b>bob</b>", "TWO SIX ONE", "FOUR FIVE FOUR THREE"),
    ("added", "<b>bob</b>", "THREE ONE FIVE", "THREE FIVE"),
]
TRAIN_SET = [("t1", "cy", "ONE FIVE", "ONE FIVE"), ("t2", "cy", "FOUR TWO SIX", "THREE THREE ONE")]
DEV_SET = [("d1", "di", "FIVE SIX", "FIVE SIX")]


def prepare(folder, *flags):
    usual = ["--language", "none", "--token-type", "word", "--num-jobs", "1", "--data-dir", folder / "data"]
    return main(["prepare", *map(str, [folder / "table.csv", *usual, *flags])])


def review(folder, name, *flags):
    assert main(["review", *map(str, ["--data-dir", folder / "data", "--out", folder / name, *flags])]) == 0
    return folder / name


def content_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    rows = [(*row, split) for split, own in (("test", TEST_SET), ("train", TRAIN_SET), ("dev", DEV_SET)) for row in own]
    with (folder / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("id", "audio", "speaker", "text", "split")]
            + [
                (name, write_audio(folder / f"{number}.wav", said, seed=number).name, speaker, label, split)
                for number, (name, speaker, said, label, split) in enumerate(rows)
            ]
        )
    assert prepare(folder) == 0
    return folder


@pytest.fixture(scope="module")
def report(corpus, tone_checkpoint):
    return review(corpus, "review.html", "--checkpoint", tone_checkpoint)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "These tests need chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"], timeout=120e3
        )


@pytest.fixture
def page(browser):
    """Any error, dialog, breach of the policy or request for another file fails the test."""
    expect.set_options(timeout=30e3)
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda one: one.is_navigation_request() or one.url.startswith("data:") or faults.append(one))
        yield page
    assert faults == []


def listed(page):
    return page.locator(".row .id").all_text_contents()


def test_a_person_listens_filters_and_corrects_and_prepare_has_the_labels(page, report, corpus, tmp_path):
    page.goto(report.as_uri())
    assert "holds the recordings of 4 utterances" in page.inner_text("#recordings")
    assert listed(page) == [NASTY_ID, "007", "added", "right"]
    assert page.locator(".row .id").first.locator("..").inner_text().count("suspect label") == 1
    assert page.locator("img, b").count() == 0

    page.keyboard.press("j")
    page.keyboard.press("Space")
    page.wait_for_selector(".row.current.playing")
    page.wait_for_selector(".row.current:not(.playing)")
    assert page.evaluate("player.currentTime") == pytest.approx(0.9, abs=0.1)
    assert page.locator(".row.current mark.substitution").all_text_contents() == ["FIVE", "FOUR"]

    page.click("button:has-text('3 utterances with errors')")
    assert listed(page) == [NASTY_ID, "007", "added"]
    page.select_option("#speaker", "<b>bob</b>")
    assert listed(page) == [NASTY_ID, "added"]
    page.select_option("#kind", "insertion")
    assert listed(page) == ["added"]
    page.click("#clear")
    page.click(".chips button:has-text('added ONE')")
    assert listed(page) == ["added"]
    page.keyboard.press("x")
    page.click("#clear")
    page.keyboard.press("/")
    page.keyboard.type("six")
    assert listed(page) == [NASTY_ID, "007"]

    label = '=1+1, "كلمة" ; 你好'
    page.keyboard.press("Enter")
    page.keyboard.press("e")
    page.fill("textarea", label)
    for key in ("Enter", "j", "h", "Enter", "e", "z", "Escape"):
        page.keyboard.press(key)
    page.reload()
    assert page.locator(".corrected").all_text_contents() == [label, "SIX FOUR"]
    assert page.locator(".row.unusable .id").all_text_contents() == ["added"]
    with page.expect_download() as download:
        page.keyboard.press("d")
    download.value.save_as(table := tmp_path / "corrections.csv")

    rows = list(csv.reader(table.read_text("utf-8-sig").splitlines()))
    assert [row[:3] for row in rows[1:]] == [
        [f"'{NASTY_ID}", "correct", f"'{label}"],
        ["'007", "correct", "SIX FOUR"],
        ["added", "unusable", ""],
    ]
    source = (corpus / "table.csv").read_bytes()
    assert prepare(corpus, "--corrections", table, "--data-dir", tmp_path / "data") == 0
    labels = {name: cut_text(cut) for name, cut in read_split(tmp_path / "data", "test").items()}
    assert labels == {"right": "ONE TWO THREE", "007": "SIX FOUR", NASTY_ID: label}
    assert (corpus / "table.csv").read_bytes() == source


def test_the_keys_work_after_a_choice_and_with_caps_lock_and_an_unchanged_label_keeps_its_marks(page, report):
    page.goto(report.as_uri())
    page.focus("#kind")
    page.select_option("#kind", "wrong")
    for key in ("J", "R", "E", "Enter", "J", "X", "E", "Enter"):
        page.keyboard.press(key)
    assert page.locator(".row:has-text('Confirmed') .id").all_text_contents() == ["007"]
    assert page.locator(".row.unusable .id").all_text_contents() == ["added"]


def test_a_run_is_shown_with_its_start_and_curves_and_compared(page, corpus, tone_checkpoint, tones, tmp_path):
    run(tones, start := tmp_path / "start")
    run(tones, exp_dir := tmp_path / "exp", tensorboard=True, log_interval=2, init_from=start / "epoch-1.pt")
    before = sorted(exp_dir.rglob("*"))
    path = review(corpus, "compared.html", "--exp-dir", exp_dir, "--compare", tone_checkpoint, "--max-clips", 1)
    assert sorted(exp_dir.rglob("*")) == before
    split = content_of(path)["splits"][0]
    assert split["other"]["wer"] == pytest.approx(100 * 6 / 11)
    assert split["change"]["difference"] == pytest.approx(split["wer"] - split["other"]["wer"])
    page.goto(path.as_uri())
    assert "chosen" in page.inner_text("#rates") and "No significant difference" in page.inner_text("#rates")
    assert "against the run's start" in page.inner_text("#rates") and str(tmp_path) not in path.read_text()
    assert page.locator("#run polyline").count() == 3
    assert "State: done, after 1 start" in page.inner_text("#run")
    assert page.locator(".play:enabled").count() == 1
    page.click(f"button:has-text('{split['change']['worse']} utterances worse')")
    assert "right" in listed(page) and len(listed(page)) == split["change"]["worse"]
    flags = ["--checkpoint", tone_checkpoint, "--compare", exp_dir, "--data-dir", tones, "--splits", "train"]
    page.goto(review(corpus, "seen.html", *flags, "--max-clips", 0).as_uri())
    assert "The other model was trained on 24 of these" in page.inner_text("#rates")


def test_right_to_left_and_chinese_text_read_properly(page, report, tmp_path):
    content = content_of(report)
    texts = [("zh", "今天天气很好", "今天天汽好"), ("ar", "ذهب الولد إلى المدرسة", "Bob البنت إلى المدرسة")]
    rows = [row for result in texts for row in rows_of("test", score_results([Result(*result)]), None)]
    content |= {"rows": [row.to_dict() for row in rows], "confusions": confusions(rows)}
    (path := tmp_path / "scripts.html").write_text(render(content), encoding="utf-8")
    page.goto(path.as_uri())
    lines = page.locator(".text")
    assert lines.all_text_contents() == [text for _, *pair in texts for text in pair]
    assert lines.evaluate_all("all => all.map(one => getComputedStyle(one).direction)") == ["ltr", "ltr", "rtl", "rtl"]
    assert page.locator("mark").all_text_contents() == ["气", "很", "汽", "ذهب", "الولد", "Bob", "البنت"]
    page.fill("#word", "天气")
    assert listed(page) == ["zh"]


def test_the_rates_are_decodes_and_training_has_no_speed_copies(corpus, report, tone_checkpoint, tmp_path, capsys):
    flags = ["--checkpoint", tone_checkpoint, "--data-dir", corpus / "data", "--exp-dir", tmp_path]
    assert main(["decode", *map(str, flags)]) == 0
    split = content_of(report)["splits"][0]
    assert "WER {:.2f}% [{:.2f}, {:.2f}]".format(split["wer"], *split["wer_interval"]) in capsys.readouterr().out
    assert "default-src 'none'" in report.read_text()
    rows = content_of(review(corpus, "train.html", *flags[:2], "--splits", "train", "--max-clips", 0))["rows"]
    assert [(row["id"], row["suspect"], "clip" in row) for row in rows] == [("t2", True, False), ("t1", False, False)]


def test_audio_is_encoded_once_for_the_texts_and_the_misfits(corpus, tone_checkpoint, monkeypatch):
    encode, encoded = Recognizer.encode, []
    monkeypatch.setattr(Recognizer, "encode", lambda one, batch: encoded.extend(batch) or encode(one, batch))
    rows = content_of(review(corpus, "once.html", "--checkpoint", tone_checkpoint, "--max-clips", 0))["rows"]
    assert len(encoded) == len(rows)
    problems = find_mismatches(corpus / "table.csv", SourceConfig("none"), tone_checkpoint, max_misfit=0)
    misfits = {one.id: float(re.search(r"misfit (\S+);", one.detail)[1]) for one in problems}
    assert [row["misfit"] for row in rows] == pytest.approx([misfits[row["id"]] for row in rows], abs=0.1)


def test_a_last_word_is_waited_for_as_in_decode(corpus, tone_checkpoint, monkeypatch):
    waited = []
    monkeypatch.setattr(Recognizer, "with_last_word", lambda _, features: waited.append(features) or features.clone())
    rows = content_of(review(corpus, "waited.html", "--checkpoint", tone_checkpoint, "--max-clips", 0))["rows"]
    assert len(waited) == len([row for row in rows if "misfit" in row]) == len(TEST_SET)


def test_an_export_is_reviewed_from_onnx_and_the_page_names_no_folder(corpus, report, tone_checkpoint, tmp_path):
    shutil.copytree(corpus, own := tmp_path / "my calls", ignore=shutil.ignore_patterns("data", "*.html"))
    assert prepare(own) == 0
    (own / "0.wav").unlink()
    assert main(["export", "--checkpoint", str(tone_checkpoint), "--out-dir", str(own / "out"), "--int8", "false"]) == 0
    path = review(own, "onnx.html", "--checkpoint", own / "out", "--onnx", "float32", "--compare", tone_checkpoint)
    content = content_of(path)
    assert content["model"]["weights"] == "pretrained-onnx-float32"
    assert [row["hypothesis"] for row in content["rows"]] == [row["hypothesis"] for row in content_of(report)["rows"]]
    assert "0.wav" in content["rows"][-1]["no_clip"]
    assert "my calls" not in path.read_text() and tmp_path.name not in path.read_text()


def test_features_alone_give_a_page_without_audio_and_other_files_are_kept(tones, tone_checkpoint, tmp_path, capsys):
    flags = ["review", "--checkpoint", str(tone_checkpoint), "--data-dir", str(tones), "--out"]
    (mine := tmp_path / "mine.html").write_text("mine")
    assert main([*flags, str(mine)]) == main([*flags, str(tmp_path / "table.csv")]) == 2
    assert mine.read_text() == "mine"
    assert main([*flags, str(tmp_path / "new.html")]) == 0
    assert "6 utterance(s) are on the page without audio" in capsys.readouterr().err
    assert {row["no_clip"] for row in content_of(tmp_path / "new.html")["rows"]} == {"it has no recording"}
