"""What each stage means for a kind of model. A family is one module, naming its class `FAMILY`, and one case file."""

from parity.core.paths import resource
from parity.core.registry import Registry

FAMILIES = Registry("model family", __name__, "FAMILY", sorted(path.stem for path in resource("cases").glob("*.toml")))
