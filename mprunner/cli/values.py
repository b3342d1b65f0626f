"""Parses counts and KEY=VALUE entries, as people type them."""

from __future__ import annotations

import ast
import contextlib
import decimal
import json
import re
from typing import Any

import click

_WORDS = {"true": True, "false": False, "null": None}
_LOOKS_BOOLEAN = {"no": "false", "off": "false", "yes": "true", "on": "true"}
_TEXT_METADATA = ("algorithm_name", "code_permalink", "commit", "description", "version")
_ENTRY = re.compile(r"[^\W\d][\w-]*=")
_ENTRY_OPTIONS = ("--env-kwargs", "--metadata")
_LARGEST_COUNT = 10**18


class Count(click.ParamType):  # type: ignore[type-arg]
    """A whole number from 1 on, also as 1e6, 1_000_000 or 1,000,000."""

    name = "N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).strip()
        with contextlib.suppress(decimal.InvalidOperation):
            number = decimal.Decimal(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text)
            if 1 <= number <= _LARGEST_COUNT and number == int(number) and not re.fullmatch(r"\d{1,3}\.000", text):
                return int(number)
        self.fail(f"expected a whole number from 1 to 1e18, such as 5000 or 1e6, found {text!r:.80}", param, ctx)


def spread(words: list[str]) -> list[str]:
    """Rewrite `--env-kwargs a=1 b=2` as that option twice, which click needs. Only KEY=VALUE words are taken."""
    spread_out, option, is_first_value = list[str](), None, False
    for word in words:
        if is_first_value:
            is_first_value = False
        elif word.partition("=")[0] in _ENTRY_OPTIONS:
            option, is_first_value = word.partition("=")[0], "=" not in word
        elif option is not None and _ENTRY.match(word):
            spread_out.append(option)
        else:
            option = None
        spread_out.append(word)
    return spread_out


def env_kwargs(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    """Parse --env-kwargs. Each text is a dict in JSON or Python, or KEY=VALUE."""
    entries: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (equals and key.strip().isidentifier()):
            entries |= _as_dict(text)
            continue
        entries[key.strip()] = parsed = _literal(value)
        if parsed is value and re.match(r"\s*([\[({]|[\w.+-]+[,; ]+\w+=)", value):  # a broken list, or several pairs
            raise _not_entries(text)
        if parsed is value and (meant := _LOOKS_BOOLEAN.get(value.strip().lower())):
            warning = f"--env-kwargs: {key} gets the text {value!r}, which Python takes as true"
            click.echo(f"warning: {warning}. For a bool, write {key}={meant}", err=True)
    return entries


def metadata(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    """Parse --metadata like --env-kwargs. Any value may be free text, and text without a key is the description."""
    entries: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if text.lstrip().startswith("{"):
            entries |= _as_dict(text)
        elif equals and _ENTRY.fullmatch(f"{key.strip()}="):
            parsed = _literal(value)
            entries[key.strip()] = value if _is_meant_as_text(key.strip(), value, parsed) else parsed
        else:
            entries["description"] = " ".join(filter(None, [entries.get("description"), text]))
    return entries


def _is_meant_as_text(key: str, value: str, parsed: Any) -> bool:
    """Tell whether a value that parses as `parsed` should stay text all the same."""
    if isinstance(parsed, str):
        return False
    is_bare_tuple = isinstance(parsed, tuple) and not value.lstrip().startswith("(")
    is_no_json = isinstance(parsed, complex | bytes) or parsed is ...
    has_lost_comment = isinstance(parsed, int | float) and "#" in value
    return key in _TEXT_METADATA or is_bare_tuple or is_no_json or has_lost_comment


def _as_dict(text: str) -> dict[str, Any]:
    if not isinstance(parsed := _literal(text), dict):
        raise _not_entries(text)
    return parsed


def _not_entries(text: str) -> click.BadParameter:
    return click.BadParameter(
        f"""expected a dict such as '{{"size": 5}}', or KEY=VALUE words such as a=1 b=2, found {text!r:.80}"""
    )


def _literal(text: str) -> Any:
    """Parse a JSON or Python value. Any other text stays as it is."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return _WORDS.get(text.strip().lower(), text)
