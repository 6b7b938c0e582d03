"""Cold starts, one pass, growth and memory, as ratios from one run on an idle Linux machine.

The commands take turns with those of release 0.3.0, if you give its `lbd`:

    git worktree add ../release 9748eb1
    uv sync --project ../release --compile-bytecode
    uv run python benchmarks/deployment.py --earlier ../release/.venv/bin/lbd

That takes about ten minutes. Name sections to run only those. The sections `explain`, `served`,
`one_pass`, `pruned` and `runtimes` run only if they are named. The last three train whole models.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from harness import print_table
from kept_models import images_config, kept_model
from suite import TARGETS, config_of

import keras_lbd
from keras_lbd.training.data.sources import load_dataset

FITS = 20
# Each defines `fit`. The networks are the default ones, since XLA's programs grow with them.
WAYS_TO_FIT = {
    "mlp_classifier(...).fit": "from keras_lbd.models import mlp_classifier\n"
    "def fit(): model = mlp_classifier(10, 2); model.compile(); model.fit(x, y, verbose=0)",
    "LBDClassifier().fit": "from keras_lbd.sklearn import LBDClassifier\n"
    "def fit(): LBDClassifier(folds=1, epochs=2).fit(x, y)",
    "keras_lbd.train": "import keras_lbd\n"
    "def fit(): keras_lbd.train(x.assign(y=y), 'y', folds=1, epochs=2, verbose=False)",
}
MEMORY = """
import gc, pathlib, re, sys
import numpy as np, pandas as pd
x = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 10))).add_prefix("x")
y = (x.x0 + x.x1 * x.x2 > 0).to_numpy("int32")
{fit}
for _ in range(int(sys.argv[1])):
    fit()
    gc.collect()
    print(re.findall(r"VmRSS:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[0])
"""
ONE_PASS_TIMES = ["Plain passes (with novelty)", "50 samples / one pass (with novelty)"]
NETWORKS = {
    "mlp": {},
    "convnet": {"model": "convnet"},
    "convnet_pruned": {"model": "convnet", "prune": 0.8},
}
# Each loads the file that it is given, and defines `answer`.
LOADERS = {
    "saved_model": "import tensorflow as tf; saved = tf.saved_model.load(file)\n"
    "def answer(x): return saved.serve(x)",
    "model.onnx": "import onnxruntime; session = onnxruntime.InferenceSession(file)\n"
    "names = [each.name for each in session.get_outputs()]\n"
    "def answer(x): return dict(zip(names, session.run(None, {'inputs': x})))",
    "model.tflite": "from ai_edge_litert.interpreter import Interpreter\n"
    "run = Interpreter(file).get_signature_runner()\n"
    "def answer(x): return run(inputs=x)",
}
TIMING = """
import sys, time, timeit
started, file = time.perf_counter(), sys.argv[1]
import numpy as np
{loader}
x = np.load("x.npy")
answer(x[:1])
start = time.perf_counter() - started
row = np.median(timeit.repeat(lambda: answer(x[:1]), number=1, repeat=50))
np.savez("found.npz", start=start, row=row, **answer(x))
"""


class Cost(NamedTuple):
    """What one command took."""

    seconds: float
    cpu_seconds: float
    megabytes: float


def print_growth(title: str, few: Cost, many: Cost) -> None:
    cells = (f"{b:.0f} / {a:.0f} = {b / a:.2f}" for a, b in zip(few, many, strict=True))
    print_table(["Ten times the rows", "Seconds", "CPU seconds", "Peak MB"], [[title, *cells]])


class Commands:
    """The sections that run `lbd`, in a folder with a store for each release."""

    def __init__(self, folder: Path, earlier: str | None) -> None:
        self.folder, self.lbd = folder, {"now": Path(sys.executable).with_name("lbd")}
        if earlier:
            self.lbd["earlier"] = Path(shutil.which(earlier) or earlier).absolute()
        for package in ("", "layers", "models", "training"):  # as an install does
            compileall.compile_dir(Path(keras_lbd.__path__[0], package), quiet=1)

    def run(self, release: str, store: str, *arguments: Any) -> Cost:
        """Runs one command. `train` gets a new store."""
        folder = self.folder / release / store
        if arguments[0] == "train":
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        command, start = [self.lbd[release], *map(str, arguments)], time.perf_counter()
        with (self.folder / "log").open("wb") as log:
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed:\n{(self.folder / 'log').read_text()}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Cost(time.perf_counter() - start, cpu_seconds, usage.ru_maxrss / 1024)

    def race(self, title: str, rounds: int, store: str, *arguments: Any) -> None:
        """Runs the command with each release in turn, and prints each one's fastest."""
        turns = [[self.run(x, store, *arguments) for x in self.lbd] for _ in range(rounds)]
        costs = dict(zip(self.lbd, map(min, zip(*turns, strict=True)), strict=True))
        rows = [[name, *(f"{x:.1f}" for x in cost)] for name, cost in costs.items()]
        if len(costs) > 1:
            rows.append(["ratio", *(f"{x:.2f}" for x in np.divide(*costs.values()))])
        print_table([title, "Seconds", "CPU seconds", "Peak MB"], rows)

    def table(self, name: str, rows: int | None = None) -> list[Any]:
        """Writes a table of the suite, and gives the arguments that name it and its target."""
        table = pd.read_csv(config_of(name).data, dtype=str, keep_default_na=False)
        if rows:
            table = table.sample(rows, replace=rows > len(table), random_state=0)
        table.to_csv(file := self.folder / f"{name}_{rows}.csv", index=False)
        return [file, "--target", TARGETS[name]]

    def trained(self, release: str) -> None:
        """Makes sure that the store `table` has a default run on german_credit, and its export."""
        if not (self.folder / release / "table").exists():
            self.run(release, "table", "train", *self.table("german_credit"))
        if not (self.folder / release / "table/saved").exists():
            self.run(release, "table", "export", "latest", "saved")

    def train_table(self) -> None:
        table = self.table("german_credit")
        self.race("`lbd train` on german_credit", 2, "table", "train", *table)

    def train_digits(self) -> None:
        self.race("`lbd train digits`", 2, "digits", "train", "digits")

    def predict(self) -> None:
        new = self.table("german_credit", 100)[0]
        for release in self.lbd:
            self.trained(release)
        for source, model in (("a run", "latest"), ("an export", "saved")):
            arguments = "predict", model, new, "--output", "out.csv"
            self.race(f"`lbd predict` from {source}", 3, "table", *arguments)

    def rows(self) -> None:
        tables = (self.table("credit_default", rows) for rows in (2000, 20_000))
        costs = [self.run("now", "rows", "train", *table) for table in tables]
        print_growth("`lbd train` on 20,000 rows / 2,000", *costs)

    def explain(self) -> None:
        self.trained("now")
        files = (self.table("german_credit", rows)[0] for rows in (100_000, 1_000_000))
        costs = [self.run("now", "table", "explain", "saved", file) for file in files]
        print_growth("`lbd explain` on 1,000,000 rows / 100,000", *costs)

    def fits(self) -> None:
        """The ways to fit run at the same time, since only their memory is measured."""
        start = partial(subprocess.Popen, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        processes = {
            way: start([sys.executable, "-c", MEMORY.format(fit=fit), str(FITS)])
            for way, fit in WAYS_TO_FIT.items()
        }
        rows, shown, half = [], np.linspace(0, FITS, 5, dtype=int).clip(1), FITS // 2
        for way, process in processes.items():
            sizes = np.array(process.communicate()[0].split(), float) / 1024
            if process.returncode:
                print(f"{way} failed.", file=sys.stderr)
                continue
            slope = np.polyfit(np.arange(FITS - half), sizes[half:], 1)[0]
            rows.append([f"`{way}`", *(f"{x:.0f}" for x in sizes[shown - 1]), f"{slope:.1f}"])
        print_table(["MB in use after fit", *map(str, shown), f"For each after {half}"], rows)

    def served(self) -> None:
        import tensorflow as tf
        from speed import peak_megabytes, race

        self.trained("now")
        saved = tf.saved_model.load(str(self.folder / "now/table/saved")).signatures
        specs = saved["serving_default"].structured_input_signature[1]

        def columns(count: int) -> dict[str, Any]:
            texts = {key: str for key, spec in specs.items() if spec.dtype == tf.string}
            file = self.table("german_credit", count)[0]
            rows = pd.read_csv(file, dtype=texts, keep_default_na=False)
            return {key: tf.constant(rows[key].tolist(), spec.dtype) for key, spec in specs.items()}

        one, many = columns(1), columns(10_000)
        times, _ = race({"one": partial(saved["serving_default"], **one)}, 50)
        table = [["One row, ms", f"{1e3 * times['one']:.1f}"]]
        for samples in (50, 500):
            how = {"samples": tf.constant(samples), "seed": tf.constant(0, "int64")}
            saved["sample"](**one, **how)
            peak = peak_megabytes(partial(saved["sample"], **many, **how))
            table.append([f"10,000 rows at {samples} samples, peak MB", f"{peak:.0f}"])
        print_table(["Served from the SavedModel", "Measured"], table)


def fashion(name: str) -> Any:
    return kept_model(f"fashion_{name}", images_config("fashion_mnist", **NETWORKS[name]))


@cache
def fashion_mnist() -> Any:
    return load_dataset(images_config("fashion_mnist"))


def test_rows(count: int) -> tuple[np.ndarray, np.ndarray]:
    rows = fashion_mnist().test[:count]
    return np.asarray(rows.x, "float32"), rows.y


def one_pass_times(model: Any, x: np.ndarray) -> list[str]:
    import tensorflow as tf
    from speed import race

    predict, plain = partial(model.predict_distribution, x), partial(tf.function(model), x)
    rivals = {"plain": plain, "one": partial(predict, one_pass=True), "sampled": predict}
    judged, _ = race(rivals, rounds=5)
    with model.predictor.without_novelty():
        bare, _ = race(rivals, rounds=5)
    return [
        f"{bare[over] / bare[under]:.1f} ({judged[over] / judged[under]:.1f})"
        for over, under in (("one", "plain"), ("sampled", "one"))
    ]


def novelty() -> None:
    """Trains the MLP only briefly, since the time to predict does not depend on the weights."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    config = images_config("fashion_mnist", epochs=1)
    few = replace(dataset := fashion_mnist(), train=dataset.train[:4000], test=dataset.test[:100])
    model, _ = fit_model(make_plan(config, few))
    times = one_pass_times(model, test_rows(4000)[0])
    print_table(["One pass on Fashion-MNIST", *ONE_PASS_TIMES], [["mlp", *times]])


def one_pass() -> None:
    from scipy.stats import spearmanr

    table = []
    for name, scored, timed in (("mlp", 10_000, 4000), ("convnet", 1000, 256)):
        model, (x, y) = fashion(name), test_rows(scored)
        sampled = model.predict_distribution(x, 500)
        quick = model.predict_distribution(x, one_pass=True)
        nlls = [-np.log(each.mean[np.arange(len(y)), y]).mean() for each in (quick, sampled)]
        doubts = quick.mutual_information, sampled.mutual_information
        covered = (
            f"{each.sets(0.95)[np.arange(len(y)), y].mean():.3f}" for each in (quick, sampled)
        )
        cells = [name, f"{nlls[0] / nlls[1]:.3f}", f"{spearmanr(*doubts)[0]:.3f}"]
        cells += [f"{doubts[0].mean() / doubts[1].mean():.2f}", "{} ({})".format(*covered)]
        cells += one_pass_times(model, x[:timed])
        table.append(cells)
    headers = ["NLL / 500 samples", "Rank correlation", "Mean information / sampled"]
    print_table(["Fashion-MNIST", *headers, "Coverage at 0.95 (sampled)", *ONE_PASS_TIMES], table)


def pruned() -> None:
    from speed import race

    models = {name: fashion(name) for name in ("convnet", "convnet_pruned")}
    x, y = test_rows(10_000)
    times, _ = race(
        {k: partial(model.predict_distribution, x[:256]) for k, model in models.items()}
    )
    table = []
    for name, model in models.items():
        answer = model.predict_distribution(x, one_pass=True)
        nll = -np.log(answer.mean[np.arange(len(y)), y]).mean()
        scores = f"{np.mean(answer.mean.argmax(axis=1) == y):.4f}", f"{nll:.3f}"
        table.append(
            [name, f"{model.count_params():,}", *scores, f"{times[name] / times['convnet']:.2f}"]
        )
    print_table(["Fashion-MNIST", "Weights", "Accuracy", "NLL", "Time of 50 samples"], table)


def runtimes() -> None:
    table, x = [], test_rows(200)[0]
    with tempfile.TemporaryDirectory() as name:
        folder, run = Path(name), partial(subprocess.run, cwd=name, check=True, capture_output=True)
        run(["uv", "venv", "--python", sys.executable, "bare"])
        run(["uv", "pip", "install", "--python", "bare", "onnxruntime", "ai-edge-litert"])
        np.save(folder / "x.npy", x)
        for network in ("mlp", "convnet"):
            model, found = fashion(network), {}
            expected = vars(model.predict_distribution(x))
            for file, loader in LOADERS.items():
                model.export(folder / file)
                python = sys.executable if file == "saved_model" else folder / "bare/bin/python"
                for _ in range(2):  # the first writes bytecode
                    run([python, "-c", TIMING.format(loader=loader), file])
                found[file] = own = dict(np.load(folder / "found.npz"))
                error = max(np.abs(own[k] * 1.0 - expected[k]).max() for k in own.keys() & expected)
                start, row = (own[key] / found["saved_model"][key] for key in ("start", "row"))
                times = f"{own['start']:.2f} ({start:.2f})", f"{own['row'] * 1e3:.1f} ({row:.2f})"
                table.append([network, file, f"{error:.0e}", *times])
    headers = ["Largest error", "Start-up s (/ SavedModel)", "One row ms (/ SavedModel)"]
    print_table(["Fashion-MNIST", "File", *headers], table)


def main() -> None:
    # A process inherits its parent's peak memory, so those that load TensorFlow here come last.
    usual = ["train_table", "train_digits", "predict", "rows", "fits", "novelty"]
    names = [*usual[:-1], "explain", "novelty", "served", "one_pass", "pruned", "runtimes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("sections", nargs="*", help=", ".join(names))
    parser.add_argument("--earlier", metavar="LBD", help="the earlier release's command")
    given = parser.parse_args()
    if unknown := set(given.sections) - set(names):
        parser.error(f"There is no section {', '.join(unknown)}.")
    with tempfile.TemporaryDirectory() as folder:
        commands = Commands(Path(folder), given.earlier)
        for name in sorted(given.sections or usual, key=names.index):
            (getattr(commands, name, None) or globals()[name])()


if __name__ == "__main__":
    main()
