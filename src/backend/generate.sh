#!/bin/sh
# Regenerates the Rust side of kernels/include: its types in abi.rs, and its functions in ../gpu/functions.rs.
# Needs `cargo install bindgen-cli@0.72.1` and libclang.
set -eu
cd "$(dirname "$0")/../.."
export LC_ALL=C
checksum=$(cat kernels/include/*.h | sha256sum | cut -c1-16)

bind() {
  bindgen "$@" --no-doc-comments --no-prepend-enum-name --default-macro-constant-type signed \
    --use-core --ctypes-prefix ffi --rust-target 1.85 --rust-edition 2024 --formatter none --disable-header-comment \
    -- $(for header in kernels/include/*.h; do echo "-include $header"; done)
}

# The prefixes go, and an address gets a type that cannot be dereferenced, since it may be a device's.
tidy() {
  rustfmt --edition 2024 --config max_width=2000,use_small_heuristics=Max |
    sed -E 's/\b(Nibble|NIBBLE_)//g; s/\bnibble_(\w+)([:,) ])/\1\2/g; s/::core::ffi::/ffi::/g' |
    sed 's/AsRef<::std::ffi::OsStr>/::libloading::AsFilename/' |
    sed -E 's/\*(const|mut) ffi::c_void/Pointer/g; s/(stream: (\*mut )?)Pointer/\1Stream/g' |
    sed -E '/^ +pub \w+: \*/s/\*(const|mut) \w+/Pointer/; /^pub type _bindgen_ty/d; s/_bindgen_ty_[0-9]+/i32/' |
    rustfmt --edition 2024
}

{
  echo "//! The types of \`kernels/include\`, which documents them. Made by \`generate.sh\` from headers $checksum."
  echo '#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]'
  echo 'use core::ffi; use super::{Pointer, Stream};'
  bind kernels/include/nibble_kernels.h --generate types,vars --allowlist-item '(Nibble|NIBBLE_).*' --with-derive-default
} | tidy >src/backend/abi.rs

table() {
  bind kernels/include/nibble_kernels.h --generate functions --allowlist-function "$2" --no-recursive-allowlist \
    --dynamic-loading "$1" --dynamic-link-require-all --wrap-unsafe-ops
}

{
  echo "//! The functions of a kernel library. Made by \`src/backend/generate.sh\`."
  echo '#![allow(dead_code, clippy::undocumented_unsafe_blocks)]'
  echo 'use core::ffi; use crate::backend::abi::*; use crate::backend::{Pointer, Stream};'
  table Functions "$(sed -En 's/^NIBBLE_EXPORT .* (nibble_\w+)\(.*/\1/p' kernels/include/nibble_kernels.h | paste -sd'|')"
  table StreamFunctions 'nibble_(record_.*|replay|stream_follow|stream_sleep|allocate_pinned|pin|unpin|free_bytes|upload)'
} | tidy >src/gpu/functions.rs
