"""Which letters a language is written with, by the Unicode CLDR's lists as the gflanguages package has them."""

import logging
import string
import unicodedata
from collections.abc import Sequence
from importlib.resources import files

from icefall_stable.text.normalization import written_without_spaces

logger = logging.getLogger(__name__)


def foreign_pieces(pieces: Sequence[str], language: str, own_letters: str = "") -> list[int]:
    """The indices of those with a letter that neither has. Digits, punctuation and <marks> suit any language."""
    if not (alphabet := _alphabet(language)):
        logger.warning("The alphabet of --language %s is not known, so the model may write in any.", language)
        return []
    # The lists have only the common Chinese characters and Korean syllables.
    open_scripts = {_script(letter) for letter in alphabet} & {"CJK", "HANGUL"}
    letters = {letter for piece in pieces for letter in piece if unicodedata.category(letter) in ("Ll", "Lu", "Lo")}
    foreign = {letter for letter in letters - alphabet - set(own_letters) if _script(letter) not in open_scripts}
    words = ((index, piece) for index, piece in enumerate(pieces) if not (piece[0] == "<" and piece[-1] == ">"))
    return [index for index, piece in words if foreign.intersection(piece)]


def foreign_letters(text: str, language: str) -> str:
    """The letters of `text` that the language lacks, in both cases."""
    letters = sorted({letter for char in set(text) for letter in char + char.upper() + char.lower()})
    return "".join(letters[index] for index in foreign_pieces(letters, language))


def _alphabet(language: str) -> set[str]:
    import gflanguages
    import langcodes

    tag, letters = langcodes.get(language), set[str]()
    for path in files("gflanguages.data").joinpath("languages").iterdir():
        if path.name.startswith(f"{tag.language}_{tag.script or ''}"):
            entry = gflanguages.text_format.Parse(path.read_text(encoding="utf-8"), gflanguages.LanguageProto())
            letters |= set() if entry.historical else gflanguages.parse(entry.exemplar_chars.base)
    # Names and loan words keep their Latin letters in these scripts.
    if any(_script(letter) in ("LATIN", "HANGUL") or written_without_spaces(letter) for letter in letters):
        letters |= set(string.ascii_letters)
    return letters | set("".join(letters).upper())


def _script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]
