"""`sas audit` and `sas study`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from sas.cli.common import OutputOption, OverridesArgument, print_line, print_table
from sas.errors import SasError

if TYPE_CHECKING:
    from sas.audit.results import AuditResults
    from sas.audit.studies import Study

app = Typer()
studies = Typer(help="Small studies with an injected shortcut.", no_args_is_help=True)

RatesOption = Annotated[str, Option("--rates", help="Comma-separated probabilities that the shortcut holds.")]
StudyOutputOption = Annotated[Path | None, Option("--out", help="The output directory. Default: runs/NAME.")]


@app.command("audit")
def audit_classifier(
    source: Annotated[Path, Argument(help="A dataset, a finished run, or an .npz of embeddings.")],
    out: OutputOption,
    overrides: OverridesArgument = None,
) -> None:
    """Test a classifier for shortcuts, and compare mitigations."""
    from sas.audit.config import AuditConfig
    from sas.pipeline.recipes import parse_overrides
    from sas.settings import validate_settings

    config = validate_settings(AuditConfig, parse_overrides(overrides or []), "the settings")
    from sas.audit.api import run_audit  # imported after the validation, because it loads torch

    _print_audit_results(run_audit(source, out, config))
    print_line(f"Report: {out / 'report.html'}")


@studies.command("hospital-tag")
def study_hospital_tag(
    rates: RatesOption = "0.5,0.7,0.9,0.98",
    seed: Annotated[int, Option(min=0)] = 0,
    output_directory: StudyOutputOption = None,
) -> None:
    """A tag that correlates with the diagnosis in training, and not in a new hospital."""
    from sas.audit.studies import run_hospital_tag_study

    _report_study(run_hospital_tag_study(_parse_rates(rates), seed), output_directory or Path("runs/hospital-tag"))


@studies.command("digit-markers")
def study_digit_markers(
    rates: RatesOption = "0,0.5,0.9,1",
    split_count: Annotated[int, Option("--splits", min=1)] = 3,
    output_directory: StudyOutputOption = None,
) -> None:
    """A marker pixel for each of four digits."""
    from sas.audit.studies import run_digit_markers_study

    study = run_digit_markers_study(_parse_rates(rates), split_count)
    _report_study(study, output_directory or Path("runs/digit-markers"))


def _print_audit_results(results: AuditResults) -> None:
    from sas.audit.report import VERDICT_TITLES, get_metric_titles
    from sas.report.html import format_percent

    print_line(f"{VERDICT_TITLES[results.verdict]} {results.reliance.reason}")
    for note in results.notes:
        print_line(f"Note: {note}")
    for detector in results.detectors.values():
        if detector.flagged:
            print_line(f"{detector.title}: {detector.summary}")
    metric_titles = get_metric_titles(results.model)
    keys = [key for key in ("accuracy", "worst_group", "swap_accuracy") if key in metric_titles]
    mitigation_rows = [(mitigation.title, mitigation.level, mitigation) for mitigation in results.mitigations.values()]
    print_table(
        ["", "Group labels", *(metric_titles[key] for key in keys)],
        (
            [title, level, *(format_percent(getattr(metrics, key)) for key in keys)]
            for title, level, metrics in [("Under audit", "", results.model), *mitigation_rows]
        ),
    )
    for skipped in results.skipped.values():
        print_line(f"Skipped {skipped.title}. {skipped.reason}")
    print_line(f"Next step: {results.next_step}")


def _parse_rates(text: str) -> list[float]:
    try:
        return sorted({float(rate) for rate in text.split(",")})
    except ValueError as error:
        raise SasError(f"Cannot parse --rates '{text}'. Give comma-separated numbers, such as 0.5,0.9.") from error


def _report_study(study: Study, output_directory: Path) -> None:
    from sas.audit.report import format_cell, write_study

    write_study(output_directory, study)
    for title, table in {study.title: study.table, **study.references}.items():
        if table:
            print_line(title)
            print_table(list(table[0]), ([format_cell(value) for value in row.values()] for row in table))
    print_line(f"Table and plot: {output_directory / 'study.html'}")
