// The launches around the GEMMs; nibble_kernels.h says what each computes.
#pragma once

#include "launch.cuh"
#include "nibble_kernels.h"

namespace nibble {

cudaError_t launch_stage(const NibbleStage& stage, const Target& target);
cudaError_t launch_route(const NibbleRoute& route, const Target& target);
cudaError_t launch_combine(const NibbleCombine& combine, const Target& target);

}  // namespace nibble
