import gzip
import itertools
import json
import unicodedata
from pathlib import Path

import pytest

from icefall_stable.data.preparation.listing import list_utterances
from icefall_stable.data.records import Problem, Utterance
from icefall_stable.data.sources.source import SourceConfig, read_sources
from icefall_stable.errors import UserError
from tests.data.corpus import write_audio

CLEAN = 'audio,text,speaker,start,end\na1.wav,"Größe, ""Übung""",Jürgen,0.25,1.5\nb2.wav,zwei,007,61,62.125\n'
SEMICOLONS = 'audio;text;speaker;start;end\na1.wav;"Größe, ""Übung""";Jürgen;0,25;1,5\nb2.wav;zwei;007;61;62,125\n'
EXPECTED = [("a1.wav", 'Größe, "Übung"', "Jürgen", 0.25, 1.25), ("b2.wav", "zwei", "007", 61, 1.125)]


def read(source, **options):
    return list(list_utterances(read_sources(source, SourceConfig(**options), source.parent / "scratch"), "none"))


def read_file(folder, contents, name="table.csv"):
    (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return read(folder / name)


def fields(records):
    return [(Path(one.audio).name, one.text, one.speaker, one.start, one.duration) for one in records]


def texts(records):
    return [record.text for record in records if isinstance(record, Utterance)]


def problems(records):
    return {record.id: record.kind for record in records if isinstance(record, Problem)}


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN,
        *(SEMICOLONS.replace(";", delimiter) for delimiter in ";\t|"),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", ",\n", "\n,,,,\n")),
        gzip.compress(CLEAN.encode()),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.rstrip(),
        CLEAN + CLEAN.splitlines()[0],
        "sep=;\nRecordings, May;;\n\n" + SEMICOLONS + "Total;;;61,25;63,625\n# exported today\n",
        CLEAN.replace("audio,text,speaker,start,end", "File Name, TRANSCRIPT ,Speaker-ID,Start (s),end_time"),
        CLEAN.replace("start,end", "start_ms,End (ms)")
        .replace("0.25,1.5", "250,1500")
        .replace("61,62.125", "61000,62125"),
        CLEAN.replace("61,62.125", "01:01,0:01:02.125"),
        CLEAN.replace(', ""Übung', ',\n""Übung'),
        CLEAN.replace(',"Größe', ' , "Größe').replace('",J', '" , J'),
    ],
    ids=itertools.count(),
)
def test_a_table_gives_the_same_however_it_was_saved(tmp_path, contents):
    assert fields(read_file(tmp_path, contents)) == EXPECTED


def test_odd_first_rows_of_a_table_without_a_header_are_not_taken_for_titles(tmp_path):
    records = read_file(tmp_path, "My clips\na.wav,Hello, world\nb.wav\nc.wav,Yes\nd.wav,No\n")
    assert texts(records) == ["Hello, world", "Yes", "No"]
    assert problems(records) == {"a": "extra-cells", "b": "bad-record"}


def test_a_stray_quote_never_swallows_the_next_row(tmp_path):
    sentences = ['"Er kam', 'Sie ging"', '"Ja", sagte er', "Ende"]
    rows = [f"c\t{number}.mp3\t{sentence}\t2" for number, sentence in enumerate(sentences)]
    assert texts(read_file(tmp_path, "\n".join(["client_id\tpath\tsentence\tup_votes", *rows]))) == sentences


def test_an_unquoted_delimiter_joins_the_text_only_where_that_is_certain(tmp_path):
    records = read_file(tmp_path, "audio,text\na.wav,Hello, world\n")
    assert (texts(records), problems(records)) == (["Hello, world"], {"a": "extra-cells"})
    (problem,) = read_file(tmp_path, "audio,start,end,text\na.wav,0,5,1,5,Hello\n")
    assert problem.unusable and "line 2 has 6 cells for 4 columns" in problem.detail


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("b.wav;x;1,234;2000;", "'1,234' is ambiguous"),
        ("b.wav;x;soon;2;", "'soon' is not a time"),
        ("b.wav;x;-1;2;", "'-1' is not a time"),
        ("b.wav;x;3;2;", "not after its start"),
        ("b.wav;x;;2;", "only one of its start and its end"),
        ("b.wav;x;1;2;../other", "is not train, dev or test"),
        (";x;1;2;", "names no audio file"),
        ("b.wav", "has no text"),
    ],
)
def test_a_bad_row_is_set_aside_with_its_line(tmp_path, row, cause):
    good, bad = read_file(tmp_path, f"audio;text;start;end;split\na.wav;x;0.5;1.5;Validation\n{row}\n")
    assert good.split == "dev"
    assert "line 3" in bad.detail and cause in bad.detail


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "is empty"),
        ("audio,speaker\na.wav,anna\n", "no header row that names an audio column and a text column"),
        ("a.wav,anna,hello\n", "line 1 is 'a.wav,anna,hello'"),
        ("audio,text,Text\n", "line 1, has two columns for the text"),
        (b"PK\x03\x04rest", "workbook"),
        (bytes(range(256)), "not a text file"),
        ("audio,text\na.wav," + "x" * (1 << 22), "line 2, has over"),
        ('{"sources": [], "id": "a"}', "needs audio_filepath and text"),
    ],
    ids=itertools.count(),
)
def test_a_file_that_cannot_be_understood_is_refused_with_the_cause(tmp_path, contents, cause):
    with pytest.raises(UserError, match=cause):
        read_file(tmp_path, contents)


