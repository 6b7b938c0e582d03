"""A forecaster's training windows, which are cut as they are needed.

A few short series cannot teach a network what a trend or a season is. So the fewer the values, the
more of the windows are simulated, as in ForecastPFN (Dooley et al., 2023).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.panel import Panel

Inputs = dict[str, np.ndarray]

_SIMULATED_VALUES, _MAX_SIMULATED_SHARE = 1000, 0.9  # they weigh as much as so many real values
_CHUNK_STEPS, _CHUNK_WINDOWS = 2**20, 512
_RECENT_SHARE, _RECENT_PART = 0.3, 0.15  # of the windows, and of a series
_CUT_SHARE, _BLIND_SHARE = 0.05, 0.05  # of the windows: with a short history, and with no columns
_SMALL_COUNT = 10


def independent_examples(values: int, horizon: int) -> int:
    """Returns the count that divides the KL term: each value is in one window, not in `horizon`."""
    return max((values + _SIMULATED_VALUES) // horizon, 1)


@dataclass(frozen=True)
class WindowStream:
    """Random windows whose values all lie before each series' place in `until`.

    Attributes:
        encode: Turns windows' inputs and their values ahead into features and targets.
    """

    panel: Panel
    until: np.ndarray
    encode: Callable[[Inputs, np.ndarray], Rows]

    @property
    def rows(self) -> int:
        """How many windows one pass gives."""
        steps = self.panel.spec.encoder["context"] + self.panel.spec.horizon
        return int(
            np.clip(_CHUNK_STEPS // (steps * (1 + self.panel.known.shape[1])), 64, _CHUNK_WINDOWS)
        )

    def chunks(self, seed: int) -> Iterator[Rows]:
        """Yields one chunk of windows, which `seed` chooses."""
        panel, random, count = self.panel, np.random.default_rng(seed), self.rows
        series = np.searchsorted(self._ends, random.integers(self._ends[-1], size=count), "right")
        part = np.where(random.random(count) < _RECENT_SHARE, _RECENT_PART, 1.0)
        origins = (
            self.until[series]
            - 1
            - (random.random(count) * part * (self.until[series] - 1)).astype(int)
        )
        inputs = panel.windows(series, origins, self._columns_ahead(random))
        actuals = panel.actuals(series, origins, self.until)

        share = min(_SIMULATED_VALUES / (_SIMULATED_VALUES + self._ends[-1]), _MAX_SIMULATED_SHARE)
        is_simulated = random.random(count) < share
        if is_simulated.any():
            self._simulate(inputs, actuals, is_simulated, random)
        # New series may be short, and may come without their other columns.
        history, context = inputs["history"], inputs["history"].shape[1]
        is_cut = random.random(count) < np.where(is_simulated, 0.3, _CUT_SHARE)
        is_hidden = np.arange(context) < (is_cut * random.integers(context, size=count))[:, None]
        history[is_hidden] = np.nan
        if "known" in inputs:
            inputs["known"][:, :context][is_hidden] = np.nan
            inputs["known"][is_simulated | (random.random(count) < _BLIND_SHARE)] = np.nan
        actuals[np.isnan(history).all(axis=1)] = np.nan
        yield self.encode(inputs, actuals)

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(np.maximum(self.until - 1, 0))

    def _columns_ahead(self, random: np.random.Generator) -> np.ndarray:
        """Shows a window all columns' values ahead, none or some, as a user may supply them."""
        widths = [len(levels or [0]) for levels in self.panel.spec.known.values()]
        shares = [0.2, 0.1, 0.7] if self.panel.spec.has_future_rows else [0.4, 0.2, 0.4]
        chance = random.choice([0, 0.5, 1], (self.rows, 1), p=shares)
        return np.repeat(random.random((self.rows, len(widths))) < chance, widths, axis=1)

    def _simulate(
        self, inputs: Inputs, actuals: np.ndarray, chosen: np.ndarray, random: np.random.Generator
    ) -> None:
        """Puts simulated values in the chosen windows, of the size and kind of their own."""
        encoder, real = self.panel.spec.encoder, np.hstack([inputs["history"], actuals])[chosen]
        size = np.nansum(np.abs(real), axis=1, keepdims=True) + 1e-9
        size /= np.maximum(np.isfinite(real).sum(axis=1, keepdims=True), 1)
        shapes = simulated_series(len(real), real.shape[1], encoder["seasons"], random)
        shapes *= _log_uniform(0.03, 0.5, len(real), random)
        values = size * np.where(random.random(size.shape) < 0.5, np.exp(shapes), 1 + shapes)
        values = np.where(
            inputs["non_negative"][chosen, None], np.maximum(values, 0), values - size
        )
        if encoder["is_whole"]:
            counts = random.poisson(values.clip(0, 1e9))
            values = np.where(size < _SMALL_COUNT, counts, values.round())
        inputs["history"][chosen], actuals[chosen] = np.hsplit(values, [encoder["context"]])


def simulated_series(
    count: int, steps: int, seasons: Sequence[int], random: np.random.Generator
) -> np.ndarray:
    """Returns standardised series, each a random blend of noise, a wandering trend and seasons."""

    def weight(chance: float, low: float, high: float) -> np.ndarray:
        return _log_uniform(low, high, count, random) * (random.random((count, 1)) < chance)

    values, memory = random.standard_t(8, (count, steps)), weight(0.5, 0.2, 0.9)[:, 0]
    for step in range(1, steps):
        values[:, step] += memory * values[:, step - 1]
    slopes = weight(0.6, 0.01, 1) * random.normal(size=(count, 1)) * min(48 / steps, 1) ** 0.5
    slopes = slopes + weight(0.2, 0.003, 0.1) * random.normal(size=(count, steps)).cumsum(
        axis=1
    ) * min(48 / steps, 1)
    values += (slopes + weight(0.5, 0.05, 3) * random.normal(size=(count, steps))).cumsum(axis=1)
    for season in seasons:
        harmonics = np.arange(1, season // 2 + 1) ** -random.uniform(0.3, 2.5, (count, 1))
        spectrum = harmonics * (random.normal(size=(*harmonics.shape, 2)) @ [1, 1j])
        profile = np.fft.irfft(np.pad(spectrum, [(0, 0), (1, 0)]), season)
        profile *= weight(0.9, 0.5, 15) / (profile.std(axis=1, keepdims=True) + 1e-9)
        values += profile[:, np.arange(steps) % season]
    return (values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)


def _log_uniform(low: float, high: float, count: int, random: np.random.Generator) -> np.ndarray:
    return np.exp(random.uniform(np.log(low), np.log(high), (count, 1)))
