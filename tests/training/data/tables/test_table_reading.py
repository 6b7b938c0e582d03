"""However a file is saved or typed, it gives the right values or a message."""

import csv
import datetime as dt
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data import limits
from keras_lbd.training.data.formats import opening
from keras_lbd.training.data.formats.suffixes import is_table
from keras_lbd.training.data.tables.apply_schema import (
    read_chunks,
    read_inputs,
    read_labelled,
    read_labelled_sample,
)
from keras_lbd.training.data.tables.schema import Column, Schema
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.errors import UserError

HOUSES = Schema("price", "regression", columns=(Column("city", "category"), Column("m", "number")))
CLEAN = "city,m\nZürich,1.5\nLyon,1200.25\n"


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def read(source, schema=HOUSES, **options):
    x = read_inputs(source, schema, TableOptions(**options))
    return {name: values.tolist() for name, values in x.items()}


def read_column(cells, column, **options):
    schema = Schema("y", "regression", columns=(column,))
    return read(pd.DataFrame({column.name: cells}), schema, **options)[column.name]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("ü", "u\u0308"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace("\n", ",,\r\n") + ",,,\n",
        'M ,extra, CITY\n1.5,, "Zürich"\n\n  \n"1,200.25",x, "Lyon"',
        "city;m\nZürich;1,5\nLyon;1.200,25\n",
        "sep=;\ncity;m\nZürich;1,5\nLyon;1\u00a0200,25\n",
        "Houses, by city\nExported,2024\n\ncity;m\nZürich;1,5\nLyon;1200,25\n",
        "Where,Size\n" + CLEAN,
        CLEAN.replace("m\n", "m\n,m2\n"),
        CLEAN.replace("m\n", "m\n-,-\n"),
        CLEAN + "Total,1201.75\nSource: the land registry\n",
    ],
)
def test_layouts_give_the_same_values(save, content):
    assert read(save(content)) == {"city": ["Zürich", "Lyon"], "m": [1.5, 1200.25]}


def test_a_single_column_with_decimal_commas(save):
    schema = Schema("price", "regression", columns=(Column("m", "number"),))
    assert read(save("m\n1,5\n2,5\n"), schema) == {"m": [1.5, 2.5]}


def test_formats_give_the_same_values(save, tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN))
    frame.to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Notes": ["See the next sheet"]}).to_excel(book, sheet_name="Cover")
        frame.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
    zipped = save(gzip.compress(CLEAN.encode()), "t.CSV.gz")
    for source in (frame, tmp_path / "t.parquet", tmp_path / "t.xlsx", zipped):
        assert read(source) == read(save(CLEAN))
    assert is_table(zipped)
    assert not is_table("images.npz")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "1,000", "12,34,567"], [1234.5, 1000, 1234567]),
        (["1.234,5", "1.000.000", "1'000"], [1234.5, 1e6, 1000]),
        (["(3.5)", "2-", "\u22121", "+1e3", ".5", "\uff11\uff12"], [-3.5, -2, -1, 1000, 0.5, 12]),
        (["NA", "?", " ", "#DIV/0!", "-", "None", None, "1"], [np.nan] * 7 + [1]),
        ([1.125, "2,5"], [1.125, 2.5]),
        (["-200", "-200,0", "-200,00", "1,5"], [np.nan] * 3 + [1.5]),
    ],
)
def test_numbers(cells, expected):
    np.testing.assert_equal(read_column(cells, Column("v", "number"), missing=("-200",)), expected)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["31/01/2024", "02/02/2024", "n/a"], ["2024-01-31", "2024-02-02", ""]),
        (["1/31/24", "2/13/24"], ["2024-01-31", "2024-02-13"]),
        (
            ["31 Jan 2024", "March 1st, 2024", "20240102"],
            ["2024-01-31", "2024-03-01", "2024-01-02"],
        ),
        (["2024/01/31 00:00", "2024-01-31T18:30:05.25Z"], ["2024-01-31", "2024-01-31 18:30:05"]),
        (["31.01.2024 6:30 PM"], ["2024-01-31 18:30:00"]),
        ([pd.Timestamp("2024-01-31 18:30", tz="UTC"), pd.NaT], ["2024-01-31 18:30:00", ""]),
        ([None], [""]),
    ],
)
def test_dates(cells, expected):
    assert read_column(cells, Column("v", "date")) == expected


def test_times_booleans_and_categories():
    times = read_column(["18.00.00", "6:05 am", dt.time(7), ""], Column("v", "time"))
    assert times == ["18:00:00", "06:05:00", "07:00:00", ""]
    booleans = read_column(["YES", "f", 1.0, False, None], Column("v", "boolean"))
    assert booleans == ["true", "false", "true", "false", ""]
    categories = read_column([1.0, "1", "1,0", " None ", "NA"], Column("v", "category"))
    assert categories == ["1", "1", "1", "None", ""]


