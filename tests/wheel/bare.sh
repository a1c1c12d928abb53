#!/bin/sh
# Runs a command as on a machine with no compiler, no headers and no libjpeg.
# They are hidden in a private mount namespace, so nothing changes for other processes.
set -eu
if [ "${1-}" != --inside ]; then
    as_root=$([ "$(id -u)" = 0 ] || echo --map-root-user)
    exec unshare --mount --propagation private $as_root sh "$0" --inside "$@"
fi
shift

for file in $(/sbin/ldconfig -p | awk '/lib(turbo)?jpeg\./ { print $NF }') \
    $(for compiler in cc gcc clang; do command -v $compiler || true; done); do
    mount --bind /dev/null "$(realpath "$file")"
done
mount -t tmpfs empty /usr/include
exec "$@"
