cmake_minimum_required(VERSION 3.26...3.31)
project(attnmux LANGUAGES CXX)

option(ATTNMUX_WERROR "Treat compiler warnings as errors" OFF)
option(ATTNMUX_EMULATE_AVX512 "Build the AVX-512 kernels from AVX2 instructions, for tests" OFF)
option(ATTNMUX_RANDOM_CASES "Build the program in tests/native in place of the Python module" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "attnmux's CPU kernels need g++ or clang++, whose vector types they use")
endif()

set(warnings -Wall -Wextra $<$<BOOL:${ATTNMUX_WERROR}>:-Werror>)

if(ATTNMUX_RANDOM_CASES)
  set(product random_cases)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/native/*.cpp)
  add_executable(random_cases ${test_sources})
  target_include_directories(random_cases PRIVATE csrc)
  find_package(Threads REQUIRED)
  target_link_libraries(random_cases PRIVATE Threads::Threads)
else()
  set(product _native)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
    ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  # tools/build_wheel.py asks for the stable ABI. Python 3.11's is enough only if nanobind's own
  # library comes from a package apart.
  if(SKBUILD_SABI_COMPONENT)
    set(stable_abi BACKEND_MODULE nanobind_backend)
  endif()
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${stable_abi} csrc/bindings/module.cpp)
  target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS _native LIBRARY DESTINATION attnmux)
endif()
target_sources(${product} PRIVATE
  csrc/attend.cpp csrc/cache_write.cpp csrc/indexer.cpp csrc/instruction_sets.cpp csrc/linear.cpp
  csrc/merge.cpp csrc/project.cpp csrc/schedule.cpp csrc/sparse.cpp csrc/threads.cpp
  csrc/validate.cpp)
target_compile_options(${product} PRIVATE ${warnings})

# Call this from the lowest instruction set up. Of an inline function that several builds share,
# the linker keeps the first copy, which must be one that every CPU can run.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE ATTNMUX_ISA=${isa} ATTNMUX_ISA_HEADER="${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${warnings} -fno-math-errno ${ARGN})
  target_link_libraries(${product} PRIVATE kernels_${isa})
endfunction()

add_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(${product} PRIVATE ATTNMUX_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512bf16 ${avx512} -mavx512bf16 -mavx512vnni -mavx512vbmi)
  if(ATTNMUX_EMULATE_AVX512)
    target_compile_definitions(${product} PRIVATE ATTNMUX_EMULATE_AVX512)
    set(avx512 ${avx2} -O1 -Wno-psabi -I${PROJECT_SOURCE_DIR}/tests/emulation)
    set(avx512bf16 ${avx512})
  endif()
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512bf16 ${avx512bf16})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  target_compile_definitions(${product} PRIVATE ATTNMUX_AARCH64)
  add_kernels(neon)
  add_kernels(neonbf16 -march=armv8.2-a+bf16)
endif()
