"""Ratios as an SVG chart: bars that start from 1, on a logarithmic scale."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

_WIDTH, _LABELS, _MARGIN, _ROW, _HEADING = 760, 320, 40, 22, 36
_INK, _FASTER, _SLOWER = "#24292f", "#2c7bb6", "#d7642c"


def chart(title: str, ratios: Sequence[tuple[str, float]]) -> str:
    logarithms = [math.log2(ratio) for _, ratio in ratios]
    lowest, highest = min(-0.25, *logarithms), max(1.0, *logarithms)
    scale = (_WIDTH - _LABELS - 2 * _MARGIN) / (highest - lowest)
    level, height = _LABELS + _MARGIN - lowest * scale, _HEADING + _ROW * len(ratios) + 8
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", width=str(_WIDTH), height=str(height), fill=_INK)
    svg.set("style", "font: 12px sans-serif")

    def box(x: float, y: float, width: float, height: float, fill: str) -> None:
        SubElement(svg, "rect", x=f"{x:.1f}", y=str(y), width=f"{width:.1f}", height=str(height), fill=fill)

    def text(x: float, y: float, anchor: str, content: str) -> None:
        SubElement(svg, "text", {"x": f"{x:.1f}", "y": str(y), "text-anchor": anchor}).text = content

    box(0, 0, _WIDTH, height, "white")
    text(_WIDTH / 2, 20, "middle", title)
    for row, (label, ratio) in enumerate(ratios):
        top, end, wins = _HEADING + row * _ROW, level + math.log2(ratio) * scale, ratio >= 1
        text(_LABELS - 8, top + 14, "end", label)
        box(min(level, end), top + 3, abs(end - level), _ROW - 6, _FASTER if wins else _SLOWER)
        text(end + (4 if wins else -4), top + 15, "start" if wins else "end", f"{ratio:.2f}")
    box(level - 0.5, _HEADING, 1, _ROW * len(ratios), _INK)
    indent(svg)
    return tostring(svg, "unicode") + "\n"
