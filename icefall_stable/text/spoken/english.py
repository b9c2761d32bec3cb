"""English numbers, amounts, times and titles, read the American way."""

import re
from collections.abc import Iterator

from num2words import num2words

from icefall_stable.text.spoken.numbers import Rule, any_of, apply_rules, cardinal, digit_by_digit, table_rule

WORDS = {"MR": "MISTER", "MRS": "MISSUS", "ETC": "ET CETERA", "VS": "VERSUS"}
DOT = "dot"

_SIGNS = {"½": " one half ", "¼": " one quarter ", "¾": " three quarters ", "²": " squared ", "³": " cubed "}
_SYMBOLS = {"%": "percent", "&": "and", "+": "plus", "=": "equals", "@": "at", "°": "degrees"}
_KEYS = {"*": "star", "#": "pound"}
_CURRENCIES = {"$": "dollar", "£": "pound", "€": "euro"}
_SCALES = {
    **{word: word for word in ("thousand", "million", "billion", "trillion")},
    **{"k": "thousand", "m": "million", "mn": "million", "b": "billion", "bn": "billion", "tn": "trillion"},
}
_UNITS = {
    **{"km": "kilometer", "cm": "centimeter", "mm": "millimeter", "kg": "kilogram", "mg": "milligram"},
    **{"ml": "milliliter", "lb": "pound", "lbs": "pound", "oz": "ounce", "mph": "mile per hour", "¢": "cent"},
    **{"km/h": "kilometer per hour", "°C": "degree Celsius", "°F": "degree Fahrenheit", "°": "degree"},
}
_NUMBER = r"(?=\.?\d)(?P<whole>\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.!?)%]))(?:\.(?P<fraction>\d+))?"
_SCALE = rf"(?: (?=\w{{7}}|(?:bn|mn|tn)\b))?(?P<scale>{any_of(_SCALES)})\b"
_AMOUNT = re.compile(rf"(?P<currency>[$£€]) ?{_NUMBER}(?:{_SCALE})?", re.IGNORECASE)
_MEASURE = re.compile(rf"{_NUMBER} ?(?P<unit>{any_of(_UNITS)})(?![\w/])")
_BEFORE_A_NOUN = re.compile(
    r" (?!(?:of|in|on|at|to|for|from|per|an?|the|and|or|is|was|away|long|wide|high|tall|deep|each|today)\b)[a-z]"
)
_HALF_DAY = r" ?[ap]\.?m\b"

_MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_SHORT_MONTHS = "(?-i:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)"
_CODE_CONTEXT = r"extension|ext\.|pin|code|zip|password|passcode|mailbox|dial|press"
_YEAR = re.compile(  # and not a count, as in "to 1250 sheep" or "by 1950 votes"
    rf"\b(?:in|since|until|year|(?:{_MONTHS})(?: \d\d?(?:st|nd|rd|th)?)?,?) (?:1[1-9]|20)\d\d\b(?![-–/:]\d|[.,]\d)"
    r"(?! (?:cases|years|days|words|steps|pieces))|\b(?:by|from|to|of|before|after) (?:1[1-9]|20)\d\d"
    r"(?=[.,;?!]?\s*$|[.,;?!] | (?:to|and|the|an?|it|he|she|we|they|i|was|is|when)\b)|\b(?:1[1-9]|20)\d0'?s\b",
    re.IGNORECASE,
)
_UNCERTAIN = re.compile(
    "|".join(
        (
            rf"[*#]|\b(?:{_CODE_CONTEXT}|room|flight|number|no\.|call|route)(?: is|:)? \d{{2,}}",  # keys and codes
            r"[a-z]+-?\d{3,}|\d+[a-z]+\d+|\b(?:911|999|24/7)\b",
            r"\d+(?:[/–-]\d+)+|\d+(?:\.\d+){2,}|\d+(?::\d+){2,}|\d+(?:,\d\d?|,\d{4,})(?!\d)",  # dates, ranges and lists
            r"(?<![\d.,:])(?:0\d+(?![\d:])|\d{4,})",  # long numbers that are neither amounts nor plainly years
            r"(?<![\d:])(?:(?:0|1[3-9]|[2-9]\d|\d{3,}):\d+|\d+:(?:\d|[6-9]\d|\d{3,})(?!\d))",  # ratios, a 24-hour clock
            rf"\d+\.\d\d{_HALF_DAY}|\d*[½¼¾⅐-⅞]|\d+['′]\d+|\d{{3}}\)? \d{{3}}\b",
            rf"\b\d\d? (?:{_MONTHS})\b|\d+ [-–x] \d+|^\d+[.)] |\d+'s\b(?<!0's)|\d*00s\b|\d+ (?-i:[mgl]|ft|hrs?)\b",
            r"(?<![\d ~])%|%[a-z]+",
            rf"\b{_SHORT_MONTHS}\.? \d\w*|\b\d\d? {_SHORT_MONTHS}\b|\b(?:at|until|till) [12]?\d\.[0-5]\d(?![\d%])",
            rf"(?<!\d)\d+(?!(?:st|nd|rd|th)\b|{_HALF_DAY}|(?<=\d0)s\b|(?-i:[A-JN-Z])\b)[a-z]+",  # 5m, 20k and 2x
        )
    ),
    re.IGNORECASE,
)
# US$5, $5-10, $5 m and a $5 bill.
_ODD_AMOUNT = re.compile(r"(?i)[a-z]+[$£€]\d+|[$£€][\d.,]+(?: ?[-–] ?[$£€]?\d+| [kmb]\b|(?<=\d)-\w+)|\ban? [$£€]\d+")


