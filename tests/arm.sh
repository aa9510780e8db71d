#!/bin/sh
# Builds the plugin for 64-bit Arm, and runs the CPU's tests on QEMU, whose processor has every NEON variant.
# Needs Rust's standard library for the target, and Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
set -eu
cd "$(dirname "$0")/.."
export NIBBLE_BACKENDS=cpu
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu"
cargo test --release --locked --target aarch64-unknown-linux-gnu --target-dir target/arm --lib cpu::
