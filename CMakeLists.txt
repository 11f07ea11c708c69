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
  csrc/attention.cpp csrc/blocks.cpp csrc/distribution.cpp csrc/experts.cpp csrc/graph.cpp
  csrc/head.cpp csrc/isa.cpp csrc/low_rank.cpp csrc/matrix.cpp csrc/network.cpp csrc/pages.cpp
  csrc/pool.cpp csrc/recurrence.cpp csrc/tree.cpp csrc/trial.cpp)
target_include_directories(core PUBLIC csrc)
target_compile_options(core PRIVATE -Wall -Wextra)
target_link_libraries(core PUBLIC Threads::Threads)

function(add_kernels isa)
  string(TOUPPER ${isa} upper)
  add_library(kernels_${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE LOGITD_BUILD_${upper})
  target_compile_options(kernels_${isa} PRIVATE -Wall -Wextra ${ARGN})
  # GCC 12 can give a temporary the stack slot of a live array, after it has unrolled a loop.
  target_compile_options(kernels_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fstack-reuse=none>)
  target_compile_definitions(core PRIVATE LOGITD_HAS_${upper})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
add_kernels(portable)
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  # Haswell lacks prefetchw, but runs it as a no-op.
  add_kernels(avx2 -mavx2 -mfma -mf16c -mprfchw)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 LOGITD_AVX512)
  if(LOGITD_EMULATE_AVX512)
    # For the tests, through SIMDe.
    add_kernels(avx512 -mavx2 -mfma -mf16c -Wno-psabi)
    set(shim "${PROJECT_SOURCE_DIR}/tests/native/emulated_avx512.h")
    target_compile_definitions(kernels_avx512 PRIVATE LOGITD_EMULATED="${shim}")
    set_source_files_properties(csrc/isa.cpp PROPERTIES COMPILE_DEFINITIONS LOGITD_EMULATED)
  elseif(LOGITD_AVX512)
    # isa.cpp asks the processor for each of these.
    add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprfchw)
  endif()
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_kernels(neon)
endif()

if(LOGITD_TESTS)
  # Needs no Python, so that it can be cross-compiled and run under an emulator.
  file(GLOB tests CONFIGURE_DEPENDS tests/native/*.cpp)
  add_executable(native_tests ${tests})
  target_link_libraries(native_tests PRIVATE core)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native csrc/python/model.cpp csrc/python/module.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION logitd)
endif()
