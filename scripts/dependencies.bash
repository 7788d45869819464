# shellcheck shell=bash
# For the scripts beside it: gets what a build needs from Debian, or else from conda-forge.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

debian_packages() {
  echo g++ cmake ninja-build libfmt-dev libhwy-dev nlohmann-json3-dev nettle-dev pkg-config
  [[ $1 == python ]] || echo zlib1g-dev libopenblas-dev dataset-fashion-mnist
  [[ $1 != demo ]] || return 0
  echo libcli11-dev libgloo-dev libdlpack-dev python3 python3-dev python3-venv
  [[ $1 != python ]] || return 0
  echo libopenmpi-dev openmpi-bin openssh-client libgtest-dev libgmock-dev librapidcheck-dev \
    ocl-icd-opencl-dev pocl-opencl-icd iproute2
  [[ $1 != test ]] || return 0
  echo slurmctld slurmd slurm-client munge mpich libmpich-dev clang-19 clang-format-19 \
    libclang-rt-19-dev shellcheck git file dpkg-dev g++-aarch64-linux-gnu qemu-user
  # Only release 1.0 needs it, which check-compatibility builds.
  echo libasio-dev
}

# conda and micromamba are often shell functions, which leave their programs' paths in variables.
find_conda() {
  local program
  for program in micromamba "${MAMBA_EXE-}" mamba conda "${CONDA_EXE-}"; do
    [[ -z $program ]] || ! command -v "$program" || return 0
  done
  return 1
}

# conda-forge's compilers and scripts put their own path into command lines without quotes.
suits_conda() { [[ $1 != *[[:space:]\"\'\`\$\\\(\)\&\;\|\<\>]* ]]; }

conda_prefix=$root/build/conda
suits_conda "$conda_prefix" ||
  conda_prefix=${XDG_DATA_HOME:-${HOME-}/.local/share}/cohort/conda-$(cksum <<<"$root" | cut -d ' ' -f 1)

# conda_environment FOLDER PACKAGE...  makes it, unless it was made in that place from that list before.
conda_environment() {
  local folder=$1 conda said package
  shift
  [[ $(cat "$folder/.packages" 2>/dev/null) != "$folder: $*" ]] || return 0
  conda=$(find_conda) || {
    echo "This needs micromamba, mamba or conda, and none is on the path." >&2
    return 1
  }
  suits_conda "$folder" || {
    echo "conda-forge's tools do not work in $folder, for its spaces or shell characters." >&2
    echo "Move the checkout, or for scripts/demo and scripts/test set XDG_DATA_HOME, to a path without any." >&2
    return 1
  }
  echo "Installing from conda-forge into $folder: $*"
  rm -rf "$folder"
  # With --quiet, mamba would hide its errors too.
  said=$("$conda" create --yes --prefix "$folder" --override-channels --channel conda-forge "$@" 2>&1) || {
    printf '%s\n' "$said" >&2
    return 1
  }
  # An interrupted mamba exits with 0.
  for package in "${@##*::}"; do
    package=${package%%[^[:alnum:]_.-]*}
    compgen -G "$folder/conda-meta/$package-[0-9]*.json" >/dev/null || {
      echo "The installation stopped before $package. Run this again." >&2
      return 1
    }
  done
  echo "$folder: $*" >"$folder/.packages"
}

use_conda() {
  local packages
  mapfile -t packages < <(sed -n -e 's/[[:space:]]*\(#.*\)\{0,1\}$//' \
    -e '/^dependencies:/,/^[a-z]/s/^ *- *//p' "$root/environment.yml" | tr -d "\"'")
  conda_environment "$conda_prefix" "${packages[@]}"
  export PATH=$conda_prefix/bin:$PATH
  cmake_flags=(-DCMAKE_C_COMPILER="$conda_prefix/bin/gcc" -DCMAKE_CXX_COMPILER="$conda_prefix/bin/g++")
  [[ -d /usr/share/datasets/fashion-mnist || -d $conda_prefix/share/datasets/fashion-mnist ]] ||
    cmake -DPREFIX="$conda_prefix" -P "$root/cmake/FetchFashionMnist.cmake" ||
    echo "Going on without the data. Name a folder of its IDX files with scripts/demo --nproc 2 --data DIR." >&2
}

use_apt() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  (($# > 0)) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || {
      echo "Put micromamba, mamba or conda on the path, or install these as root: $*" >&2
      return 1
    }
    as_root=(sudo "${as_root[@]}")
  fi
  echo "Installing $*"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}

# provide demo|python|test|ci  installs what is missing, and sets cmake_flags and PATH to use it.
# shellcheck disable=SC2034  # cmake_flags is for the caller.
provide() {
  local source=${COHORT_DEPENDENCIES-} missing=() package
  cmake_flags=()
  for package in $(debian_packages "$1"); do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  if [[ -n $source ]]; then
    :
  elif [[ $1 == ci ]]; then
    source=apt
  elif [[ -e $conda_prefix/.packages ]]; then
    source=conda
  elif ! command -v apt-get >/dev/null; then
    source=conda
    find_conda >/dev/null || {
      source=system
      echo "There is no apt, micromamba, mamba or conda, so nothing was installed. If the build" >&2
      echo "stops, get one of those, or your system's equivalents of: ${missing[*]}" >&2
    }
  elif ((${#missing[@]} > 0 && EUID != 0)) && find_conda >/dev/null && ! sudo -n true 2>/dev/null; then
    source=conda
  else
    source=apt
  fi
  case $source in
    apt) use_apt ${missing[@]+"${missing[@]}"} ;;
    conda) use_conda ;;
    system) ;;
    *) echo "COHORT_DEPENDENCIES is \"$source\", but must be apt, conda or system." >&2 && return 2 ;;
  esac
}

# cached BUILD NAME  prints a value from CMake's cache.
cached() { sed -n "s/^$2:[A-Z]*=//p" "$1/CMakeCache.txt"; }

# discard_if_stale FOLDER  removes a build folder that was configured before the checkout moved, or
# with other dependencies than `provide` has chosen. CMake would refuse the first and mix the second.
discard_if_stale() {
  local cache=$1/CMakeCache.txt reason=
  [[ -e $cache ]] || return 0
  if ! [[ $(cached "$1" CMAKE_HOME_DIRECTORY) -ef $root ]]; then
    reason="in another place"
  elif ((${#cmake_flags[@]} == 0)); then
    ! grep -qF "$conda_prefix/" "$cache" || reason="with conda-forge's packages"
  elif ! grep -qF "$conda_prefix/" "$cache" || [[ $conda_prefix/.packages -nt $cache ]]; then
    reason="with other packages"
  fi
  [[ -n $reason ]] || return 0
  echo "Building $1 afresh, since it was configured $reason."
  rm -rf "$1"
}
