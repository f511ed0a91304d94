# SPDX-License-Identifier: MIT
find_package(benchmark QUIET)
find_package(SQLite3 QUIET)
find_package(Threads REQUIRED)
find_library(PRIVBOX_PFM_LIBRARY pfm)
find_library(PRIVBOX_URING_LIBRARY uring)
if(NOT benchmark_FOUND OR NOT SQLite3_FOUND OR NOT PRIVBOX_PFM_LIBRARY OR NOT PRIVBOX_URING_LIBRARY)
  message(STATUS "No benchmarks: they need libbenchmark-dev libpfm4-dev libsqlite3-dev liburing-dev")
  return()
endif()

add_library(bench_counters STATIC support/counters.cpp)
target_link_libraries(bench_counters PUBLIC benchmark::benchmark ${PRIVBOX_PFM_LIBRARY})

add_executable(bench-calls calls/main.cpp calls/database.cpp calls/system_calls.cpp)
target_link_libraries(bench-calls
  PRIVATE privbox::privbox bench_counters SQLite::SQLite3 ${PRIVBOX_URING_LIBRARY})

add_executable(bench-io-server
  io_server/main.cpp io_server/compute_thread.cpp io_server/epoll_loop.cpp io_server/ring_loop.cpp)
target_link_libraries(bench-io-server
  PRIVATE privbox::privbox Threads::Threads ${PRIVBOX_URING_LIBRARY})

add_library(bench_load STATIC
  servers/client.cpp servers/launches.cpp servers/protocols.cpp servers/server_process.cpp
  servers/statistics.cpp)

add_executable(bench-servers servers/main.cpp servers/comparison.cpp servers/user_time.cpp)
target_link_libraries(bench-servers PRIVATE bench_load bench_counters)

add_executable(bench-batch
  batch/main.cpp batch/catalogue.cpp batch/comparison.cpp batch/plan.cpp batch/report.cpp
  batch/stats_lines.cpp)
target_link_libraries(bench-batch PRIVATE bench_load bench_counters Threads::Threads)

foreach(program IN ITEMS bench-calls bench-io-server)
  target_link_options(${program} PRIVATE LINKER:-z,now)
endforeach()

add_library(bench-costs-plugin MODULE costs/plugin.c)
add_executable(bench-costs costs/main.c)
target_compile_definitions(bench-costs PRIVATE PLUGIN="$<TARGET_FILE:bench-costs-plugin>")
add_dependencies(bench-costs bench-costs-plugin)

add_executable(bench-translation translation/main.cpp)
target_link_libraries(bench-translation PRIVATE privbox::c benchmark::benchmark)

add_executable(bench-domain domain/main.cpp)
target_link_libraries(bench-domain PRIVATE privbox::compiled)
target_link_options(bench-domain PRIVATE LINKER:-z,now)

privbox_add_vault(bench_password vault/inside.c)
add_executable(bench-vault vault/main.cpp)
target_link_libraries(bench-vault PRIVATE bench_password benchmark::benchmark)
