"""Errors that the user can fix, with hints that each interface renders in its own syntax.

A message is a string or a template string. A `Setting` or an `Argument` in a template is a hint:

    raise UserError(t"Ambiguous label {label!r}: set {Setting('task', 'multi')}, or pass {Argument('redo', 1)}.")

Python and HTTP callers read `task=multi` and `redo=1`. The command line prints `--set task=multi` and `--redo 1`.
"""

import difflib
import json
import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from string.templatelib import Template, convert
from typing import Any


@dataclass(frozen=True)
class Setting:
    """A hint to give the setting with this dotted `key` a `value`."""

    key: str
    value: Any

    def __str__(self) -> str:
        return f"{self.key}={format_setting_value(self.value)}"


@dataclass(frozen=True)
class Argument:
    """A hint that names a parameter of a service, such as `from_run`, optionally with a `value` to pass."""

    name: str
    value: Any = None

    def __str__(self) -> str:
        return f"`{self.name}`" if self.value is None else f"{self.name}={self.value}"


type Hint = Setting | Argument
type Message = str | Template


class UserError(Exception):
    """The message names the parameter, the value received, what was expected and how to fix it."""

    def __init__(self, message: Message) -> None:
        self.parts = tuple(_flatten_message(message))
        super().__init__(self.format_message(str))

    def format_message(self, format_hint: Callable[[Hint], str]) -> str:
        return "".join(part if isinstance(part, str) else format_hint(part) for part in self.parts)


class DivergenceError(UserError):
    """The training loss became too large or not finite."""


def _flatten_message(message: Message) -> Iterator[str | Hint]:
    """Yield the text and the hints of `message`. Interpolated templates and errors keep their hints."""
    for part in [message] if isinstance(message, str) else message:
        if isinstance(part, str):
            yield part
        elif isinstance(part.value, Setting | Argument):
            yield part.value
        elif isinstance(part.value, Template):
            yield from _flatten_message(part.value)
        elif isinstance(part.value, UserError):
            yield from part.value.parts
        else:
            yield format(convert(part.value, part.conversion), part.format_spec)


def format_setting_value(value: Any) -> str:
    """Return `value` in the syntax of a config file or an override."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def join_shell_words(*words: object) -> str:
    """Return `words` quoted for this platform's shell."""
    texts = [str(word) for word in words]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)


def format_command(*arguments: object) -> str:
    """Return a `stagefit` command line that can be pasted."""
    return join_shell_words("stagefit", *arguments)


def suggest_closest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice closest to `name`, or else lists the first choices."""
    choice_by_folded_name = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(name.casefold(), choice_by_folded_name, n=1)
    if matches:
        return f"Did you mean {choice_by_folded_name[matches[0]]!r}?"
    return f"Choose from {format_list(choice_by_folded_name.values(), 12)}."


def format_list(names: Iterable[str], limit: int = 3) -> str:
    """Return the first `limit` names, and the count of the others."""
    names = list(names)
    text = ", ".join(names[:limit])
    return f"{text} and {len(names) - limit:,} more" if len(names) > limit else text
