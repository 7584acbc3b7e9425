# Machine code for sm_80 and sm_90, and PTX that the driver compiles for anything newer.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "The GPUs to compile for")
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "nvcc was not found, so the CUDA kernels are not built.")
  return()
endif()
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE version)
if(NOT version MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  message(WARNING "The CUDA kernels need nvcc 12 or later, so they are not built.")
  return()
endif()
enable_language(CUDA)

# CMake links the CUDA runtime statically, so the library loads on a machine without a driver.
add_library(lowering_cuda MODULE attention.cu loop.cu tokens.cu memory.cu ops.cc)
set_target_properties(lowering_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden)
target_include_directories(lowering_cuda PRIVATE .)
# By hand, as CMake knows nvcc's option for C++20 only from 3.25.2.
target_compile_options(lowering_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--threads=2>")
target_link_libraries(lowering_cuda PRIVATE registration)
install(TARGETS lowering_cuda LIBRARY DESTINATION lowering/ops)
