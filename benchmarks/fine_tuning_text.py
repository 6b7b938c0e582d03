"""MiniLM on a cut of Banking77: plain fine-tuning beside `convert`, on the same rows and steps."""

from typing import Any

import numpy as np
import pandas as pd
from harness import data_folder, print_table, results_of, with_error

PRESET = "hf://sentence-transformers/all-MiniLM-L6-v2"
INTENTS, ROWS_A_CLASS, TOKENS = 16, 25, 16
EPOCHS, BATCH, LEARNING_RATE, SAMPLES = 4, 16, 2e-4, 8
WAYS = ("plain", "BayesianModel", "own fit")
SEEDS = (0, 1, 2)


def rows(part: str, count: int) -> tuple[list[str], np.ndarray]:
    """Random rows of the first intents by name, many of which are about cards and so alike."""
    table = pd.read_csv(data_folder() / f"text/banking77_{part}.csv.gz").sample(
        frac=1, random_state=0
    )
    names = sorted(set(table.target))[:INTENTS]
    table = table[table.target.isin(names)].groupby("target").head(count)
    return table.drop(columns="target").iloc[:, 0].tolist(), table.target.map(names.index).values


def scores(probabilities: np.ndarray, y: np.ndarray) -> dict[str, float]:
    confidence, is_right = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    bins = np.minimum(confidence * 15, 14).astype(int)
    return {
        "accuracy": float(is_right.mean()),
        "nll": float(-np.log(probabilities[np.arange(len(y)), y]).mean()),
        "ece": float(np.abs(np.bincount(bins, confidence - is_right)).sum() / len(y)),
    }


def measure(seed: int, way: str) -> dict[str, Any]:
    import keras
    import keras_hub

    from keras_lbd.layers.graph import dropout_layers
    from keras_lbd.models import BayesianModel, convert

    keras.utils.set_random_seed(seed)
    model = keras_hub.models.TextClassifier.from_preset(PRESET, num_classes=INTENTS)
    model.preprocessor.sequence_length = TOKENS
    (texts, y), (test_texts, test_y) = rows("train", ROWS_A_CLASS), rows("test", 40)
    x, test_x = (
        keras.tree.map_structure(keras.ops.convert_to_numpy, model.preprocessor(part))
        for part in (texts, test_texts)
    )
    model.preprocessor = None  # the rows are tokenized already
    steps = EPOCHS * len(y) // BATCH
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 10, warmup_target=LEARNING_RATE, warmup_steps=steps // 10
    )
    if way != "plain":
        model = convert(model, num_examples=len(y) if way == "own fit" else None)
    if way == "BayesianModel":
        model = BayesianModel(model)
    model.compile(keras.optimizers.Adam(schedule), jit_compile=False)
    # A task does not shuffle, so no way does. The rows are in random order.
    history = model.fit(x, y, batch_size=BATCH, epochs=EPOCHS, shuffle=False, verbose=0).history
    outputs = model.predict(test_x, batch_size=64, verbose=0)
    if way != "BayesianModel":
        outputs = keras.ops.convert_to_numpy(keras.ops.softmax(outputs))
    found: dict[str, Any] = {"": scores(outputs, test_y), "history": history}
    if way == "BayesianModel":
        sampled = model.predict_distribution(test_x, SAMPLES, batch_size=64).mean
        found[f", {SAMPLES} samples"] = scores(sampled, test_y)
    found["rates"] = {layer.name: float(layer.rate.mean()) for layer in dropout_layers(model)}
    found["moved"] = [float(abs(x.rate - x.initial_rate).max()) for x in dropout_layers(model)]
    return found


def main() -> None:
    results = results_of("fine_tuning_text", measure, [(s, way) for s in SEEDS for way in WAYS])
    table = []
    for way in WAYS:
        runs = [found for (_, each), found in results.items() if each == way]
        for how in (x for x in ("", f", {SAMPLES} samples") if runs and x in runs[0]):
            cells = [with_error([run[how][x] for run in runs]) for x in ("accuracy", "nll", "ece")]
            rates = [rate for run in runs for rate in run["rates"].values()]
            learned = min(sum(change > 1e-4 for change in run["moved"]) for run in runs)
            span = f"{min(rates):.3f} to {max(rates):.3f}" if rates else ""
            table.append([way + how, len(runs), *cells, learned, span])
    print_table(["MiniLM", "Seeds", "Accuracy", "NLL", "ECE", "Layers that learn", "Rates"], table)


if __name__ == "__main__":
    main()
