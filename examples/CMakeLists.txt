# This folder also builds on its own, against an installed Warploom.
cmake_minimum_required(VERSION 3.24)
project(WarploomExamples LANGUAGES CXX)
if(PROJECT_IS_TOP_LEVEL)
  find_package(Warploom 0.1 REQUIRED)
endif()

file(GLOB examples CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE Warploom::warploom)
  add_test(NAME example_${name} COMMAND ${name})
endforeach()
