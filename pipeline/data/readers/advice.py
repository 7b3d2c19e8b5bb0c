"""Verification of the settings that a refusal suggests, before it is shown."""

import re
from collections.abc import Callable
from string.templatelib import Interpolation, Template
from typing import Any

from pipeline.common.errors import Hint, Setting, UserError
from pipeline.data.manifest import Manifest

_MAX_STEP_COUNT = 2  # a hint may lead to a second refusal that has its own hint
_SENTENCE_BOUNDARY_PATTERN = re.compile(r"(?<=\.)(?= [A-Z])")

type ManifestReader = Callable[[dict[str, Any]], Manifest]
"""Reads the data again with more settings, by dotted key."""


def remove_failing_hints(error: UserError, read_manifest: ManifestReader) -> UserError:
    """Return `error` without the sentences whose hints all fail. A failing hint next to a working one is marked."""
    failing_hints = [hint for hint in _list_settings(error) if not _try_hint(hint, {}, read_manifest, _MAX_STEP_COUNT)]
    if not failing_hints:
        return error
    parts: list[str | Interpolation] = []
    for index, sentence in enumerate(_split_sentences(error)):
        hints = [part for part in sentence if not isinstance(part, str)]
        if index and hints and all(hint in failing_hints for hint in hints):
            continue
        for part in sentence:
            if part in failing_hints:
                parts.append(f"{part} (which fails on this data)")
            else:
                parts.append(part if isinstance(part, str) else Interpolation(part, "hint"))
    return type(error)(Template(*parts))


def _list_settings(error: UserError) -> list[Setting]:
    return [part for part in error.parts if isinstance(part, Setting)]


def _try_hint(hint: Setting, settings: dict[str, Any], read_manifest: ManifestReader, step_count: int) -> bool:
    """Return whether `hint`, and the hints that follow from it, give labelled images within `step_count` steps."""
    settings = settings | {hint.key: hint.value}
    try:
        manifest = read_manifest(settings)
    except UserError as error:
        next_hints = [next_hint for next_hint in _list_settings(error) if next_hint.key not in settings]
        return step_count > 1 and any(
            _try_hint(next_hint, settings, read_manifest, step_count - 1) for next_hint in next_hints
        )
    return manifest.choices["task"] == "anomaly" or len({sample.label for sample in manifest.samples}) > 1


def _split_sentences(error: UserError) -> list[list[str | Hint]]:
    sentences: list[list[str | Hint]] = [[]]
    for part in Template(*(p if isinstance(p, str) else Interpolation(p, "hint") for p in error.parts)):
        if isinstance(part, str):  # the template has joined adjacent strings
            first, *others = _SENTENCE_BOUNDARY_PATTERN.split(part)
            sentences[-1].append(first)
            sentences += [[text] for text in others]
        else:
            sentences[-1].append(part.value)
    return sentences