def test_an_unclear_date_follows_the_flag_and_then_the_training_file():
    column = Column("v", "date", date_order="dmy")
    assert read_column(["01/02/2024"], column) == ["2024-02-01"]
    assert read_column(["01/02/2024"], column, date_order="mdy") == ["2024-01-02"]
    with pytest.raises(UserError, match=r"row 1.*'01/02/2024'.*--date-order"):
        read_column(["01/02/2024", "01/31/2024"], column)


def test_an_unclear_number_follows_the_flag_and_is_refused_if_other_columns_disagree(save):
    assert read(save("city;m\nLyon;1.234\n"), decimal=",")["m"] == [1234]
    with pytest.raises(UserError, match="--decimal"):
        read(save("city;m;other\nLyon;1.234;0,5\n"))
    assert read(save("city;m;other\nLyon;1.234;0.5\n"))["m"] == [1.234]
    assert read(save("city,m\nLyon,1.234\n"))["m"] == [1.234]


@pytest.mark.parametrize(
    ("cells", "column", "message"),
    [
        (["01/02/2024"], Column("v", "date"), "'01/02/2024'.*--date-order dmy or mdy"),
        (["31/01/2024", "01/31/2024"], Column("v", "date"), "row 2.*not a date in the order"),
        (["today"], Column("v", "date"), "not a date"),
        (["25:00"], Column("v", "time"), "not a time"),
        (["maybe"], Column("v", "boolean"), "neither true nor false"),
        (["1.5", "2,5"], Column("v", "number"), "'2,5'.*--decimal"),
        (["\u0663"], Column("v", "number"), "not a number"),
        (["3 lb"], Column("v", "number", unit="kg"), "'3 lb' is not a number"),
        (["1.2k", "900"], Column("v", "number", unit="k"), "'900' lacks"),
        ([0.05], Column("v", "number", unit="%"), "percentage or a fraction"),
    ],
)
def test_unclear_cells_are_refused(cells, column, message):
    with pytest.raises(UserError, match=message):
        read_column(cells, column)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("city,m\n", "no rows"),
        ("m\n", "no rows"),
        ("town,m\nLyon,1\n", "missing 1 of the columns.*'city'"),
        ("city,m,m\nLyon,1,2\n", "both named 'm'"),
        ("city,m\nBern,about 3\nLyon,1\n", "line 2, column 'm': 'about 3' is not a number"),
        ('city,m\n"Two\nlines",1\n\nLyon,-inf\n', "line 5, column 'm': '-inf' is infinite"),
        ("city;m\nLyon;1.234\n", "line 2.*'1.234'.*--decimal"),
        ("city;m;x\nLyon;955;0,5\nBern;1,046;1\n", "line 3.*'1,046'.*--decimal"),
        ("city,m\nBern,1\nLyon,1,5\nNice,2\n", "line 3 has 3 cells under 2"),
        ('city,m\n"Lyon,1\nBern,2\n', "line 2.*quotes"),
    ],
)
def test_faults_are_named(save, content, message):
    with pytest.raises(UserError, match=message):
        read(save(content))


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv.gz", "t.pkl"])
def test_a_file_that_is_not_what_its_name_says_is_refused(save, name):
    with pytest.raises(UserError, match=name):
        read(save(CLEAN, name))


def test_encoding_flag(save):
    path = save("city,m\nŁódź,1\n".encode("cp1250"))
    assert read(path, encoding="cp1250")["city"] == ["Łódź"]
    for encoding in ("utf-8", "no such thing"):
        with pytest.raises(UserError, match="--encoding"):
            read(path, encoding=encoding)


