"""What an update starts from: copies of the old networks, and rows that stand in for the old ones.

A model holds none of its training rows. So that it does not forget them, it also trains on
synthetic rows that it has labelled itself (pseudo-rehearsal; Robins, 1995).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import scipy  # which loads `optimize` only when it is used
from keras import tree

from keras_lbd.layers.converted import centre_prior, kernels_in, prior_mean_of, store_prior_means
from keras_lbd.layers.gates import ColumnGates
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.conversion.copying import copy_state
from keras_lbd.models.encoders import ArrayEncoder, Encoder
from keras_lbd.models.engine.entropy_control import AS_MEMBER
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Ensemble, Model
from keras_lbd.models.likelihoods.joint import Joint
from keras_lbd.models.posthoc.attribution import features_by_column
from keras_lbd.models.posthoc.drift import Histogram, Reference
from keras_lbd.models.posthoc.novelty import (
    DIRECTION,
    InputSummary,
    RelativeMahalanobis,
    fit_layers,
    fit_thresholds,
    novelty_outputs,
)
from keras_lbd.models.predictions import RegressionPrediction
from keras_lbd.models.tabular.columns import FitOptions
from keras_lbd.models.tabular.encoder import TableEncoder, TableValues
from keras_lbd.models.tabular.limits import ColumnLimits
from keras_lbd.models.tabular.vocabulary import MISSING, UNSEEN
from keras_lbd.training.data.dataset import Rows, take
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.data.tables.schema import MIN_CATEGORY_ROWS
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.calibrate import background_of, with_process_features

_MIN_POOL_ROWS, _MAX_POOL_ROWS, _MAX_POOL_VALUES = 2_000, 12_000, 2**24
_MAX_ROUNDS, _MAX_SEARCH_WORK = 20, 5e10  # the work is rounds x rows x weights
_SWAPPED_SHARE = 0.1  # of a row's columns, in each round of the search
_SLACK = 0.1  # of the way from the median distance to the novelty threshold
_MIN_ABSENT_ROWS = 10  # that chance would have put in a range, for it to count as left out

_MIN_EVIDENCE_ROWS, _MAX_FOREST_ROWS, _MAX_SPLIT_FEATURES = 20, 5_000, 40
_MIN_GAIN = 1.5  # in standard errors of the NLL, which is a shift of about three of its own
_TOLERATED_CHANGE = 0.3  # in predictive standard deviations, or in probability


class Shift(NamedTuple):
    """A change of a numeric target, from `z` to `offset + factor * z` on the network's scale."""

    offset: float = 0.0
    factor: float = 1.0


class Growth(NamedTuple):
    """How a copy of a network differs from it.

    Attributes:
        classes: How many classes each output gains.
        inserted: For each new input feature, the old feature that it goes before.
        like: For each of them, an old feature of the same column.
        shifts: Each output's shift, if there are any.
        handicap: How far a new class's logit starts below the mean of the others.
    """

    classes: Sequence[int]
    inserted: Sequence[int] = ()
    like: Sequence[int] = ()
    shifts: Sequence[Shift] = ()
    handicap: float = 2.0

    def by_column(self, values: np.ndarray) -> np.ndarray:
        """Extends one value for each old feature to the new features, which take their column's."""
        return np.insert(values, list(self.inserted), values[list(self.like)])

    def without_new(self, features: np.ndarray) -> np.ndarray:
        """Returns encoded rows as the old networks take them."""
        return np.delete(features, [at + count for count, at in enumerate(self.inserted)], axis=1)


