"""One pass, a pruned convnet, the exports' runtimes and a cold start, as ratios from one run.

Run it on an idle Linux machine, in a clone. Name sections to run only those.
"""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from harness import print_table
from kept_models import images_config, kept_model
from scipy.stats import spearmanr
from speed import peak_megabytes, race
from suite import TARGETS, rows_of

import keras_lbd
from keras_lbd.training.data.sources import load_dataset

EARLIER = "db7a01b"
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


def fashion(name: str) -> Any:
    return kept_model(f"fashion_{name}", images_config("fashion_mnist", **NETWORKS[name]))


def test_rows(count: int) -> tuple[np.ndarray, np.ndarray]:
    rows = load_dataset(images_config("fashion_mnist")).test[:count]
    return np.asarray(rows.x, "float32"), rows.y


def one_pass() -> None:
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
        predict, plain = partial(model.predict_distribution, x[:timed]), tf.function(model)
        rivals = {"plain": partial(plain, x[:timed]), "one": partial(predict, one_pass=True)}
        judged, _ = race(rivals | {"sampled": predict}, rounds=5)
        with model.predictor.without_novelty():
            bare, _ = race(rivals | {"sampled": predict}, rounds=5)
        for over, under in (("one", "plain"), ("sampled", "one")):
            cells.append(f"{bare[over] / bare[under]:.1f} ({judged[over] / judged[under]:.1f})")
        table.append(cells)
    headers = ["NLL / 500 samples", "Rank correlation", "Mean information / sampled"]
    times = ["Plain passes (with novelty)", "50 samples / one pass (with novelty)"]
    print_table(["Fashion-MNIST", *headers, "Coverage at 0.95 (sampled)", *times], table)


def pruned() -> None:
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


def table_model() -> None:
    """Sets a regressor of 1,000 rows beside the earlier release's, each in its own store."""
    with tempfile.TemporaryDirectory() as name:
        folder, run = Path(name), partial(subprocess.run, check=True, capture_output=True)
        run(["git", "clone", Path(__file__).parents[1], folder / "source"])
        run(["git", "checkout", EARLIER], cwd=folder / "source")
        install = ["uv", "pip", "install", "--no-deps", "--compile-bytecode"]
        run([*install, "--python", sys.executable, "--target", folder / "site", folder / "source"])
        compileall.compile_dir(keras_lbd.__path__[0], quiet=1)  # as an install does
        train, new = rows_of("abalone", 0)
        train[:1000].to_csv(folder / "train.csv", index=False)
        new[:100].to_csv(folder / "new.csv", index=False)

        def lbd(release: str, *arguments: str) -> None:
            path = {"PYTHONPATH": str(folder / "site")} if release == "earlier" else {}
            (folder / release).mkdir(exist_ok=True)
            command = [Path(sys.executable).with_name("lbd"), *arguments]
            run(command, cwd=folder / release, env=os.environ | path)

        def train_in_new_store(release: str, *data: str) -> None:
            shutil.rmtree(folder / release, ignore_errors=True)
            lbd(release, "train", *data)

        releases, predict = ("now", "earlier"), ("../new.csv", "--output", "out.csv")
        sets = {"digits": ["digits"], "the table": ["../train.csv", "--target", TARGETS["abalone"]]}
        table = []
        for what, data in sets.items():
            times, _ = race({x: partial(train_in_new_store, x, *data) for x in releases}, 3)
            table.append([f"`lbd train` on {what}, s", *times.values()])
        for release in releases:
            lbd(release, "export", "latest", "saved")
        for model in ("latest", "saved"):
            times, _ = race({x: partial(lbd, x, "predict", model, *predict) for x in releases}, 3)
            table.append([f"`lbd predict {model}`, cold, s", *times.values()])
        saved = {x: tf.saved_model.load(str(folder / x / "saved")).signatures for x in releases}
        specs = saved["now"]["serving_default"].structured_input_signature[1]

        def columns(rows: Any) -> dict[str, tf.Tensor]:
            return {key: tf.constant(rows[key].tolist(), spec.dtype) for key, spec in specs.items()}

        one, many = columns(new[:1]), columns(new.sample(10_000, replace=True, random_state=0))
        times, _ = race({x: partial(saved[x]["serving_default"], **one) for x in releases}, 50)
        table.append(["One served row, ms", *(1e3 * each for each in times.values())])
        for samples in (50, 500):
            how = {"samples": tf.constant(samples), "seed": tf.constant(0, "int64")}
            for release in releases:
                saved[release]["sample"](**one, **how)
            peaks = (peak_megabytes(partial(saved[x]["sample"], **many, **how)) for x in releases)
            table.append([f"10,000 served rows at {samples} samples, peak MB", *peaks])
    rows = [[what, f"{now:.1f}", f"{then:.1f}", f"{now / then:.2f}"] for what, now, then in table]
    print_table(["From a cold start", "Now", "0.2.0", "Ratio"], rows)


if __name__ == "__main__":
    sections = {each.__name__: each for each in (one_pass, pruned, runtimes, table_model)}
    for section in sys.argv[1:] or sections:
        sections[section]()
