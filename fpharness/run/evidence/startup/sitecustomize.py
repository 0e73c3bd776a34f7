"""``compare`` puts this folder on a script's ``PYTHONPATH``, so that Python imports this module as it starts.

Importing fpharness that early lets it see the files that the script reads before its own ``import fpharness``.
"""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

with suppress(ImportError):
    import_module("fpharness")

# Import any other sitecustomize module that this one has shadowed.
sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
_this = sys.modules.pop(__name__)
try:
    import_module(__name__)
except ImportError:
    sys.modules[__name__] = _this
