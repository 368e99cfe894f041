#!/bin/sh
# Starts Grafana with a password of its own in place of `admin`. It lasts as long as Grafana's database.
set -eu
file=$GF_PATHS_DATA/password
[ -s "$file" ] || (umask 077 && od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >"$file")
GF_SECURITY_ADMIN_PASSWORD=$(cat "$file") exec "$@"
