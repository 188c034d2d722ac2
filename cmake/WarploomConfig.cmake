include("${CMAKE_CURRENT_LIST_DIR}/WarploomTargets.cmake")
