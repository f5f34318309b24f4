#!/usr/bin/env bash
# Installs the project in a clean environment outside the checkout, as docs/install.md says:
# first for running alone, and then whole. It takes the wheel, or any other source that pip does.
# It then installs each extra that $EXTRAS names, with the newest packages, and has it do its job.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export FP8_IREE_CACHE=$work/cache PIP_DISABLE_PIP_VERSION_CHECK=1

python3 -m venv --without-pip clean
install() { "$root/.venv/bin/pip" --python clean/bin/python install --quiet --no-compile "$@"; }
if [ $# -eq 0 ]; then
  mkdir source
  cp -r "$root"/{benchmarks,compiler_plugin,python,pyproject.toml,README.md} source
  "$root/.venv/bin/pip" wheel --quiet --no-deps ./source
  rm -r source
  set -- ./*.whl
fi
sample=$root/samples/mlir/matmul_fnuz.mlir
"$root/.venv/bin/fp8-iree" compile "$sample" --target cpu -o saved.vmfb

install --no-deps "$1" 'iree-base-runtime==3.14.*' ml_dtypes numpy
clean/bin/fp8-iree run saved.vmfb 64 64 1 | grep -F '[[33. 33.' >/dev/null
install cuda-bindings platformdirs safetensors tabulate tqdm
if clean/bin/fp8-iree explain "$sample" 2>refusal; then exit 1; fi
grep -q 'iree-base-compiler is not installed' refusal

install "$1"
clean/bin/fp8-iree run "$sample" --target gfx942 --device sim --check >/dev/null
echo "$1 installs and runs"

if [ -e "$1" ]; then set -- "file://$(realpath "$1")"; fi
for extra in ${EXTRAS:-}; do
  install "fp8_iree[$extra] @ $1"
  clean/bin/python "$root/test/extras.py" "$extra"
  echo "the extra '$extra' does its job"
done
