cmake_minimum_required(VERSION 3.18...3.31)
project(attnmux LANGUAGES CXX)

option(ATTNMUX_WERROR "Treat compiler warnings as errors" OFF)
option(ATTNMUX_EMULATE_AVX512 "Build the AVX-512 kernels from AVX2 instructions, for tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
# On macOS a second OpenMP runtime beside torch's aborts the process.
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()

set(warnings -Wall -Wextra -Wno-unknown-pragmas $<$<BOOL:${ATTNMUX_WERROR}>:-Werror>)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/attend.cpp csrc/bindings/module.cpp csrc/cache_write.cpp csrc/indexer.cpp
  csrc/instruction_sets.cpp csrc/linear.cpp csrc/project.cpp csrc/schedule.cpp csrc/sparse.cpp
  csrc/threads.cpp csrc/validate.cpp)
target_compile_options(_native PRIVATE ${warnings})
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "No OpenMP: attnmux's CPU kernels will use one thread")
endif()

# Call this from the lowest instruction set up. Of an inline function that several builds share,
# the linker keeps the first copy, which must be one that every CPU can run.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE ATTNMUX_ISA=${isa} ATTNMUX_ISA_HEADER="${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${warnings} -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(_native PRIVATE ATTNMUX_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512bf16 ${avx512} -mavx512bf16)
  if(ATTNMUX_EMULATE_AVX512)
    target_compile_definitions(_native PRIVATE ATTNMUX_EMULATE_AVX512)
    set(avx512 ${avx2} -O1 -Wno-psabi -I${PROJECT_SOURCE_DIR}/tests/emulation)
    set(avx512bf16 ${avx512})
  endif()
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512bf16 ${avx512bf16})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_compile_definitions(_native PRIVATE ATTNMUX_AARCH64)
  add_kernels(neon)
endif()

install(TARGETS _native LIBRARY DESTINATION attnmux)
