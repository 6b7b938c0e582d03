"""`lbd train`'s MLP ensemble as scikit-learn estimators."""

import inspect
from dataclasses import fields
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import DataSpec
from keras_lbd.training.data.limits import check_size, check_width
from keras_lbd.training.data.sources import TABLE_IN_MEMORY
from keras_lbd.training.data.tables.loading import dataset_of, new_inputs, with_weight_column
from keras_lbd.training.libraries import import_tensorflow, quiet_libraries
from keras_lbd.training.observer import Observer
from keras_lbd.training.request import with_pretrained

__all__ = ["LBDClassifier", "LBDRegressor"]

# `fit` is given the data, and makes no test split to score.
_GROUPS = ("Tables", "Model", "Dropout", "Training", "Uncertainty", "Bounded risk", "Tracking")
_LEFT_OUT = ("target", "encoding", "baselines", "explain", "model", "seed")
_SETTINGS = {
    each.name: each.default
    for each in fields(RunConfig)
    if each.metadata["group"] in _GROUPS and each.name not in _LEFT_OUT
}
_DEFAULTS = _SETTINGS | {"seed": 0, "random_state": None, "track": False}


def _dense(x: Any) -> Any:
    """Converts a sparse matrix, once its size is known to be within the limits on a table."""
    if not issparse(x):
        return x
    check_width(x.shape[-1], "X")
    check_size("X", cells=x.shape[0] * x.shape[-1])
    return x.toarray()


class _Estimator(BaseEstimator):
    _TASK: str
    seed: int
    random_state: Any
    track: bool

    def __init__(self, **settings: Any) -> None:
        if unknown := settings.keys() - _DEFAULTS.keys():
            raise TypeError(f"{type(self).__name__} has no setting {min(unknown)!r}.")
        for name, value in (_DEFAULTS | settings).items():
            setattr(self, name, value)

    # scikit-learn reads an estimator's parameters from this.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD),
            *(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
                for name, default in _DEFAULTS.items()
            ),
        ]
    )

    def predict_distribution(self, X: Any, samples: int = 50) -> Any:  # noqa: N803
        """Returns the prediction with its uncertainty, `sets` or `interval`, and novelty."""
        check_is_fitted(self)
        schema = DataSpec.from_metadata(self.model_.metadata).schema
        assert schema is not None
        x = self._checked(with_weight_column(_dense(X), schema), reset=False)
        return self.model_.predict_distribution(new_inputs(x, schema), samples)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _checked(self, x: Any, reset: bool) -> Any:
        """Leaves a DataFrame as it is, since its columns may hold text and dates."""
        if isinstance(x, pd.DataFrame) and not all(each.kind in "iuf" for each in x.dtypes):
            return validate_data(self, x, reset=reset, skip_check_array=True)
        array = validate_data(self, x, reset=reset, dtype="float64", ensure_all_finite="allow-nan")
        return x if hasattr(self, "feature_names_in_") and isinstance(x, pd.DataFrame) else array

    @quiet_libraries()
    def _fit(self, x: Any, y: np.ndarray, class_names: tuple[str, ...]) -> Self:
        if len(y) == 1:  # in the words that scikit-learn's own estimators use
            raise ValueError("There is only one sample, which is too few to learn from.")
        given = {name: getattr(self, name) for name in _SETTINGS}
        seed = self.seed if self.random_state is None else self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        config = RunConfig(TABLE_IN_MEMORY, task=self._TASK, seed=int(seed), **given)
        is_tracked = bool(self.track or config.experiment or config.run_name)
        config, dataset = dataset_of(x, y, class_names, config, holds_out_test=is_tracked)
        dataset = with_pretrained(config, dataset, None, Observer())[0]
        import_tensorflow()
        from keras_lbd.training.fit.members import fit_model
        from keras_lbd.training.fit.plan import make_plan
        from keras_lbd.training.run import run

        plan = make_plan(config, dataset)
        result = run(plan) if is_tracked else None
        self.model_ = result.model if result else fit_model(plan)[0]
        self.run_id_ = result.run_id if result else None
        return self


class LBDClassifier(ClassifierMixin, _Estimator):
    """A calibrated ensemble of MLPs that learn their dropout rates.

    It takes an array, or a DataFrame whose columns may hold categories, dates and gaps.

    Args:
        random_state: Takes the place of `seed`, if it is given.
        track: Whether `fit` makes an MLflow run, for which it holds out a fifth of the rows to
            test on. Naming an `experiment` or a `run_name` does that too.
        **settings: The flags of `lbd train`, such as `epochs`, `hidden` and `folds`.

    Attributes:
        model_: The Keras model, which can be saved and exported.
        run_id_: The id of the run, if there is one.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from keras_lbd.sklearn import LBDClassifier
        >>> x, y = load_iris(return_X_y=True)
        >>> LBDClassifier(epochs=1, folds=1).fit(x, y).predict_proba(x).shape
        (150, 3)
    """

    _TASK = "classification"

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        """Trains and calibrates on the rows."""
        y, x = validate_data(self, y=y), self._checked(_dense(X), reset=True)
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("`y` has only one class. A classifier needs two.")
        return self._fit(x, indices, tuple(map(str, self.classes_)))

    def predict_proba(self, X: Any) -> np.ndarray:  # noqa: N803
        """Returns each row's probabilities, in the order of `classes_`."""
        probabilities = self.predict_distribution(X).mean.astype("float64")
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:  # noqa: N803
        """Returns each row's likeliest class, or its decision under `cost` and `min_recall`."""
        decisions = self.predict_distribution(X).decision()
        return self.classes_[decisions]


class LBDRegressor(RegressorMixin, _Estimator):
    """A calibrated ensemble of MLPs that predicts a number. Its arguments are `LBDClassifier`'s.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> from keras_lbd.sklearn import LBDRegressor
        >>> x, y = load_diabetes(return_X_y=True)
        >>> model = LBDRegressor(epochs=1, folds=1).fit(x[:400], y[:400])
        >>> lower, upper = model.predict_distribution(x[400:]).interval(0.9)
        >>> lower.shape
        (42,)
    """

    _TASK = "regression"

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        """Trains and calibrates on the rows."""
        y, x = validate_data(self, y=y, y_numeric=True), self._checked(_dense(X), reset=True)
        return self._fit(x, y.astype("float64"), ())

    def predict(self, X: Any, return_std: bool = False) -> Any:  # noqa: N803
        """Returns each row's predicted value, and if asked its total uncertainty too."""
        result = self.predict_distribution(X)
        mean = result.mean.astype("float64")
        return (mean, result.std.astype("float64")) if return_std else mean
