import pytest

from sas.audit.studies import run_digit_markers_study, run_hospital_tag_study
from sas.errors import SasError

COLUMNS = ("same hospitals", "new hospital", "no tag", "tag share")


@pytest.mark.parametrize(
    ("rate", "expected_values", "tolerances", "expected_verdict"),
    [
        (0.5, (0.760, 0.760, 0.760, 0), (0.03, 0.03, 0.03, 0.11), "not detected"),
        (0.9, (0.947, 0.632, 0.760, 0.663), (0.015, 0.035, 0.03, 0.05), "detected"),
        (0.98, (0.990, 0.630, 0.760, 0.777), (0.007, 0.035, 0.03, 0.08), "detected"),
    ],
)
def test_hospital_tag_study_matches_closed_form(rate, expected_values, tolerances, expected_verdict):
    study = run_hospital_tag_study([rate])
    (row,) = study.table
    (exact_row,) = study.references["Exact"]
    for column, value, tolerance in zip(COLUMNS, expected_values, tolerances, strict=True):
        assert exact_row[column] == pytest.approx(value, abs=0.0006)
        assert row[column] == pytest.approx(value, abs=tolerance)
    assert row["verdict"] == expected_verdict
    assert rate == 0.5 or row["same hospitals"] > row["no tag"] > row["new hospital"]


def test_digit_markers_study_matches_published_row():
    (row,) = run_digit_markers_study([0.9]).table
    assert list(row.values()) == pytest.approx([0.9, 0.9859, 0.9473, 0.6630, 0.8954, 1], abs=0.001)


@pytest.mark.parametrize(
    ("run_study", "rate"),
    [(run_hospital_tag_study, 1.0), (run_digit_markers_study, 90), (run_digit_markers_study, float("nan"))],
)
def test_study_rejects_rate_out_of_range(run_study, rate):
    with pytest.raises(SasError, match="rate"):
        run_study([rate])
