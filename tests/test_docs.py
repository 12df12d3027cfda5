"""The manual's examples run, its links resolve, and it documents every configuration key."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from sas.cli.main import main
from sas.config import RunConfig
from sas.pipeline import recipes
from sas.settings import flatten_dict, merge_dicts
from sas.sweeps.config import SweepConfig
from tests.chat_server import serve_chat_completions

REPOSITORY_ROOT = Path(__file__).parent.parent
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]
# In execution order: later examples read the runs of earlier ones. Blocks fenced as `text` are not run.
EXAMPLE_PAGE_NAMES = (
    "datasets.md",
    "runs.md",
    "configuration.md",
    "extending.md",
    "reproducing.md",
    "scaling.md",
    "auditing.md",
    "methods.md",
)


def read_page(page_name):
    return (DOCS_DIRECTORY / page_name).read_text(encoding="utf-8")


def read_code_blocks(page_name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_page(page_name), re.DOTALL | re.MULTILINE)


def read_documented_keys(page_name):
    """Return the code spans in the first column of the page's tables."""
    first_cells = re.findall(r"^\|([^|]*)\|", read_page(page_name), re.MULTILINE)
    return set(re.findall(r"`([^`]+)`", " ".join(first_cells)))


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def tiny_defaults(model_directory, httpserver, monkeypatch):
    """Replace the default models and schedule with tiny ones, so that the examples run as written."""
    defaults = {
        "backbone": str(model_directory("clip")),
        "mllm": serve_chat_completions(httpserver),
        "train.max_steps": 3,
        "probe.images": 1,
        "pseudo.gate": False,
        "pseudo.object_model": str(model_directory("dino")),
        "shield.stand_down": False,
    }
    resolve_config = recipes.resolve_config

    def resolve_tiny_config(overrides, *arguments, **keywords):
        return resolve_config(merge_dicts(merge_dicts({}, defaults), overrides), *arguments, **keywords)

    monkeypatch.setattr(recipes, "resolve_config", resolve_tiny_config)
    monkeypatch.setattr("sas.pipeline.context.resolve_config", resolve_tiny_config)
    return defaults


def test_examples_run(tiny_defaults, image_directory, tmp_path, monkeypatch):
    shutil.copytree(image_directory, tmp_path / "photos")
    shutil.copytree(REPOSITORY_ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    Path("sweep.yaml").write_text(read_code_blocks("reproducing.md", "yaml")[0])
    Path("attributes.yaml").write_text(read_code_blocks("runs.md", "yaml")[0])
    commands = [
        command
        for page_name in EXAMPLE_PAGE_NAMES
        for block in read_code_blocks(page_name, "sh")
        for command in block.splitlines()
    ]
    assert len(commands) > 12
    for command in [*commands, "sas probe photos --out runs/supplied attributes=attributes.yaml"]:
        arguments = shlex.split(command, comments=True)
        if command.startswith("sas audit"):
            arguments += ["steps=3", "ssa.T=3", "pixels.classes=0"]
            if ".npz" not in command:
                arguments.append(f"backbone={tiny_defaults['backbone']}")
        monkeypatch.setattr(sys, "argv", arguments)
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert exit_info.value.code == 0, command
    for code in [*read_code_blocks("extending.md", "python"), "\n".join(read_code_blocks("auditing.md", "python"))]:
        exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY_ROOT).as_posix())
def test_links_resolve(page):
    broken_links = []
    for relative_path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{relative_path}#{anchor}")
    assert broken_links == []


def test_configuration_page_lists_every_dotted_key():
    assert flatten_dict(RunConfig().model_dump()).keys() - read_documented_keys("configuration.md") == set()


def test_reproducing_page_lists_every_sweep_key():
    assert SweepConfig.model_fields.keys() - read_documented_keys("reproducing.md") == set()
