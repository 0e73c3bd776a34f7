"""Runs the code in an export's README, as a user would."""

import re
from pathlib import Path


def readme_translate(folder, monkeypatch):
    [code] = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(encoding="utf-8"), re.DOTALL)
    monkeypatch.chdir(folder)
    exec(code, names := {})
    assert "fpharness" not in code
    return names["translate"]
