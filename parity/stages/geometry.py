"""Where a source image lands in the network's input."""

from dataclasses import dataclass

from parity.core.case import PreprocessSettings


@dataclass(frozen=True)
class Placement:
    """Every pair is (vertical, horizontal)."""

    source: tuple[int, int]
    resized: tuple[int, int]
    offset: tuple[int, int]
    """Of the resized image's first pixel in the canvas: positive for padding, negative for a crop."""
    canvas: tuple[int, int]

    @property
    def gain(self) -> tuple[float, float]:
        """Network pixels for each source pixel. The two differ a little in a letterbox, whose sides are rounded."""
        return self.resized[0] / self.source[0], self.resized[1] / self.source[1]


def place(source: tuple[int, int], canvas: tuple[int, int], settings: PreprocessSettings) -> Placement:
    (height, width), (rows, columns) = source, canvas
    if settings.fit == "stretch":
        return Placement(source, canvas, (0, 0), canvas)
    if settings.fit == "letterbox":
        gain = min(rows / height, columns / width)
        resized = max(1, round(height * gain)), max(1, round(width * gain))
        offset = (rows - resized[0]) // 2, (columns - resized[1]) // 2
        return Placement(source, resized, offset if settings.centered else (0, 0), canvas)
    # As torchvision: the tighter side is resized to cover the crop, and the other is truncated.
    cover = int(rows / settings.crop_fraction), int(columns / settings.crop_fraction)
    if cover[0] * width >= cover[1] * height:
        resized = cover[0], int(cover[0] * width / height)
    else:
        resized = int(cover[1] * height / width), cover[1]
    offset = -round((resized[0] - rows) / 2), -round((resized[1] - columns) / 2)
    return Placement(source, resized, offset if settings.centered else (0, 0), canvas)