def grown(member: BayesianModel, growth: Growth, is_member: bool = False) -> BayesianModel:
    """Returns a copy of a network. A new category starts as an unseen one, with weights of 0."""
    runner, graph = member.runner, member.runner.graph
    gained = {id(x.last.operation): n for x, n in zip(runner.heads, growth.classes, strict=True)}
    *axes, width = graph.inputs.shape[1:]
    inputs = keras.Input((*axes, width + len(growth.inserted)), dtype=graph.inputs.dtype)
    values, copies = {id(graph.inputs): inputs}, dict[int, Any]()
    for step in graph.steps:
        old, (args, kwargs) = step.operation, step.arguments(values)
        classes = gained.get(id(old), 0)
        if is_first_call := id(old) not in copies:
            copies[id(old)] = _copy_layer(old, growth, classes)
        outputs = tree.flatten(copies[id(old)](*args, **kwargs))
        values.update(zip(map(id, tree.flatten(step.outputs)), outputs, strict=True))
        if is_first_call and isinstance(old, keras.Layer):
            _copy_weights(old, copies[id(old)], growth, classes)
    outputs = tree.map_structure(lambda x: values[id(x)], graph.structure)
    network = keras.Model(inputs, outputs, name=member.network.name)
    if any(prior_mean_of(kernel) is not None for kernel in kernels_in(member.network)):
        centre_prior(network, kernels_in(network))  # a fine-tuned network goes on as one
        store_prior_means(network)

    likelihood: Any = member.likelihood
    parts = list(map(_shifted_likelihood, likelihood.parts(), growth.shifts or repeat(Shift())))
    joined = Joint(parts, likelihood.names, likelihood.is_named) if len(parts) > 1 else parts[0]
    copy = member.with_network(network, joined)
    for new, old in zip(copy.likelihood.parts(), likelihood.parts(), strict=True):
        new.set_weights(old.get_weights())
    return copy.configure_entropy_control(AS_MEMBER) if is_member else copy


def with_new_categories(
    old: TableEncoder, rows: Rows, growth: Growth
) -> tuple[TableEncoder, Growth]:
    """Returns an encoder with a one-hot feature for each new category, and where those go."""
    x: Any = rows.x
    codes = dict(zip((each.name for each in old.coded), old.read(x).codes.numpy().T, strict=True))
    columns, inserted, like, start = [], list[int](), list[int](), 0
    for column in old.columns:
        width, at = len(column.encoder.indicators(column)), column.one_hot_width
        if column.encoder.allows_unseen and (is_unseen := codes[column.name] == UNSEEN).any():
            cells = {column.name: x[column.name][is_unseen]}
            options = FitOptions(0, MIN_CATEGORY_ROWS, all_levels=True)
            added = [
                each for each in column.encoder.fit(cells, [column], options)[0].levels if each[0]
            ]
            blank = [[0.0] * column.effect_width] * len(added) if column.effects else []
            column = replace(
                column,
                levels=[*column.levels[:at], *added, *column.levels[at:]],
                effects=[*column.effects[:at], *blank, *column.effects[at:]],
                one_hot_levels=at + len(added) if column.effects else None,
            )
            inserted += [start + at] * len(added)
            like += [start] * len(added)
        columns.append(column)
        start += width
    return TableEncoder(columns), growth._replace(inserted=inserted, like=like)


def _copy_layer(layer: Any, growth: Growth, classes: int) -> Any:
    if not isinstance(layer, keras.Layer):
        return layer
    config = layer.get_config()
    if isinstance(layer, ColumnGates):
        # Inside a model of their own, the gates are not taken for ones that are yet to be learned.
        owners = growth.by_column(layer.owners)
        gates = ColumnGates(owners.tolist(), name=layer.name)
        return keras.Sequential([keras.Input((len(owners),)), gates], name="fixed_gates")
    if isinstance(layer, keras.layers.BatchNormalization):
        config["trainable"] = False  # synthetic rows would spoil its statistics
    if classes and not isinstance(layer, keras.layers.Dense):
        raise UserError(
            "Only a network that ends in a Dense layer can gain a class. Train it anew on all rows."
        )
    if classes:
        config["units"] = max(layer.units, 2) + classes
        config["activation"] = "softmax" if config["activation"] != "linear" else "linear"
    return type(layer).from_config(config)


def _copy_weights(old: keras.Layer, new: keras.Layer, growth: Growth, classes: int) -> None:
    if isinstance(old, keras.layers.IntegerLookup):  # an adapted vocabulary is in no weight
        copy_state(old, new)
        return
    for source, target in zip(old.weights, new.weights, strict=True):
        values, is_kernel = source.numpy(), source.name.endswith("kernel")
        if classes:
            if values.shape[-1] == 1:  # one sigmoid unit is a softmax whose first logit is 0
                values = np.concatenate([np.zeros_like(values), values], axis=-1)
            start = values.mean(axis=-1, keepdims=True) - (0 if is_kernel else growth.handicap)
            values = np.concatenate([values, *[start] * classes], axis=-1)
        for axis in np.flatnonzero(np.not_equal(values.shape, tuple(target.shape))):
            values = np.insert(values, growth.inserted, 0 if is_kernel else values.mean(), axis)
        target.assign(values)
        target.trainable &= source.trainable  # a config has only the outer layer's flag
    if isinstance(new, keras.layers.Normalization):
        new.finalize_state()


