"""English numbers, amounts, times and titles, read the American way."""

import re

from num2words import num2words

from icefall_stable.data.spoken.numbers import Rule, apply_rules, cardinal, digit_by_digit, table_rule

WORDS = {"MR": "MISTER", "MRS": "MISSUS", "ETC": "ET CETERA", "VS": "VERSUS"}

_SIGNS = {"½": " one half ", "¼": " one quarter ", "¾": " three quarters ", "²": " squared ", "³": " cubed "}
_SYMBOLS = {"%": "percent", "&": "and", "+": "plus", "=": "equals", "@": "at", "°": "degrees"}
_CURRENCIES = {"$": "dollar", "£": "pound", "€": "euro"}
_NUMBER = r"(?P<whole>\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.(?P<fraction>\d+))?"


def spell_out(text: str) -> str:
    return apply_rules(text, _SIGNS, _RULES)


def _whole(digits: str) -> str:
    return cardinal(digits.replace(",", ""), "en").replace(" and ", " ")


def _number(match: re.Match[str]) -> str:
    fraction = f" point {digit_by_digit(match['fraction'], 'en')}" if match["fraction"] else ""
    return _whole(match["whole"]) + fraction


def _amount(match: re.Match[str]) -> str:
    unit = _CURRENCIES[match["currency"]]
    if match["scale"] or len(match["fraction"] or "00") != 2:
        return f"{_number(match)}{match['scale'] or ''} {unit}s"
    cents = int(match["fraction"] or 0)
    return f"{_whole(match['whole'])} {unit}{'' if match['whole'] == '1' else 's'} {num2words(cents) if cents else ''}"


def _time(match: re.Match[str]) -> str:
    minutes = int(match[2])
    spoken = "o'clock" if minutes == 0 else f"{'oh ' if minutes < 10 else ''}{num2words(minutes)}"
    return f"{num2words(int(match[1]))} {spoken}"


def _year(match: re.Match[str]) -> str:
    year = num2words(int(match[1]), to="year").replace(" and ", " ")
    return re.sub("y$", "ie", year) + "s" if match[2] else year


_RULES: list[Rule] = [
    (re.compile(r"\bDr\.(?= [A-Z])"), lambda _: "doctor"),
    (re.compile(r"(?<!\S)[-−](?=\d)"), lambda _: "minus"),
    (re.compile(rf"(?P<currency>[$£€]) ?{_NUMBER}(?P<scale> (?:thousand|[mb]illion|trillion)\b)?"), _amount),
    (re.compile(r"\b([01]?\d|2[0-3]):([0-5]\d)(?!\d)"), _time),
    (
        re.compile(r"\b(\d{1,3}(?:,\d{3}){1,3}|\d{1,9})(?:st|nd|rd|th)\b", re.IGNORECASE),
        lambda match: num2words(int(match[1].replace(",", "")), to="ordinal").replace(" and ", " "),
    ),
    (re.compile(r"(?<![\d.,])(1[1-9]\d\d|20\d\d)('?s)?\b(?![.,]\d| ?%)"), _year),
    (re.compile(_NUMBER), _number),
    table_rule(_SYMBOLS),
]
