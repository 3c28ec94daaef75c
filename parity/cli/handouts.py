"""`parity inputs` and `parity probes`."""

from typing import Any

from parity.cli.shared import console, with_case_options


@with_case_options(onnx="Name the inputs as this file does.", out="Gets inputs/. Default: reports/<case>.")
def inputs(**options: Any) -> None:
    """Write each stage's reference tensors, for cnpy and trtexec."""
    from parity import api
    from parity.report.terminal import plain

    folder, argument = api.inputs(**options)
    console().print(
        plain(f"Wrote {folder}. For the first image:"), plain(f"trtexec {argument}"), sep="\n", soft_wrap=True
    )


@with_case_options(out="Gets probes/. Default: reports/<case>.")
def probes(**options: Any) -> None:
    """Write images that bring out the faults which plain photos hide."""
    from parity import api
    from parity.report.terminal import plain

    files = api.probes(**options)
    advice = f"Run your program on them, then check its dumps with --images {files[0].parent}"
    console().print(plain(f"Wrote {len(files)} images. {advice}"), soft_wrap=True)