def _shifted_likelihood(likelihood: Any, shift: Shift) -> Any:
    config = likelihood.get_config()
    if target := config.get("target"):
        target["shift"] += shift.offset * target["scale"]
        target["scale"] *= shift.factor
    elif "log_usual" in config:
        config["log_usual"] += shift.offset
    return type(likelihood).from_config(config)


@dataclass(frozen=True)
class Answers:
    """What the old model predicts for one target, on some rows.

    Attributes:
        centres: `(rows, classes)` of probabilities, or `(rows,)` of standardised locations.
        scales: For a number, the standardised scales.
        likelihood: The target's likelihood.
    """

    centres: np.ndarray
    scales: np.ndarray | None
    likelihood: Any

    @classmethod
    def of(cls, model: Ensemble, features: np.ndarray) -> list[Self]:
        """Returns each target's answers for encoded rows."""
        found = model.predict_distribution(
            features, math.ceil(DEFAULT_SAMPLES / len(model.members))
        )
        return list(
            map(cls._of_prediction, model.likelihood.split(found), model.likelihood.parts())
        )

    @classmethod
    def _of_prediction(cls, prediction: Any, likelihood: Any) -> Self:
        if not isinstance(prediction, RegressionPrediction):
            return cls(prediction.mean, None, likelihood)
        variance = prediction.locations.var(axis=1) + np.square(prediction.scales).mean(axis=1)
        return cls(prediction.locations.mean(1, "float64"), np.sqrt(variance), likelihood)

    def __getitem__(self, rows: np.ndarray) -> Self:
        scales = None if self.scales is None else self.scales[rows]
        return replace(self, centres=self.centres[rows], scales=scales)

    def shifted(self, shift: Shift, where: Any = True) -> Self:
        """Returns the answers after the shift, in the rows that `where` marks."""
        if self.scales is None:
            return self
        centres = np.where(where, shift.offset + shift.factor * self.centres, self.centres)
        return replace(self, centres=centres, scales=self.scales * np.where(where, shift.factor, 1))

    def mean(self) -> float:
        """Returns the usual prediction of a number, in the target's units."""
        return float(self.likelihood.target.restore_array(self._moments()[0]).mean())

    def draw(self, random: np.random.Generator) -> np.ndarray:
        """Returns a random target for each row."""
        if self.scales is None:
            passed = self.centres.cumsum(axis=1)[:, :-1] < random.random((len(self.centres), 1))
            return passed.sum(axis=1)
        family, scores = self.likelihood.family, random.standard_normal(len(self.centres))
        values = np.asarray(family.value_at(scores, *self._moments()), "float64")
        # Raising the draws to a floor would raise their mean, a little more at every update.
        return replace(self.likelihood.target, non_negative=False).restore_array(values)

    def residuals(self, y: np.ndarray) -> np.ndarray:
        """Returns `(rows, classes)` of errors in probability, or `(rows, 1)` in deviations."""
        if self.scales is None:
            return (y[:, None] == np.arange(self.centres.shape[1])) - self.centres
        means, stds = self._moments()
        return np.clip((self.likelihood.target.standardise_array(y) - means) / stds, -5, 5)[:, None]

    def classes_left_out(self, y: np.ndarray) -> np.ndarray:
        """Returns the classes that these rows neither have nor look like, and so say nothing of."""
        count = self.centres.shape[1]
        guesses = np.bincount(self.centres[y < count].argmax(axis=1), minlength=count)
        return np.setdiff1d(np.flatnonzero(guesses <= guesses.sum() / 10), y)

    def fit_shift(self, y: np.ndarray) -> Shift:
        """Returns the simplest shift that the targets show: none, an offset, a ratio or both."""
        is_movable = {"target", "log_usual"} & self.likelihood.get_config().keys()
        if self.scales is None or len(y) < _MIN_EVIDENCE_ROWS or not is_movable:
            return Shift()
        family, target = self.likelihood.family, self.likelihood.target
        z, zero = target.standardise_array(y), -target.shift / target.scale

        def fit(shift_of: Callable[..., Shift], count: int) -> tuple[Shift, np.ndarray]:
            def nlls(free: np.ndarray) -> np.ndarray:
                offset, factor = shift_of(*free[1:])
                scales = self.scales * np.exp(free[0])
                return -family.log_density(z, offset + factor * self.centres, scales)

            with np.errstate(all="ignore"):
                start = np.zeros(count + 1)
                best = scipy.optimize.minimize(lambda x: nlls(x).mean(), start, method="Powell").x
            # Predictions that merely fit worse than they did are not in smaller units.
            is_sound = count == 0 or shift_of(*best[1:]).factor >= min(np.exp(best[0]) / 2, 1)
            return shift_of(*best[1:]), nlls(best) if is_sound else np.full(len(z), 1e30)

        simple, both = [fit(Shift, 1)], []
        if not family.step:  # a count's location is a logarithm, so its offset is a ratio
            both = [fit(lambda offset, log: Shift(offset, np.exp(log)), 2)]
        if not (family.step or target.log):
            simple.append(fit(lambda log: Shift(-zero * np.expm1(log), np.exp(log)), 1))
        chosen, nlls = fit(Shift, 0)
        for shift, others in (min(simple, key=lambda each: each[1].mean()), *both):
            gains = nlls - others
            if gains.mean() > _MIN_GAIN * gains.std() / math.sqrt(len(z)):
                chosen, nlls = shift, others
        return Shift(*map(float, chosen))

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, stds = self.likelihood.family.moments(self.centres, self.scales)
        return np.asarray(means, "float64"), np.asarray(stds, "float64")


