# scripts/test-react-native.mjs sets HERMES_SOURCE_DIRECTORY and CORE_DIRECTORY.
cmake_minimum_required(VERSION 3.21)
project(hermes_host C CXX)

# Hermes only runs a test script here. Unity builds without optimization compile it several times as fast.
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG -w")
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 24)
set(HERMES_ENABLE_TEST_SUITE OFF CACHE BOOL "")
add_subdirectory("${HERMES_SOURCE_DIRECTORY}" hermes EXCLUDE_FROM_ALL)

# These conflict with names in other files of their target, or depend on a generated header.
function(exclude_from_unity_build target)
  list(TRANSFORM ARGN PREPEND "${HERMES_SOURCE_DIRECTORY}/")
  set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
exclude_from_unity_build(hermesOptimizer_obj lib/Optimizer/Scalar/SimpleMem2Reg.cpp lib/Optimizer/Scalar/ResolveStaticRequire.cpp)
exclude_from_unity_build(hermesVMRuntime_obj lib/VM/Profiler/ProfileGenerator.cpp)
exclude_from_unity_build(hermesAST_obj lib/AST/Context.cpp lib/AST/NativeContext.cpp)
exclude_from_unity_build(hermesapi_obj API/hermes/extensions/ExtensionsBytecode.cpp)
set_target_properties(hermesInternalBytecode_obj PROPERTIES UNITY_BUILD OFF)

add_executable(hermes-host main.cpp ../../cpp/Binding.cpp)
set_target_properties(hermes-host PROPERTIES CXX_STANDARD 20 UNITY_BUILD OFF)
target_include_directories(hermes-host PRIVATE ../../cpp "${CORE_DIRECTORY}")
target_link_libraries(hermes-host hermesvm_a jsi "${CORE_DIRECTORY}/libtramline.a" ${CMAKE_DL_LIBS} pthread)
