#!/bin/sh
# Serves LORAMUX_MODEL, or without one runs the demo. Any arguments are given to `loramux` instead.
set -eu
if [ -z "${LORAMUX_ADMIN_KEY:-}" ]; then
    file=$XDG_DATA_HOME/admin-key
    if [ ! -s "$file" ]; then
        (umask 077 && python -c 'import secrets; print(secrets.token_hex(24))' >"$file")
    fi
    LORAMUX_ADMIN_KEY=$(cat "$file")
    export LORAMUX_ADMIN_KEY
    [ $# -gt 0 ] || echo "The admin key is kept in $file. To read it: docker compose exec server cat $file" >&2
fi
if [ $# -gt 0 ]; then
    export LORAMUX_URL="${LORAMUX_URL:-http${LORAMUX_TLS_CERT:+s}://127.0.0.1:${LORAMUX_PORT:-8000}}"
    exec loramux "$@"
elif [ -n "${LORAMUX_MODEL:-}" ]; then
    exec loramux serve
fi
exec loramux demo
