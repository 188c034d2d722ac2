# Each dependency comes from the system if it is there, and otherwise from a pinned release.
# All are used as headers only, so the built library needs none of them.
include(FetchContent)

function(warploom_header_library name header repository tag subdirectory)
  find_path(WARPLOOM_${name}_INCLUDE "${header}" HINTS ${ARGN})
  set(directory "${WARPLOOM_${name}_INCLUDE}")
  if(NOT directory)
    message(STATUS "${header} is not installed; fetching ${repository} ${tag}")
    # SOURCE_SUBDIR names no folder, which keeps the dependency's own build out of ours.
    FetchContent_Declare(${name} GIT_REPOSITORY "https://github.com/${repository}.git" GIT_TAG ${tag} GIT_SHALLOW ON
                         SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${name})
    set(directory "${${name}_SOURCE_DIR}/${subdirectory}")
  endif()
  add_library(warploom_${name} INTERFACE)
  target_include_directories(warploom_${name} SYSTEM INTERFACE "${directory}")
endfunction()

# NVTX and DLPack also come in wheels.
set(site_packages ${CMAKE_PREFIX_PATH})
if(WARPLOOM_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';', end='')"
                  OUTPUT_VARIABLE site_packages COMMAND_ERROR_IS_FATAL ANY)
  list(FILTER site_packages INCLUDE REGEX .)
  list(TRANSFORM site_packages APPEND /tvm_ffi/include OUTPUT_VARIABLE dlpack_hints)
  warploom_header_library(dlpack dlpack/dlpack.h dmlc/dlpack v1.3 include ${dlpack_hints})
  find_package(nanobind CONFIG REQUIRED HINTS ${site_packages})
endif()
list(TRANSFORM site_packages APPEND /nvidia/cu13/include OUTPUT_VARIABLE nvtx_hints)
warploom_header_library(nvtx nvtx3/nvToolsExt.h NVIDIA/NVTX v3.1.0 c/include
                        ${nvtx_hints} $ENV{CUDA_HOME}/include /usr/local/cuda/include)

warploom_header_library(fmt fmt/format.h fmtlib/fmt 9.1.0 include)
target_compile_definitions(warploom_fmt INTERFACE FMT_HEADER_ONLY)
warploom_header_library(xxhash xxhash.h Cyan4973/xxHash v0.8.1 .)
warploom_header_library(json nlohmann/json.hpp nlohmann/json v3.11.2 single_include)
warploom_header_library(cli11 CLI/CLI.hpp CLIUtils/CLI11 v2.1.2 include)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

if(WARPLOOM_TESTS)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG release-1.12.1
                       GIT_SHALLOW ON FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(GTest)
endif()
