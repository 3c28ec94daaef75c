"""The main job of each family through pytest, the command and the API, as whole processes.

Cold is with an empty cache. The usual load is 8 inputs.
"""

import json
import sys

from benchmarks.families import Bench, chosen_families
from benchmarks.measure import PARITY

API = "import json, sys; from parity import api; sys.exit(api.run(**json.loads(sys.argv[1])).exit_status)"


def main() -> None:
    families = chosen_families(__doc__)
    print("| Family | pytest, cold | pytest | API | Command | 1 input | 80 inputs | Their memory |")
    for family in families:
        with Bench(family) as bench:
            front, command = (sys.executable, "-m", "pytest", "parity", *bench.flags), (*PARITY, "run", *bench.flags)
            api = sys.executable, "-c", API, json.dumps(bench.options | {"limit": 8})
            rows = (*front, "--limit", 8), (*front, "--limit", 8), api, *((*command, "--limit", n) for n in (8, 1, 80))
            costs = [bench.time(*row) for row in rows]
            cells = (f"{cost.seconds:.1f} |" for cost in costs)
            print(f"| `{family}` |", *cells, f"{costs[-1].gigabytes:.1f} GB |", flush=True)


if __name__ == "__main__":
    main()
