#!/bin/sh
# Installs the server programs that the tests start, if they are missing.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }
has redis-server && exit 0

sudo=sudo
[ "$(id -u)" = 0 ] && sudo=
echo "redis-server is missing: installing it with the system's package manager."
if has apt-get; then
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server
elif has dnf; then
    $sudo dnf install -y redis
elif has apk; then
    $sudo apk add redis
elif has brew; then
    brew install redis
else
    echo "Found none of apt-get, dnf, apk and brew. Put redis-server on the PATH, and try again." >&2
    exit 1
fi
