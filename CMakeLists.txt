# Checks the kernels. Nothing here is needed to run saledge, for which CuPy compiles them.
#     cmake -B out/cmake && cmake --build out/cmake && ctest --test-dir out/cmake
cmake_minimum_required(VERSION 3.20)

file(REAL_PATH "${CMAKE_SOURCE_DIR}" source_directory)
file(REAL_PATH "${CMAKE_BINARY_DIR}" output_directory)
set(tracked_directory "${source_directory}/build")
cmake_path(IS_PREFIX tracked_directory "${output_directory}" is_in_tracked_directory)
if(is_in_tracked_directory OR output_directory STREQUAL source_directory)
  message(FATAL_ERROR
    "${output_directory} holds tracked files, so it cannot be the build directory: use `cmake -B out/cmake`, "
    "and delete the CMakeCache.txt and CMakeFiles that CMake has just left there")
endif()

project(saledge_kernels LANGUAGES CXX)

set(SALEDGE_ARCHITECTURES 75 87 89 90 110 120
    CACHE STRING "GPU architectures. 110 needs CUDA 13; leave it empty to build with no nvcc.")

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cu)
file(GLOB headers CONFIGURE_DEPENDS kernels/*.cuh)
if(SALEDGE_ARCHITECTURES)
  find_program(NVCC nvcc HINTS /usr/local/cuda/bin REQUIRED)
endif()

# A spill is an error, as is any warning. -ftz is what CuPy passes.
foreach(kernel IN LISTS kernels)
  cmake_path(GET kernel STEM name)
  foreach(architecture IN LISTS SALEDGE_ARCHITECTURES)
    set(cubin "${name}.sm_${architecture}.cubin")
    add_custom_command(
      OUTPUT "${cubin}"
      COMMAND "${NVCC}" -std=c++17 -ftz=true -cubin "-arch=sm_${architecture}"
              -Werror all-warnings -Xptxas --warn-on-spills,--warning-as-error
              -o "${cubin}" "${kernel}"
      DEPENDS "${kernel}" ${headers}
      VERBATIM)
    list(APPEND cubins "${cubin}")
  endforeach()
endforeach()
add_custom_target(cubins ALL DEPENDS ${cubins})

# The same sources on the CPU, where every stray or misaligned access is fatal.
enable_testing()
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
file(GLOB drivers CONFIGURE_DEPENDS tests/kernels/*.cpp)
foreach(driver IN LISTS drivers)
  cmake_path(GET driver STEM name)
  add_executable(${name} "${driver}")
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_include_directories(${name} PRIVATE kernels kernels/cpu)
  target_compile_options(${name} PRIVATE
    -O1 -g1 -fno-strict-aliasing -include cuda_on_cpu.h ${sanitizers})
  target_link_options(${name} PRIVATE ${sanitizers})
  add_test(NAME ${name} COMMAND ${name})
endforeach()
