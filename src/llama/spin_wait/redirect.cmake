# .cargo/config.toml has llama.cpp's CMake project read this.
if(MSVC)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:/FI${CMAKE_CURRENT_LIST_DIR}/redirect.h>")
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:-include${CMAKE_CURRENT_LIST_DIR}/redirect.h>")
endif()
