"""Finding the layer whose fault reproduces the engine's error, by a race in which the weak drop out early."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from parity.diagnose.infer.channels import ChannelFit
from parity.diagnose.infer.faults import simple_faults
from parity.diagnose.infer.network import Network
from parity.diagnose.infer.screen import screen
from parity.diagnose.infer.trials import Suspect, Trials, alignment, promise

CERTAIN = 0.97
"""A fault with at most one setting that explains this much needs no rivals from the fit."""
LEAST, LEAST_FITTED = 0.15, 0.4
"""Of the error within reach, for a simple fault and for a fit by channel."""
MOST, MOST_FITTED = 0.7, 0.55
"""Of the part of it that is no rounding noise. A wrong layer can imitate about half of what the right one does."""
MARGIN = 0.2
"""A rival is ruled out if the best explains this share of what the rival leaves."""
WIDEST_SPAN = 3

_WRECKING = {"missing": (0,), "ReLU": (0,), "leaky": (0.1,)}
_WRECKING_IF_LARGE = {"bias is": (-1, 1), "clip 1": (-4,)}
"""Kinds of suspect, with values."""
_GATHERING = 3.0
"""How many times denser the error is in a branch than elsewhere."""
_NOISE_MARGIN = 1.5
_SHORTLIST, _FINALISTS = 30, 5
_RACE = ((12, 3), (5, 8), (3, 16))
"""How many fits go on, and to how many passes."""


@dataclass(frozen=True)
class Located:
    suspect: Suspect
    span: tuple[str, ...]
    """The nodes that the outputs cannot tell apart, the suspect's own first."""


def rank_layers(trials: Trials, to_beat: float = 0.0) -> list[Suspect]:
    """Suspects that were confirmed, best first. `to_beat` is what a recipe already explains."""
    network = trials.network
    fits = {name: ChannelFit(trials, name) for name in network.layers}
    simple = screen(trials, simple_faults(trials), list(fits.values()))
    found = _best_of(trials, _distinct(simple)[:_SHORTLIST])
    if not _settled(found, to_beat):
        found += _best_of(trials, _far_from_linear(trials, _distinct(simple)), 3, found)
    if not _settled(found, to_beat):
        found += _race(network, {name: fit for name, fit in fits.items() if fit.usable}, found)
    # A simple fault far from linear can slip through the screen, but its look-alikes lie beside it.
    tried = {(suspect.layers, suspect.kind) for suspect in found}
    leaders = list(dict.fromkeys(home(network, suspect) for suspect in by_promise(found)))
    if leaders and by_promise(found)[0].explained_there > LEAST / 2:
        for name in dict.fromkeys([*leaders[:3], *network.neighbours.get(leaders[0], ())]):
            there = [s for s in _distinct(simple) if home(network, s) == name and (s.layers, s.kind) not in tried]
            for cause in dict.fromkeys(suspect.cause for suspect in there):
                found += _best_of(trials, [suspect for suspect in there if suspect.cause == cause], 1, found)
    return by_promise(found)


def _far_from_linear(trials: Trials, simple: Sequence[Suspect]) -> list[Suspect]:
    """Faults that can wreck a network. Then a gradient says nothing of them, and each has to be run."""
    large = float(trials.fitting[0].noise.square().sum()) < 0.2 * trials.fitting[0].energy
    values: dict[str, tuple[float, ...]] = {**_WRECKING, **(_WRECKING_IF_LARGE if large else {})}
    return [replace(s, value=value, step=s.step and 0.1) for s in simple for value in values.get(s.kind, ())]


def _settled(found: Sequence[Suspect], to_beat: float) -> bool:
    return max([to_beat, *(suspect.explained for suspect in found)]) >= CERTAIN


def by_promise(suspects: Iterable[Suspect]) -> list[Suspect]:
    return sorted(suspects, key=lambda suspect: -promise(suspect.explained, suspect.reach))