@pytest.mark.parametrize("rows", [2, 300])
@pytest.mark.parametrize(
    ("marks", "encoding"),
    [
        *((marks, "utf-8") for marks in ("✓✗", "✔✘", "☑☐", "↑↓", "○×")),  # noqa: RUF001
        ("✓✗", "utf-8-sig"),
        ("✓✗", "utf-16"),
        ("€£", "cp1252"),
        ("±½", "cp1252"),
    ],
)
def test_symbols_are_decoded_as_they_were_saved(save, marks, encoding, rows):
    text = "m,city\n" + "".join(f"{n},{marks[n % 2]}\n" for n in range(rows))
    table = opening.read_table(save(text.encode(encoding)), (), None)
    assert "".join(table.cells["city"]) == marks * (rows // 2)
    assert any("--encoding" in note for note in table.origin.notes) == (encoding == "cp1252")


def test_the_encoding_holds_past_the_start_of_a_long_file(save):
    text = "city,m\n" + f"{'x' * 1000},1\n" * 1100 + "Zürich,2\n"
    assert read(save(text))["city"][-1] == "Zürich"
    for content in (text.encode("cp1252"), CLEAN.replace("ü", "u").encode("utf-16-le")):
        with pytest.raises(UserError, match="--encoding"):
            read(save(content))


def with_quotes(separator, changes, rows=60):
    """Gives a table's text, with the cells at some rows and columns replaced."""
    cells = [[f"town{n % 3}", f"{n}.5", f"note{n}"] for n in range(rows)]
    for (row, column), text in changes.items():
        cells[row][column] = text
    return "".join(separator.join(row) + "\n" for row in [["city", "m", "remark"], *cells])


@pytest.mark.parametrize("separator", ",;\t| ")
@pytest.mark.parametrize(
    "changes",
    [
        {(5, 0): '"', (50, 0): '"'},
        {(5, 1): '"', (6, 1): '"'},
        {(5, 2): '"', (6, 2): '"'},
        {(5, 2): '"', (59, 0): '"'},
        {(5, 0): '"', (7, 2): '12"'},
        {(5, 2): '"big', (6, 2): 'pipe"'},
        {(5, 0): '"', (5, 1): '"'},
        {(5, 0): '"', (5, 2): '"'},
        {(5, 2): '"unclosed'},
    ],
    ids=str,
)
def test_stray_quotes_are_refused_with_their_line(save, separator, changes):
    path = save(with_quotes(separator, changes), "table.txt")
    with pytest.raises(UserError, match=r"line 7: .*quote"):
        read(path)
    with pytest.raises(UserError, match=r"line 7: .*quote"):
        list(read_chunks(path, HOUSES, TableOptions()))


@pytest.mark.parametrize("separator", ",;\t|")
def test_inch_marks_and_quoted_ditto_marks_are_text(save, separator):
    changes = {(0, 0): '5"', (9, 0): '12" pipe', (20, 0): '""""', (30, 0): '""""'}
    cities = read(save(with_quotes(separator, changes)))["city"]
    assert (len(cities), [cities[row] for row, _ in changes]) == (60, ['5"', '12" pipe', '"', '"'])


@pytest.mark.parametrize(
    "names", [["text"], ["text", "m"], ["city", "text"], ["m", "text", "city"]]
)
@pytest.mark.parametrize(
    "text",
    [
        "12 Main St, Apt 4\nSpringfield",
        "Hello\nthanks, Bob",
        "Dear Ann,\n\nyes, it came, at last.\nRegards,",
        "\nHello, there\n",
        '{\n  "a": 1,\n  "b": 2\n}',
    ],
)
def test_real_line_breaks_stay_in_their_cell(save, names, text):
    if len(names) == 1 and text.startswith("\n"):
        text = text.lstrip()  # alone on their lines, its quotes would be two ditto marks
    frame = pd.DataFrame({"text": [text, "plain"] * 9, "m": range(18), "city": "Lyon"})[names]
    table = opening.read_table(save(frame.to_csv(index=False)), names, None)
    assert table.cells["text"].tolist() == frame["text"].tolist()


def test_prose_whose_lines_have_the_width_of_the_table_by_chance(save):
    review = "Soft, warm, light, cheap, red\n\nIt is long, wide, thin, loose, odd"
    frame = pd.DataFrame(np.arange(90).reshape(10, 9)).add_prefix("c").assign(c4=review)
    table = opening.read_table(save(frame.to_csv(index=False)), (), None)
    assert table.cells["c4"].tolist() == [review] * 10
    text = 'kind,text,y\nhat,Fine,0\nhat,"Soft, warm\n170, slim",1\n'
    assert len(opening.read_table(save(text), (), None)) == 2


@pytest.mark.parametrize(("separator", "rows"), [("\t", 2), (",", 8)])
def test_stray_quotes_among_text_that_never_repeats(save, separator, rows):
    lines = [f"city{separator}m", *(f"a{n}{separator}b{n}" for n in range(rows))]
    with pytest.raises(UserError, match="look like separate rows"):
        read(save("\n".join(lines).replace("a0", '"a0') + '"\n'))


@pytest.mark.parametrize(
    ("text", "separator"),
    [
        ("a;b\n1,5;2,5\n3,5;4,5\n", ";"),
        ("Sales, net\na;b;c\n1,5;2;x\n3,5;4\n5,5;6\n", ";"),
        ("a,b\nx|y|z,1\nu|v|w,2\n", ","),
        ("Sales; net\na,b,c\n1,2,3\n4,5,6\n", ","),
        ("weight, kg\tname\n5\tLi, Ann\n6\tBo, Cy\n", "\t"),
        ('size"|b\n5"|x,y\n6"|z\n', "|"),
    ],
)
def test_the_separator_is_found_without_any_known_name(save, text, separator):
    assert opening.read_table(save(text), (), None).origin.separator == separator


@pytest.mark.parametrize("limit", ["MAX_COLUMNS", "MAX_CELLS", "MAX_UNPACKED_BYTES"])
def test_limits(save, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(UserError, match="the limit"):
        read(save(CLEAN))


def test_a_stray_far_cell_is_refused_before_the_sheet_is_loaded(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1000000"] = "city"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match="beyond the table"):
        read(tmp_path / "t.xlsx")


def test_chunks_keep_their_own_cells(save, monkeypatch):
    monkeypatch.setattr(opening, "_CHUNK_CELLS", 6)
    path = save("M;City;zip\n1,50; Lyon ;007\nNA;;\n1.234;Bern;=1\n")
    cells, x = zip(*read_chunks(path, HOUSES, TableOptions(decimal=","), chunk_rows=1), strict=True)
    assert pd.concat(cells).to_dict("list") == {
        "M": ["1,50", "NA", "1.234"],
        "City": [" Lyon ", "", "Bern"],
        "zip": ["007", "", "=1"],
    }
    np.testing.assert_equal([chunk["m"][0] for chunk in x], [1.5, np.nan, 1234])


def test_a_data_frame_keeps_its_types_and_index():
    frame = pd.DataFrame({"m": [1, 2, 3], "city": pd.Categorical(["a", None, "b"])}, [7, 7, 2])
    cells, x = zip(*read_chunks(frame, HOUSES, TableOptions(), chunk_rows=2), strict=True)
    pd.testing.assert_frame_equal(pd.concat(cells), frame)
    assert x[0]["city"].tolist() == ["a", ""]


def test_labelled_rows_leave_out_and_count_those_with_no_target(save):
    rows, notes = read_labelled(save("city,m,price\na,1,\nb,2,5\n"), HOUSES, TableOptions())
    assert (rows.x["m"].tolist(), rows.y.tolist()) == ([2], [5])
    assert "Left out 1 row" in notes[0]


def test_a_sample_of_labelled_rows_covers_the_file_and_never_holds_it_all(save, monkeypatch):
    lines = (f"a,{row},{row if row >= 500 and row % 2 else ''}\n" for row in range(2500))
    path, joined, join = save("city,m,price\n" + "".join(lines)), [], Table.join
    whole, whole_notes = read_labelled(path, HOUSES, TableOptions())
    monkeypatch.setattr(opening, "_CHUNK_CELLS", 600)
    rows, notes = read_labelled_sample(path, HOUSES, TableOptions(), 2500)
    assert (rows.y.tolist(), notes) == (whole.y.tolist(), whole_notes)

    monkeypatch.setattr(Table, "join", lambda x: joined.append(sum(map(len, x))) or join(x))
    rows, notes = read_labelled_sample(path, HOUSES, TableOptions(), 100)
    assert notes == ("Using 100 labelled rows from among the 2,500.",)
    assert rows.x["m"].tolist() == rows.y.tolist()
    assert np.histogram(rows.y, 4, (500, 2500))[0].min() >= 22
    assert max(joined) < 1250


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(
        st.tuples(
            st.text('ab é,;|"\n', max_size=6).map(lambda text: f"x{text}x"),
            st.integers(-(10**9), 10**9).map(lambda cents: cents / 100),
            st.dates(dt.date(1900, 1, 1), dt.date(2100, 1, 1)),
        ),
        min_size=1,
        max_size=8,
    ),
    separator=st.sampled_from(",;\t|"),
    marks=st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), (" ", ",")]),
    date_format=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%d %b %Y"]),
    title=st.sampled_from(["", "Sales\r\n\r\n"]),
)
def test_any_spelling_reads_back(tmp_path_factory, rows, separator, marks, date_format, title):
    respell = str.maketrans(dict(zip(",.", marks, strict=True)))
    path = tmp_path_factory.mktemp("spelling") / "table.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(title)
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_MINIMAL)
        writer.writerow(["city", "m", "day"])
        for city, m, day in rows:
            writer.writerow([city, f"{m:,.2f}".translate(respell), day.strftime(date_format)])
    day = Column("day", "date", date_order="dmy")
    x = read(path, Schema("price", "regression", columns=(*HOUSES.columns, day)))
    assert list(zip(*x.values(), strict=True)) == [(c, m, d.isoformat()) for c, m, d in rows]
