#!/bin/sh
# Makes .venv, or brings it up to date. Set PYTHON to choose the interpreter of a new one.
set -eu

stamp=.venv/installed-from

recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

recipe() {
    pwd -P
    cat pyproject.toml "$0"
}

# An environment's scripts hold its full path, so one that has moved is of no use.
moved() {
    [ -f "$stamp" ] && [ "$(head -n 1 "$stamp")" != "$(pwd -P)" ]
}

find_python() {
    for python in "${PYTHON:-python3}" python3 python3.14 python3.13 python3.12 python3.11 python; do
        recent "$python" && echo "$python" && return
    done
    echo "nbtensor needs Python 3.11 or newer. Install it, or run: make PYTHON=/path/to/python" >&2
    return 1
}

if ! recent .venv/bin/python || moved; then
    python=$(find_python)
    "$python" -m venv --clear .venv
fi

if ! recipe | cmp -s - "$stamp"; then
    .venv/bin/python -m pip --version >/dev/null 2>&1 || .venv/bin/python -m ensurepip
    # First, or the package's own looser requirement would fetch another torch.
    .venv/bin/python -m pip install torch==2.13.0
    .venv/bin/python -m pip install --editable '.[dev]'
    recipe >"$stamp"
fi
