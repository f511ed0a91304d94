# SPDX-License-Identifier: MIT
add_executable(example-hello hello.cpp)
target_link_libraries(example-hello PRIVATE privbox::privbox)
add_subdirectory(vault)
add_executable(example-domain domain.cpp)
target_link_libraries(example-domain PRIVATE privbox::compiled)

add_executable(example-expat expat.c)
target_link_libraries(example-expat PRIVATE privbox::c)

add_executable(example-echo echo.cpp)
target_link_libraries(example-echo PRIVATE privbox::compiled)

add_executable(example-echo-c echo.c)
target_link_libraries(example-echo-c PRIVATE privbox::c)

add_executable(example-asio asio.cpp)
target_link_libraries(example-asio PRIVATE privbox::compiled)

add_executable(example-batch batch.cpp)
target_link_libraries(example-batch PRIVATE privbox::compiled privbox::batch)
