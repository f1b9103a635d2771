#!/bin/sh
# Runs pytest on another version of torch, in an environment of its own under build/.
# Usage: other_torch.sh VERSION PYTEST_ARGUMENTS...    Set TORCH_PYTHON to choose the interpreter of a new one.
set -eu

version=$1
shift
environment=build/torch-$version
stamp=$environment/installed-from

recipe() {
    pwd -P
    cat pyproject.toml "$0"
}

if ! recipe | cmp -s - "$stamp"; then
    # On Linux, torch comes with 3 GB of CUDA libraries. uv fetches and unpacks them in parallel.
    .venv/bin/uv venv --quiet --clear --python "${TORCH_PYTHON:-.venv/bin/python}" "$environment"
    .venv/bin/uv pip install --quiet --python "$environment" --requirements pyproject.toml \
        "torch==$version" expecttest pandas scikit-learn pytest pytest-timeout pytest-xdist
    recipe >"$stamp"
fi

echo "torch $version"
PYTHONPATH=$(pwd -P) exec "$environment/bin/python" -m pytest "$@"
