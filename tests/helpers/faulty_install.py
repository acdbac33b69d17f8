"""Installs `faulty_plugin` as the backend "toy", for the tests of a module."""

import shutil
import sys
from pathlib import Path

import pytest

from offramp._plugin import discovery


@pytest.fixture(scope="module", autouse=True)
def installed_toy(tmp_path_factory):
    site = tmp_path_factory.mktemp("site packagés")
    shutil.copy(Path(__file__).with_name("faulty_plugin.py"), site / "offramp_toy.py")
    info = site / "offramp_toy-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: offramp-toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[offramp.backends.v1]\ntoy = offramp_toy\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        discovery._entry_points.cache_clear()
        yield site
    discovery._entry_points.cache_clear()
    discovery.plugin.cache_clear()
    sys.modules.pop("offramp_toy", None)
