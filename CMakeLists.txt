cmake_minimum_required(VERSION 3.21)
project(logitd LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# The same bits everywhere: the compiler may neither fuse nor reorder arithmetic.
add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno)

find_package(Threads REQUIRED)
add_library(core STATIC
  csrc/attention.cpp csrc/attention_plan.cpp csrc/blocks.cpp csrc/distribution.cpp csrc/executor.cpp
  csrc/experts.cpp csrc/float_attention.cpp csrc/graph.cpp csrc/head.cpp csrc/indexer.cpp
  csrc/integer_attention.cpp csrc/isa.cpp csrc/low_rank.cpp csrc/mapped_table.cpp csrc/matrix.cpp
  csrc/network.cpp csrc/pages.cpp csrc/pool.cpp csrc/recurrence.cpp csrc/tree.cpp csrc/trial.cpp)
target_include_directories(core PUBLIC csrc)
target_compile_options(core PRIVATE -Wall -Wextra)
target_link_libraries(core PUBLIC Threads::Threads)

# Compiles a source for the vectors of `isa`, with the flags that follow.
function(add_build target source isa)
  add_library(${target} OBJECT ${source})
  target_compile_definitions(${target} PRIVATE LOGITD_BUILD_${isa})
  target_compile_options(${target} PRIVATE -Wall -Wextra ${ARGN})
  # GCC 12 can give a temporary the stack slot of a live array, after it has unrolled a loop.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fstack-reuse=none>)
  target_sources(core PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

function(add_kernels isa)
  add_build(floats_${isa} csrc/kernels/kernels.cpp ${isa} ${ARGN})
  target_compile_definitions(core PRIVATE LOGITD_HAS_${isa})
endfunction()

function(add_integers name isa)
  add_build(integers_${name} csrc/integer/kernels.cpp ${isa} -DLOGITD_TABLE=k${name}Integers ${ARGN})
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
include(CheckCXXCompilerFlag)
add_kernels(PORTABLE)
add_integers(Portable PORTABLE)
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  # Haswell lacks prefetchw, but runs it as a no-op.
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  add_kernels(AVX2 ${avx2})
  add_integers(Avx2 AVX2 ${avx2})
  # isa.cpp asks the processor for each of these.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  check_cxx_compiler_flag(-mavx512bf16 LOGITD_AVX512)
  check_cxx_compiler_flag(-mavxvnni LOGITD_AVX_VNNI)
  if(LOGITD_EMULATE_AVX512)
    # For the tests, through SIMDe.
    set(shim "${PROJECT_SOURCE_DIR}/tests/native/emulated_avx512.h")
    list(APPEND avx2 -Wno-psabi "-DLOGITD_EMULATED=\"${shim}\"")
    set(avx512 ${avx2})
    set_source_files_properties(csrc/isa.cpp PROPERTIES COMPILE_DEFINITIONS LOGITD_EMULATED)
  endif()
  if(LOGITD_AVX512)
    add_kernels(AVX512 ${avx512})
    add_integers(Avx512Vnni AVX512 ${avx512} -DLOGITD_DOTS)
  endif()
  if(LOGITD_AVX_VNNI)
    add_integers(AvxVnni AVX2 ${avx2} -DLOGITD_DOTS)
    target_compile_definitions(core PRIVATE LOGITD_HAS_AVX_VNNI)
  endif()
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_kernels(NEON)
  add_integers(Neon NEON)
  add_integers(NeonDot NEON -march=armv8.2-a+dotprod -DLOGITD_DOTS)
  target_compile_definitions(core PRIVATE LOGITD_HAS_NEON_DOT)
endif()

if(LOGITD_TESTS)
  # Needs no Python, so that it can be cross-compiled and run under an emulator.
  file(GLOB tests CONFIGURE_DEPENDS tests/native/*.cpp)
  add_executable(native_tests ${tests})
  target_link_libraries(native_tests PRIVATE core)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  # The host's side of the cuda backend, which finds the driver at run time.
  add_library(cuda_host STATIC
    csrc/cuda/attention.cpp csrc/cuda/device.cpp csrc/cuda/head.cpp csrc/cuda/network.cpp
    csrc/cuda/products.cpp csrc/cuda/recurrence.cpp)
  set_target_properties(cuda_host PROPERTIES UNITY_BUILD ON)
  target_compile_options(cuda_host PRIVATE -Wall -Wextra)
  target_link_libraries(cuda_host PUBLIC core ${CMAKE_DL_LIBS})
  nanobind_add_module(_native csrc/python/cuda.cpp csrc/python/model.cpp csrc/python/module.cpp)
  target_link_libraries(_native PRIVATE cuda_host)
  install(TARGETS _native LIBRARY DESTINATION logitd)
  # Its kernels are compiled on the machine that runs them.
  install(DIRECTORY csrc DESTINATION logitd FILES_MATCHING PATTERN "*.h" PATTERN "*.cu")
endif()
