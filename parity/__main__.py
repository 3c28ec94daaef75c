"""The `parity` command, and `python -m parity`."""

import sys


def main() -> None:
    try:
        from parity.cli.main import main as command

        command()
    except KeyboardInterrupt:  # Also while the command is being imported.
        sys.exit(130)


if __name__ == "__main__":
    main()