def _distinct(suspects: Sequence[Suspect]) -> list[Suspect]:
    first: dict[object, Suspect] = {}
    for suspect in suspects:
        first.setdefault((suspect.layers, suspect.kind), suspect)
    return list(first.values())


def _best_of(
    trials: Trials, suspects: Sequence[Suspect], count: int = _FINALISTS, rivals: Sequence[Suspect] = ()
) -> list[Suspect]:
    """The `count` best aligned, refined and confirmed. Those that cannot come near `rivals` are left out."""
    least = max((rival.explained for rival in rivals), default=0) / 3
    aligned = [(alignment(trials.fitting[0], suspect.patches(suspect.value)), suspect) for suspect in suspects]
    best = sorted(aligned, key=lambda pair: -pair[0])[:count]
    return [trials.confirmed(trials.refined(suspect)) for share, suspect in best if share > least]


def _race(network: Network, fits: dict[str, ChannelFit], simple: Sequence[Suspect]) -> list[Suspect]:
    running = sorted(fits.values(), key=lambda fit: -fit.first_look())
    hinted = [fits[name] for suspect in by_promise(simple)[:2] if (name := home(network, suspect)) in fits]
    running = list(dict.fromkeys(hinted + running))
    for count, rounds in _RACE:
        for fit in running[:count]:
            fit.advance(rounds)
        finished = {fit.layer: fit.suspect() for fit in running[:count]}
        running = [fits[suspect.layers[0]] for suspect in by_promise(finished.values())]
    climbed: set[str] = set()
    # The true layer may have started slowly, so walk on from the best until none of its neighbours is better.
    while (
        finished
        and (best := by_promise(finished.values())[0]).layers[0] not in climbed
        and best.explained_there > LEAST
    ):
        climbed.add(name := best.layers[0])
        for fit in (fits[other] for other in network.neighbours[name] if other in fits and other not in finished):
            fit.advance(_RACE[1][1])
            if fit.loss < 2 * fits[name].loss + 0.1:
                fit.advance(_RACE[2][1])
            finished[fit.layer] = fit.suspect()
    return list(finished.values())


def home(network: Network, suspect: Suspect) -> str:
    """The weighted layer that a suspect lies in or behind; for one such as a Resize, its own node."""
    return next((name for name in suspect.layers if name in network.layers), suspect.layers[0])


def decide(network: Network, ranked: Sequence[Suspect]) -> Located | None:
    """The best suspect, unless it explains too little or has rivals all over the network."""
    if not (top := next(filter(_convinces, ranked), None)):
        return None
    # Where the error gathers in one branch, what a suspect explains of the noise elsewhere says nothing.
    rivals = [s for s in ranked if s.reach <= 2 * top.reach or _convinces(s)]
    close = [s for s in rivals if top.explained - s.explained <= MARGIN * abs(top.reach - s.explained) + 1e-4]
    best = next((suspect for suspect in close if suspect.kind != "channels" and _convinces(suspect)), top)
    # A fit has hundreds of settings, so one that only equals a simple fault is no rival to it.
    close = [s for s in close if s.kind != "channels" or best.kind == "channels" or s.explained > best.explained]
    if len({home(network, suspect) for suspect in close}) > WIDEST_SPAN:
        return None
    return Located(best, tuple(dict.fromkeys(name for suspect in (best, *close) for name in suspect.layers)))


def _convinces(suspect: Suspect) -> bool:
    """A branch can imitate a fault before it, so it is a suspect only if the error gathers there."""
    gathers = suspect.reach * (1 - suspect.extent) >= _GATHERING * suspect.extent * (1 - suspect.reach)
    fitted = suspect.kind == "channels"
    least, most = (LEAST_FITTED, MOST_FITTED) if fitted else (LEAST, MOST)
    return (
        suspect.explained_there >= least
        and suspect.explained >= most * (suspect.reach - _NOISE_MARGIN * suspect.noise)
        # Other weights can take up a part of INT8's own bias.
        and (suspect.cause != "weights" or suspect.explained >= _NOISE_MARGIN * suspect.noise)
        and (suspect.reach > 0.9 or gathers)
    )
