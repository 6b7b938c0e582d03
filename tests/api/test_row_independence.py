"""A row gets one answer, alone or in any batch and however it arrives, or is refused by name."""

import json
import re
from functools import partial

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from mlflow.pyfunc import scoring_server

import keras_lbd
from keras_lbd.cli.app import app
from keras_lbd.training.errors import UserError

pytestmark = pytest.mark.slow

# Cells that are ambiguous alone, or that show another convention than the training file's.
AWKWARD = {
    "amount": ["1.500", "1,500", "1200,5", "1200.5", "1.234,5", "1,234.5", "", "NA"],
    "day": ["01/12/2023", "13/01/2023", "01/13/2023", "2023-12-01", "1 Dec 2023", "03.04.23", ""],
    "code": ["0117", "117", "117.0", "v58", " V58", "new", ""],
    "paid": ["YES", "true", "0", ""],
}
CONVENTIONS = {
    "month first, points": ("%m/%d/%Y", "{:.2f}".format, ","),
    "day first, commas": ("%d/%m/%Y", lambda x: f"{x:_.2f}".translate({46: 44, 95: 46}), ";"),
    "no order, no mark": ("%Y-%m-%d", "{:.0f}".format, ","),
}
WRITERS = {
    "csv": partial(pd.DataFrame.to_csv, index=False),
    "txt": partial(pd.DataFrame.to_csv, index=False, sep=";"),
    "tsv.gz": partial(pd.DataFrame.to_csv, index=False, sep="\t"),
    "jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True),
    "parquet": pd.DataFrame.to_parquet,
    "xlsx": partial(pd.DataFrame.to_excel, index=False),
    "ods": partial(pd.DataFrame.to_excel, index=False),
}


def generated_table(random, dates, spell, rows=300):
    amount = random.uniform(1, 3000, rows)
    day = pd.Timestamp("2022-01-01") + pd.to_timedelta(random.integers(0, 730, rows), "D")
    code, paid = random.integers(3, size=rows), random.integers(2, size=rows)
    return pd.DataFrame(
        {
            "amount": list(map(spell, amount)),
            "day": day.strftime(dates),
            "code": np.array(["0117", "117", "V58"])[code],
            "paid": np.array(["no", "yes"])[paid],
            "y": (100 * random.normal(amount / 300 + day.month + 3 * code + paid)).astype(int),
        }
    )


def ways_to_predict(run):
    """Returns functions from a DataFrame of text to its predictions, by name."""
    served = mlflow.pyfunc.load_model(f"runs:/{run.run_id}/model")
    run.export(folder := f"export_{run.run_id}")
    saved = tf.saved_model.load(folder)

    def from_file(ending, rows):
        WRITERS[ending](rows, f"rows.{ending}")
        return run.predict(f"rows.{ending}")["prediction"]

    def request(kind, rows):
        records = json.dumps({"dataframe_records": rows.to_dict("records")})
        body = rows.to_csv(index=False) if kind == "text/csv" else records
        answer = scoring_server.invocations(body, kind, served, served.metadata.get_input_schema())
        return [row["prediction"] for row in json.loads(answer.response)["predictions"]]

    def exported(rows):
        inputs = {name: tf.constant(list(cells)) for name, cells in rows.items()}
        numbers = saved.signatures["read_numbers"](cells=inputs["amount"][:, None])["numbers"]
        return saved.signatures["serving_default"](**inputs | {"amount": numbers[:, 0]})["mean"]

    def command(rows):
        rows.to_csv("typed.csv", index=False)
        app(["predict", folder, "typed.csv", "-o", "out.parquet"], standalone_mode=False)
        return pd.read_parquet("out.parquet")["prediction"]

    return {
        "Python": lambda rows: run.predict(rows)["prediction"],
        **{ending: partial(from_file, ending) for ending in WRITERS},
        **{kind: partial(request, kind) for kind in ("application/json", "text/csv")},
        "SavedModel": exported,
        "command": command,
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_rows_answer_is_its_own(convention, store):
    random, (dates, spell, separator) = np.random.default_rng(0), CONVENTIONS[convention]
    table = generated_table(random, dates, spell)
    table.to_csv("train.csv", sep=separator, index=False)
    quick = {"epochs": 2, "folds": 1, "baselines": False, "explain": False, "verbose": False}
    ways = ways_to_predict(keras_lbd.train("train.csv", "y", **quick))

    usual = table.drop(columns="y").head(6)
    changed = [usual.iloc[0].to_dict() | {name: x} for name in AWKWARD for x in AWKWARD[name]]
    rows = pd.concat([usual, pd.DataFrame(changed)], ignore_index=True)
    batches = [[row] for row in rows.index]
    batches += [random.choice(len(rows), size, replace=False) for size in [2, 3, 8] * 4]
    batches += [random.choice(np.arange(first, first + 7), 2) for first in [6, 14] * 4]

    answers = {row: {} for row in rows.index}
    for way, predict in ways.items():
        # The command opens the model anew each time, which takes a second.
        for batch in [list(usual.index), *(batches[7::16] if way == "command" else batches)]:
            try:
                predictions = np.asarray(predict(rows.loc[batch].reset_index(drop=True)))
            except (UserError, mlflow.MlflowException, tf.errors.InvalidArgumentError) as error:
                assert max(batch) >= len(usual), f"{way} refused usual rows"
                assert re.search(r"'(amount|day)\\?'", str(error))  # noqa: PT017
                continue
            for row, prediction in zip(batch, predictions, strict=True):
                answers[row][way, tuple(batch)] = prediction

    for row, found in answers.items():
        low, high = (choose(found, key=found.get, default=None) for choose in (min, max))
        assert not found or found[high] - found[low] < 0.05, (rows.loc[row].tolist(), low, high)
    assert sum(len({way for way, _ in x}) >= len(ways) - 1 for x in answers.values()) > 20
