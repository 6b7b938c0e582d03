"""Keeps all that one network's training needs to go on exactly as it would have."""

import math
import time
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_lbd.training.errors import UserError
from keras_lbd.training.files import replacing, writing_to
from keras_lbd.training.fit.callbacks import WeightAveraging
from keras_lbd.training.fit.variables import variables_of

FORMAT_VERSION = 1

_SECONDS_BETWEEN_SAVES, _SECONDS_WITHIN_AN_EPOCH = 1, 30
_PAUSE_PER_SECOND_SPENT = 50  # so that saving takes about 2% of the time at most
_AVERAGING = "averaging_"
_PATIENT_SHARE = 1 / 3  # of the epochs so far


class DivergedError(UserError):
    """The loss or the weights are no longer numbers.

    Attributes:
        last_good: The network as the checkpoint holds it, if there is one.
    """

    last_good: keras.Model | None = None


# As a `TerminateOnNaN`, it may watch batches without making `fit` take them one at a time.
class Checkpoint(keras.callbacks.TerminateOnNaN):
    """Remembers the last good state of a fit, and writes it to `file` now and then.

    That is the weights and any average of them, the layers' seed states, the optimizer and the
    best epoch so far. The order of the data follows from the seed and the optimizer's count of
    steps.

    Args:
        file: An `.npz` file, or None to write nothing.
        monitor: A metric, and `"min"` or `"max"`. The fit then ends with its best epoch's weights.
        patience: After so many epochs with no new best, the fit ends. 0 lets it run on.
        tie: A later epoch whose metric is within this of the best is kept in its place.
        averaging: The fit's moving average, if it has one.
        precise: If it is given, the patience adapts. It grows to a third of the epochs so far, and
            a fit whose best metric is below this value runs to its end.

    Attributes:
        earlier_seconds: What the loaded state took to train.
        last_step: The fit ends with the epoch that reaches it, which a time limit makes earlier.
    """

    runs_last = True  # behind the logger, since an epoch that is saved is never logged later
    last_step = math.inf

    def __init__(
        self,
        file: Path | None,
        monitor: tuple[str, str] | None,
        patience: int = 0,
        tie: float = 0,
        averaging: WeightAveraging | None = None,
        precise: float | None = None,
    ) -> None:
        super().__init__()
        self._precise = precise
        self.earlier_seconds, self.averaging = 0.0, averaging
        self._file, self._monitor, self._patience, self._tie = file, monitor, patience, tie
        self._state: dict[str, Any] = {}
        self._is_saved, self._next_save = True, 0.0

    @property
    def has_stalled(self) -> bool:
        """Whether it is so long since the best epoch that training should end."""
        patience: float = self._patience
        if self._precise is not None and patience and "best" in self._state:
            longer = _PATIENT_SHARE * self._state["epochs"]
            patience = math.inf if self._state["best"] < self._precise else max(patience, longer)
        return 0 < patience <= self._state.get("epochs_since_best", 0)

    @property
    def best_epoch(self) -> int | None:
        """The epoch whose weights are kept, counted from 1, if there is a monitor."""
        return int(self._state["kept_epoch"]) if "kept_epoch" in self._state else None

    def load(self, model: keras.Model) -> None:
        """Puts `model` in the state that the file holds, if there is one."""
        self.set_model(model)
        if not (self._file and self._file.exists()):
            return
        try:
            with np.load(self._file, allow_pickle=False) as arrays:
                self._state = dict(arrays)
            if self._state["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer keras-lbd wrote it")
            self._restore()
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise UserError(
                f"Cannot use the checkpoint {self._file} ({error}). Delete its folder, and "
                "--resume will train from the start."
            ) from error
        self.earlier_seconds = float(self._state["seconds"])

    def save(self) -> None:
        """Writes the last good state, unless the file has it."""
        if self._is_saved or not self._file:
            return
        started = time.monotonic()
        with writing_to(self._file):
            self._file.parent.mkdir(exist_ok=True)
        with replacing(self._file) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **self._state | {"format_version": FORMAT_VERSION})
        pause = max((time.monotonic() - started) * _PAUSE_PER_SECOND_SPENT, _SECONDS_BETWEEN_SAVES)
        self._is_saved, self._next_save = True, time.monotonic() + pause

    def on_train_begin(self, logs: Any = None) -> None:
        variables = self._variables()
        self._names = list(variables)
        self._values = variables_of(self.model, list(variables.values()))
        self._began = self._remembered = time.monotonic()
        self._steps_before = int(self.model.optimizer.iterations) % self.params["steps"]

    def on_compiling(self) -> None:
        """Traces the reading of the state, while XLA compiles the training step."""
        self._values.read()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            raise self._diverged(f"the loss became {logs['loss']}")
        if self._steps_before + batch + 1 >= self.params["steps"]:
            self.model.stop_training = True  # ends an epoch that was resumed part of the way in
        elif time.monotonic() > max(self._remembered + _SECONDS_WITHIN_AN_EPOCH, self._next_save):
            self._remember()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch, score = epoch, None
        if self._monitor:
            name, mode = self._monitor
            score = logs[name] if mode == "min" else -logs[name]
        self._remember(score)
        self._steps_before = 0
        is_over = int(self.model.optimizer.iterations) >= self.last_step
        self.model.stop_training = self.has_stalled or is_over

    def on_train_end(self, logs: Any = None) -> None:
        self.save()
        if self._monitor:
            for index, weight in enumerate(self.model.weights):
                weight.assign(self._state[f"best_{index}"])

    def _remember(self, score: float | None = None) -> None:
        state: dict[str, Any] = dict(zip(self._names, self._values.read(), strict=True))
        weights = [value for name, value in state.items() if name.startswith("weight_")]
        if not all(np.isfinite(weight).all() for weight in weights):
            raise self._diverged("some weights became nan")
        if score is not None:
            state |= self._best_epoch_state(score, weights) | {"epochs": self._epoch + 1}
        if self.averaging:
            self._state = {k: x for k, x in self._state.items() if not k.startswith(_AVERAGING)}
            state |= {_AVERAGING + name: x for name, x in self.averaging.state.items()}
        self._remembered = time.monotonic()
        state["seconds"] = self.earlier_seconds + self._remembered - self._began
        self._state, self._is_saved = self._state | state, False
        if self._remembered >= self._next_save:
            self.save()

    def _best_epoch_state(self, score: float, weights: list[np.ndarray]) -> dict[str, Any]:
        """Returns what an epoch's score changes in the state."""
        kept: dict[str, Any] = {f"best_{index}": weight for index, weight in enumerate(weights)}
        kept["kept_epoch"] = self._epoch + 1
        if "best" not in self._state or score < self._state["best"]:
            return kept | {"best": score, "epochs_since_best": 0}
        waited = {"epochs_since_best": self._state.get("epochs_since_best", 0) + 1}
        return kept | waited if score < self._state["best"] + self._tie else waited

    def _diverged(self, what: str) -> DivergedError:
        error = DivergedError(f"Training diverged: {what} in epoch {self._epoch + 1}.")
        if self._state:
            self._restore()
            error.last_good = self.model
        return error

    def _restore(self) -> None:
        for name, variable in self._variables().items():
            variable.assign(self._state[name])
        if self.averaging:
            own = (name for name in self._state if name.startswith(_AVERAGING))
            self.averaging.state = {x.removeprefix(_AVERAGING): self._state[x] for x in own}

    def _variables(self) -> dict[str, keras.Variable]:
        model = self.model
        others = {id(variable) for variable in [*model.weights, *model.metrics_variables]}
        seeds = [variable for variable in model.variables if id(variable) not in others]
        groups = {"weight": model.weights, "seed": seeds, "optimizer": model.optimizer.variables}
        return {
            f"{group}_{index}": variable
            for group, variables in groups.items()
            for index, variable in enumerate(variables)
        }
