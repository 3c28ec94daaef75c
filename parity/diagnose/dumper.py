"""Writing a run's dumps: what fails, and a small sample of what passes."""

import re
import shutil
from collections.abc import Sequence

from parity.core.errors import InputError
from parity.core.progress import track
from parity.core.results import Layer
from parity.core.tensors import Tensors, Trace, bytes_of, to_numpy
from parity.io.dumps import stage_file, write_stage
from parity.io.out import OutFolder
from parity.measure.evidence.layers import layer_detail, quantiser_on
from parity.measure.layers.reader import LayerReader
from parity.models.reference import Reference

FOLDER = "dumps/"
SAMPLE_BYTES = 40_000_000
"""For the dumps of all that passes, the reference's among them."""
MOST_SAMPLED = 8


class Dumper:
    def __init__(self, reference: Reference, out: OutFolder, targets: int = 1) -> None:
        self._reference, self._out, self._sides = reference, out, targets + 1
        self._share = SAMPLE_BYTES // self._sides

    def sample(self) -> list[str]:
        """The inputs that are dumped even if they pass. Refuses a run whose dumps would not fit on the disk."""
        reference, names = self._reference, self._reference.samples.names
        size = max(bytes_of(reference.example) + bytes_of(reference.example_outputs), 1)
        chosen = names if reference.case.dump_all else names[: min(max(self._share // size, 1), MOST_SAMPLED)]
        self._require_room(len(chosen) * self._sides * (size if reference.case.dump_all else min(size, self._share)))
        return chosen

    def trace(self, side: str, stem: str, trace: Trace, whole: bool = False) -> None:
        """Unless it is wanted `whole`, its largest stages are left out where it would not fit in the sample."""
        room = self._share
        for stage in sorted(trace, key=lambda stage: bytes_of(trace[stage])):
            fits = (room := room - bytes_of(trace[stage])) >= 0 or whole or self._reference.case.dump_all
            # The run began by removing the last one's dumps, so one that is there is of an earlier target.
            if fits and not self._out.claim(_name(side, stem, stage, trace[stage])).exists():
                self.stage(side, stem, stage, trace[stage])

    def stage(self, side: str, stem: str, stage: str, tensors: Tensors) -> str:
        """Write `dumps/<side>/<stem>/<stage>`, and return that path within the output folder."""
        name = _name(side, stem, stage, tensors)
        write_stage(self._out.claim(name).parent.parent, stem, stage, tensors)
        return name

    def layers(
        self,
        target: str,
        reader: LayerReader,
        layers: Sequence[Layer],
        suspects: Sequence[Layer],
        others: Sequence[Layer],
        failing: bool,
    ) -> None:
        """Give these layers their `detail`, and dump both sides of them if the target is `failing`, or of all layers.

        A suspect is read on the image where it is worst. The others share one, since each costs a run of the network.
        """
        everything, places = self._reference.case.dump_layers, {x.tensor: index for index, x in enumerate(layers)}
        measured = {x.tensor: stats for x in layers if (stats := x.isolated or x.accumulated)}
        images = {tensor: stats.worst_image for tensor, stats in measured.items()}
        detailed = {layer.tensor: layer for layer in (*suspects, *others)}
        images |= {layer.tensor: images[next(iter(detailed))] for layer in others}
        worst = [(layer, images[layer.tensor]) for layer in (layers if everything else detailed.values())]
        samples = reader.reference.samples
        if everything:
            self._require_room(8 * sum(stats.count for stats in measured.values()))
        else:
            samples = samples.only([name for name in samples.names if name in {image for _, image in worst}])
        for sample in track("dumping layers", samples):
            wanted = {reader.names[x.tensor]: (x, image) for x, image in worst if everything or image == sample.name}
            for name, exact, seen in reader.pick(reader.reference.feeds(sample), wanted):
                layer, image = wanted[name]
                sides = {"reference": to_numpy(exact), "actual": to_numpy(seen)}
                if failing or everything:
                    file = f"{places[layer.tensor]:04d}_" + re.sub(r"[^\w.-]+", "_", layer.name).strip("_")[-60:]
                    path = self.stage(f"{target}.layers", sample.name, file, sides)
                    layer.dump = path if image == sample.name else layer.dump
                if image == sample.name and layer.tensor in detailed:
                    quantiser = quantiser_on(reader.graph, layer.tensor)
                    layer.detail = layer_detail(image, sides["reference"], sides["actual"], quantiser)

    def _require_room(self, size: int) -> None:
        folder = next(path for path in (self._out.root, *self._out.root.absolute().parents) if path.exists())
        if size > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"the dumps would take {size / 1e9:.3g} GB, and {self._out.root} has {free / 1e9:.3g} GB free; "
                "lower --limit, dump less, or choose another --out"
            )


def _name(side: str, stem: str, stage: str, tensors: Tensors) -> str:
    return f"{FOLDER}{side}/{stem}/{stage_file(stage, tensors)}"
