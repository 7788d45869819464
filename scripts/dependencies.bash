# shellcheck shell=bash
# For the scripts beside it: gets what a build needs from Debian, or else from conda-forge.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

debian_packages() {
  echo g++ cmake ninja-build libfmt-dev libhwy-dev libasio-dev nlohmann-json3-dev pkg-config \
    zlib1g-dev libopenblas-dev dataset-fashion-mnist
  [[ $1 != demo ]] || return 0
  echo libcli11-dev libgloo-dev libopenmpi-dev openmpi-bin openssh-client libgtest-dev libgmock-dev \
    librapidcheck-dev libdlpack-dev iproute2 python3
  [[ $1 != test ]] || return 0
  echo slurmctld slurmd slurm-client munge mpich libmpich-dev clang-19 clang-format-19 \
    libclang-rt-19-dev shellcheck git file dpkg-dev g++-aarch64-linux-gnu qemu-user
}

# conda and micromamba are often shell functions, which leave their programs' paths in variables.
find_conda() {
  local program
  for program in micromamba "${MAMBA_EXE-}" mamba conda "${CONDA_EXE-}"; do
    [[ -z $program ]] || ! command -v "$program" || return 0
  done
  return 1
}

# conda_environment FOLDER PACKAGE...  makes it, unless it was made from the same list before.
conda_environment() {
  local folder=$1 conda
  shift
  [[ $(cat "$folder/.packages" 2>/dev/null) != "$*" ]] || return 0
  conda=$(find_conda) || {
    echo "This needs micromamba, mamba or conda, and none is on the path." >&2
    return 1
  }
  echo "Installing from conda-forge into $folder: $*"
  rm -rf "$folder"
  "$conda" create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" >/dev/null
  echo "$*" >"$folder/.packages"
}

use_conda() {
  local prefix=$root/build/conda packages
  mapfile -t packages < <(sed -n '/^dependencies:/,$s/^ *- *\([^[:space:]]*\).*/\1/p' "$root/environment.yml")
  conda_environment "$prefix" "${packages[@]}"
  export PATH=$prefix/bin:$PATH
  cmake_flags=(-DCMAKE_C_COMPILER="$prefix/bin/gcc" -DCMAKE_CXX_COMPILER="$prefix/bin/g++")
  [[ -d /usr/share/datasets/fashion-mnist || -d $prefix/share/datasets/fashion-mnist ]] ||
    cmake -DPREFIX="$prefix" -P "$root/cmake/FetchFashionMnist.cmake" ||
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

# provide demo|test|ci  installs what is missing, and sets cmake_flags and PATH to use it.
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
  elif [[ -e $root/build/conda/.packages ]]; then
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
