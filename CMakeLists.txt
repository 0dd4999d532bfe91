# Builds the kernels ahead of time, to read their source and to hear from each compiler. The Python
# package needs none of this: it compiles a kernel on first use.
#
#   cmake -B build && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.20)
project(cann_ops_tilelang LANGUAGES NONE)

set(HISA_HEADS 64 CACHE STRING "Query heads: 16, 32 or 64")
set(HISA_DIM 128 CACHE STRING "Head dimension: 64 or 128")
set(HISA_BLOCK_SIZE 128 CACHE STRING "Keys in a block: 32, 64, 128 or 256")
set(ASCEND_CUBE_CORES 32 CACHE STRING "Cube cores of the NPU")
set(CUDA_ARCH sm_90a CACHE STRING "Architecture for nvcc")

# The active environment, or else the one that the README's commands make.
if(NOT DEFINED ENV{VIRTUAL_ENV} AND EXISTS "${PROJECT_SOURCE_DIR}/.venv")
  set(ENV{VIRTUAL_ENV} "${PROJECT_SOURCE_DIR}/.venv")
endif()
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

set(out "${PROJECT_BINARY_DIR}/kernels")
set(emit
    "${CMAKE_COMMAND}" -E env "PYTHONPATH=${PROJECT_SOURCE_DIR}" "${Python3_EXECUTABLE}"
    "${PROJECT_SOURCE_DIR}/tools/emit_kernels.py" --out "${out}" --heads ${HISA_HEADS}
    --dim ${HISA_DIM} --block-size ${HISA_BLOCK_SIZE} --cube-cores ${ASCEND_CUBE_CORES}
    --cuda-arch ${CUDA_ARCH})
execute_process(COMMAND ${emit} describe RESULT_VARIABLE failed ERROR_VARIABLE why)
if(failed)
  message(FATAL_ERROR "${Python3_EXECUTABLE} can't list the kernels. If it lacks the package's "
                      "dependencies, activate an environment that has them and add --fresh.\n${why}")
endif()
include("${out}/kernels.cmake")

# Emit. A change to the package may add a kernel, so it also configures again.
file(GLOB_RECURSE generators CONFIGURE_DEPENDS cann_ops_tilelang/*.py tools/emit_kernels.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generators})

function(kernel_files variable folder suffix)
  list(TRANSFORM ARGN REPLACE ".+" "${out}/${folder}/\\0${suffix}" OUTPUT_VARIABLE files)
  set(${variable} ${files} PARENT_SCOPE)
endfunction()
kernel_files(ascendc_sources ascendc .asc ${ASCEND_KERNELS})
kernel_files(pto_sources pto .py ${ASCEND_KERNELS})
kernel_files(model_sources model .cpp ${ASCEND_KERNELS})
kernel_files(cuda_sources cuda .cu ${CUDA_KERNELS})

add_custom_command(
  OUTPUT ${ascendc_sources} ${pto_sources} ${model_sources}
  COMMAND ${emit} ascend
  DEPENDS ${generators} "${out}/kernels.cmake"
  COMMENT "Emitting AscendC and PTO" VERBATIM)
add_custom_command(
  OUTPUT ${cuda_sources}
  COMMAND ${emit} cuda
  DEPENDS ${generators} "${out}/kernels.cmake"
  COMMENT "Emitting CUDA" VERBATIM)
add_custom_target(emit ALL DEPENDS ${ascendc_sources} ${pto_sources} ${cuda_sources})

# Compile, with whichever compilers are here.
function(compile_each target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" SUFFIX "SOURCES;COMMAND")
  foreach(source IN LISTS arg_SOURCES)
    cmake_path(REPLACE_EXTENSION source ${arg_SUFFIX} OUTPUT_VARIABLE binary)
    add_custom_command(
      OUTPUT "${binary}" COMMAND ${arg_COMMAND} "${source}" -o "${binary}" DEPENDS "${source}"
      VERBATIM)
    list(APPEND binaries "${binary}")
  endforeach()
  add_custom_target(${target} ALL DEPENDS ${binaries})
  add_dependencies(${target} emit)
endfunction()

find_program(BISHENG bisheng HINTS ENV BISHENG_HOME PATH_SUFFIXES bin)
if(BISHENG)
  message(STATUS "AscendC: compiled with ${BISHENG}")
  compile_each(ascendc SUFFIX .o SOURCES ${ascendc_sources}
               COMMAND "${BISHENG}" ${BISHENG_FLAGS} "-I${TILELANG_INCLUDE}" --cce-aicore-only)
else()
  message(STATUS "AscendC: emitted, compilation skipped (no bisheng)")
endif()

message(STATUS "PTO: emitted, compilation skipped (TileLang runs PTODSL and ptoas on first use)")

find_program(NVCC nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin)
if(NVCC)
  message(STATUS "CUDA: compiled with ${NVCC} for ${CUDA_ARCH}")
  compile_each(cuda SUFFIX .cubin SOURCES ${cuda_sources}
               COMMAND "${NVCC}" -std=c++20 -O3 -w --cubin -arch=${CUDA_ARCH}
                       "-I${TILELANG_INCLUDE}" "-I${CUTLASS_INCLUDE}")
else()
  message(STATUS "CUDA: emitted, compilation skipped (no nvcc)")
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  message(STATUS "AscendC on the CPU model: compiled with ${CMAKE_CXX_COMPILER}")
  add_library(ascend_model SHARED ${MODEL_SOURCES})
  target_include_directories(ascend_model PUBLIC ${MODEL_INCLUDES})
  target_compile_options(ascend_model PRIVATE ${MODEL_MACHINE_FLAGS})
  set_target_properties(ascend_model PROPERTIES UNITY_BUILD ON)
  foreach(kernel source IN ZIP_LISTS ASCEND_KERNELS model_sources)
    add_library(${kernel} MODULE "${source}")
    target_link_libraries(${kernel} PRIVATE ascend_model)
    target_compile_options(${kernel} PRIVATE ${MODEL_KERNEL_FLAGS})
    target_link_options(${kernel} PRIVATE LINKER:--no-undefined)
    set_target_properties(${kernel} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${out}/model")
    add_dependencies(${kernel} emit)
  endforeach()
else()
  message(STATUS "AscendC on the CPU model: emitted, compilation skipped (no C++ compiler)")
endif()

# Test: one ctest for each pytest file, at the level that OPS_TILELANG_TEST_LEVEL gives.
enable_testing()
file(GLOB_RECURSE test_files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" tests/test_*.py)
foreach(file IN LISTS test_files)
  add_test(NAME ${file} COMMAND "${Python3_EXECUTABLE}" -m pytest ${file}
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
endforeach()
