import csv

from sas.sweeps.aggregation import build_table
from sas.sweeps.export import format_csv


def read_table_rows(sweep_path, verify=True):
    """Return the rows of the sweep's CSV table, by dataset and metric title."""
    rows = csv.DictReader(format_csv(build_table([sweep_path], verify)).splitlines())
    return {(row["dataset"], row["measure"]): row for row in rows}
