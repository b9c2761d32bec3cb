"""What nobody said, and what has to be guessed, reach no label."""

import pytest

from icefall_stable.data.preparation.listing import list_utterances
from icefall_stable.data.records import Utterance
from icefall_stable.text.normalization import normalize_text, uncertain_parts


def labels(texts, language="none", **options):
    """None for a text that is set aside."""
    records = [Utterance(str(number), f"{number}.wav", text, speaker="Zoe") for number, text in enumerate(texts)]
    kept = {one.id: one.text for one in list_utterances(records, language, **options) if isinstance(one, Utterance)}
    return [kept.get(record.id) for record in records]


@pytest.mark.parametrize(
    ("written", "label"),
    [
        ("Agent: Hello.", "Hello."),
        ("NORA: Hi. OWEN (V.O.): Bye.", "Hi. Bye."),
        ("Speaker 2: Yes. - SPEAKER_01: No.", "Yes. No."),
        ("Zoe: It's $5.", "It's $5."),
        ("[Nora]: Hello", "Hello"),
        (">> Hello [door slams], you", "Hello, you"),
        ("(sighs) Fine.", "Fine."),
        ("Well (clears throat) no *laughs*", "Well no"),
        ("(DOOR CLOSES) Come in", "Come in"),
        ("(a tone plays)", ""),
        ("(2 seconds of silence)", ""),
        ("♪ <i>La la</i> ♪", "La la"),
        ("客服：你好（笑）", "你好"),
        ("Speaker A - **Tom** &amp; (B)&nbsp;", "Tom & (B)"),
        ("(lacht) Ja", "Ja"),
        *[
            (text, text)
            for text in (
                "He said: go at 10:30.",
                "Warning: wet floor",
                "The agency (NASA) and he (my old uncle) met",
                "Call (555) now, it's *very* good",
                "a <unk> word",
                "他说：你好",
                "See https://example.org",
            )
        ],
        *[
            (text, None)
            for text in ("Nora: Hello.", "(Really?) Yes", "So [inaudible] then", "a ((maybe)) b", "He (grins) left")
        ],
    ],
)
def test_only_what_was_said_is_a_label(written, label):
    assert labels([written]) == [label]
    assert labels([written], drop_uncertain=False) == [written]


def test_words_that_hide_in_marks_or_after_a_name_are_doubted():
    assert labels(["Agent: hello Customer: hi", "[laughter-yes] ok"]) == [None, None]


def test_names_that_take_turns_are_speakers():
    texts = [
        "Nora: One.",
        "Owen Lee: Two.",
        "Nora: Three.",
        "Owen Lee: Four.",
        "Note: five.",
        "Note: six.",
        "Ann: Ten.",
    ]
    assert labels(texts, "en") == ["ONE", "TWO", "THREE", "FOUR", "NOTE FIVE", "NOTE SIX", "TEN"]
    assert labels([*texts, "a", "b", "c", "d"], "en")[:7] == [
        "ONE",
        "TWO",
        "THREE",
        "FOUR",
        "NOTE FIVE",
        "NOTE SIX",
        None,
    ]


@pytest.mark.parametrize(
    ("language", "written", "label"),
    [
        ("en", ".5 inch", "POINT FIVE INCH"),
        ("en", "It ended.5 came", "IT ENDED FIVE CAME"),
        ("en", "$1.5bn or $5 million", "ONE POINT FIVE BILLION DOLLARS OR FIVE MILLION DOLLARS"),
        ("en", "£20k, €3M", "TWENTY THOUSAND POUNDS THREE MILLION EUROS"),
        ("en", "$0.50, £.01 and -$2", "FIFTY CENTS ONE PENNY AND MINUS TWO DOLLARS"),
        ("en", "$5 more, $25000", "FIVE DOLLARS MORE TWENTY FIVE THOUSAND DOLLARS"),
        ("en", "10kg at 1°C on a 5 km run", "TEN KILOGRAMS AT ONE DEGREE CELSIUS ON A FIVE KILOMETER RUN"),
        ("en", "at 3:00 pm or 4:00", "AT THREE PM OR FOUR O'CLOCK"),
        ("en", "No. 5 in the 80s", "NUMBER FIVE IN THE EIGHTIES"),
        ("en", "MP3 in 3D on May 4, 1990.", "MP THREE IN THREE D ON MAY FOURTH NINETEEN NINETY"),
        ("tr", "21 ve 365", "yirmi bir ve üç yüz altmış beş"),
        ("fr", "11 ou 25", "onze ou vingt cinq"),
        ("de", "am 3. Mai um 14:30 Uhr", "am dritten mai um vierzehn uhr dreißig"),
        ("de", "Es waren 12.", "es waren zwölf"),
    ],
)
def test_numbers_with_one_reading(language, written, label):
    assert labels([written], language) == [label]


@pytest.mark.parametrize(
    ("language", "texts"),
    [
        ("en", ["zip code 90210", "BA249", "5m", "20k", "at 14:00", "2:1", "1½", "$5-10", "a $5 bill", "US$5", "3,5"]),
        ("en", ["call 911", "to 1250 sheep", "555-0100", "3/4", "2 × 3", "5-10 km", "1:30:45", "at 3.30 pm"]),
        ("en", ["on 5 May", "5 - 3", "100s of them", "the 5 lb bag", "5 m", "1. First", "so %uh", "1" * 1000]),
        ("de", ["Sein 12. Geburtstag", "Sieger der 2. Liga", "mit 1 Kind", "um 14:30", "LH400", "Stand 3.10."]),
        ("ru", ["2 книги", "с 5 друзьями"]),
        ("ar", ["عندي ٣ كتب"]),
        ("ko", ["3 시"]),
        ("fr", ["21 femmes", "5 %"]),
        ("es", ["200 casas"]),
        ("tr", ["21'de", "3. kat"]),
        ("zh", ["我有3个"]),
    ],
)
def test_a_guess_is_no_label_and_text_kept_as_written_needs_none(language, texts):
    assert labels(texts, language) == [None] * len(texts)
    assert labels(texts) == texts and not any(uncertain_parts(text, "none") for text in texts)
    assert labels(texts, language, drop_uncertain=False) == [normalize_text(text, language) for text in texts]


def test_a_code_that_is_kept_on_request_has_no_hundred():
    assert normalize_text("BA249", "en") == "BA TWO FOUR NINE"


def test_the_text_as_written_is_kept_beside_its_label():
    records = [Utterance("a", "a.wav", "Agent: It's $5."), Utterance("b", "b.wav", "YES")]
    assert [one.written for one in list_utterances(records, "en")] == ["It's $5.", None]


@pytest.mark.parametrize("text", ["I [ was + am ] here", "{F uh, } no", "the(2) cat", "on Jan. 5", "5 Oct", "at 10.30"])
def test_other_notations_give_no_label_with_words_missing_or_added(text):
    (record,) = list_utterances([Utterance("a", "a.wav", text)], "en")
    assert record.kind == "uncertain-text"
