#!/bin/sh
# Stands in for nvcc in the build script's tests. It logs its output's name, and joins its inputs and the
# architectures into that output.
set -eu
inputs= depfile= codes=
while [ $# -gt 0 ]; do
  case $1 in
    -o) output=$2 && shift ;;
    -MF) depfile=$2 && shift ;;
    --generate-code=*) codes="$codes ${1##*=}" ;;
    *.cu | *.o) inputs="$inputs $1" ;;
  esac
  shift
done
echo "$output" >>calls.log
if grep -H '#error' $inputs >&2; then exit 1; fi
cat $inputs >"$output"
echo "// for$codes" >>"$output"
if [ -n "$depfile" ]; then
  echo "$output : $inputs $(sed -n 's|^#include "\(.*\)"|kernels/cuda/\1|p' $inputs)" >"$depfile"
fi