@dataclass(frozen=True)
class Rehearsal:
    """A stream of synthetic rows, whose targets are drawn afresh from the old model's answers.

    Attributes:
        features: The rows to draw from, as the new networks take them.
        is_covered: For each of them, whether the new rows cover its values.
        shifts: Each target's shift, if it applies to most of the rows.
        trust: The share of the synthetic rows that the new rows did not contradict.
        known_share: The share of the new rows that lie within the old range and categories.
        rows: How many one pass gives, which is their weight against the new rows.
    """

    features: np.ndarray
    answers: Sequence[Answers]
    encoder: Encoder | None
    is_covered: np.ndarray
    shifts: Sequence[Shift]
    trust: float
    known_share: float
    rows: int = 1

    @classmethod
    def of(
        cls,
        pool: np.ndarray,
        of_pool: Sequence[Answers],
        new: Rows,
        of_new: Sequence[Answers],
        encoder: Encoder | None,
        times: Sequence[str],
    ) -> Self:
        """Labels the synthetic rows in `pool`, and leaves out those that the new rows contradict.

        Only new rows on ground that the old model knows can show that something has changed, and
        only for the ground that they cover. Elsewhere the old answers stand.

        Args:
            new: The new rows, encoded.
            of_pool, of_new: The old model's answers.
            times: The columns that tell the time, in which new rows never overlap the old.
        """
        x = np.asarray(new.x)
        owners = column_owners(encoder, x[0].size)
        is_time = np.zeros(owners.max() + 1, bool)
        if isinstance(encoder, TableEncoder):
            is_time[:] = [c.encoder.is_timeline or c.name in times for c in encoder.read_order]
        known = within_range(x, pool, owners, is_time)
        covered = within_range(pool, x[known], owners, is_time)
        labels, shifts, trust = [], [], np.ones(len(pool))
        for on_new, on_pool, y in zip(of_new, of_pool, new.y.reshape(len(x), -1).T, strict=True):
            shift = on_new[known].fit_shift(y[known])
            # Each row takes the old answer as it was or as shifted, whichever holds better there.
            both = np.array([np.ones(len(pool)), np.zeros(len(pool))])
            for row, each in zip(both, dict.fromkeys((Shift(), shift)), strict=False):
                residuals = on_new[known].shifted(each).residuals(y[known])
                row[covered] = still_holds(residuals, x[known], pool[covered])
            holds, is_shifted = both.max(axis=0), (both[1] >= both[0]) & covered
            if on_pool.scales is None:
                holds[np.isin(on_pool.centres.argmax(axis=1), on_new.classes_left_out(y))] = 1
            trust *= holds
            labels.append(on_pool.shifted(shift, is_shifted))
            shifts.append(shift if is_shifted.mean() > 0.5 else Shift())
        kept = np.random.default_rng(0).random(len(pool)) * trust.max() <= trust
        labels = [each[kept] for each in labels]
        shares = max(trust.mean(), 1e-6), known.mean()
        return cls(pool[kept], labels, encoder, covered[kept], shifts, *shares)

    def draw(self, chosen: np.ndarray, random: np.random.Generator) -> Rows:
        """Returns the chosen rows, encoded, with random targets."""
        y = np.column_stack([each[chosen].draw(random) for each in self.answers])
        return Rows(self.features[chosen], y if len(self.answers) > 1 else y[:, 0])

    def chunks(self, seed: int) -> Iterator[Rows]:
        """Yields one pass."""
        random = np.random.default_rng(seed)
        for start in range(0, self.rows, len(self.features)):
            chosen = random.permutation(len(self.features))[: self.rows - start]
            rows: Any = self.draw(chosen, random)
            # The input pipeline encodes what it is given, unless that is a table's features.
            is_array = isinstance(self.encoder, ArrayEncoder)
            yield replace(rows, x=self.encoder.decode(rows.x)) if is_array else rows  # type: ignore[union-attr]


