#!/bin/sh
# The image's health check: succeeds once the server takes requests.
exec python -c 'import http.client, os, ssl, sys
address = "127.0.0.1", int(os.environ.get("LORAMUX_PORT") or 8000)
if os.environ.get("LORAMUX_TLS_CERT"):  # which does not name this address
    connection = http.client.HTTPSConnection(*address, timeout=10, context=ssl._create_unverified_context())
else:
    connection = http.client.HTTPConnection(*address, timeout=10)
connection.request("GET", "/ready")
sys.exit(connection.getresponse().status != 200)'
