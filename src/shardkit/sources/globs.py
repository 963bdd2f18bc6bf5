"""Shell-style patterns over names with `/`: `*`, `?`, `[abc]`, `{jpg,png}` and `**`."""

from __future__ import annotations

import re

from shardkit.errors import UsageError

_EITHER = r"\{[^/{}]*,[^/{}]*\}"
_MAGIC = re.compile(r"[*?]|\[[^/]+\]|" + _EITHER)
_TOKEN = re.compile(rf"(?<![^/])\*\*(?:/|$)|\*+|\?|\[[!^]?\]?[^\]/]*\]|{_EITHER}|.", re.DOTALL)


def is_glob(text: str) -> bool:
    return _MAGIC.search(text) is not None


def split_glob(location: str) -> tuple[str, str]:
    """Return the fixed folder of a canonical pattern, and the pattern below it."""
    parts = location.split("/")
    first = next(number for number, part in enumerate(parts) if is_glob(part))
    return "/".join(parts[:first]) or "/", "/".join(parts[first:])


def glob_regex(pattern: str) -> str:
    """Return an expression, for Python and for Arrow, that matches whole names."""
    expression = f"(?s)^{_translated(pattern)}$"
    try:
        re.compile(expression)
    except re.error as error:
        raise UsageError(f"{pattern} is not a valid glob: {error.msg}.") from None
    return expression


def _translated(pattern: str) -> str:
    return _TOKEN.sub(lambda match: _translate(match[0]), pattern)


def _translate(token: str) -> str:
    fixed = {"**/": "(?:.*/)?", "**": ".*", "?": "[^/]"}
    if token in fixed:
        return fixed[token]
    if token[0] == "*":
        return "[^/]*"
    if token[0] == "{" and len(token) > 1:
        return f"(?:{'|'.join(map(_translated, token[1:-1].split(',')))})"
    if len(token) > 2 and token not in ("[!]", "[^]"):
        negated = token[1] in "!^"
        members = re.sub(r"(?<=.)\\-(?=.)", "-", re.escape(token[1 + negated : -1]))
        return f"[^/{members}]" if negated else f"[{members}]"
    return re.escape(token)
