import copy
import json
from pathlib import Path

import pytest
from made_up_records import record


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return record(tmp_path_factory.mktemp("records") / "good.json")


@pytest.fixture
def bundle(good, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.json").write_text(json.dumps(good))
    return copy.deepcopy(good)
