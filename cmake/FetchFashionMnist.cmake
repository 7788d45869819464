# cmake -DPREFIX=<folder> -P FetchFashionMnist.cmake
#
# Puts Zalando's Fashion-MNIST (MIT licence) in <folder>/share/datasets/fashion-mnist. It unpacks
# Debian's package of the data, which needs neither Debian nor root.
set(name dataset-fashion-mnist)
set(url https://deb.debian.org/debian/pool/main/d/${name}/${name}_0.0~git20200523.55506a9-1_all.deb)
set(hash 39e172fe32dd318ebb3e512220c3beea2fa47d7e20bab348fb4e0922d6beefc0)

set(work ${PREFIX}/${name}.partial)
file(REMOVE_RECURSE ${work})
file(DOWNLOAD ${url} ${work}/data.deb STATUS status INACTIVITY_TIMEOUT 60)
file(SHA256 ${work}/data.deb got)
if(NOT got STREQUAL hash)
  list(GET status 1 reason)
  file(REMOVE_RECURSE ${work})
  message(FATAL_ERROR "Fashion-MNIST did not arrive whole from ${url} (${reason})")
endif()
file(ARCHIVE_EXTRACT INPUT ${work}/data.deb DESTINATION ${work})
file(ARCHIVE_EXTRACT INPUT ${work}/data.tar.xz DESTINATION ${work})
file(MAKE_DIRECTORY ${PREFIX}/share/datasets)
file(RENAME ${work}/usr/share/datasets/fashion-mnist ${PREFIX}/share/datasets/fashion-mnist)
file(REMOVE_RECURSE ${work})
