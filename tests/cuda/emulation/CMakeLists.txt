# The CUDA library for a processor: the same sources, on this folder's device.h. It needs no nvcc.
cmake_minimum_required(VERSION 3.20)
project(emulation LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

set(sources ${CMAKE_CURRENT_SOURCE_DIR}/../../../ops/kernels)
set(kernels ${sources}/cuda/attention.cu ${sources}/cuda/loop.cu ${sources}/cuda/tokens.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(lowering_emulated MODULE device.cc ${kernels}
  ${sources}/cuda/ops.cc ${sources}/library.cc ${sources}/call.cc ${sources}/operands.cc)
target_include_directories(lowering_emulated PRIVATE . ${sources}/cuda)
target_compile_definitions(lowering_emulated PRIVATE LOWERING_PROVIDER="CPUExecutionProvider")
target_compile_options(lowering_emulated PRIVATE
  -O2 -fno-strict-aliasing -Wall -Wextra -Wno-unknown-pragmas)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(lowering_emulated PRIVATE -march=native)  # for float16's conversions
endif()

if(SANITIZE)
  # The sanitizer cannot follow the threads' stacks, so it watches only tensors and shared memory.
  target_compile_options(lowering_emulated PRIVATE
    -fsanitize=address,undefined -fno-sanitize-recover=all --param=asan-stack=0)
  set_source_files_properties(device.cc PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
  target_link_options(lowering_emulated PRIVATE -fsanitize=address,undefined)
endif()
