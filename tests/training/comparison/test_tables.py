"""The verdict on clean and shifted rows, and the tables in each format, from made-up runs."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from keras_lbd.display.comparison import show_summary
from keras_lbd.training.comparison.records import Record
from keras_lbd.training.comparison.report import write_report
from keras_lbd.training.comparison.result import ComparisonResult
from keras_lbd.training.comparison.summary import judge_together, summarise
from keras_lbd.training.evaluation.metrics import NLL, Headline

ODD = r"=mc <b>|$x_1$ 100% \input{a} [a](http://b)"


def record(name, seed, clean, shifted=None):
    metrics = {"nll": clean, "ece": 0.01, "train_seconds": 2.0}
    metrics |= {"nll_with_distance": clean, "nll_without_distance": clean}
    curves = {"noise": {"nll": [clean, *[shifted] * 5]}} if shifted else {}
    if shifted:
        with_it = 0.1 if name == "laplace" else shifted
        metrics |= {"shifted_nll": shifted, "shifted_nll_with_distance": with_it}
        metrics |= {"shifted_nll_without_distance": shifted}
    tags = {"task": "classification", "data.train": "", "data.test": ""}
    params = {"data": "rows.csv", "dropout": "mc"}
    data = SimpleNamespace(tags=tags, params=params, metrics={"held_out_nll": 1})
    run = SimpleNamespace(data=data, info=SimpleNamespace(run_id=f"{seed}", start_time=0))
    return Record(run, name, name, seed, metrics, {}, {"val_predictive_nll": [2, 1]}, curves)


def records(shifted=True):
    noise = np.random.default_rng(0).normal(0, 0.001, (3, 4, 2))
    losses = {"lbd": (0.5, 1.0), "laplace": (0.4, 2.0), ODD: (0.6, 3.0)}
    return [
        record(name, seed, *(np.add(both, noise[index, seed]) * [1, shifted]))
        for index, (name, both) in enumerate(losses.items())
        for seed in range(4)
    ]


def test_a_winner_must_win_on_clean_and_on_shifted_rows(capsys):
    summary = summarise(records())
    assert (summary.verdict.winner, summary.shifted.winner, summary.winner) == (
        "laplace",
        "lbd",
        None,
    )
    assert "If all have it, the lowest NLL is that of laplace, on clean and on" in summary.notes[0]
    show_summary(summary, [], None)
    assert "Shifted rows. lbd wins" in capsys.readouterr().out
    mixed = summarise(records()[:4] + records(shifted=False)[4:])
    assert (mixed.shifted, mixed.winner) == (None, "laplace")
    assert "Only some of these runs" in mixed.warnings[0]


def test_two_verdicts_together_claim_a_difference_by_chance_as_rarely_as_one():
    def claims(trial):
        scores = [
            {name: dict(enumerate(x)) for name, x in zip("ab", rows, strict=True)} for rows in trial
        ]
        both = dict(zip((NLL, Headline("shifted_nll", "NLL")), scores, strict=True))
        return any(verdict.winner for verdict in judge_together(both))

    trials = np.random.default_rng(0).normal(size=(600, 2, 2, 3))
    assert np.mean(list(map(claims, trials))) <= 0.05 + 0.018  # two standard errors; alone, 0.1


def test_every_format_has_the_figures_and_keeps_a_name_as_text(tmp_path):
    result = ComparisonResult(summarise(records()), "id", [])
    assert list(result.table.index) == ["laplace", "lbd", ODD]
    assert result.table.shifted_nll["lbd"] == pytest.approx(1, abs=0.01)
    assert result.shift.nll["laplace", "noise", 3] == pytest.approx(2, abs=0.01)
    assert "<b>|" not in result._repr_html_()
    assert r"=mc \<b\>\|\$x_1\$ 100% \\input{a} \[a\](http\://b) |" in result.to_markdown()
    in_latex = r"\textless{}b\textgreater{}\textbar{}\$x\_1\$ 100\% \textbackslash{}input\{a\}"
    assert in_latex in result.to_latex()
    assert result.to_latex().isascii()

    files = write_report(result.summary, tmp_path)
    table = pd.read_csv(tmp_path / "table.csv", index_col="method")
    assert table.index[-1] == f"'{ODD}"
    np.testing.assert_allclose(table.nll_se, result.standard_errors.nll)
    assert set(files) - set(write_report(summarise(records(False)), tmp_path)) == {files[-1]}
    assert not (tmp_path / "shift.png").exists()
