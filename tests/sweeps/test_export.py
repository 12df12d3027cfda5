import re
from xml.etree import ElementTree

import pytest

from sas.sweeps.export import format_csv, format_latex, format_markdown
from sas.sweeps.plot import plot_accuracy_tradeoff
from sas.sweeps.table import BASE_METRIC, NEW_METRIC, MetricPair, ResultRow, ResultTable, compute_harmonic_mean_row


def build_row(metric, *pairs, method="coop"):
    values_by_seed = {seed: MetricPair(*pair) for seed, pair in enumerate(pairs, 1)}
    return ResultRow(variant="", method=method, dataset="dtd", metric=metric, values_by_seed=values_by_seed)


@pytest.fixture
def table_with_markup():
    dataset = r"a|b & 5% <i> \x"
    row = ResultRow(
        variant="=1+1", method="my_method", dataset=dataset, metric="accuracy", missing_count=1, stale_count=2
    )
    return ResultTable("T", [row], [])


def test_mean_and_std_pairs_gains_by_seed():
    assert build_row(BASE_METRIC, (60, 62), (100, 102)).mean_and_std == [(80, 20), (82, 20), (2, 0)]


def test_harmonic_mean_row_uses_means_over_seeds():
    base_row = build_row(BASE_METRIC, (60, 62), (100, 102))
    new_row = build_row(NEW_METRIC, (100, 100), (60, 60))
    assert compute_harmonic_mean_row(base_row, new_row).means.baseline == pytest.approx(80)


def test_format_markdown_escapes_names(table_with_markup):
    markdown = re.sub(" +", " ", format_markdown(table_with_markup))
    assert r"| =1+1 | my_method | a\|b \& 5% \<i\> \\x | Accuracy | n/a |" in markdown
    assert "0 (1 missing, 2 stale)" in markdown


def test_format_latex_escapes_names(table_with_markup):
    expected = r"my\_method & a\textbar{}b \& 5\% \textless{}i\textgreater{} \textbackslash{}x"
    assert expected in format_latex(table_with_markup)


def test_format_csv_escapes_formulas(table_with_markup):
    assert format_csv(table_with_markup).splitlines()[1].startswith("'=1+1,")


def test_plot_keeps_method_names_as_text():
    method = r"_$\undefined$ <b>"
    rows = [build_row(BASE_METRIC, (70, 72), method=method), build_row(NEW_METRIC, (60, 65), method=method)]
    texts = list(ElementTree.fromstring(plot_accuracy_tradeoff(ResultTable("T", rows, []))).itertext())
    assert method in texts
    assert "New (%)" in texts
