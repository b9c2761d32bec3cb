"""One HTML file from the page's parts and its content."""

import base64
import hashlib
import json
import re
from pathlib import Path
from string import Template
from typing import Any

_PARTS = Path(__file__).with_name("parts")
_SCRIPTS = ("common.js", "summary.js", "edits.js", "utterances.js")
_FOLDERS = re.compile(r"""(?<![^\s'"(=\[])/(?:[^/'",:;()\n]*[^/'",:;()\s]/)+""")


def render(content: dict[str, Any]) -> str:
    """The content is only ever data, which the script shows as text. The policy lets nothing else run or load."""
    style, script = _part("page.css"), "\n".join(map(_part, _SCRIPTS))
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; media-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    data = json.dumps(content, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_part("page.html")).substitute(policy=policy, style=style, script=script, data=data)


def without_folders(message: str) -> str:
    """The page is sent to others, so its messages name files without the folders that they lie in."""
    return _FOLDERS.sub("", message)


def _part(name: str) -> str:
    return (_PARTS / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
