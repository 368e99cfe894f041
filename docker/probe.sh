#!/bin/sh
# The image's health check: succeeds once the server takes requests.
exec python -c 'import http.client, os, sys
connection = http.client.HTTPConnection("127.0.0.1", int(os.environ.get("LORAMUX_PORT") or 8000), timeout=10)
connection.request("GET", "/ready")
sys.exit(connection.getresponse().status != 200)'
