"""What no sound deployment does to its final results, however coarse its precision."""

from collections.abc import Mapping

from parity.core.results import Agreement
from parity.core.words import some
from parity.verdict.chance import ruined
from parity.verdict.limits import most_loss


def beyond_chance(images: Mapping[str, Agreement]) -> tuple[list[str], str] | None:
    """The images at fault, and the evidence. A mean over many images would hide one that is ruined."""
    if names := [name for name, image in images.items() if ruined(image)]:
        return names, f"on {some(names)} its results differ by {min(images[name].loss for name in names):.0%} or more"
    loss = sum(images.values(), Agreement()).loss
    if loss > most_loss(list(images.values())):
        return list(images), f"its results differ by {loss:.0%}"
    return None
