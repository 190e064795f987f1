cmake_minimum_required(VERSION 3.19...3.31)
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
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  message(FATAL_ERROR "On Windows attnmux needs clang++, because g++ misaligns vectors on the stack")
endif()
set(warnings -Wall -Wextra $<$<BOOL:${ATTNMUX_WERROR}>:-Werror>)

add_library(core OBJECT
  csrc/attend.cpp csrc/cache_write.cpp csrc/indexer.cpp csrc/instruction_sets.cpp csrc/linear.cpp
  csrc/merge.cpp csrc/project.cpp csrc/schedule.cpp csrc/sparse.cpp csrc/threads.cpp
  csrc/validate.cpp)
target_compile_options(core PRIVATE ${warnings})
set(objects core)

# Call this from the lowest instruction set up. Of an inline function that several builds share,
# the linker keeps the first copy, which must be one that every CPU can run.
macro(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE ATTNMUX_ISA=${isa} ATTNMUX_ISA_HEADER="${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${warnings} -fno-math-errno ${ARGN})
  list(APPEND objects kernels_${isa})
endmacro()

add_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(core PRIVATE ATTNMUX_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512bf16 ${avx512} -mavx512bf16 -mavx512vnni -mavx512vbmi)
  if(ATTNMUX_EMULATE_AVX512)
    target_compile_definitions(core PRIVATE ATTNMUX_EMULATE_AVX512)
    set(avx512 ${avx2} -O1 -Wno-psabi -I${PROJECT_SOURCE_DIR}/tests/emulation)
    set(avx512bf16 ${avx512})
  endif()
  # Clang's usual order of instructions spills a sum of the register tile, which halves the speed.
  add_kernels(avx2 ${avx2} "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -tune-cpu -Xclang znver3>")
  add_kernels(avx512 ${avx512})
  add_kernels(avx512bf16 ${avx512bf16})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  target_compile_definitions(core PRIVATE ATTNMUX_AARCH64)
  add_kernels(neon)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    add_kernels(neonbf16 -march=armv8.2-a+bf16)
  else()
    add_kernels(neonbf16 "SHELL:-Xclang -target-feature -Xclang +bf16")
  endif()
endif()

# Beside the Python module, this is built only on request, and then tests the very same objects.
file(GLOB test_sources CONFIGURE_DEPENDS tests/native/*.cpp)
if(test_sources)
  find_package(Threads REQUIRED)
  add_executable(random_cases ${test_sources})
  set_target_properties(random_cases PROPERTIES
    EXCLUDE_FROM_ALL $<NOT:$<BOOL:${ATTNMUX_RANDOM_CASES}>>)
  target_include_directories(random_cases PRIVATE csrc)
  target_compile_options(random_cases PRIVATE ${warnings} $<$<CONFIG:Release>:-O1>)
  target_link_libraries(random_cases PRIVATE ${objects} Threads::Threads)
endif()

if(NOT ATTNMUX_RANDOM_CASES)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  # tools/build_wheel.py asks for the stable ABI. Python 3.11's is enough only if nanobind's own
  # library comes from a package apart.
  if(SKBUILD_SABI_COMPONENT)
    set(stable_abi BACKEND_MODULE nanobind_backend)
  endif()
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${stable_abi} csrc/bindings/module.cpp)
  target_compile_options(_native PRIVATE ${warnings})
  target_link_libraries(_native PRIVATE ${objects} ${CMAKE_DL_LIBS})
  install(TARGETS _native LIBRARY DESTINATION attnmux)
endif()
