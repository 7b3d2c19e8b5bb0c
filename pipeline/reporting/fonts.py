"""Fonts for names in any script. Matplotlib's list of installed fonts is loaded only for text that is not Latin."""

import functools
import importlib.util
import unicodedata
from pathlib import Path
from typing import NamedTuple

from pipeline.common.logging import logger, sanitize_terminal_text

_ELLIPSIS = "…"
_LAST_LATIN_CHARACTER = "\u017f"


class Font(NamedTuple):
    family: str
    path: str


@functools.cache
def get_default_font() -> Font:
    """Return the font that Matplotlib ships, without importing it."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return Font("DejaVu Sans", str(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"))


def format_drawable_text(text: str, max_length: int) -> str:
    """Return `text` on one line, with only characters that some font has.

    Long text is shortened in the middle, because either end may be what distinguishes two names.
    """
    text = " ".join(sanitize_terminal_text(text).split())
    text = "".join(map(_replace_missing_glyph, text))
    if len(text) <= max_length:
        return text
    half_length = max_length // 2
    return text[: half_length - 1] + _ELLIPSIS + text[-half_length:]


@functools.cache
def find_font(character: str) -> Font | None:
    """Return the default font if it has `character`, or else the first installed font that does."""
    if character <= _LAST_LATIN_CHARACTER or character == _ELLIPSIS:
        return get_default_font()
    return next((font for font in _list_regular_fonts() if ord(character) in _read_code_points(font.path)), None)


def _replace_missing_glyph(character: str) -> str:
    """Return the code point of a character that no font has, since all such characters render as the same box."""
    if find_font(character):
        return character
    _log_missing_font(unicodedata.name(character, "unnamed").split()[0])
    return f"<{ord(character):04X}>"


@functools.cache
def _log_missing_font(script: str) -> None:
    import matplotlib

    font = "Noto Sans CJK" if script in ("CJK", "HIRAGANA", "KATAKANA", "HANGUL") else "one of the Noto fonts"
    logger.info(
        f"No installed font has the {script} characters in the names, so plots show their codes. "
        f"Install {font}, and delete {matplotlib.get_cachedir()} so that it is found."
    )


@functools.cache
def _list_regular_fonts() -> list[Font]:
    from matplotlib import font_manager

    installed_fonts = [
        Font(entry.name, entry.fname)
        for entry in font_manager.fontManager.ttflist
        if entry.style == "normal" and entry.weight in (400, "normal") and "Last Resort" not in entry.name
    ]
    return [get_default_font(), *sorted(installed_fonts)]


@functools.cache
def _read_code_points(font_path: str) -> frozenset[int]:
    from matplotlib import font_manager

    try:
        return frozenset(font_manager.get_font(font_path).get_charmap())
    except OSError, RuntimeError:  # removed or corrupted since Matplotlib listed it
        return frozenset()
