"""Which images a case is checked on and calibrated on."""

from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.words import plural
from parity.families.base import Family
from parity.io import images
from parity.io.calibration_cache import is_cache
from parity.io.samples import Samples

DEMO_SCENES, MOST_SCENES = 8, 10_000


def all_samples(case: Case, family: Family) -> Samples:
    """Everything that `--images` names, whatever `--limit` says."""
    if case.images is not None:
        return family.find_samples(case.images)
    if case.weights is None and not (case.deployed or case.onnx or case.engine):
        if (count := max(case.limit or 0, case.calibration_count)) > MOST_SCENES:
            raise InputError(f"{count:,} scenes are more than the {MOST_SCENES:,} that Parity generates; lower --limit")
        return family.find_samples(str(family.demo_scenes("val", max(DEMO_SCENES, case.limit or 0)) / "images"))
    if case.weights is None:
        raise InputError("give --weights, the model that this deployment was made from, and --images")
    # Generated scenes mean nothing to a model that was not trained on them.
    if (photos := family.sample_photos()) is None:
        raise InputError(f"give --images to run {case.weights} on")
    return family.find_samples(str(photos))


def calibration_samples(case: Case, family: Family) -> Samples:
    """Without `--calibration`, the last images by name, which a run with `--limit` does not check."""
    if case.calibration is not None and not is_cache(case.calibration):
        return family.find_samples(case.calibration)[: case.calibration_count]
    if case.weights is None and case.images is None:
        return family.find_samples(str(family.demo_scenes("calibration", case.calibration_count) / "images"))
    return all_samples(case, family)[-case.calibration_count :]


def weights_label(case: Case) -> str:
    return f"{case.family} with {case.weights or 'the bundled demo weights'}"


def headline(case: Case, samples: Samples) -> str:
    source = case.images or ("generated scenes" if case.weights is None else "the sample photos")
    noun = "image" if next(iter(samples.paths.values())).suffix.lower() in images.SUFFIXES else "input"
    return f"{weights_label(case)}, on {plural(len(samples), noun)} from {source}"
