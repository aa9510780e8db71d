#!/bin/sh
# Regenerates sys.rs. Needs `cargo install bindgen-cli@0.72.1`, libclang, and the headers of an ONNX Runtime release.
# Usage: src/ort/generate.sh path/to/onnxruntime_c_api.h [clang arguments]
set -eu
header=$1
shift
here=$(dirname "$0")
bindgen "$header" --output "$here/sys.rs" \
  --allowlist-type 'OrtApiBase|OrtEpFactory|OrtKernelImpl|OrtCustomOp' --allowlist-var ORT_API_VERSION \
  --no-doc-comments --no-layout-tests --no-prepend-enum-name --no-derive-debug --no-derive-copy --with-derive-default \
  --use-core --ctypes-prefix ffi --raw-line 'use core::ffi;' --rust-target 1.85 --rust-edition 2024 -- "$@"
sed -i 's/::core::option:://g' "$here/sys.rs"
rustfmt --edition 2024 "$here/sys.rs"
