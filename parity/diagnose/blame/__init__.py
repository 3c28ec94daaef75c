"""Which layers' precision costs a model its results, proved by undoing them in replay."""

from parity.diagnose.blame.ablation import Ablation, Score
from parity.diagnose.blame.inquiry import Blame, blame, blame_on
from parity.diagnose.blame.sites import Site, State
from parity.diagnose.blame.survey import Reading, survey

__all__ = ["Ablation", "Blame", "Reading", "Score", "Site", "State", "blame", "blame_on", "survey"]