def spell_out(text: str) -> str:
    return apply_rules(text, _SIGNS, _RULES)


def guesses(text: str) -> Iterator[str]:
    yield from (match[0] for match in _ODD_AMOUNT.finditer(text))
    yield from (match[0] for match in _MEASURE.finditer(text) if _may_be_singular(match))
    for plain in (_AMOUNT, _MEASURE, _YEAR):
        text = plain.sub(lambda match: match[0] if re.search(r"\d[-–/]$", _before(match)) else "~", text)
    yield from (match[0] for match in _UNCERTAIN.finditer(text))


def _may_be_singular(measure: re.Match[str]) -> bool:
    """As in "the 5 lb bag"."""
    return not _is_singular(measure) and _BEFORE_A_NOUN.match(measure.string, measure.end()) is not None


def _is_singular(measure: re.Match[str]) -> bool:
    return (measure["whole"] == "1" and not measure["fraction"]) or _before(measure).lower() in ("a ", " a ", "an ")


def _before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - 3) : match.start()]


def _whole(digits: str) -> str:
    return cardinal(digits.replace(",", ""), "en").replace(" and ", " ")


def _number(match: re.Match[str]) -> str:
    fraction = f" point {digit_by_digit(match['fraction'], 'en')}" if match["fraction"] else ""
    return (_whole(match["whole"]) if match["whole"] else "") + fraction


def _amount(match: re.Match[str]) -> str:
    unit = _CURRENCIES[match["currency"]]
    if match["scale"] or len(match["fraction"] or "00") != 2:
        return f"{_number(match)} {_SCALES[match['scale'].lower()] if match['scale'] else ''} {unit}s"
    cents = int(match["fraction"] or 0)
    if cents and match["whole"] in ("", "0"):
        one, several = ("penny", "pence") if unit == "pound" else ("cent", "cents")
        return f"{num2words(cents)} {one if cents == 1 else several}"
    whole = match["whole"] or "0"
    return f"{_whole(whole)} {unit}{'' if whole == '1' else 's'} {num2words(cents) if cents else ''}"


def _measure(match: re.Match[str]) -> str:
    unit, *rest = _UNITS[match["unit"]].split()
    return " ".join([_number(match), unit if _is_singular(match) else f"{unit}s", *rest])


def _time(match: re.Match[str]) -> str:
    if minutes := int(match[2]):
        return f"{num2words(int(match[1]))} {'oh ' if minutes < 10 else ''}{num2words(minutes)}"
    is_named = re.match(rf"{_HALF_DAY}| o'clock", match.string[match.end() : match.end() + 9], re.IGNORECASE)
    return num2words(int(match[1])) + ("" if is_named else " o'clock")


def _year(match: re.Match[str]) -> str:
    year = num2words(int(match[1]), to="year").replace(" and ", " ")
    return re.sub("y$", "ie", year) + "s" if match[2] else year


_RULES: list[Rule] = [
    (re.compile(r"\bDr\.(?= [A-Z])"), lambda _: "doctor"),
    (re.compile(r"(?<!\S)[-−](?=[$£€]?\.?\d)"), lambda _: "minus"),
    (
        re.compile(rf"\b({_MONTHS.title()}) ([12]\d|3[01]|[1-9])\b(?![.,:]\d)"),
        lambda match: f"{match[1]} {num2words(int(match[2]), to='ordinal')}",
    ),
    (re.compile(r"\bNo\.(?= ?\d)"), lambda _: "number"),
    (re.compile(r"(?<=[A-Za-z])\d{3,}"), lambda match: digit_by_digit(match[0], "en")),
    (
        re.compile(rf"\b({_CODE_CONTEXT}) (\d{{3,}})(?![.,]?\d)", re.IGNORECASE),
        lambda match: f"{match[1]} {digit_by_digit(match[2], 'en')}",
    ),
    (re.compile(r"(?<!\S)#(?=\d)"), lambda _: "number"),
    # The keys of a telephone. Beside a letter, or between numbers, these signs mean something else.
    (re.compile(r"(?<![\w*#])(?<![\d*] )[*#](?![^\W\d]|[*#]| \*)"), lambda match: _KEYS[match[0]]),
    (_AMOUNT, _amount),
    (_MEASURE, _measure),
    (re.compile(r"\b([01]?\d|2[0-3]):([0-5]\d)(?!\d)"), _time),
    (
        re.compile(r"\b(\d{1,3}(?:,\d{3}){1,3}|\d{1,9})(?:st|nd|rd|th)\b", re.IGNORECASE),
        lambda match: num2words(int(match[1].replace(",", "")), to="ordinal").replace(" and ", " "),
    ),
    (re.compile(r"(?<![\d.,])(1[1-9]\d\d|20\d\d)('?s)?\b(?![.,]\d| ?%)"), _year),
    (re.compile(r"(?<![\d.,])([1-9]0)'?s\b"), lambda match: re.sub("y$", "ie", num2words(int(match[1]))) + "s"),
    (re.compile(_NUMBER), _number),
    table_rule(_SYMBOLS),
]
