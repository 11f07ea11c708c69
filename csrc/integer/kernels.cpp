// Compiled once for each set of dot products; see CMakeLists.txt.
#include "attend.h"
#include "multiply.h"

namespace logitd {

extern const IntegerKernels LOGITD_TABLE = {
    pack_row, widen_row, panels_abreast, round_row, multiply,
    round_key_and_value, round_queries, begin_softmax, attend, merge_softmax, finish_softmax};

}  // namespace logitd
