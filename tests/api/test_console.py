import io

from keras_lbd.display import console


def test_a_name_that_redirected_output_cannot_encode_is_escaped(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")  # as on Windows
    monkeypatch.setattr("sys.stdout", stream)
    console.results.print(console.table(("class", "rows"), [("猫", "3"), ("été", "4")], 2))
    written = stream.buffer.getvalue().decode("cp1252")
    assert r"\u732b" in written
    assert "été" in written
