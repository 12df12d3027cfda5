from functools import partial

from sas.audit.config import AuditConfig
from sas.audit.mitigations.registry import MITIGATIONS
from scripts import waterbirds_leaderboard
from tests.images import save_image


def save_waterbirds(directory):
    lines = ["img_id,img_filename,y,split,place,place_filename"]
    for index in range(72):
        label = index % 2
        group = index // 2 % 2
        save_image(directory / f"{index}.jpg", (120 + 10 * label, 128, 60 + 120 * group), index)
        lines.append(f"{index},{index}.jpg,{label},{index // 24},{group},")
    (directory / "metadata.csv").write_text("\n".join(lines))
    return directory


def test_leaderboard_lists_every_mitigation_and_both_shields(model_directory, tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    overrides = [f"backbone={model_directory('clip')}", f"attributes={output_directory / 'attributes.yaml'}"]
    overrides += ["train.max_steps=2", "train.views=1", "pseudo.gate=false", "pseudo.images=2"]
    overrides += [f"pseudo.object_model={model_directory('dino')}"]
    arguments = [save_waterbirds(tmp_path / "birds"), "--out", output_directory, *overrides, "--seeds", 1, 2]
    monkeypatch.setattr(waterbirds_leaderboard, "AuditConfig", partial(AuditConfig, steps=2, ssa={"T": 2}))
    waterbirds_leaderboard.main(list(map(str, arguments)))

    table = (output_directory / "leaderboard.md").read_text()
    lines_by_title = {line.split("|")[1].strip(): line for line in table.splitlines()}
    missing_titles = {mitigation.title for mitigation in MITIGATIONS.values()} - lines_by_title.keys()
    assert missing_titles == {"Background swap"}  # it needs masks
    shield_lines = [line for title, line in lines_by_title.items() if title.startswith("CLIP-Adapter + ")]
    assert [(line.count("(2)"), line.count("(1)")) for line in shield_lines] == [(2, 2), (2, 2)]
    positions = [table.index(text) for text in ("No group labels", "| RoboShot", "| JTT", "| Group DRO")]
    assert positions == sorted(positions)
