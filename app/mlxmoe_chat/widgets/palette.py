"""The theme's colours, as Rich styles for the widgets that draw their own lines."""

from dataclasses import dataclass
from functools import cache

from rich.style import Style
from textual.color import Color
from textual.theme import Theme


@dataclass(frozen=True)
class Palette:
    is_dark: bool
    muted: Style
    quiet: Style
    faint: Style
    primary: Style
    accent: Style
    success: Style
    error: Style
    code_background: str


def palette_of(theme: Theme) -> Palette:
    colours = (theme.primary, theme.accent or theme.primary, theme.success or "green", theme.error or "red")
    return _palette(theme.dark, theme.background or ("#121212" if theme.dark else "#efefef"), *colours)


@cache
def _palette(is_dark: bool, background: str, *colours: str) -> Palette:
    page, ink = Color.parse(background), Color.parse("white" if is_dark else "black")
    muted, quiet, faint = (Style(color=page.blend(ink, share).hex6) for share in (0.6, 0.46, 0.28))
    # Moved towards the ink, so that they can be read as text.
    primary, accent, success, error = (Style(color=Color.parse(each).blend(ink, 0.25).hex6) for each in colours)
    return Palette(is_dark, muted, quiet, faint, primary, accent, success, error, page.blend(ink, 0.07).hex6)
