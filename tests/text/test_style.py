import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icefall_stable.text.normalization import normalize_text
from icefall_stable.text.style import restyle, spoken, styled_spans


@pytest.mark.parametrize(
    ("text", "heard", "expected"),
    [
        ("WELL I PAID FORTY TWO DOLLARS IN OSLO", "Well, I paid $42 in Oslo.", "Well, I paid $42 in Oslo."),
        ("THE CAT SAT AND I'M GLAD", "A cap sat, and time flat?", "The cat sat, and I'm glad?"),
        ("OH THE CAT SAT DOWN", "The cat sat.", "Oh the cat sat down."),
        ("CAT SAT THEN IT LEFT", "The cat sat down. Then it left here.", "Cat sat. Then it left."),
        ("We met Anna there.", "We met and there", "We met Anna there"),
        ("the cat sat", "THE CAP SAT", "THE CAT SAT"),
        ("I SAW THE CAT", "a saw the cap", "i saw the cat"),
        ("THE CAT", "", "the cat"),
        ("", "Hello.", ""),
        ("ONE TWO THREE TO DAY", "123 today.", "One two three to day."),
    ],
)
def test_a_text_takes_the_models_style_and_keeps_its_words(text, heard, expected):
    assert restyle(text, heard, "en") == expected


@pytest.mark.parametrize(
    ("text", "heard", "language", "expected"),
    [
        ("DIAL ONE TWO THREE FOR TO DAY", "Dial 123 for today.", "en", "Dial 123 for today."),
        ("AT FIVE THIRTY", "At 530.", "en", "At 530."),
        ("AT FIVE FORTY", "At 530.", "en", "At five forty."),
        ("UM FÜNF UHR", "Um 5 Uhr.", "none", "Um 5 Uhr."),
        ("UM 6 UHR", "Um 5 Uhr.", "none", "Um 6 Uhr."),
    ],
)
def test_by_sound_other_spaces_and_readings_of_digits_agree_too(text, heard, language, expected):
    assert restyle(text, heard, language, by_sound=True) == expected


def test_without_a_language_vowel_signs_still_tell_words_apart():
    assert spoken("മരം കേറ്റം.", "none") == ("മരം", "കേറ്റം")
    assert restyle("वह काम है", "वह काम हो।", "none").startswith("वह काम है")


SAMPLE = "The cat, I Mr. Dr. St. 2 2. 1990 $5 million. forty two - [noise] it's A."
WORDS = st.lists(st.sampled_from(SAMPLE.split()))


@settings(derandomize=True, deadline=None)
@given(WORDS, WORDS)
def test_no_word_is_lost_or_changed(words, heard):
    text = normalize_text(" ".join(words), "en")
    assert normalize_text(restyle(text, " ".join(heard), "en"), "en") == text
    assert [at for span in styled_spans(words, heard, "en", True) for at in span.words] == list(range(len(words)))
