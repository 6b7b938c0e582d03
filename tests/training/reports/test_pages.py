import numpy as np
from markdown_it import MarkdownIt

from keras_lbd.training import pages
from keras_lbd.training.evaluation.classification import merged_bins
from keras_lbd.training.evaluation.glossary import metric_title, terms_in, without_exponents
from keras_lbd.training.evaluation.metrics import explained
from keras_lbd.training.evaluation.plots import anomalies
from keras_lbd.training.tasks import TASKS

TEXT = "<img src=x> [a](http://b) *c* | `d`\n# e"


def test_users_text_stays_text_in_a_description():
    parts = pages.plain(TEXT), pages.table(["a"], [[TEXT]]), pages.code([TEXT])
    page = MarkdownIt().enable("table").render("\n\n".join(parts))
    assert page.count("&lt;img src=x&gt; [a](http://b) *c* | `d`") == 3
    assert "<h1" not in page


def test_every_metric_on_a_page_says_what_it_is():
    shown = {
        name for task in TASKS.values() for name in task.compared_metrics + task.default_summary
    }
    assert [name for name in shown if not explained(name)] == []
    assert explained("cost_of_prediction_a") != explained("cost_a") == explained("cost")


def test_sparse_bins_are_merged_and_none_is_dropped():
    assert merged_bins(np.array([0, 2, 0, 4, 9, 30, 1]), 5).tolist() == [0, 0, 0, 0, 1, 2, 2]
    assert merged_bins(np.array([1, 1]), 5).tolist() == [0, 0]


def test_a_long_tail_of_anomaly_scores_makes_no_spike():
    scores = np.r_[np.linspace(0, 1, 995), [1e6] * 5]
    axes = anomalies({"test": scores}, None).axes[0]
    heights = axes.patches[0].get_data().values
    assert heights[-1] < 1.1 * np.median(heights)
    assert "1.0% further right" in axes.get_legend().texts[0].get_text()


def test_a_warnings_terms_and_numbers_are_made_plain():
    warning = "The model's rmse is 5.389e+04 where code is '1e+05'. Try --epochs 9."
    assert "is 53,890 where code is '1e+05'" in without_exponents(warning)
    assert list(terms_in([warning])) == ["RMSE", "--option"]
    assert metric_title("recall/Yes") == "Share found: Yes"
