# The kernels, linked into host.cc. .ci/kernels builds this in several ways.
cmake_minimum_required(VERSION 3.20)
project(kernel_host LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
set(LOWERING_CUDA OFF)
add_subdirectory(${root} kernels EXCLUDE_FROM_ALL)
get_target_property(instruction_sets lowering_cpu LINK_LIBRARIES)
# A processor with VNNI, real or emulated, never takes avx512_bw, so it need not be compiled.
list(REMOVE_ITEM instruction_sets avx512_bw)
target_compile_definitions(cpu_ops PRIVATE avx512_bw_kernels=avx2_kernels)
add_executable(host host.cc)
target_include_directories(host PRIVATE ${root}/ops/kernels)
target_link_libraries(host PRIVATE ${instruction_sets} pthread)

if(EMULATE_AVX512)
  set_target_properties(avx512 PROPERTIES COMPILE_OPTIONS
    "-mavx2;-mfma;-mf16c;-Wno-psabi;-DLOWERING_AVX512;-DLOWERING_VNNI")
  target_include_directories(avx512 BEFORE PRIVATE emulated_avx512)
  target_compile_options(cpu_ops PRIVATE "-D__builtin_cpu_supports(name)=true")
endif()
