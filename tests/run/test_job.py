import pytest

from parity.core.errors import InputError
from parity.execute.plan import plan_targets
from parity.models.job import Job


def case_file(folder, text):
    (folder / "my case.toml").write_bytes(text.encode())
    return folder / "my case.toml"


def test_options_override_the_file_which_overrides_the_family(tmp_path):
    file = case_file(tmp_path, 'family = "yolov8"\nlimit = 3\nimages = "photos"\n[nms]\niou_threshold = 0.45\n')
    case = Job.of(file, limit=5, precision="FP16, int8", imgsz="320x640").case
    assert (case.name, case.limit, case.precision, case.imgsz) == ("my case", 5, ("fp16", "int8"), (320, 640))
    assert (case.nms.iou_threshold, case.nms.max_detections) == (0.45, 300)
    assert case.images == str(tmp_path / "photos")


def test_a_file_as_windows_saves_it(tmp_path):
    file = case_file(tmp_path, "\ufefffamily = 'YOLOv8'\r\n\r\nimages = 'data\\照片'\r\n")
    assert Job.of(file).case.images == str(tmp_path / "data" / "照片")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("family = 'yolov8'\n[nms]\niou_treshold = 0.5", "'iou_treshold'; did you mean 'iou_threshold'"),
        ("family = 'yolov8'\n[nms]\niou_threshold = 7", "nms.iou_threshold"),
        ("family = 'yolov8'\nprecision = 'fp6'", "did you mean 'fp"),
        ("family = 'yolo8'", "did you mean 'yolov8'"),
        ("weights = 'best.pt'", "needs a line such as"),
        ("family = ", "not valid TOML"),
    ],
)
def test_a_wrong_case_file_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        Job.of(case_file(tmp_path, text)).case  # noqa: B018


def test_a_backend_is_required_only_when_asked_for():
    assert not any(plan.required for plan in plan_targets(Job.of()))
    assert [plan.required for plan in plan_targets(Job.of(backend="torch", precision="fp32"))] == [True]


def test_a_precision_that_no_backend_runs_is_refused():
    with pytest.raises(InputError, match="no backend here can run int8"):
        plan_targets(Job.of(backend="torch", precision="int8"))
