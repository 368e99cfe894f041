#!/bin/sh
# install.sh PREFIX REQUIREMENT [UV FLAGS]: a virtual environment with loramux and the image's two commands.
set -eu
prefix=$1
shift
build=$(mktemp -d)
cd "$(dirname "$0")/.."
cp -a pyproject.toml README.md src app lora base_model kernels docker "$build" # the build writes beside the source
cd "$build"
python3 -m venv "$prefix"
"$prefix/bin/pip" install uv
"$prefix/bin/uv" pip install --python "$prefix/bin/python" --compile-bytecode --link-mode copy "$@"
install docker/entry.sh "$prefix/bin/loramux-entry"
install docker/probe.sh "$prefix/bin/loramux-probe"
rm -rf "$build"
