"""From leads to culprits: try each suspect alone in the float model, undo the worst in the target, and repeat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from parity.diagnose.blame.ablation import Ablation, Score
from parity.diagnose.blame.sites import Site, State
from parity.diagnose.blame.survey import Reading
from parity.diagnose.blame.symptoms import Symptom
from parity.graph.model import WEIGHTED

SHORTLIST = 4
MOST_CULPRITS = 4
MATERIAL = 0.02
"""A target that loses less is not examined."""
USUAL = {"int8": 0.15, "fp8": 0.15, "bf16": 0.05}
"""A loss that a sound model can show at this precision. Below it, a culprit must dominate or have a symptom."""
DOMINANT = 0.6
"""A suspect that does this share of the target's harm alone is a culprit, even if another one masks its undoing."""
GROSS = 0.15
"""The same for a scale that no sound calibration gives."""
CRUSHED = 12.0
"""A scale that must grow this many times is wrong on any images, even if these hardly use its layer."""
NOTABLE, RECOVERS = 0.25, 0.08
"""A lesser one must do the first share of the harm alone, and undoing it must take away the second."""


@dataclass(frozen=True)
class Suspect:
    """One site, or several with one cause."""

    sites: tuple[Site, ...]
    group: str = ""
    """What several have in common: a kind of symptom, `per-tensor` or `tail`."""

    @property
    def state(self) -> State:
        return dict.fromkeys(self.sites, "both")


@dataclass(frozen=True)
class Culprit:
    suspect: Suspect
    alone: Score
    """With nothing else switched on."""
    before: Score
    after: Score
    """With it and every earlier culprit undone."""
    earlier: tuple[Site, ...] = ()
    """The sites that are undone in `before`."""


def convicts(alone: Score, target: Score, clean: Score, marks: Sequence[Symptom | None] = (None,)) -> bool:
    """Whether a suspect's harm by itself is proof. The plainer the symptoms of its sites, the less it needs."""
    share, least = DOMINANT, 1.5 * MATERIAL
    if all(mark and mark.gross for mark in marks):
        share, least = GROSS, MATERIAL
        if any(mark and mark.kind == "clipped" and (mark.refit or 0) > CRUSHED for mark in marks):
            share, least = GROSS / 3, MATERIAL / 2
    loss, harm = alone.loss - clean.loss, alone.distortion - clean.distortion
    # The outputs show it, even where these inputs have few results that come from its branch.
    if all(mark and mark.bulk for mark in marks):
        return True
    # A total loss cannot grow, while distortion can.
    major = harm >= share * (target.distortion - clean.distortion) or loss >= 0.9
    return major and loss >= least


