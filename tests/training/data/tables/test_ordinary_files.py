"""Files as other programs write them give the rows that they hold, or a message that works."""

from pathlib import Path

import numpy as np
import odf.opendocument
import odf.table
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import limits
from keras_lbd.training.data.formats import opening
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.data.tables.apply_schema import read_chunks
from keras_lbd.training.data.tables.loading import load_table
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.errors import UserError

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "kind": np.repeat(["big cat", "dog", "owl"], 10),
        "a": RANDOM.integers(5, 99, 30),
        "y": RANDOM.normal(50, 9, 30).round(2),
    }
)
CSV = TABLE.to_csv(index=False)
HEADER, *LINES = CSV.splitlines(keepends=True)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(source, **options):
    """All rows are training rows."""
    return load_table(source, source, TableOptions(**{"target": "y"} | options), seed=0)


def saved(text, name="t.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def assert_is_the_table(source):
    dataset = load(source)
    found = pd.DataFrame(dataset.train.x | {"y": dataset.train.y})
    pd.testing.assert_frame_equal(found, TABLE, check_dtype=False, check_like=True)
    return " ".join(dataset.notes + dataset.warnings)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("t.txt", TABLE.to_csv(sep=" ", index=False), ""),
        ("t.dat", TABLE.to_csv(sep=" ", index=False, decimal=",").replace(" ", " \t ", 2), ""),
        ("t.data", TABLE.to_csv(sep="\t", index=False), ""),
        ("t.txt", TABLE.to_csv(sep=" ", index_label=False, quoting=2), "as R writes them"),
        ("t.csv", TABLE.to_csv(index_label=False, quoting=2), "as R writes them"),
        ("t.jsonl", TABLE.to_json(orient="records", lines=True), ""),
        ("t.csv", "".join([HEADER, *LINES[:9], HEADER, *LINES[9:]]), "repeated: t.csv, line 11"),
        ("t.csv", f"{CSV}*****\nNotes:\nCounts:,Each spring,all plots\nPlots:,Merged\n", "line 35"),
        ("t.csv", f"{CSV}-----,-----,-----\n(30 rows)\n", "footnote: t.csv, line 32"),
        ("t.csv", f"{CSV}\nSource: the zoo,,\n", "footnote: t.csv, line 33"),
        ("t.csv", CSV.replace("y\n", "y,remark\n"), "count as empty: t.csv, line 2 and 29 more"),
        ("t.csv", "".join([HEADER, *LINES[:9], "Kind, A, Y\n", *LINES[9:]]), "repeated"),
        ("t.dat", "# " + TABLE.to_csv(sep=" ", index=False), ""),
        ("t.tsv", TABLE.to_csv(sep="\t", index_label=False) + "Source: the zoo\n", "as R writes"),
    ],
    ids=range(14),
)
def test_text_files(name, text, said):
    assert said in assert_is_the_table(saved(text, name))


def test_workbooks_with_footers_and_merged_cells():
    TABLE.to_excel("t.ods", index=False)
    assert_is_the_table("t.ods")
    book = openpyxl.Workbook()
    for row in (["Animals"], list(TABLE), *TABLE.to_numpy().tolist(), [], ["Source: the zoo"]):
        book.active.append(row)
    for cells in ("A1:C1", "A3:A12", "A23:A32", "A34:C34"):
        book.active.merge_cells(cells)
    book.save("t.xlsx")
    assert "footnote: t.xlsx, row 34" in assert_is_the_table("t.xlsx")


@pytest.mark.filterwarnings("error::DeprecationWarning:keras_lbd")
@pytest.mark.parametrize("name", ["t.xlsx", "t.ods"])
def test_cells_merged_down_hold_their_value(name):
    with pd.ExcelWriter(name) as book:  # pandas merges the repeated cells of an index
        other = pd.DataFrame({"p": 1, "q": 2, "r": range(9), "s": 4}).set_index(["p", "q", "r"])
        other.to_excel(book, sheet_name="Other")
        TABLE.set_index(["kind", "a"]).to_excel(book, sheet_name="Data", startrow=2, startcol=1)
    assert_is_the_table(name)


