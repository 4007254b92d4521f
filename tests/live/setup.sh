#!/bin/sh
# usage: setup.sh DIR   Installs llama.cpp and Ollama in DIR and builds DIR/smol360M.gguf, each only once.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
cd "$1"

"$here/../../tools/conda.sh" "$PWD/llama" 'llama.cpp=9222=cpu*'
"$here/../../tools/conda.sh" "$PWD/ollama" 'ollama=0.24.0=cpu*'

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