class CulpritSearch:
    def __init__(
        self, ablation: Ablation, readings: dict[Site, Reading], symptoms: dict[Site, Symptom], failed: bool
    ) -> None:
        self.failed = failed
        self.ablation, self.readings, self.symptoms = ablation, readings, symptoms
        self.ranked = sorted(ablation.sites, key=lambda site: -readings[site].impact)
        self.undone: list[Site] = []
        self.tried: set[Site] = set()
        """Each site that has been switched on alone."""
        self.target, self.clean = self._undone(), ablation.evaluate([{}])[0]
        self.left = self.target

    @property
    def usual(self) -> float:
        """Until the target is known to be at fault, allow for a sound model on unlucky images."""
        return USUAL.get(self.ablation.graph.precision, MATERIAL) * (1 if self.failed or self.undone else 1.5)

    @property
    def has_lead(self) -> bool:
        """Whether a scale or tensor is visibly at fault, or the loss is far above what a sound model shows."""
        return any(mark.gross for mark in self.symptoms.values()) or self.target.loss > 2 * self.usual

    def run(self) -> list[Culprit]:
        culprits: list[Culprit] = []
        while len(culprits) < MOST_CULPRITS and self.left.loss - self.clean.loss >= MATERIAL:
            if (culprit := self._next()) is None:
                break
            culprits.append(replace(culprit, earlier=tuple(self.undone)))
            self.undone += culprit.suspect.sites
            self.left = culprit.after
        return culprits

    def harm(self, score: Score) -> float:
        return score.distortion - self.clean.distortion

    def _undone(self, *sites: Site) -> Score:
        """The target with these sites undone, and the culprits so far."""
        return self.ablation.evaluate([self.ablation.without([*self.undone, *sites])], with_drop=True)[0]

    def _next(self) -> Culprit | None:
        singles, groups = self._shortlist(), self._groups()
        suspects = [*singles, *groups]
        alone = dict(zip(suspects, self.ablation.evaluate([{}, *(s.state for s in suspects)])[1:], strict=True))
        self.tried |= {suspect.sites[0] for suspect in singles}
        left = self.harm(self.left)
        bulk = {Suspect((site,)) for site, mark in self.symptoms.items() if mark.bulk}
        harmful = [s for s in suspects if s in bulk or alone[s].loss - self.clean.loss >= MATERIAL / 2]
        harmful.sort(key=lambda s: (s.group not in ("input", "overflow"), bool(s.group), -alone[s].distortion))
        for suspect in harmful:
            marks = [self.symptoms.get(site) for site in suspect.sites]
            if convicts(alone[suspect], self.left, self.clean, marks):
                return self._undo(suspect, alone[suspect])
        lesser = [s for s in harmful if self.harm(alone[s]) >= NOTABLE * left]
        lesser = [s for s in lesser if self.left.loss > self.usual or s.sites[0] in self.symptoms]
        lesser = sorted(lesser, key=lambda s: -alone[s].distortion)[:2]
        states = [self.ablation.without([*self.undone, *suspect.sites]) for suspect in lesser]
        scores = self.ablation.evaluate([self.ablation.without(self.undone), *states], with_drop=True)[1:]
        for suspect, after in sorted(zip(lesser, scores, strict=True), key=lambda pair: pair[1].distortion):
            if self.harm(after) <= (1 - RECOVERS) * left and after.loss <= self.left.loss - MATERIAL / 2:
                return Culprit(suspect, alone[suspect], self.left, after)
        return self._bisect() if self.ablation.whole and self.left.loss > 2 * self.usual else None

    def _undo(self, suspect: Suspect, alone: Score) -> Culprit:
        after = self._undone(*suspect.sites)
        shared = [site for site, mark in self.symptoms.items() if mark.kind == "shared" and site not in self.undone]
        if not suspect.group and suspect.sites[0] in shared and self.harm(after) > self.harm(self.left) * DOMINANT:
            # Values that are joined once are often joined, and quantised, again.
            suspect = Suspect(tuple(dict.fromkeys([*suspect.sites, *shared])))
            after = self._undone(*suspect.sites)
        return Culprit(suspect, alone, self.left, after)

    def _bisect(self) -> Culprit | None:
        """Before a large loss is called thin, look for a site that the shortlist missed."""
        sites, score = [site for site in self.ablation.sites if site not in self.undone], self.left
        while len(sites) > 1:
            halves = sites[: len(sites) // 2], sites[len(sites) // 2 :]
            scores = self.ablation.evaluate([Suspect(tuple(half)).state for half in halves])
            sites, score = max(zip(halves, scores, strict=True), key=lambda pair: pair[1].distortion)
            if not convicts(score, self.left, self.clean):
                return None
        return self._undo(Suspect(tuple(sites)), score) if sites else None

    def _shortlist(self) -> list[Suspect]:
        """Gradients miss errors too large to be linear, so symptoms and the largest errors get places too."""
        live = [site for site in self.ranked if site not in self.undone]
        marked = [site for site in live if site in self.symptoms]
        chosen = marked[: SHORTLIST - 1] + sorted(marked, key=lambda s: -self.readings[s].relative_error)[:2]
        # A few cases cannot show that a layer with no symptom is the sensitive one.
        if self.ablation.whole and (self.left.loss > self.usual or not self.undone):
            chosen += live[: SHORTLIST - bool(self.undone)]
            chosen += sorted(live, key=lambda site: -self.readings[site].relative_error)[:1]
        return [Suspect((site,)) for site in dict.fromkeys(chosen)]

    def _groups(self) -> list[Suspect]:
        live = [site for site in self.ablation.sites if site not in self.undone]

        def having(*kinds: str) -> tuple[Site, ...]:
            return tuple(site for site in live if site in self.symptoms and self.symptoms[site].kind in kinds)

        groups = [Suspect(having(kind), kind) for kind in ("clipped", "oversize", "shared", "misfit")]
        if self.left.loss > self.usual:
            groups.append(Suspect(tuple(site for site in live if self._per_tensor(site)), "per-tensor"))
            groups.append(Suspect(tuple(site for site in live if self._in_tail(site)), "tail"))
        groups = [group for group in groups if len(group.sites) > 2]
        groups += [Suspect(sites, "overflow") for sites in self._chains(having("overflow"))]
        if not self.undone and self._other_inputs():
            groups.append(
                Suspect(
                    tuple(dict.fromkeys([*having("input", "oversize", "clipped"), *filter(self._wide, live)])), "input"
                )
            )
        return groups

    def _wide(self, site: Site) -> bool:
        """Other inputs widen many scales a few times, which in one scale alone is no symptom."""
        limits = site.quantiser.range if site.kind == "activation" and site.quantiser else None
        return bool(limits and max(-limits[0].min(), limits[1].max()) > 3 * self.readings[site].peak)

    def _per_tensor(self, site: Site) -> bool:
        weighted = site.kind == "weight" and self.ablation.graph.by_name[site.layer].op_type in WEIGHTED
        return weighted and site.quantiser is not None and site.quantiser.axis is None

    def _in_tail(self, site: Site) -> bool:
        return site.quantiser is not None and site.layer not in self._body

    @cached_property
    def _body(self) -> set[str]:
        """The nodes up to the last learned layers. What follows, such as box decoding, gains nothing from INT8."""
        replay, body, needed = self.ablation.replay, set(), set[str]()
        for node in reversed(replay.graph.nodes):
            weights = [replay.constants[name] for name in node.input[:2] if name in replay.constants]
            # DFL's convolution holds just the 16 numbers of its bins.
            if not needed.isdisjoint(node.output) or (
                node.op_type in WEIGHTED and any(w.numel() > 64 for w in weights)
            ):
                body.add(node.name)
                needed.update(node.input)
        return body

    def _other_inputs(self) -> bool:
        """Whether calibration saw other inputs: the input's scale says so or, if it has none, the first several do."""
        scales = [site for site in self.ablation.sites if site.kind == "activation"]
        kinds = [self.symptoms[site].kind if site in self.symptoms else "" for site in scales]
        inputs = {spec.name for spec in self.ablation.graph.inputs}
        return "input" in kinds or (kinds[:4] == ["oversize"] * 4 and not any(s.tensor in inputs for s in scales))

    def _chains(self, sites: tuple[Site, ...]) -> list[tuple[Site, ...]]:
        """Overflows that hand their large values straight on to one another must be undone together."""
        graph, chains = self.ablation.replay.graph, []
        rounded = {site.layer for site in self.ablation.sites if site.kind == "rounding"}
        layers = {site.layer for site in sites}
        left = list(sites)
        while left:
            reached, waiting = set(), [left[0].layer]
            while waiting:
                name = waiting.pop()
                if name not in reached and name in graph.by_name and (name in layers or name not in rounded):
                    reached.add(name)
                    waiting += [
                        node.name for out in graph.by_name[name].output for node in graph.consumers.get(out, ())
                    ]
            chains.append((left[0], *(site for site in left[1:] if site.layer in reached)))
            left = [site for site in left if site not in chains[-1]]
        return chains
