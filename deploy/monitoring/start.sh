#!/bin/sh
# Starts Prometheus, whose configuration cannot read the server's port and key from the environment.
set -eu
echo "[{\"targets\": [\"$TARGET\"]}]" >/tmp/loramux-targets.json
if [ -n "$KEY" ]; then
    (umask 077 && printf %s "$KEY" >/tmp/loramux-key)
else
    ln -sf /data/admin-key /tmp/loramux-key # the server may not have made it yet; each scrape reads it again
fi
exec prometheus --config.file="$(dirname "$0")/prometheus.yaml" "$@"
