#!/bin/sh
# usage: setup.sh DIR   Installs llama.cpp and Ollama in DIR and builds DIR/smol360M.gguf, each only once.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
cd "$1"

install() {
    [ -e "$1/.ready" ] && return
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "The live tests install their servers from conda-forge, which takes micromamba, mamba or conda." >&2
        echo "Put one of them on the PATH and run this again." >&2
        exit 1
    }
    rm -rf "$1"
    "$conda" create --yes --quiet --prefix "$PWD/$1" --override-channels --channel conda-forge "$2"
    touch "$1/.ready"
}
install llama 'llama.cpp=9222=cpu*'
install ollama 'ollama=0.24.0=cpu*'

[ -e smol360M.gguf ] && exit
"${PYTHON:-python3}" -m venv convert
convert/bin/python -m pip install --quiet gguf==0.19.0 huggingface_hub
if ! HF_HUB_DISABLE_TELEMETRY=1 convert/bin/hf download HuggingFaceTB/SmolLM2-360M-Instruct --local-dir weights \
    config.json tokenizer.json tokenizer_config.json model.safetensors; then
    echo "SKIPPED: the model could not be downloaded, so the live tests will not run." >&2
    exit
fi
# Renamed when whole, so that an interrupted conversion does not pass for a model.
convert/bin/python "$here/to_gguf.py" weights weights/smol360M.gguf
mv weights/smol360M.gguf .
rm -rf weights convert
