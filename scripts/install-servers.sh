#!/bin/sh
# Installs the servers and the browser that the tests start, if they are missing.
set -eu
PATH=$PATH:/usr/sbin

has() { command -v "$1" >/dev/null 2>&1; }
missing=
has redis-server || missing="redis-server"
for program in memcached nginx chromium; do
    has $program || missing="$missing $program"
done
has etcd || missing="$missing etcd-server"
has chromedriver || missing="$missing chromium-driver"
[ -n "$missing" ] || exit 0

sudo=sudo
[ "$(id -u)" = 0 ] && sudo=
echo "Installing what is missing with the system's package manager:" $missing
elsewhere=$(echo $missing | sed 's/-server//g; s/chromium-driver/chromedriver/')
if has apt-get; then
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
elif has dnf; then
    $sudo dnf install -y $elsewhere
elif has apk; then
    $sudo apk add $elsewhere
elif has brew; then
    brew install $elsewhere
else
    echo "Found none of apt-get, dnf, apk and brew. Put them on the PATH, and try again." >&2
    exit 1
fi
