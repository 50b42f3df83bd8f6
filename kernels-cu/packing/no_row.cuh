#pragma once

#include <cstdint>

namespace moeloom {

// Marks a slot with no row or expert, and a padding row with no slot.
constexpr uint32_t kNoRow = 0xffffffffu;

}  // namespace moeloom
