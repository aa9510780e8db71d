#!/bin/sh
# Compiles the mock, with every kernel of the CUDA library that is written against decoder.cuh.
# Usage: build.sh LIBRARY [compiler flags]
set -eu
library=$1
shift
cd "$(dirname "$0")/../.."
{
  echo '#include "tests/mock/library.cc"'
  grep -lE '#include "(decoder|attention_\w+)\.cuh"' kernels/cuda/*.cu | sed 's/.*/#include "&"/'
  echo '#include "tests/mock/hopper_attention.h"'
} | ${CXX:-c++} -std=c++17 -O2 -shared -fPIC -fvisibility=hidden -I. -Ikernels/include "$@" -o "$library" -x c++ -
