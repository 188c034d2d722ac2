# The simulator takes the driver's name, so that loading it first makes it the driver.
file(GLOB simulator_files CONFIGURE_DEPENDS sim/*.cpp sim/instructions/*.cpp)
add_library(warploom_simulator SHARED ${simulator_files} ${PROJECT_SOURCE_DIR}/src/core/small_float.cpp)
target_include_directories(warploom_simulator PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(warploom_simulator PRIVATE warploom_fmt)
target_compile_options(warploom_simulator PRIVATE -O3 -ffp-contract=off)
target_link_options(warploom_simulator PRIVATE -Wl,-Bsymbolic)
set_target_properties(warploom_simulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY simulator)

# support/planted_faults.cpp stands between the library and its kernel sources.
set(embedded ${PROJECT_BINARY_DIR}/embedded_sources.cpp)
set_source_files_properties(${embedded} PROPERTIES GENERATED ON COMPILE_DEFINITIONS embedded_sources=original_sources)

file(GLOB_RECURSE test_files CONFIGURE_DEPENDS *_test.cpp support/*.cpp ops/*.cpp graph/*.cpp)
list(REMOVE_DUPLICATES test_files)
list(APPEND test_files ../src/cli/rehearsal.cpp ../src/cli/trial_product.cpp ../src/cli/model_shapes.cpp)
add_executable(warploom_tests ${test_files} ${embedded})
add_dependencies(warploom_tests warploom_simulator warploom_kernels)
target_include_directories(warploom_tests PRIVATE .)
target_link_libraries(warploom_tests PRIVATE warploom_objects GTest::gtest)
target_compile_options(warploom_tests PRIVATE -O1)
find_path(WARPLOOM_CUDA_INCLUDE cuda.h HINTS $ENV{CUDA_HOME}/include /usr/local/cuda/include)
if(WARPLOOM_CUDA_INCLUDE)
  target_include_directories(warploom_tests SYSTEM PRIVATE ${WARPLOOM_CUDA_INCLUDE})
endif()

cmake_host_system_information(RESULT shards QUERY NUMBER_OF_LOGICAL_CORES)
math(EXPR last_shard "${shards} - 1")
foreach(shard RANGE ${last_shard})
  add_test(NAME suite_${shard} COMMAND warploom_tests --gtest_brief=1)
  set_tests_properties(suite_${shard} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${shard}")
endforeach()

# The GPU with the least shared memory, and no Hopper instructions.
add_test(NAME simulated_sm_86 COMMAND warploom_tests --gtest_brief=1 --gtest_filter=*HeadSizes*portable*:*Codes.EachType/portable:*AllOptions*:*RoundsAsOnTheCpu:NormWidth.*/7:NormWidth.*/9:EveryScheme.*/3:Matmul/Formats.*/Bfloat16:Matmul/Formats.*/Fp8BlocksBySquares:Matmul/Formats.*/Int4Weights:Matmul.RandomSizes*)
# Every other architecture, on a sample of each family.
foreach(architecture 70 75 80 89 100 120)
  add_test(NAME simulated_sm_${architecture} COMMAND warploom_tests --gtest_brief=1 --gtest_filter=EveryGpu.*)
  set_tests_properties(simulated_sm_${architecture} PROPERTIES ENVIRONMENT WARPLOOM_SIM_GPUS=${architecture})
endforeach()
add_test(NAME two_simulated_gpus COMMAND warploom_tests --gtest_brief=1 --gtest_filter=SeveralGpus.*)
set_tests_properties(simulated_sm_86 PROPERTIES ENVIRONMENT WARPLOOM_SIM_GPUS=86)
set_tests_properties(two_simulated_gpus PROPERTIES ENVIRONMENT WARPLOOM_SIM_GPUS=90,80)

# Each planted fault must turn the suite red, and for the right reason.
function(warploom_planted_fault name engine symptom)
  add_test(NAME catches_${name}_${engine} COMMAND sh -c "! \"$0\" --gtest_filter='*.Causal/${engine}' >planted_${name}_${engine}.log && grep -m1 -o '${symptom}' planted_${name}_${engine}.log"
           $<TARGET_FILE:warploom_tests>)
  set_tests_properties(catches_${name}_${engine} PROPERTIES ENVIRONMENT "WARPLOOM_SIM_GPUS=90;WARPLOOM_PLANT=${name}")
endfunction()
warploom_planted_fault(causal_off_by_one hopper "rows are wrong")
warploom_planted_fault(causal_off_by_one portable "rows are wrong")
warploom_planted_fault(wrong_swizzle hopper "rows are wrong")
warploom_planted_fault(dropped_full_wait hopper "read of shared memory")
warploom_planted_fault(dropped_empty_wait hopper "one more in the same phase")
warploom_planted_fault(dropped_copy_wait portable "before the copy into it was waited for")