def test_merged_cells_of_an_ods_file_are_found_past_repeated_rows_and_cells():
    def number(value, **spans):
        return odf.table.TableCell(valuetype="float", value=value, **spans)

    covered = odf.table.CoveredTableCell
    names = [odf.table.TableCell(valuetype="string", stringvalue=name) for name in "abcy"]
    sheet = odf.table.Table(name="Data")
    for repeats, cells in [
        (1, names),
        (2, [number(1, numbercolumnsrepeated=2), number(2, numbercolumnsspanned=2), covered()]),
        (
            1,
            [number(3, numbercolumnsspanned=2, numberrowsspanned=2), covered(), *map(number, "45")],
        ),
        (1, [covered(numbercolumnsrepeated=2), number(6), number(7)]),
        (10**6, [odf.table.TableCell(numbercolumnsspanned=2), covered()]),
    ]:
        sheet.addElement(row := odf.table.TableRow(numberrowsrepeated=repeats))
        for cell in cells:
            row.addElement(cell)
    book = odf.opendocument.OpenDocumentSpreadsheet()
    book.spreadsheet.addElement(sheet)
    book.save("t.ods")
    rows = opening.read_table("t.ods", ["y"], None).cells.to_numpy().tolist()
    assert rows == [[1, 1, 2, 2], [1, 1, 2, 2], [3, 3, 4, 5], [3, 3, 6, 7]]


def test_parquet_parts_and_views():
    TABLE.to_parquet("parts", partition_cols=["kind"])
    Path("parts/_SUCCESS").touch()
    assert_is_the_table("parts")
    table = pa.Table.from_pandas(TABLE).set_column(
        0, "kind", pa.array(list(TABLE.kind), pa.string_view())
    )
    pq.write_table(table, "t.parquet")
    assert_is_the_table("t.parquet")

    pd.concat([TABLE.assign(a=TABLE.a + n) for n in range(9)]).to_parquet(
        "more", partition_cols=["kind"]
    )
    streamed = load_dataset(RunConfig("more", target="y", stream=True))
    assert streamed.training_rows + len(streamed.test) == 270


@pytest.mark.parametrize(
    ("name", "text", "target", "message"),
    [
        ("t.csv", "".join(LINES), "y", "first row looks like data"),
        ("t.csv", "".join(line.split(",", 1)[1] for line in LINES), "2", "Add a first line"),
        ("t.txt", "a b y\n1 2 3\n4 5\n6 7 8\n", "y", "line 3 has 2 cells.*write NA"),
        ("t.csv", "kind,y\n" + "".join(f"k{n},{n},5\n" for n in range(20)), "y", "3 cells under 2"),
        ("t.jsonl", '{"y": 1}\n[1]\n', "y", "line 2 is no JSON object"),
        ("t.csv", CSV + TABLE[["kind", "y", "a"]].to_csv(index=False), "y", "32.*another order"),
        ("t.csv", TABLE.to_csv(index_label=False), "y", "name that column first"),
    ],
    ids=range(7),
)
def test_files_that_would_be_misread(name, text, target, message):
    with pytest.raises(UserError, match=message):
        load(saved(text, name), target=target)


@pytest.mark.parametrize("target", ["y", None])
@pytest.mark.parametrize(
    "header",
    [
        "Which?,,y\nAnimal,Age,Answer\n",
        "kind,Size,\n,a,y\n",
        "kind,y,\n,2019,2020\n",
        "kind,y,y\n,min,max\n",
        "Animal,Before,\nkind,y,y\n",
        'kind,a,y\nWhich animal?,Age (1 to 99),Score of 100\n{"id":1},{"id":2},{"id":3}\n',
    ],
)
def test_two_header_rows_are_refused(header, target):
    with pytest.raises(UserError, match=r"two header rows: line 1 .* and line 2"):
        opening.read_table(saved(header + "".join(LINES)), [target] if target else [], None)


def test_a_sparse_first_header_row_is_not_taken_for_a_title():
    text = "age,Which fruit?,,,,,y\nAnswer,Apple,Pear,Plum,Fig,Lime,Answer2\n"
    with pytest.raises(UserError, match="two header rows"):
        load(saved(text + "".join(f"{n},Apple,,Plum,,Lime,{n * n}\n" for n in range(30))))


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.ods"])
def test_a_header_of_two_levels_is_read_only_if_the_lower_names_each_column(name):
    def save(*columns):
        frame = TABLE.set_index("kind").set_axis(pd.MultiIndex.from_tuples(columns), axis=1)
        (frame.to_csv if name == "t.csv" else frame.to_excel)(name)
        return name

    assert_is_the_table(save(("Size", "a"), ("Size", "y")))
    for columns in ([("y", "min"), ("y", "max")], [("Before", "y"), ("After", "y")]):
        with pytest.raises(UserError, match="two header rows"):
            load(save(*columns))