def column_owners(encoder: Encoder | None, width: int) -> np.ndarray:
    """Returns the number of each feature's column. In an array, each is a column of its own."""
    return encoder.owners() if isinstance(encoder, TableEncoder) else np.arange(width)


def synthetic_rows(model: Model, new: Rows, features: np.ndarray, seed: int) -> np.ndarray:
    """Returns encoded rows that are like the model's training rows.

    Their cells come from the distribution that the model keeps of each column. Cells are then
    swapped for others until the model's hidden features look as they did in training.

    Args:
        features: The new rows, encoded as this model takes them.
    """
    random, flat = np.random.default_rng(seed), features.reshape(len(features), -1)
    count = int(np.clip(_MAX_POOL_VALUES // flat.shape[1], _MIN_POOL_ROWS, _MAX_POOL_ROWS))
    owners = column_owners(model.encoder, flat.shape[1])

    def mixed(x: np.ndarray, donors: np.ndarray, share: Any) -> np.ndarray:
        picks = random.integers(len(donors), size=(len(x), owners.max() + 1), dtype="int32")
        is_swapped = random.random(picks.shape, "float32") < share
        return np.where(is_swapped[:, owners], np.take_along_axis(donors, picks[:, owners], 0), x)

    # Rows that come from one new row stand together, so that either half can test the other.
    picked = random.permutation(len(flat))[np.arange(count) * len(flat) // count]
    donors, rows = flat[picked], flat[picked]
    if isinstance(model.encoder, TableEncoder):
        donors = _old_cells(model, model.encoder, take(new.x, picked), random)
    if model.background is not None:
        donors = mixed(
            donors, model.background, 0.5 if isinstance(model.encoder, TableEncoder) else 1
        )
    # The new rows show how the columns go together. Each cell gives way to the old cell of the same
    # rank (an empirical copula), and some cells then to any old cell.
    for own in features_by_column(owners) if model.encoder or model.background is not None else ():
        by_rank = [np.lexsort(x[:, own].T[::-1]) for x in (rows, donors)]
        rows[np.ix_(by_rank[0], own)] = donors[np.ix_(by_rank[1], own)]
    rows = mixed(rows, donors, random.random((count, 1)) ** 3)
    if detector := model.novelty:
        first = model.predictor.members[0]
        counted = detector.counted if detector.counted.size else np.float32(1)

        def distances(x: np.ndarray) -> np.ndarray:
            found = first.predictor.ood_features((x * counted).reshape(-1, *features.shape[1:]))[0]
            return np.array(found.scores(detector.layers))[:, DIRECTION]

        # The goals are spread as held-out rows' distances were, and dealt out by rank, so that the
        # rows move only as far as they must and stay as varied as real ones.
        current, share = distances(rows), max(_SWAPPED_SHARE, 1 / (owners.max() + 1))
        beyond = 1 - current.argsort().argsort() / count
        reach = _SLACK + np.log(2 * beyond) / math.log(2 * min(detector.share, 0.25))
        goals = detector.usual[DIRECTION] + reach * (detector.limit - detector.usual)[DIRECTION]
        work = count * max(first.count_params(), 100 * flat.shape[1])
        for _ in range(int(min(_MAX_ROUNDS, _MAX_SEARCH_WORK / work))):
            if len(far := np.flatnonzero(current > goals)):
                tried = mixed(rows[far], donors, share)
                is_nearer = (found := distances(tried)) < current[far]
                rows[far[is_nearer]], current[far[is_nearer]] = tried[is_nearer], found[is_nearer]
    return rows.reshape(count, *features.shape[1:])


def _old_cells(model: Model, encoder: TableEncoder, x: Any, random: Any) -> np.ndarray:
    """Returns the features of rows with new draws for their cells, but for gaps."""
    numbers, codes, cell_features = map(np.array, encoder.read(x))
    limits = model.novelty and model.novelty.columns
    for index, column in enumerate(encoder.measured):
        drawn = random.normal(column.centre, column.scale, len(numbers))
        if column.edges:
            drawn = np.quantile(column.edges, random.random(len(numbers)))
        elif limits:
            drawn = drawn.clip(limits.low[index], limits.high[index])
        if column.latest is not None:  # what matters most is what the model says of the future
            later = column.latest + column.encoder.year * random.random(len(drawn))
            drawn = np.where(random.random(len(drawn)) < 0.5, later, drawn)
        numbers[:, index] = np.where(np.isnan(numbers[:, index]), np.nan, drawn)
    for index, column in enumerate(encoder.coded):
        codes[:, index] = random.integers(len(column.levels), size=len(codes))
        if isinstance(limits, ColumnLimits):
            shares = limits.level_shares[index]
            codes[:, index] = MISSING + random.choice(
                len(shares), len(codes), p=shares / shares.sum()
            )
    features = encoder.features(TableValues(numbers, codes, cell_features)).numpy()
    drawn, is_text = encoder.with_prototypes(features), encoder.is_text()
    if is_text.any():  # a text has a few of its prototype's n-grams, each at full strength
        real, means = np.abs(features[:, is_text]), drawn[:, is_text]
        sizes = np.maximum(np.abs(means), np.square(real).sum() / (real.sum() + 1e-9) + 1e-9)
        is_present = random.random(means.shape, "float32") * sizes < np.abs(means)
        drawn[:, is_text] = np.sign(means) * sizes * is_present
    return drawn


def _by_column(marks: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Returns whether any feature of each column is marked, as `(rows, columns)`."""
    return np.column_stack([marks[:, each].any(axis=1) for each in features_by_column(owners)])


def within_range(x: np.ndarray, of: np.ndarray, owners: np.ndarray, skip: Any) -> np.ndarray:
    """Returns which rows of `x` have only values and categories that the rows `of` cover.

    Any sample misses a few rare values. A column counts only if `of` misses more than that.

    Args:
        x, of: Encoded rows.
        skip: For each column, whether to ignore it.
    """
    if not len(of):
        return np.zeros(len(x), bool)
    x, of = x.reshape(len(x), -1), of.reshape(len(of), -1)
    low, high = of.min(axis=0), of.max(axis=0)
    margin = 0.02 * (high - low) + 1e-6
    is_outside = _by_column((x < low - margin) | (x > high + margin), owners)
    # The rows that alone hold a value estimate the share that a sample misses (Good, 1953).
    is_alone = [(of == end) & ((of == end).sum(axis=0) == 1) for end in (low, high)]
    by_chance = _by_column(is_alone[0] | is_alone[1], owners).sum(axis=0)
    counts = is_outside.mean(axis=0) * min(len(x), len(of)) > _MIN_ABSENT_ROWS + 2 * by_chance
    return is_outside[:, counts & ~skip].sum(axis=1) == 0


def still_holds(residuals: np.ndarray, x: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Returns, for each of the rows `at`, how far the old model can be trusted, from 0 to 1.

    A forest learns where the old model errs, from its `residuals` on the new rows `x`.
    """
    from sklearn.ensemble import RandomForestRegressor  # slow to import

    if len(x) < _MIN_EVIDENCE_ROWS or not len(at):
        return np.ones(len(at))
    chosen = np.random.default_rng(0).permutation(len(x))[:_MAX_FOREST_ROWS]
    x, residuals = x[chosen].reshape(len(chosen), -1), residuals[chosen]
    tried = min(x.shape[1], _MAX_SPLIT_FEATURES)
    options = {"min_samples_leaf": 10, "max_features": tried, "oob_score": True}
    forest = RandomForestRegressor(50, random_state=0, **options).fit(x, residuals.squeeze())
    # The forest's predictions count only as far as they hold on the rows that each tree left out.
    predicted = forest.oob_prediction_.reshape(residuals.shape)
    products = (predicted * residuals).sum(axis=1)
    if products.mean() <= 3 * products.std() / math.sqrt(len(x)):
        return np.ones(len(at))
    slope = products.sum() / np.square(predicted).sum()
    change = slope * forest.predict(at.reshape(len(at), -1)).reshape(len(at), -1)
    noise = np.square(residuals - slope * predicted).sum(axis=1).mean() / 20  # of a leaf's mean
    return np.exp(-np.maximum(np.square(change).sum(axis=1) - noise, 0) / _TOLERATED_CHANGE**2)


def remember_old_rows(
    model: Model, old: Model, rows: TrainingRows, pool: np.ndarray, growth: Growth
) -> None:
    """Refits the background and the novelty detector, so that the old rows stay familiar.

    Drift is still measured against the new rows, since the question is what has changed since.
    """
    random, fold, half = np.random.default_rng(0), rows.folds[0], len(pool) // 2
    both = np.concatenate([pool[:half], rows.features[random.choice(fold.fit, half // 2)]])
    if model.background is not None:
        owners = column_owners(rows.encoder, pool.shape[1])
        model.background = background_of(both, owners, rows.encoder)
    if not (old.novelty and (detector := model.novelty)):
        return
    counted = (
        growth.by_column(old.novelty.counted) if old.novelty.counted.size else detector.counted
    )

    def features_of(x: np.ndarray) -> Any:
        return model.predictor.members[0].predictor.ood_features(x * counted if counted.size else x)

    features, points = features_of(both)
    layers = fit_layers(features, points, isinstance(detector.layers[0], RelativeMahalanobis))
    held = rows.features[np.union1d(fold.validation, fold.conformal)[:half]]
    scores = [np.asarray(features_of(x)[0].scores(layers)) for x in (pool[half:], held)]
    each = [fit_thresholds([x], np.zeros(len(x), bool), detector.share) for x in scores]
    usual, limit = np.max(each, axis=0)
    limits = _joined_limits(old.novelty.columns, detector.columns, old.encoder, rows.encoder)
    detector = replace(
        detector, layers=layers, usual=usual, limit=limit, counted=counted, columns=limits
    )
    if detector.process:
        x = np.concatenate([both, pool[half:], held])
        inputs = with_process_features(InputSummary(x[:0], {}, counted=counted), x, rows.encoder)
        fitted, others = np.split(np.arange(len(x)), [len(both)])
        detector = replace(detector, process=inputs.fit_process(fitted, points, others))
    reference = Reference.from_text(detector.reference)
    novelty = novelty_outputs(detector.distance(scores[1], None))["novelty"]
    reference.answers["novelty"] = Histogram.of(np.asarray(novelty))
    model.novelty = replace(detector, reference=reference.to_text())


def _joined_limits(old: Any, new: Any, old_encoder: Any, encoder: Any) -> Any:
    """Returns limits within which both the old rows and the new ones lie."""
    if old is None or type(old) is not type(new) or old.low.shape != new.low.shape:
        return old  # limits of the new rows alone would flag the old ones
    rules = {"low": np.minimum, "floor": np.minimum, "is_closed": np.logical_and}
    joined = {
        name: rules.get(name, np.maximum)(value, getattr(new, name))
        for name, value in vars(old).items()
        if name != "level_shares"
    }
    if isinstance(old, ColumnLimits):
        width = max((len(each.levels) for each in encoder.coded), default=0) + 2 - MISSING
        joined["level_shares"] = shares = np.zeros((len(encoder.coded), width))
        joined["gap_codes"] = new.gap_codes
        for row, (was, now) in enumerate(zip(old_encoder.coded, encoder.coded, strict=True)):
            places = np.arange(len(old.level_shares[row]))
            places[was.one_hot_width - MISSING :] += len(now.levels) - len(was.levels)
            shares[row, places[places < width]] = old.level_shares[row][places < width] * 2 / 3
            shares[row, : new.level_shares.shape[1]] += new.level_shares[row] / 3
    return replace(new, **joined)
