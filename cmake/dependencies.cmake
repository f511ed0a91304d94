# SPDX-License-Identifier: MIT
# Finds what the library links. PRIVBOX_MISSING then names the packages of whatever is not there.
set(PRIVBOX_DEPENDENCIES)
set(PRIVBOX_MISSING)

macro(privbox_require_header name header package)
  find_path(PRIVBOX_${name}_INCLUDE ${header})
  if(NOT PRIVBOX_${name}_INCLUDE)
    string(APPEND PRIVBOX_MISSING "Privbox needs ${name}. On Debian: apt-get install ${package}\n")
  endif()
endmacro()

macro(privbox_require name header library package)
  find_path(PRIVBOX_${name}_INCLUDE ${header})
  find_library(PRIVBOX_${name}_LIBRARY ${library})
  if(NOT PRIVBOX_${name}_INCLUDE OR NOT PRIVBOX_${name}_LIBRARY)
    string(APPEND PRIVBOX_MISSING "Privbox needs ${name}. On Debian: apt-get install ${package}\n")
  elseif(NOT TARGET privbox::${name})
    add_library(privbox::${name} UNKNOWN IMPORTED GLOBAL)
    set_target_properties(privbox::${name} PROPERTIES
      IMPORTED_LOCATION ${PRIVBOX_${name}_LIBRARY}
      INTERFACE_INCLUDE_DIRECTORIES ${PRIVBOX_${name}_INCLUDE})
  endif()
  list(APPEND PRIVBOX_DEPENDENCIES privbox::${name})
endmacro()

privbox_require(Zydis Zydis/Zydis.h Zydis libzydis-dev)
privbox_require_header(Zycore Zycore/Types.h libzycore-dev)
privbox_require(Boost.Context boost/context/stack_context.hpp boost_context libboost-context-dev)

# Only a program that batches links it.
find_path(PRIVBOX_uring_INCLUDE liburing.h)
find_library(PRIVBOX_uring_LIBRARY uring)
if(PRIVBOX_uring_INCLUDE AND PRIVBOX_uring_LIBRARY AND NOT TARGET privbox::uring)
  add_library(privbox::uring UNKNOWN IMPORTED GLOBAL)
  set_target_properties(privbox::uring PROPERTIES
    IMPORTED_LOCATION ${PRIVBOX_uring_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${PRIVBOX_uring_INCLUDE})
endif()
