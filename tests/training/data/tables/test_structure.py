"""Which columns are taken for the time or for an id, and how the rows are then split."""

import numpy as np
import pandas as pd
import pytest

from keras_lbd.training.config.run_config import RunConfig, merge_settings
from keras_lbd.training.data.sources import TABLE_IN_MEMORY, data_lacks, load_dataset
from keras_lbd.training.errors import UserError

ROWS = 600
STEPS = np.arange(ROWS)
DAYS = pd.Timestamp("2022-01-01") + pd.to_timedelta(STEPS, "D")
SHUFFLED = np.random.default_rng(1).permutation(ROWS)
GROUP = STEPS // 15  # 40 of them
IDS = np.random.default_rng(2).choice(np.arange(10_000, 99_999), 40, replace=False)[GROUP]
EFFECTS, AGES = np.random.default_rng(3).normal(size=(2, 40))[:, GROUP]
BIRTHS = pd.Timestamp("1940-01-01") + pd.to_timedelta(STEPS * 35, "D")


def table(effect=0, order=STEPS, **columns):
    x, noise = np.random.default_rng(0).normal(size=(2, ROWS))
    return pd.DataFrame({**columns, "x": x, "y": x + noise + effect}).iloc[order]


def load(frame, test=None, **settings):
    config = RunConfig.from_settings({"data": TABLE_IN_MEMORY, "target": "y"} | settings)
    return load_dataset(config, frame, test)


def kinds(dataset):
    return {column.name: column.kind for column in dataset.spec.schema.columns}


