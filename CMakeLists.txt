cmake_minimum_required(VERSION 3.20)

# This comes before `project`, which would otherwise fail first on a machine with no compiler.
if(CMAKE_HOST_WIN32)
  message(FATAL_ERROR "nce-lm does not run on Windows itself. Install it inside WSL 2, "
    "the Windows Subsystem for Linux: run `wsl --install` to get that.")
endif()

project(nce_lm LANGUAGES CXX)

set(NCE_LM_SETS "" CACHE STRING "The instruction sets to build. Default: all of this architecture")
set(NCE_LM_SANITIZE "" CACHE STRING "Such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The core is built once for each instruction set, and nce_lm/core/__init__.py loads the best. Each
# list has the floats in a vector, the number of vector registers, and then the compiler's flags.
set(plain 4 16)
set(neon 4 32 -march=armv8.2-a+dotprod)
set(avx2 8 16 -mavx2 -mfma -mbmi -mbmi2 -mprfchw)
set(avx512 16 32 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mbmi -mbmi2 -mprfchw)

if(NOT NCE_LM_SETS)
  set(NCE_LM_SETS plain)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND NCE_LM_SETS avx2 avx512)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    list(APPEND NCE_LM_SETS neon)
  endif()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS nce_lm/core/*.cpp)
# Each folder is compiled as one translation unit, which halves the time that the compiler and
# clang-tidy take. So the files of a folder may not reuse a name, even in an anonymous namespace.
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder_name)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder_name})
endforeach()
# The bindings have no hot loops, and compile much faster at -O1.
set_source_files_properties(nce_lm/core/bindings.cpp PROPERTIES
  COMPILE_OPTIONS -O1 SKIP_UNITY_BUILD_INCLUSION ON)

foreach(name IN LISTS NCE_LM_SETS)
  set(flags ${${name}})
  list(POP_FRONT flags lanes registers)
  nanobind_add_module(_${name} NB_STATIC NOMINSIZE ${sources})
  set_target_properties(_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_include_directories(_${name} PRIVATE nce_lm/core)
  target_link_libraries(_${name} PRIVATE Threads::Threads)
  target_compile_definitions(_${name} PRIVATE
    NCE_ISA=${name} NCE_MODULE_NAME=_${name} NCE_LANES=${lanes} NCE_REGISTERS=${registers})
  target_compile_options(_${name} PRIVATE ${flags} -Wall -ffp-contract=fast -fno-math-errno
    # Without this, GCC would call memcpy to copy rows of a few floats.
    $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)
  if(NCE_LM_SANITIZE)
    target_compile_options(_${name} PRIVATE -fsanitize=${NCE_LM_SANITIZE} -fno-sanitize-recover=all
      -O1 -g1 -D_GLIBCXX_ASSERTIONS)
    target_link_options(_${name} PRIVATE -fsanitize=${NCE_LM_SANITIZE})
  endif()
  # Only the plain build is listed in compile_commands.json, so clang-tidy reads each file once.
  if(NOT name STREQUAL "plain")
    set_target_properties(_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  endif()
  install(TARGETS _${name} LIBRARY DESTINATION nce_lm/core)
endforeach()
install(DIRECTORY configs/ DESTINATION nce_lm/config/presets)
