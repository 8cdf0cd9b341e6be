"""An editable install finds any folder, but a wheel holds only those that setup.cfg lists."""

import configparser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_setup_cfg_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {
        "flaxmodels." + ".".join(file.parent.relative_to(ROOT).parts)
        for folder in ("flaxmodels", "configs", "convert", "train")
        for file in (ROOT / folder).rglob("*.py")
    }
    names = {name.replace("flaxmodels.flaxmodels", "flaxmodels") for name in found}
    assert names == set(setup["options"]["packages"].split())
