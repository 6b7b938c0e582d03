"""Speed, as ratios from one run: rivals take turns, and medians are taken after a warm-up.

Run it on an idle Linux machine. Name sections to run only those.
"""

import contextlib
import ctypes
import gc
import re
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import keras
import mlflow
import numpy as np
import tensorflow as tf
from harness import fashion_mnist, print_table
from speed_shapes import SHAPES, Shape

from keras_lbd.training import MlflowLogger

ROUNDS, SAMPLES = 7, 50
Work = Callable[[], Any]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(
    rivals: Mapping[str, Work], rounds: int = ROUNDS
) -> tuple[dict[str, float], dict[str, float]]:
    """Each rival's median time, and how much longer its first call took."""
    first = {name: seconds(work) for name, work in rivals.items()}
    gc.collect()
    gc.freeze()  # so that no rival pays for searching another's graphs
    turns = [[seconds(work) for work in rivals.values()] for _ in range(rounds)]
    medians = dict(zip(rivals, np.median(turns, axis=0), strict=True))
    return medians, {name: first[name] - medians[name] for name in rivals}


def peak_megabytes(work: Work) -> float:
    """How far the process's resident memory rises during `work`."""

    def read(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    work()
    return read("VmHWM") - before


@cache
def operations_per_second() -> float:
    """The best rate at which this machine multiplies large float32 matrices."""
    matrix = tf.random.normal((1536, 1536))
    return 2 * 1536**3 / min(seconds(lambda: (matrix @ matrix).numpy()) for _ in range(20))


def epoch(model: keras.Model, shape: Shape, rows: int) -> Work:
    return partial(model.fit, *shape.data(rows), batch_size=shape.batch_size, verbose=0)


def training() -> None:
    rows = []
    for name, shape in SHAPES.items():
        ours = shape.learnable()
        rivals = {"lbd": epoch(ours, shape, shape.epoch_rows)}
        compiling = seconds(rivals["lbd"])  # which also settles its compile settings
        tuned = shape.stock(jit_compile=ours.jit_compile, steps_per_execution=32)
        rivals |= {
            "stock": epoch(shape.stock(), shape, shape.epoch_rows),
            "tuned": epoch(tuned, shape, shape.epoch_rows),
        }
        times, extra = race(rivals)
        limit = shape.epoch_rows * shape.training_operations() / operations_per_second()
        rows.append(
            [
                name,
                f"{times['lbd'] / shape.epoch_rows * shape.batch_size * 1e3:.2f}",
                *(f"{times['lbd'] / times[rival]:.2f}" for rival in ("stock", "tuned")),
                f"{times['lbd'] / limit:.1f}",
                f"{compiling - times['lbd']:.1f} ({extra['stock']:.1f})",
                f"{peak_megabytes(rivals['lbd']):.0f} ({peak_megabytes(rivals['stock']):.0f})",
            ]
        )
    headers = ["Training", "ms a step", "/ stock", "/ stock, our settings", "/ limit"]
    print_table([*headers, "Compile s (stock)", "Peak MB (stock)"], rows)


def samplers(shape: Shape, folder: str) -> dict[str, Work]:
    import uncertainty_wizard

    x, ours = shape.data(shape.prediction_rows)[0], shape.learnable()
    ours.export(folder)
    saved = tf.saved_model.load(folder)
    ending = [keras.layers.Softmax()] if shape.classes else []
    stock = shape.network(keras.layers.Dropout, *ending)
    # Its converter fails on Keras 3, so the same layers are added one by one.
    wizard = uncertainty_wizard.models.StochasticSequential()
    for layer in (keras.Input(shape.inputs), *shape.make_layers(keras.layers.Dropout), *ending):
        wizard.add(layer)
    quantifier = "predictive_entropy" if shape.classes else "standard_deviation"
    return {
        "lbd": partial(ours.predict_distribution, x, SAMPLES),
        "export": lambda: saved.serve(x)["mean"].numpy(),
        "loop": lambda: np.mean([stock(x, training=True) for _ in range(SAMPLES)], axis=0),
        "wizard": partial(
            wizard.predict_quantified, x, quantifier, sample_size=SAMPLES, batch_size=1024
        ),
    }


def prediction() -> None:
    rows = []
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            rivals = samplers(shape, folder)
            times, extra = race(rivals, rounds=5)
        faster = min(times["loop"], times["wizard"])
        limit = shape.prediction_rows * shape.sampling_operations(SAMPLES) / operations_per_second()
        rows.append(
            [
                f"{name}, {shape.prediction_rows:,} rows",
                f"{times['lbd'] * 1e3:.0f}",
                *(f"{times[rival] / times['lbd']:.1f}" for rival in ("loop", "wizard")),
                f"{faster / times['export']:.1f}",
                f"{times['lbd'] / limit:.1f}",
                f"{extra['lbd']:.1f}",
                f"{peak_megabytes(rivals['lbd']):.0f} ({peak_megabytes(rivals['loop']):.0f})",
            ]
        )
    headers = ["Prediction", "ms", "Loop / ours", "Wizard / ours", "Faster rival / export"]
    print_table([*headers, "/ limit", "Trace s", "Peak MB (loop)"], rows)


def growth() -> None:
    rows = []
    for name in ("image MLP", "table MLP"):
        shape = SHAPES[name]
        model, usual = shape.learnable(), shape.prediction_rows
        x = shape.data(10 * usual)[0]
        cases = {
            "usual": partial(model.predict_distribution, x[:usual], SAMPLES),
            "rows": partial(model.predict_distribution, x, SAMPLES),
            "samples": partial(model.predict_distribution, x[:usual], 10 * SAMPLES),
        }
        times = race(cases, rounds=3)[0]
        sizes = {size: shape.epoch_rows // 4 * size for size in (1, 10)}
        epochs = race(
            {str(size): epoch(shape.learnable(), shape, n) for size, n in sizes.items()}, 3
        )[0]
        ratios = [
            times["rows"] / times["usual"],
            times["samples"] / times["usual"],
            epochs["10"] / epochs["1"],
        ]
        peaks = " / ".join(f"{peak_megabytes(work):.0f}" for work in cases.values())
        rows.append([name, *(f"{ratio:.1f}" for ratio in ratios), peaks])
    headers = ["Growth", "Time, 10x rows", "Time, 10x samples", "Epoch, 10x rows"]
    print_table([*headers, "Peak MB: usual / 10x rows / 10x samples"], rows)


def logging() -> None:
    """The logger's own time is clocked inside the fit, where the machine's drift cannot hide it."""
    x, y, _, _ = fashion_mnist()
    logger, spent = MlflowLogger(), {}

    def clocked(hook: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        spent[hook] = spent.get(hook, 0) + seconds(partial(original, *args, **kwargs))

    for hook in ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end"):
        setattr(logger, hook, partial(clocked, hook, getattr(logger, hook)))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        mlflow.search_experiments()  # a store is created only once, so that is not counted
        fit = partial(SHAPES["image MLP"].learnable().fit, x, y, batch_size=128, verbose=0)
        total = seconds(partial(fit, epochs=15, validation_split=0.1, callbacks=[logger]))
    bare = total - sum(spent.values())
    shares = (sum(spent.values()), spent["on_epoch_end"], spent["on_train_end"])
    row = ["Fashion-MNIST, 15 epochs", f"{bare:.0f}", *(f"{share / bare:.1%}" for share in shares)]
    print_table(["Logging", "Fit s", "Added", "Of which epochs", "Plots and model"], [row])


if __name__ == "__main__":
    sections = {section.__name__: section for section in (training, prediction, growth, logging)}
    for name in sys.argv[1:] or sections:
        sections[name]()
    print(f"Matrix products: {operations_per_second() / 1e9:.0f} GFLOP/s")
