"""Scales the layer-by-expert map down to the room that there is."""

from collections.abc import Sequence

ON_DISK, PARTLY, IN_MEMORY, FIRING, READING = "·", "▫", "▪", "█", "▼"
LEGEND = (  # two lines of it
    {FIRING: "firing", IN_MEMORY: "in memory", READING: "reading"},
    {ON_DISK: "on disk", PARTLY: "some in memory"},
)
_GLYPHS = str.maketrans(".o#>", ON_DISK + IN_MEMORY + FIRING + READING)


def scale(layers: Sequence[str], width: int, height: int) -> list[str]:
    """Rows of glyphs. A cell that covers several experts shows the busiest thing that any of them is doing."""
    across, down = -(-max(map(len, layers)) // width), -(-len(layers) // height)
    if across == down == 1:
        return [layer.translate(_GLYPHS) for layer in layers]
    return [
        "".join(
            _glyph("".join(layer[left : left + across] for layer in layers[top : top + down]))
            for left in range(0, len(layers[top]), across)
        )
        for top in range(0, len(layers), down)
    ]


def _glyph(states: str) -> str:
    if ">" in states or "#" in states:
        return READING if ">" in states else FIRING
    return ON_DISK if "o" not in states else PARTLY if "." in states else IN_MEMORY
