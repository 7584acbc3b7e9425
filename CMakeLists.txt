cmake_minimum_required(VERSION 3.20)
project(lowering LANGUAGES NONE)

# Without a compiler the package still installs, and exports run on their embedded bodies.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found, so the CPU kernels are not built.")
  return()
endif()
enable_language(CXX)
if(MSVC OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|aarch64|arm64)$"
   OR (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
   OR NOT "cxx_std_20" IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  message(WARNING "The CPU kernels need GCC 11 or Clang on x86-64 or Arm64, so they are not built.")
  return()
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-ffp-contract=fast;-fno-math-errno>")

set(sources ops/kernels)
add_library(registration OBJECT ${sources}/library.cc ${sources}/call.cc ${sources}/operands.cc)
add_library(cpu_ops OBJECT
  ${sources}/cpu/ops.cc ${sources}/cpu/product_ops.cc ${sources}/cpu/sequences.cc
  ${sources}/cpu/instruction_sets.cc ${sources}/cpu/workers.cc)
add_library(lowering_cpu MODULE)
target_link_libraries(lowering_cpu PRIVATE registration cpu_ops)

function(add_instruction_set name)
  add_library(${name} OBJECT ${sources}/cpu/kernels.cc)
  target_compile_definitions(${name} PRIVATE LOWERING_KERNELS=${name}_kernels)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(lowering_cpu PRIVATE ${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12's own AVX-512 header sets off these two warnings.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -DLOWERING_AVX512
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_instruction_set(avx2 ${avx2} -DLOWERING_AVX2)
  add_instruction_set(avx_vnni ${avx2} -mavxvnni -DLOWERING_AVX2 -DLOWERING_VNNI)
  add_instruction_set(avx512_bw ${avx512})
  add_instruction_set(avx512 ${avx512} -mavx512vnni -DLOWERING_VNNI)
else()
  add_instruction_set(neon)
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod -DLOWERING_NEON_DOT)
  add_instruction_set(neon_i8mm -march=armv8.2-a+dotprod+i8mm -DLOWERING_NEON_DOT -DLOWERING_NEON_I8MM)
endif()

install(TARGETS lowering_cpu LIBRARY DESTINATION lowering/ops)

option(LOWERING_CUDA "Build the CUDA kernels too, if nvcc is found" ON)
if(LOWERING_CUDA)
  add_subdirectory(${sources}/cuda)
endif()
