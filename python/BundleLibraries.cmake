# Runs at the end of a wheel's installation. It copies in the libraries that core, the command and
# the gloo backend load, except the C and C++ runtimes. MPI, NCCL and CUDA stay the machine's own.
#
# Each copy gets a name of its own. Otherwise another user of that library in the same process, such
# as NCCL of libibverbs, would be given this copy in place of the machine's.
cmake_minimum_required(VERSION 3.22)
set(prefix "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}")

file(REMOVE "${prefix}/lib/libcohort.so")
file(WRITE "${prefix}/lib/libcohort.so" "INPUT(${library_name})\n")

function(patch)
  execute_process(COMMAND "${patchelf}" ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

set(own "")
foreach(file bin/cohort lib/${library_name} lib/cohort_launch_stub lib/libcohort_gloo.so)
  if(EXISTS "${prefix}/${file}")
    list(APPEND own "${prefix}/${file}")
  endif()
endforeach()
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${own} RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^(ld-|lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+|cohort)\\.so)")

set(renamings "")
set(copies "")
file(MAKE_DIRECTORY "${prefix}/lib/bundled")
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  file(COPY_FILE "${library}" "${prefix}/lib/bundled/cohort-${name}")
  patch(--set-soname cohort-${name} "${prefix}/lib/bundled/cohort-${name}")
  list(APPEND copies "${prefix}/lib/bundled/cohort-${name}")
  list(APPEND renamings --replace-needed ${name} cohort-${name})
endforeach()
# With RPATH in place of RUNPATH, the interpreter's own search path counts too. So under conda they
# load conda's C++ library, and not the system's, which may be too old for PyTorch.
patch(--force-rpath --set-rpath [[$ORIGIN/lib]] "${prefix}/_core.abi3.so")
foreach(file IN LISTS own copies)
  if(renamings)
    patch(${renamings} "${file}")
  endif()
  if(file IN_LIST copies)
    patch(--force-rpath --set-rpath [[$ORIGIN]] "${file}")
  else()
    patch(--force-rpath --set-rpath [[$ORIGIN/../lib:$ORIGIN/../lib/bundled]] "${file}")
  endif()
endforeach()
