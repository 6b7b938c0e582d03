import pytest

from keras_lbd.training.config.bounds import BoundOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.errors import UserError

CLASSES, NUMBER = {"": ("<=50K", "Fraud")}, {"": ()}
SEVERAL = {"price": (), "days": (), "late": ("No", "Yes")}


@pytest.mark.parametrize(
    ("targets", "flags", "bounds"),
    [
        (CLASSES, {"max_error": " 7 %"}, [{"max_error": 0.07}]),
        (CLASSES, {"min_recall": "fraud=95%"}, [{"min_recall": 0.95, "recall_class": 1}]),
        (CLASSES, {"min_recall": {"<=50k": 0.9}}, [{"min_recall": 0.9, "recall_class": 0}]),
        (
            SEVERAL,
            {"max_error": "0.1", "tolerance": ["Price=10%", 3]},
            [
                {"max_error": 0.1, "tolerance": 0.1, "is_relative": True},
                {"max_error": 0.1, "tolerance": 3, "is_relative": False},
                {"max_error": 0.1},
            ],
        ),
    ],
)
def test_flags_are_read_as_they_are_meant_and_stored(targets, flags, bounds):
    assert BoundOptions(**flags).applied(targets) == bounds
    stored = RunConfig(**flags).to_json()
    assert RunConfig.from_settings(stored).bound_options().applied(targets) == bounds


@pytest.mark.parametrize(
    ("targets", "flags", "message"),
    [
        (CLASSES, {"max_error": 2}, "write 2% or 0.02"),
        (CLASSES, {"max_error": 0}, "never errs"),
        (CLASSES, {"max_error": "nan"}, "takes a share"),
        (CLASSES, {"min_recall": 0.95}, "CLASS=SHARE"),
        (CLASSES, {"min_recall": "fraud=95"}, "write 95% or 0.95"),
        (CLASSES, {"min_recall": "frod=0.9"}, "Did you mean 'Fraud'"),
        (CLASSES, {"min_recall": ["fraud=0.9", "<=50K=0.9"]}, "one class of a target"),
        (CLASSES, {"max_error": 0.1, "tolerance": 5}, "for a regressor"),
        (CLASSES, {"max_error": 0.1, "bound_confidence": 0.05}, "at least 0.5"),
        (CLASSES, {"bound_confidence": 0.95}, "Give one too"),
        (CLASSES, {"max_error": 0.1, "calibrate": False}, "Leave out --no-calibrate"),
        (NUMBER, {"max_error": 0.1}, "Add --tolerance 5"),
        (NUMBER, {"tolerance": 5}, "Give that too"),
        (NUMBER, {"max_error": 0.1, "tolerance": "5,000"}, "such as 5000"),
        (NUMBER, {"min_recall": "1=0.9"}, "for a classifier"),
        (SEVERAL, {"max_error": 0.1, "tolerance": "price=5"}, "--tolerance days=5"),
        (SEVERAL, {"max_error": 0.1, "tolerance": "late=5"}, "no numeric target 'late'"),
    ],
)
def test_a_mistake_is_named_with_its_fix(targets, flags, message):
    with pytest.raises(UserError, match=message):
        RunConfig(**flags).bound_options().applied(targets)
