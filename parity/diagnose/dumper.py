"""Writing a run's dumps."""

import re
from collections.abc import Sequence

from parity.core.progress import track
from parity.core.results import Layer
from parity.core.tensors import Tensors, Trace, to_numpy
from parity.diagnose.layers.table import LayerTable
from parity.io.dumps import stage_file, write_stage
from parity.io.out import OutFolder
from parity.measure.evidence.layers import layer_detail, quantiser_on

FOLDER = "dumps/"


def dump_stage(out: OutFolder, side: str, stem: str, stage: str, tensors: Tensors) -> str:
    """Write `dumps/<side>/<stem>/<stage>`, and return that path within `out`."""
    name = f"{FOLDER}{side}/{stem}/{stage_file(stage, tensors)}"
    write_stage(out.claim(name).parent.parent, stem, stage, tensors)
    return name


def dump_trace(out: OutFolder, side: str, stem: str, trace: Trace) -> None:
    for stage, tensors in trace.items():
        dump_stage(out, side, stem, stage, tensors)


def dump_layers(
    out: OutFolder, target: str, table: LayerTable, suspects: Sequence[Layer], others: Sequence[Layer], everything: bool
) -> None:
    """Dump both sides of these layers, or of all layers on all images, and give these their `detail`.

    A suspect is read on the image where it is worst. The others share one image, since each costs a run of the network.
    """
    reader, places = table.reader, {layer.tensor: index for index, layer in enumerate(table.layers)}
    images = {x.tensor: stats.worst_image for x in table.layers if (stats := x.isolated or x.accumulated)}
    detailed = {layer.tensor: layer for layer in (*suspects, *others)}
    images |= {layer.tensor: images[next(iter(detailed))] for layer in others}
    worst = [(layer, images[layer.tensor]) for layer in (table.layers if everything else detailed.values())]
    samples = reader.reference.samples
    if not everything:
        samples = samples.only([name for name in samples.names if name in {image for _, image in worst}])
    for sample in track("dumping layers", samples):
        wanted = {reader.names[x.tensor]: (x, image) for x, image in worst if everything or image == sample.name}
        for name, exact, seen in reader.pick(reader.reference.feeds(sample), wanted):
            layer, image = wanted[name]
            file = f"{places[layer.tensor]:04d}_" + re.sub(r"[^\w.-]+", "_", layer.name).strip("_")[-60:]
            sides = {"reference": to_numpy(exact), "actual": to_numpy(seen)}
            path = dump_stage(out, f"{target}.layers", sample.name, file, sides)
            layer.dump = path if image == sample.name else layer.dump
            if image == sample.name and layer.tensor in detailed:
                quantiser = quantiser_on(reader.graph, layer.tensor)
                layer.detail = layer_detail(image, sides["reference"], sides["actual"], quantiser)
