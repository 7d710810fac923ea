# Autolinking adds this to the app's own native build.
cmake_minimum_required(VERSION 3.13)

get_filename_component(package_directory "${CMAKE_CURRENT_SOURCE_DIR}/.." ABSOLUTE)
set(core_library "${package_directory}/prebuilt/android/${ANDROID_ABI}/libtramline.a")

add_library(tramline_react_native STATIC "${package_directory}/cpp/NativeTramline.cpp")
target_compile_reactnative_options(tramline_react_native PRIVATE)
target_include_directories(tramline_react_native PUBLIC "${package_directory}/cpp" PRIVATE "${package_directory}/prebuilt/include")
target_link_libraries(tramline_react_native jsi reactnative react_codegen_TramlineSpec)

# An app builds for 32-bit ABIs too. It must still link for them; loading a model then throws an error.
if(EXISTS "${core_library}")
  target_sources(tramline_react_native PRIVATE "${package_directory}/cpp/Binding.cpp")
  target_link_libraries(tramline_react_native "${core_library}" android log)
else()
  target_compile_definitions(tramline_react_native PRIVATE TRAMLINE_MISSING_ABI="${ANDROID_ABI}")
endif()
