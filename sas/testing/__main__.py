"""The command that runs the conformance checks on one method."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from unittest.mock import patch

import torch
import typer

from sas.backbones.hardware import Hardware
from sas.backbones.loading import load_backbone
from sas.errors import SasError, get_error_summary
from sas.methods.registry import get_method_class
from sas.settings import parse_yaml, validate_settings
from sas.testing.checks import CHECKS
from sas.testing.fixture import MethodFixture, generate_fixture_images
from sas.testing.tiny_models import BACKBONE_SAVERS


def check_method(method_name: str, options: object, temporary_directory: Path) -> bool:
    """Run every check on every tiny backbone, and print one line per backbone and per failure.

    Args:
        method_name: A built-in method name or an import path.
        options: Values for the method's `Options`.
        temporary_directory: Receives the generated models and images.

    Returns:
        True if the method supports at least one backbone and no check fails.
    """
    method_class = get_method_class(method_name)
    validated_options = validate_settings(method_class.Options, options, "the options")
    images = generate_fixture_images(temporary_directory / "images")
    failure_counts = []
    for backbone_name, save_backbone in BACKBONE_SAVERS.items():
        model_directory = temporary_directory / backbone_name
        model_directory.mkdir()
        torch.manual_seed(0)
        save_backbone(model_directory)
        backbone = load_backbone(str(model_directory), Hardware(torch.device("cpu"), "fp32"))
        try:
            fixture = MethodFixture(method_class, validated_options, backbone, images)
        except SasError as error:
            print(f"{backbone_name}: not supported by the method: {error}")
            continue
        failure_counts.append(_run_checks(fixture, backbone_name))
    return bool(failure_counts) and not any(failure_counts)


def _run_checks(fixture: MethodFixture, backbone_name: str) -> int:
    """Run every check, print the results, and return the number of failures."""
    failure_count = 0
    for check in CHECKS:
        try:
            check(fixture)
        except AssertionError as error:
            print(f"{backbone_name}: FAILED {check.__name__}: {get_error_summary(error)}.")
            failure_count += 1
    print(f"{backbone_name}: {len(CHECKS) - failure_count} of {len(CHECKS)} checks passed")
    return failure_count


def main(
    method: Annotated[str, typer.Argument(help="A method name, such as coop or my_package.module:MyMethod.")],
    options: Annotated[str, typer.Option(help="The method's options as YAML, such as '{rank: 4}'.")] = "{}",
) -> None:
    """Check that a method supports training, shielding, saving and resuming."""
    with TemporaryDirectory() as temporary_directory, patch.dict(os.environ, SAS_CACHE_DIR=temporary_directory):
        try:
            passed = check_method(method, parse_yaml(options, "--options"), Path(temporary_directory))
        except SasError as error:
            print(error, file=sys.stderr)
            passed = False
    raise typer.Exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
