"""A target's estimated drop, from as many views of its inputs as it takes."""

from collections.abc import Callable, Mapping
from itertools import count, islice

from parity.accuracy.estimate import estimate_drop
from parity.core.progress import track
from parity.core.results import Drop
from parity.core.tensors import Array
from parity.measure.records import Recorder, Side


def estimate_with_views(
    recorder: Recorder, side: Side, terms: Mapping[str, Array], views_wanted: Callable[[Drop], int]
) -> Drop:
    """`terms` are those of the inputs themselves. Views are added, an input at a time, while more are wanted."""
    views = {name: [one] for name, one in terms.items()}
    further = ((name, (side,), index) for index in count(1) for name in terms)
    while True:
        drop = estimate_drop(recorder.metric, list(views.values()), recorder.case.gate.confidence)
        if (more := views_wanted(drop) - drop.views) <= 0 or not recorder.reference.samples[0].image.size:
            return drop
        items = list(islice(further, more))
        records = recorder.records(items, [side])
        for (name, _, _), (record,) in zip(track("estimating the drop", items), records, strict=True):
            assert record.drop_terms is not None
            views[name].append(record.drop_terms)