def test_audio_is_found_by_stem_in_a_subfolder_and_in_either_unicode_form(tmp_path):
    paths = [write_audio(tmp_path / "wavs" / name) for name in ("a.flac", "u\u0308.wav", "x/c.wav")]
    records = read_file(tmp_path, "A title\na|One|One\nü.wav|2|Two\nx\\c.wav|3|Three\n")
    assert [Path(record.audio).samefile(path) for record, path in zip(records, paths, strict=True)] == [True] * 3
    assert texts(records) == ["One", "Two", "Three"]


def test_ids_come_from_file_names_and_repeats_are_set_aside(tmp_path):
    records = read_file(tmp_path, "audio,text\nx/a.wav,1\ny/a.wav,2\nx/a.wav,3\n")
    assert [record.id for record in records] == ["a", "y-a", "a"]
    assert records[2].kind == "duplicate-id"


@pytest.mark.parametrize("layout", ["lines", "array", "indented"])
def test_nemo_manifests(tmp_path, layout):
    rows = [
        {"audio_filepath": "a1.wav", "text": EXPECTED[0][1], "speaker": "Jürgen", "offset": 0.25, "duration": 1.25},
        {"audio_filepath": "b2.wav", "text": "zwei", "speaker": 7.0, "duration": "2"},
    ]
    lines = "\n".join(json.dumps(row, indent=2 if layout == "indented" else None) for row in rows)
    records = read_file(tmp_path, json.dumps(rows) if layout == "array" else lines, "manifest.json")
    assert fields(records) == [EXPECTED[0], ("b2.wav", "zwei", "7", 0, None)]
    assert records[1].stated_duration == 2


def test_a_broken_json_line_is_set_aside_alone(tmp_path):
    records = read_file(
        tmp_path, '{"audio": "a.wav", "te\n{"audio": "b.wav", "text": "x"}\n{"audio": "c.wav"}', "m.jsonl"
    )
    assert texts(records) == ["x"]
    assert "line 1 is not JSON" in records[0].detail and "line 3: it has no text" in records[2].detail


def write_kaldi(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (folder / name.replace("_", ".")).write_text(contents, encoding="utf-8")
    return folder


def test_kaldi_folders(tmp_path):
    audio = write_audio(tmp_path / "audio" / "my recording.wav")
    write_kaldi(
        tmp_path / "data" / "dev",
        wav_scp="r1 audio/my recording.wav\n",
        segments="u1 r1 0.25 1.0\nu2 r1 0.5 -1\nu3 r1 0 1\nu4 r9 0 1\n",
        text="u1 größe  eins\nu2\nu4 x\nu5 x\n",
        utt2spk="u1 anna\nu2 u2\n",
    )
    records = read(tmp_path / "data")
    assert records[:2] == [
        Utterance("u1", str(audio), "größe eins", "anna", "dev", 0.25, 0.75),
        Utterance("u2", str(audio), "", None, "dev", 0.5),
    ]
    assert problems(records) == {"u3": "no-text", "u4": "bad-record", "u5": "bad-record"}


def test_kaldi_commands_run_only_when_allowed(tmp_path):
    audio = write_audio(tmp_path / "kaldi" / "a.wav")
    folder = write_kaldi(audio.parent, wav_scp="a touch ran; cat a.wav |\nb exit 3 |\n", text="a x\nb y\n")
    with pytest.raises(UserError, match="--allow-commands true"):
        read(folder)
    assert not (folder / "ran").exists()
    good, bad = read(folder, allow_commands=True)
    assert Path(good.audio).read_bytes() == audio.read_bytes()
    assert "status 3" in bad.detail


def test_folders_of_audio_and_text(tmp_path):
    root = tmp_path / "corpus"
    for name in ("train/anna/a.wav", "train/anna/._a.wav", "Test/b.WAV", "Test/c.flac"):
        write_audio(root / name)
    (root / "train/anna/a.txt").write_bytes("Größe\r\neins\r\n".encode("utf-16"))
    (root / "Test/b.WAV.TXT").write_bytes("„groß“ für".encode("cp1252"))
    (root / "Test/d.txt").write_text("x"), (root / "README.txt").write_text("x")
    records = read(root)
    found = [(one.id, one.text, one.speaker, one.split) for one in records if isinstance(one, Utterance)]
    assert found == [("b", "„groß“ für", None, "test"), ("a", "Größe eins", "anna", "train")]
    assert problems(records) == {"c": "no-text", "d": "unreadable"}


def test_lhotse_cuts(tmp_path):
    from lhotse import CutSet, Recording, SupervisionSegment

    cut = Recording.from_file(write_audio(tmp_path / "a.wav")).to_cut().truncate(offset=0.25, duration=1.0).with_id("c")
    cut.supervisions = [SupervisionSegment(f"s{n}", "a", n / 2, 0.5, text=f"t{n}", speaker="anna") for n in (0, 1)]
    CutSet.from_cuts([cut, cut.perturb_speed(1.1), cut.pad(3).with_id("padded")]).to_file(tmp_path / "cuts.jsonl.gz")
    *utterances, padded = read(tmp_path / "cuts.jsonl.gz")
    assert fields(utterances) == [("a.wav", "t0", "anna", 0.25, 0.5), ("a.wav", "t1", "anna", 0.75, 0.5)]
    assert padded.id == "padded" and "MixedCut" in padded.detail