def test_group_headers_above_merged_names():
    book = openpyxl.Workbook()
    for row in (["kind", "Size"], [None, "a", "y"], *TABLE.to_numpy().tolist()):
        book.active.append(row)
    book.active.merge_cells("A1:A2")
    book.active.merge_cells("B1:C1")
    book.save("t.xlsx")
    assert_is_the_table("t.xlsx")


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/00000000000000000000.json", "Delta Lake"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
@pytest.mark.parametrize("stream", [None, True])
def test_a_table_whose_log_says_which_files_count_is_refused(log, name, stream):
    parts = Path("lake/data" if name == "Iceberg" else "lake")
    Path("lake", log).parent.mkdir(parents=True)
    Path("lake", log).touch()
    TABLE.to_parquet(parts, partition_cols=["kind"])
    for folder in ("lake", parts, parts / "kind=dog"):
        with pytest.raises(UserError, match=f"{name}.*deleted or replaced"):
            load_dataset(RunConfig(str(folder), target="y", stream=stream))


def test_a_categorical_in_parquet_stays_one_across_chunks(monkeypatch):
    monkeypatch.setattr(opening, "_CHUNK_CELLS", 12)
    frame = pd.DataFrame(
        {"kind": TABLE.kind.replace("owl", "NA"), "code": np.repeat([7, 3, 5], 10)}
    ).astype("category")
    frame.iloc[4] = None
    frame.to_parquet("t.parquet", row_group_size=7)
    cells = opening.read_table("t.parquet", (), None).cells
    pd.testing.assert_frame_equal(cells.reset_index(drop=True), frame)
    frame[:0].to_parquet("t.parquet")
    with pytest.raises(UserError, match="no rows"):
        opening.read_table("t.parquet", (), None)


def test_years_may_be_names():
    assert len(load(saved(CSV.replace("a,y", "2019,2020")), target="2020").train) == 30


def test_other_numbers_may_be_names():
    assert len(load(saved(CSV.replace("a,y", "450,532")), target="kind").train) == 30
    unnamed = pd.DataFrame(TABLE[["a", "y"]].to_numpy())
    assert len(load(saved(unnamed.to_csv(index=False)), target="1").train) == 30


def test_parquet_parts_are_read_in_the_order_of_their_numbers():
    Path("parts").mkdir()
    for number in range(15):
        TABLE[2 * number : 2 * number + 2].to_parquet(f"parts/part.{number}.parquet", index=False)
    assert_is_the_table("parts")


def test_the_encoding_that_is_advised_works():
    path = saved(CSV.replace("owl", "caf\x90").replace("dog", "café").encode("latin-1"))
    with pytest.raises(UserError, match="--encoding") as caught:
        load(path)
    assert len(load(path, encoding=str(caught.value).split()[-1].rstrip(".")).train) == 30


def test_too_many_cells_are_refused_after_the_first_chunk(monkeypatch):
    monkeypatch.setattr(opening, "_CHUNK_CELLS", 6)
    monkeypatch.setattr(limits, "MAX_CELLS", 900)
    with pytest.raises(UserError, match="more than 900 cells"):
        load(saved(CSV + "".join(LINES * 5) + "a,line,that,is,refused\n" + "".join(LINES * 9)))


def column(source, name="v", **options):
    return next(
        c for c in Schema.from_json(load(source, **options).schema).columns if c.name == name
    )


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["T", "Y", "N"], "category"),
        (["F", "N"], "category"),
        (["Y", "no", "1"], "boolean"),
        (
            ["Tools with wooden handles only"] * 26
            + [f"{n} kinds of the same thing" for n in "ABCD"],
            "category",
        ),
    ],
)
def test_codes_and_long_names(values, kind):
    assert column(TABLE.assign(v=np.resize(values, 30))).kind == kind


def test_a_counter_is_one_although_targets_are_missing():
    table = TABLE.assign(v=range(1, 31), y=TABLE.y.mask(TABLE.index % 4 == 0))
    assert column(table).reason == "an id: it counts the rows"


