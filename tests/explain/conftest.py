import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

KATEX = Path(os.environ.get("KATEX") or Path(__file__).parents[2] / "extension/node_modules/katex")
PARSE = Path(__file__).with_name("parse_with_katex.cjs")


@pytest.fixture
def katex_errors():
    """A function from formulas to what KaTeX's strict mode has against them."""
    node = shutil.which("node", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    assert node and KATEX.exists(), "needs Node, and KaTeX in extension/node_modules (npm ci) or at $KATEX"

    def errors(formulas):
        given = json.dumps(sorted(formulas))
        return json.loads(subprocess.check_output([node, PARSE, KATEX], input=given, text=True))

    return errors
