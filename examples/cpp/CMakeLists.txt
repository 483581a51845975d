# convprof export examples/cpp/layers.yaml --functions examples/functions.py --name net -o net
# cmake -S examples/cpp -B build -DNET=$PWD/net && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(convprof_examples LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 17)
set(NET "" CACHE PATH "The folder that convprof export wrote")
add_subdirectory(${NET} net)
foreach(example prepare_once any_shape device_offset own_epilogue depthwise)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE net_kernels)
endforeach()
