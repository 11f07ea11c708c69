// The kernels of the cuda backend, which NVRTC compiles when a model loads.
//
// The arithmetic is that of csrc/kernels and csrc/integer. These files only share it among threads.
#define LOGITD_BUILD_CUDA
#ifdef LOGITD_STAND_IN
#include LOGITD_STAND_IN
#else
#include "hardware.h"
#endif

#include "attend_floats.h"
#include "attend_integers.h"
#include "columns.h"
#include "experts.h"
#include "multiply_floats.h"
#include "multiply_integers.h"
#include "operands.h"
#include "readouts.h"
#include "recur.h"

LOGITD_KERNEL(PadRows)
LOGITD_KERNEL(RoundRows)
LOGITD_KERNEL(Embed)
LOGITD_KERNEL(MultiplyFewFloats)
LOGITD_KERNEL(MultiplyFloats)
LOGITD_KERNEL(MultiplyFewIntegers)
LOGITD_KERNEL(MultiplyInt8)
LOGITD_KERNEL(MultiplyInt16)
LOGITD_KERNEL(Normalise)
LOGITD_KERNEL(CopyRows)
LOGITD_KERNEL(Activate)
LOGITD_KERNEL(Scale)
LOGITD_KERNEL(RopeTable)
LOGITD_KERNEL(StoreHeads)
LOGITD_KERNEL(ScoreKeys)
LOGITD_KERNEL(WeighScores)
LOGITD_KERNEL(MixValues)
LOGITD_KERNEL(AttendIntegers)
LOGITD_KERNEL(MergeStretches)
LOGITD_KERNEL(Route)
LOGITD_KERNEL(GroupChoices)
LOGITD_KERNEL(AddExperts)
LOGITD_KERNEL(Convolve)
LOGITD_KERNEL(FindGates)
LOGITD_KERNEL(Recur)
LOGITD_KERNEL(FinishLogits)
LOGITD_KERNEL(WriteLogprobs)
LOGITD_KERNEL(SelectTop)
LOGITD_KERNEL(Diverge)
LOGITD_KERNEL(Measure)
