// Which kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace tandem {

// The slowest first.
std::vector<std::string> instruction_sets();
const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace tandem
