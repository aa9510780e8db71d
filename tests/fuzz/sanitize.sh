#!/usr/bin/env bash
# Runs the fuzz tests under AddressSanitizer, which also sees the stack, and the slack that alignment leaves by a block.
#
#   tests/fuzz/sanitize.sh [test name]
set -euo pipefail
cd "$(dirname "$0")/../.."

# The stable compiler ships the sanitizer's runtime, but keeps the flag behind this switch.
export RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=address -Cdebuginfo=line-tables-only" NIBBLE_BACKENDS=cpu
# Naming the target keeps the flags from build scripts and macros.
exec cargo test --release --locked --test fuzz --target "$(rustc --print host-tuple)" --target-dir target/asan -- "$@"
