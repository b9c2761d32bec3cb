"""Text normalisation, the same for training and for scoring."""

import html
import re
import unicodedata

from icefall_stable.data.spoken import english, german
from icefall_stable.errors import UserError

LANGUAGES = ("none", "en", "de")

_APOSTROPHES = str.maketrans(dict.fromkeys("’‘ʼ´`", "'"))
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff\ud800-\udfff]")
_MARKUP = re.compile(r"</?[A-Za-z_]+/?>|\[[A-Za-z_-]+\]")  # <b>, </s>, [noise]
_LOOSE_APOSTROPHE = re.compile(r"(?<![^ '])'|'(?![^ '])")


def normalize_text(text: str, language: str) -> str:
    """`text` as the words that are spoken. Normalising twice changes nothing more.

    "en" gives upper case, as in LibriSpeech. "de" gives lower case, which keeps ß. Both spell out numbers and common
    abbreviations and drop punctuation and marks such as [noise]. "none" only tidies white space and composes accents.
    """
    if language not in LANGUAGES:
        raise UserError(f"--language must be one of {', '.join(LANGUAGES)}, not {language}.")
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    if language == "none":
        return " ".join(text.split())
    rules, change_case = (english, str.upper) if language == "en" else (german, str.lower)
    text = rules.spell_out(html.unescape(_MARKUP.sub(" ", text)).translate(_APOSTROPHES))
    text = unicodedata.normalize("NFKC", change_case(_letters(text)))
    # Abbreviations without a full stop come last, when nothing can uncover another.
    return " ".join(rules.WORDS.get(word, word) for word in text.split())


def _letters(text: str) -> str:
    """Letters, accents and the apostrophes inside words; a space for everything else."""
    text = unicodedata.normalize("NFKC", text).translate(_APOSTROPHES)
    kept = "".join(char if char == "'" or unicodedata.category(char)[0] in "LM" else " " for char in text)
    return _LOOSE_APOSTROPHE.sub(" ", kept)