def test_durations_and_periods_in_every_format():
    waits = pd.to_timedelta(RANDOM.integers(0, 10**6, 30), "s")
    table = TABLE.assign(v=waits, quarter=pd.period_range("2000Q1", periods=30, freq="Q"))
    table.to_parquet("t.parquet")
    book = openpyxl.Workbook()
    book.active.append(["v", "quarter", "y"])
    for wait, quarter, y in zip(waits.to_pytimedelta(), table.quarter, table.y, strict=True):
        book.active.append([wait, str(quarter), y])
    book.save("t.xlsx")
    for source in (table, "t.parquet", "t.xlsx", saved(table.to_csv(index=False))):
        x = load(source).train.x
        np.testing.assert_allclose(x["v"], waits.total_seconds(), atol=1e-2)
        assert x["quarter"][:2].tolist() == ["2000-01-01", "2000-04-01"]


def test_float32_matches_markers_and_categories_as_text_does():
    table = TABLE.assign(v=np.resize([-999.9, 0.3, 7.1], 30), dose=np.resize([0.1, 0.25], 30))
    table.astype({"v": "float32", "dose": "float32"}).to_parquet("t.parquet")
    x = load("t.parquet", missing=("-999.9",), types=("dose=category",)).train.x
    assert (np.isnan(x["v"]).sum(), set(x["dose"])) == (10, {"0.1", "0.25"})
    table = table.assign(dose=table.dose.astype("float32").astype("category"))
    assert set(load(table, types=("dose=category",)).train.x["dose"]) == {"0.1", "0.25"}


def test_a_note_says_when_arrays_and_a_table_get_different_tasks():
    y = np.resize([3, 4, 5, 6], 30)
    assert "As arrays, the same targets would be classification" in load(TABLE.assign(y=y)).notes[0]
    notes = load_dataset(RunConfig("arrays"), (np.eye(30), y)).notes
    assert "As a table, the same targets would be regression" in notes[0]
    assert "As arrays" not in load(TABLE.assign(y=y - 3)).notes[0]


def predicted(text, training, name="a", **options):
    schema = Schema.from_json(load(training, **options).schema)
    source = saved(text, "new.csv") if isinstance(text, str) else text
    return np.concatenate([x[name] for _, x in read_chunks(source, schema, TableOptions())])


def test_the_model_remembers_how_its_file_was_spelt():
    german = saved("a;b;y\n" + "".join(f"{n}.500;{n},5;{n * n}\n" for n in range(2, 22)))
    for new in (
        "a,b\n45.000,4\n",
        "a;b;version\n45.000;4;0.5\n",
        'a,b\n45.000,4\n1,"3,5"\n',
        pd.DataFrame({"a": ["45.000"], "b": 4}),
    ):
        assert predicted(new, german)[0] == 45_000
    with pytest.raises(UserError, match="--decimal"):
        predicted("a,b\n45.000,4.5\n", german)  # saved anew, as `b` shows
    with pytest.raises(UserError, match="--decimal"):
        predicted("kind;a\ndog;1,234\n", saved(CSV))


@pytest.mark.parametrize(
    ("text", "values", "said"),
    [
        ("kind,a\ndog,1\ndog,2\nTotal,3\n", [1, 2, 3], "line 4 may be a row of totals"),
        ("kind,a\n,\ndog,1\n,\n", [np.nan, 1, np.nan], ""),
        ("kind,a\n-,-\ndog,1\nemu\n", [np.nan, 1, np.nan], "line 4"),
        ("name,kind,a,y\nAnn,owl,,tbd\nBo,dog,2,3\nCy,dog,3,5\n", [np.nan, 2, 3], ""),
        ("name,kind,a\nAnn,owl,pending\nBo,dog,2\nCy,dog,3\n", [np.nan, 2, 3], "'pending'"),
        ("kind,a\n,kg\ndog,2\ndog,3\n", [2, 3], "units: new.csv, line 2"),
        ("a,kind\n1,dog\n\n2,dog\nTotal,\n", [1, 2], "blank lines: new.csv, line 3"),
        ("kind,a\ndog,1\n,\nSource: the zoo,\n", [1], "footnote: new.csv, line 4"),
    ],
    ids=range(8),
)
def test_when_predicting_a_row_that_could_be_data_is_data(text, values, said, caplog):
    np.testing.assert_array_equal(predicted(text, TABLE), values)
    assert said in caplog.text
    assert bool(said) == bool(caplog.text)
