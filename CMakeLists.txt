cmake_minimum_required(VERSION 3.24)
project(Warploom VERSION 0.1.0 DESCRIPTION "Transformer kernels for NVIDIA GPUs" LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Warploom runs on Linux only.")
endif()

option(WARPLOOM_PYTHON "Build the Python package" OFF)
option(WARPLOOM_TESTS "Build the tests and the examples" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS src/*.cuh)
add_custom_command(
  OUTPUT embedded_sources.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src -DOUTPUT=embedded_sources.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_sources.cmake
  DEPENDS ${kernel_files} cmake/embed_sources.cmake
  VERBATIM)

# The tests link these objects directly, to reach what the shared library hides.
file(GLOB_RECURSE library_files CONFIGURE_DEPENDS src/core/*.cpp src/expr/*.cpp src/runtime/*.cpp src/plan/*.cpp src/ops/*.cpp src/graph/*.cpp
     src/named/*.cpp src/dist/*.cpp src/saving/*.cpp src/c_api/*.cpp)
add_library(warploom_objects OBJECT ${library_files})
target_include_directories(warploom_objects PUBLIC include src)
target_compile_definitions(warploom_objects PRIVATE WARPLOOM_VERSION="${PROJECT_VERSION}")
target_link_libraries(warploom_objects PUBLIC warploom_fmt OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS}
                      PRIVATE warploom_xxhash warploom_nvtx warploom_json)
add_library(warploom_kernels OBJECT embedded_sources.cpp)
target_include_directories(warploom_kernels PRIVATE src)

add_library(warploom SHARED)
add_library(Warploom::warploom ALIAS warploom)
target_link_libraries(warploom PRIVATE warploom_objects warploom_kernels)
target_include_directories(warploom PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(warploom PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
target_compile_features(warploom PUBLIC cxx_std_20)

file(GLOB command_files CONFIGURE_DEPENDS src/cli/*.cpp)
list(FILTER command_files EXCLUDE REGEX "/main.cpp$")
add_library(warploom_commands STATIC ${command_files})
target_include_directories(warploom_commands PUBLIC src)
target_link_libraries(warploom_commands PUBLIC warploom PRIVATE warploom_fmt warploom_json warploom_cli11)

if(WARPLOOM_PYTHON)
  add_subdirectory(python)
endif()
if(WARPLOOM_TESTS)
  enable_language(C)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()

# A wheel holds the Python package alone, which has its own command.
if(NOT SKBUILD)
  add_executable(warploom_cli src/cli/main.cpp)
  target_link_libraries(warploom_cli PRIVATE warploom_commands)
  file(RELATIVE_PATH library_from_program ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(warploom_cli PROPERTIES OUTPUT_NAME warploom INSTALL_RPATH "$ORIGIN/${library_from_program}")

  include(CMakePackageConfigHelpers)
  set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/Warploom)
  write_basic_package_version_file(WarploomConfigVersion.cmake COMPATIBILITY SameMinorVersion)
  install(TARGETS warploom warploom_cli EXPORT WarploomTargets)
  install(DIRECTORY include/warploom TYPE INCLUDE)
  file(RELATIVE_PATH prefix_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
  configure_file(cmake/warploom.pc.in warploom.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/warploom.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
  install(EXPORT WarploomTargets NAMESPACE Warploom:: DESTINATION ${package_directory})
  install(FILES cmake/WarploomConfig.cmake ${PROJECT_BINARY_DIR}/WarploomConfigVersion.cmake DESTINATION ${package_directory})
endif()