IN_TIME = {
    "sorted": (table(when=DAYS), "when"),
    "newest first": (table(order=STEPS[::-1], when=DAYS), "when"),
    "shuffled, by its name": (table(order=SHUFFLED, order_date=DAYS), "order_date"),
    "shuffled, by its drift": (table(STEPS / 100, SHUFFLED, sold=DAYS), "sold"),
    "among other dates": (table(born=BIRTHS, shipped=DAYS[SHUFFLED], paid=DAYS), "paid"),
    "short series": (table(visit=DAYS[STEPS % 3 * 200 + SHUFFLED[STEPS // 3] // 3]), "visit"),
    "years": (table(year=2000 + STEPS // 30), "year"),
    "years of a panel": (table(year=2000 + STEPS % 15, firm=IDS), "year"),
    "months as numbers": (table(month=202_000 + STEPS // 120 * 100 + STEPS // 10 % 12), "month"),
    "periods": (table(period=STEPS // 20), "period"),
    "weeks with an id": (table(week_id=STEPS // 20), "week_id"),
    "with gaps": (table(date=DAYS.where(STEPS % 50 != 7)), "date"),
}


@pytest.mark.parametrize(("frame", "column"), IN_TIME.values(), ids=IN_TIME)
def test_the_latest_rows_are_the_test(frame, column):
    dataset = load(frame)
    assert (dataset.split.kind, dataset.split.time_column) == ("time", column)
    train, test = (pd.Series(x.x[column]).replace("", None) for x in (dataset.train, dataset.test))
    assert train.dropna().max() < test.dropna().min()
    assert f"latest or highest {column!r}, because" in dataset.notes[-1]


INDEPENDENT = {
    "a sorted birth date": table(STEPS / 100, birth_date=BIRTHS),
    "a birth date by another name": table(STEPS / 100, SHUFFLED, geboren=BIRTHS),
    "a date of hiring": table(STEPS / 100, SHUFFLED, date_hired=DAYS),
    "a shuffled date that does not matter": table(order=SHUFFLED, sold=DAYS),
    "a date that copies share": table(order=np.repeat(SHUFFLED[:200], 3), sold=DAYS),
    "a car's year": table(STEPS / 100, SHUFFLED, year=2000 + STEPS // 30),
    "months that go round": table(month=STEPS // 10 % 12 + 1),
    "few categories": table(EFFECTS, region=[f"r{each % 5}" for each in GROUP]),
    "a count": table(SHUFFLED % 30 / 10, items=SHUFFLED % 30),
    "years of school": table(SHUFFLED % 18 / 10, school=SHUFFLED % 18),
    "ages and their bands": table(GROUP / 10, age=20 + GROUP, band=[f"b{x // 10}" for x in GROUP]),
}


@pytest.mark.parametrize("frame", INDEPENDENT.values(), ids=INDEPENDENT)
def test_other_columns_change_nothing(frame):
    dataset, before = load(frame), load(frame, time_and_groups=False)
    assert (dataset.split.kind, dataset.split.id_column) == ("random", None)
    assert kinds(dataset) == kinds(before)
    np.testing.assert_array_equal(dataset.test.y, before.test.y)


GROUPED = {
    "customer_id": table(EFFECTS, SHUFFLED, customer_id=IDS),
    "PatientID": table(EFFECTS, PatientID=[f"P{each}" for each in IDS]),
    "subject": table(EFFECTS, subject=GROUP),
    "proband": table(3 * EFFECTS, SHUFFLED, proband=IDS, age=AGES),
}


@pytest.mark.parametrize(("column", "frame"), GROUPED.items(), ids=GROUPED)
def test_a_repeated_id_is_learned_and_whole_groups_are_tested(column, frame):
    dataset = load(frame)
    assert (dataset.split.kind, dataset.split.id_column) == ("group", column)
    assert kinds(dataset)[column] == "category"
    assert 7 <= len(dataset.split.test_ids) <= 9
    assert f"whole groups of {column!r}" in dataset.notes[-1]


def test_an_id_with_too_few_rows_to_learn_keeps_its_rows_together():
    dataset = load(table(patient_id=STEPS // 2 * 7, pair=STEPS // 2 + 0.5))
    assert (dataset.split.kind, dataset.split.id_column) == ("group", None)
    assert kinds(dataset)["patient_id"] == "dropped"
    assert not set(dataset.train.x["pair"]) & set(dataset.test.x["pair"])


def test_an_id_that_fixes_the_target_is_no_leak():
    dataset = load(table(patient_id=IDS).assign(y=EFFECTS))
    assert dataset.split.id_column == "patient_id"
    assert not dataset.warnings


def test_a_dropped_date_or_id_still_splits_the_rows():
    assert load(table(date=DAYS), drop=["date"]).split.kind == "time"
    dataset = load(table(customer_id=IDS, age=AGES), drop=["customer_id"])
    assert not set(dataset.train.x["age"]) & set(dataset.test.x["age"])


def test_shops_and_panels_learn_their_ids_too():
    shops = load(table(EFFECTS, shop=[f"s{each}" for each in GROUP])).split
    panel = load(table(EFFECTS, date=DAYS[STEPS % 15], store_id=IDS)).split
    assert (shops.kind, shops.id_column) == ("random", "shop")
    assert (panel.kind, panel.id_column) == ("time", "store_id")


def test_an_id_is_no_quantity_unless_the_user_says_so():
    frame = table(region_id=GROUP % 5, customer_id=IDS)
    dataset = load(frame, random_split=True)
    assert kinds(dataset) == {"region_id": "category", "customer_id": "category", "x": "number"}
    assert load(frame, type=["customer_id=number"]).split.kind == "random"


def test_the_rows_of_a_test_file_are_never_learned():
    frame = table(date=DAYS)
    dataset = load(frame[:500], frame[500:])
    assert (dataset.split.kind, dataset.split.refits) == ("time", False)
    assert any("split in the order of 'date', because" in note for note in dataset.notes)


def test_random_split_overrules_and_an_older_config_repeats_its_split():
    frame = table(date=DAYS, customer_id=IDS)
    asked, older = load(frame, random_split=True), load(frame, format_version=2)
    assert asked.split == older.split == load(table()).split
    assert "because --random-split" in asked.notes[-1]
    assert kinds(older)["customer_id"] == "number"


def test_random_split_and_split_by_exclude_each_other():
    with pytest.raises(UserError, match="Give only one"):
        RunConfig(random_split=True, split_by="date")
    config = merge_settings({"split_by": "date"}, {"random_split": True}, data_lacks)
    assert (config.split_by, config.random_split) == (None, True)
