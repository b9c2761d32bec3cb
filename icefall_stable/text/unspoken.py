"""What transcripts and captions hold that nobody said: speakers' names, sounds and markup."""

import html
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

MARKUP = re.compile(r"<(?![\s\d])[^<>@]{1,200}(?<!\s)>|\[[^\[\]]{1,200}\]|\{[^{}]{1,200}\}")  # <b>, [a short beep]

_UNKNOWN_TOKEN = "<unk>"
_LOST_SPEECH = re.compile(  # somebody speaks, and the words are not written
    r"(?i)\bunk\b|inaud|unintel|indistinct|indiscern|unclear|unverst|foreign|cross.?talk|overlap|mumbl|speak(?:s|ing)\b"
    r"|laughter-\w|spoken.noise|redacted|^\W*\?+\W*$|^\W*x{3,}\W*$|听不清"
    r"|\s\+\s|^\{(?-i:[ACDEF]) \w"  # Switchboard puts brackets around repairs and fillers, which were said
)
_ASIDE = re.compile(r"\(\([^()]{0,200}\)\)|[(（][^()（）]{1,200}[)）]|(?<![\w*])\*[^\W\d][^*]{0,40}(?<!\s)\*(?![\w*])")
_SOUND = re.compile(
    r"(?:sigh|laugh|chuckl|giggl|cough|sneez|sniff|sniffl|gasp|groan|grunt|moan|sob|scream|shout|yell|whisper|whistl|hum"
    r"|yawn|scoff|pant|breath|inhal|exhal|clap|cheer|beep|ring|buzz|knock|bang|click|bark|rustl|chim|paus|cr[iy]|sing)"
    r"(?:e|e?s|[bmp]?ing|ter)?|music|applause|silence|noises?|static|tone|throat|footsteps|thunder|gunshots?|dtmf"
    r"|lacht|lachen|gelächter|seufzt|hustet|husten|räuspert|musik|applaus|beifall|stille|rires?|rit|soupire?|musique"
    r"|applaudissements|risas?|ríe|suspira|música|aplausos|risos|musica|смех|смеётся|смеется|музыка|аплодисменты"
    r"|笑|笑い|笑声|掌声|音乐|音楽|拍手|웃음"
)
_AROUND_SOUNDS = re.compile(
    r"an?|the|and|of|all|both|s?he|his|her|sich|long|short|heavily|(?:soft|loud|deep|nervous)(?:ly)?|play(?:s|ing)"
    r"|clears|continues|stops|starts|door|phone|bell|dog|audience|crowd|background|dial|seconds?"
)
_AT_A_BREAK = re.compile(r"(?:^|[.!?…。！？:：\n)\]])[\s\"'“”>-]*$")
_SIGNS_OF_CAPTIONS = re.compile(
    r"[♪♫]|\*\*(?=\w)|(?<=[\w.!?])\*\*|^(?i:speaker) \w{1,2} [-–] |(?<!\S)>>+|^\s*[-–](?=\s)|^\s*[:：]", re.MULTILINE
)

_NAME = re.compile(
    r"(?:^|(?<=[.!?…。！？]))[ \t]*(?:[-–][ \t]*)?"
    r"(?P<name>(?:(?:Mr|Mrs|Ms|Dr|MR|MRS|MS|DR)\. )?[^\W\d][\w'’-]{0,30}(?: [\w'’#-]{1,30}){0,2})"
    r"(?: ?\([^()]{1,30}\))? ?(?::(?![^\s\"“])|：)",
    re.MULTILINE,
)
_LATER_NAME = re.compile(r"(?<= )[A-Z]\w{0,30}:(?= )")
_ENTITY = re.compile(r"&(?:[a-z]{2,8}|#\d{1,6});")
_ROLE = re.compile(
    r"(?:agent|customer|caller|client|operator|user|assistant|bot|interview(?:er|ee)|respondent|participant|moderator"
    r"|host|guest|narrator|announcer|reporter|doctor|patient|nurse|teacher|student|man|woman|male|female|child|both|all"
    r"|sprecher(?:in)?|kunde|kundin|anrufer(?:in)?|客服|客户|[qa]"
    r"|(?:unknown |male |female )?(?:speaker|spk|person|voice))(?:[ _#-]*(?:\d+|(?<=[ _])[a-z]))?|[sp]\d+"
)
# Words that are said before a colon.
_OPENER = re.compile(
    r"(?:note|warning|caution|attention|danger|important|remember|reminder|example|question|answer|step|chapter|part"
    r"|first|second|third|finally|look|listen|yes|no|well|so|okay|ok|now|tip|error|result|achtung|hinweis|also|ja|nein"
    r"|frage|antwort|beispiel|wichtig|kurz|erstens|zweitens|kapitel|teil|schritt)(?: \w+)?|.*(?:[说說道问問]|said|says)"
)
_LONGEST_UNCASED_NAME = 6
_FEWEST_TURNS = 2
_SHARE_OF_TURNS = 0.2


