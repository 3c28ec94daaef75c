"""Which inputs a case is checked on and calibrated on."""

from collections.abc import Callable

from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.tensors import Sample, Tensors
from parity.core.words import plural
from parity.families.base import Family
from parity.io.calibration_cache import is_cache
from parity.io.samples import Samples, TensorSamples
from parity.io.signature import is_mask

DEMO_SCENES, MOST_SCENES = 8, 10_000


def samples_at(source: str, case: Case, family: Family) -> Samples:
    return family.tensors(case, source) or family.find_samples(source)


def all_samples(case: Case, family: Family) -> Samples:
    """Everything that `--inputs` names, whatever `--limit` says."""
    if case.images is not None:
        return samples_at(case.images, case, family)
    if generated := family.tensors(case, None):
        return generated
    if case.weights is None and not (case.deployed or case.onnx or case.engine):
        if (count := max(case.limit or 0, case.calibration_count)) > MOST_SCENES:
            raise InputError(f"{count:,} scenes are more than the {MOST_SCENES:,} that Parity generates; lower --limit")
        return family.find_samples(str(family.demo_scenes("val", max(DEMO_SCENES, case.limit or 0)) / "images"))
    if case.weights is None:
        raise InputError("give --weights, the model that this deployment was made from, and --images")
    if (photos := family.sample_photos()) is not None:
        return family.find_samples(str(photos))
    scenes = family.find_samples(str(family.demo_scenes("val", min(case.limit or DEMO_SCENES, MOST_SCENES)) / "images"))
    scenes.generated = True  # They mean nothing to a model that was not trained on them.
    return scenes


def calibration_samples(case: Case, family: Family) -> Samples:
    """Without `--calibration`, the last images by name, which a run with `--limit` does not check."""
    if case.calibration is not None and not is_cache(case.calibration):
        return samples_at(case.calibration, case, family)[: case.calibration_count]
    if case.weights is None and case.images is None:
        return family.find_samples(str(family.demo_scenes("calibration", case.calibration_count) / "images"))
    return all_samples(case, family)[-case.calibration_count :]


def weights_label(case: Case) -> str:
    return f"{case.family} with {case.weights or 'the bundled demo weights'}"


def headline(case: Case, samples: Samples) -> str:
    if samples.generated:
        return f"{weights_label(case)}, on {plural(len(samples), f'generated {samples.noun}')}"
    source = case.images or ("generated scenes" if case.weights is None else "the sample photos")
    return f"{weights_label(case)}, on {plural(len(samples), samples.noun)} from {source}"


def input_notes(samples: Samples, feeds: Callable[[Sample], Tensors]) -> list[str]:
    """The faults that these inputs cannot show."""
    if samples.generated:
        return ["the inputs are generated. They can show a fault in a float model, but not what quantisation costs"]
    if not isinstance(samples, TensorSamples):
        return []
    constant = {name: array.flat[0] for name, array in feeds(samples[0]).items() if array.size > 1}
    for sample in samples:
        arrays = feeds(sample)
        if not (constant := {name: value for name, value in constant.items() if (arrays[name] == value).all()}):
            break
    return [
        f"{name} is all ones in these inputs, so they cannot show a fault in masking; generated inputs can"
        if is_mask(name) and value == 1
        else f"{name} is {value:g} throughout the inputs, so a deployment that ignores it could pass"
        for name, value in constant.items()
    ]
