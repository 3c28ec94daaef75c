"""Each other command as a whole process: cold and warm on 8 inputs, then on 1 and on 80, for each family."""

from benchmarks.families import Bench, chosen_families
from benchmarks.measure import PARITY

ON_RESULTS = ("report {}", "diff {}/dumps/reference {}/dumps/reference")
ON_A_MODEL = (
    "run --dumps {}/dumps/reference",
    "layers --no-isolate",
    "layers",
    "inputs",
    "probes",
    "gate",
    "study",
    "repair --ort-defaults",
)
COUNTS = (8, 1, 80)


def main() -> None:
    families = chosen_families(__doc__)
    print("| Family | Command | Cold | Warm | 1 input | 80 inputs |")
    for family in families:
        with Bench(family) as bench:
            for count in COUNTS:
                bench.time(*PARITY, "run", *bench.flags, "--limit", count, "--backend", "torch", "--out", count)
            for words in (*ON_RESULTS, *ON_A_MODEL):
                case = (*bench.flags, "--limit", "{}", "--out", "other") if words in ON_A_MODEL else ()
                lines = [[word.replace("{}", str(count)) for word in (*words.split(), *case)] for count in COUNTS]
                cells = [cell(bench, lines[0], cold=True), *(cell(bench, line) for line in lines)]
                print(f"| `{family}` | `{words.partition(' {}')[0]}` |", *(f"{one} |" for one in cells), flush=True)
            for words in ("--help", "doctor", "init other/float.onnx"):
                print(f"    parity {words}: {cell(bench, words.split())}")


def cell(bench: Bench, words: list[str], cold: bool = False) -> str:
    """Any verdict will do, since few images leave a gate undecided. One that is not a pass is shown beside the time."""
    cost = bench.time(*PARITY, *words, cold=cold, expect=(0, 1, 2))
    return f"{cost.seconds:.1f}" + (f" (status {cost.status})" if cost.status else "")


if __name__ == "__main__":
    main()
