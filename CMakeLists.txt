cmake_minimum_required(VERSION 3.19)
project(jaxfold LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

foreach(platform cpu cuda)
  add_library(${platform}_launch MODULE cuda_src/${platform}_launch.cc)
  set_target_properties(${platform}_launch PROPERTIES PREFIX "lib" SUFFIX ".so")
  target_compile_features(${platform}_launch PRIVATE cxx_std_17)
  target_include_directories(${platform}_launch SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_link_libraries(${platform}_launch PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${platform}_launch DESTINATION jaxfold/_runtime)
endforeach()