class Spoken(NamedTuple):
    """`doubts` are parts that may or may not have been said, or that stand for speech whose words are not known."""

    text: str
    removed: list[str]
    doubts: list[str]


def recurring_speakers(texts: Iterable[str], are_captions: bool = False) -> set[str]:
    """The names, in lower case, that start several of these texts, where enough of them start so for a dialogue.

    In one where most do, so are those who speak only once.
    """
    starts = [_NAME.match(text) if ":" in text or "：" in text else None for text in set(texts)]
    turns = Counter(match["name"].casefold() for match in starts if match and _could_be_name(match["name"]))
    recurring = {name for name, count in turns.items() if count >= _FEWEST_TURNS}
    if recurring and 2 * turns.total() > len(starts):
        return set(turns)
    return recurring if are_captions or turns.total() >= _SHARE_OF_TURNS * len(starts) else set()


def spoken_part(text: str, speakers: Collection[str] = (), is_caption: bool = False) -> Spoken:
    """`text` without what was surely not said. `speakers` are in lower case. A caption's brackets are never said."""
    removed: list[str] = []
    doubts: list[str] = []

    def judged(part: str, is_said: bool | None) -> str:
        if is_said is False:
            removed.append(part.strip())
            return " "
        doubts.extend([part.strip()] if is_said is None else [])
        return part

    def mark(match: re.Match[str]) -> str:
        return judged(match[0], True if match[0] == _UNKNOWN_TOKEN else None if stands_for_speech(match[0]) else False)

    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    spoken = _SIGNS_OF_CAPTIONS.sub(lambda sign: judged(sign[0], False), MARKUP.sub(mark, text))
    spoken = _ASIDE.sub(lambda aside: judged(aside[0], _is_aside_said(aside, is_caption)), spoken)
    if ":" in spoken or "：" in spoken:
        spoken = _NAME.sub(lambda label: judged(label[0], _is_name_said(label, speakers, is_caption)), spoken)
        if any(part.endswith(":") for part in removed):  # a dialogue without full stops
            doubts += (name for name in _LATER_NAME.findall(spoken) if _could_be_name(name[:-1]))
    if not removed:
        return Spoken(text, removed, doubts)
    spoken = re.sub(r"(?<! ) +(?=[.,!?]+(?:\s|$))|^[\s.,!?]+(?<!\S)|^[\s.,!?]+$", "", spoken)
    return Spoken("\n".join(filter(None, (" ".join(row.split()) for row in spoken.split("\n")))), removed, doubts)


def stands_for_speech(mark: str) -> bool:
    """Such as [inaudible], and not [noise]."""
    return _LOST_SPEECH.search(mark) is not None


def _is_aside_said(aside: re.Match[str], is_caption: bool) -> bool | None:
    """Inside a sentence, round brackets may hold an aside that is read out. None if that cannot be told."""
    if aside[0].startswith("((") or stands_for_speech(aside[0]):
        return None
    words = re.findall(r"[^\W\d]+", aside[0].casefold())
    sounds = [word for word in words if _SOUND.fullmatch(word)]
    if sounds and all(word in sounds or _AROUND_SOUNDS.fullmatch(word) for word in words):
        return False
    if aside[0][1:-1].isdecimal() and aside.string[: aside.start()][-1:].isalpha():  # a lexicon's second the(2)
        return None
    if aside[0].startswith("*") or len("".join(words)) < 2:  # stress, an area code, or an item (b)
        return None if sounds else True
    if is_caption:
        return False
    if _AT_A_BREAK.search(aside.string, max(0, aside.start() - 8), aside.start()):
        return False if aside[0].isupper() and not aside.string.isupper() else None
    is_plainly_said = len(words) > 2 or aside[0] != aside[0].lower()
    return True if is_plainly_said and not sounds else None


def _is_name_said(label: re.Match[str], speakers: Collection[str], is_caption: bool) -> bool | None:
    name = label["name"]
    if name.casefold() in speakers or _ROLE.fullmatch(name.casefold()):
        return False
    if not _could_be_name(name):
        return True
    in_capitals = name.isupper() and (is_caption or not label.string.isupper())
    return False if in_capitals else None


def _could_be_name(name: str) -> bool:
    if _OPENER.fullmatch(name.casefold()):
        return False
    if name.lower() == name.upper():  # a script without capitals
        return len(name) <= _LONGEST_UNCASED_NAME
    return not any(word[0].islower() for word in name.split())
