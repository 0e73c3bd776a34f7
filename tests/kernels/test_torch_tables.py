import subprocess
import sys
from pathlib import Path


def test_a_sample_of_torchs_operators_and_modules_agrees_with_fp32():
    """The tests run in a subprocess, because importing torch's tables freezes torch's back end flags."""
    tables = Path(__file__).with_name("torch_tables.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", tables], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
