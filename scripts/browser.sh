#!/bin/sh
# Sees that the browser tests have a Chromium: the one on PATH, else Debian's, else Playwright's.
set -eu

if command -v chromium >/dev/null || command -v chromium-browser >/dev/null; then
    exit
fi

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    # Ubuntu's package of this name is only a stub for a snap.
    if grep -qsx ID=debian /etc/os-release; then
        apt-get update || true
        apt-get install --yes --no-install-recommends chromium fonts-dejavu-core && exit
    fi
    set -- --with-deps
fi

.venv/bin/python -m playwright install "$@" chromium
