import re
import shutil
from pathlib import Path

from sas.data.shortcut_injection import inject_shortcut
from sas.data.shortcuts import build_shortcut
from scripts import shield_results
from tests.chat_server import serve_chat_completions
from tests.images import save_class_directories

PAGE_PATH = Path(__file__).parents[2] / "docs/results/shield.md"


def remove_tables(page_text):
    return re.sub(r"(?m)^\|.*\n", "", page_text)


def test_script_fills_every_table_and_keeps_prose(settings, dataset, image_directory, httpserver, tmp_path):
    csv_path = inject_shortcut(dataset, tmp_path / "tag", build_shortcut("tag"), 0.8, 1, None)[0]
    page_path = Path(shutil.copy(PAGE_PATH, tmp_path))
    del settings["attributes"], settings["shield.weight"]
    settings |= {f"mllm.{key}": value for key, value in serve_chat_completions(httpserver).items()}
    settings |= {"probe.images": 1, "probe.threshold": -1, "probe.minimum_weight": "null", "train.max_steps": 2}
    arguments = ["--waterbirds", csv_path, "--planted", csv_path, "--plain", image_directory, "--seeds", 7]
    arguments += ["--corpus", save_class_directories(tmp_path / "corpus", 6, 9)]
    arguments += ["--page", page_path, "--out", tmp_path / "out"]
    shield_results.main([*map(str, arguments), "--settings", *(f"{key}={value}" for key, value in settings.items())])

    page_text = page_path.read_text()
    assert remove_tables(page_text) == remove_tables(PAGE_PATH.read_text())
    assert set(re.findall(r"<!-- (\w+) -->\n\|", page_text)) == set(shield_results.TABLE_BUILDERS)
    assert re.search(r"\| Seed +\| apple +\| leaf +\| plum +\|", page_text)
    assert re.search(r"\| tag +\|", page_text)
