#!/usr/bin/env bash
# Builds a Linux package for glibc 2.28 on any x64 Linux, with compilers from conda-forge. It needs micromamba.
#
#   scripts/prebuild-linux.sh linux-x64
set -euo pipefail
cd "$(dirname "$0")/.."

name=$1
tools=${TRAMLINE_TOOLS:-$PWD/target/tools/$name}
case $name in
  linux-arm64) arch=aarch64 subdir=linux-aarch64 ;;
  *) arch=x86_64 subdir=linux-64 ;;
esac
case $name in
  *-cuda) extra=(cuda-nvcc=12.9 cuda-cudart-dev=12.9 cuda-driver-dev=12.9 libcublas-dev=12.9) ;;
  # A newer glslang writes shaders that this optimiser refuses.
  *-vulkan) extra=(shaderc=2025.5 glslang=16.1 libvulkan-headers libvulkan-loader spirv-headers) ;;
  *) extra=() ;;
esac
micromamba create --yes --prefix "$tools" --override-channels --channel conda-forge \
  "gxx_$subdir=14" "sysroot_$subdir=2.28" patchelf "${extra[@]}"

compiler=$tools/bin/$arch-conda-linux-gnu
export "CC_${arch}_unknown_linux_gnu=$compiler-gcc" "CXX_${arch}_unknown_linux_gnu=$compiler-g++"
export "AR_${arch}_unknown_linux_gnu=$compiler-ar" "CARGO_TARGET_${arch^^}_UNKNOWN_LINUX_GNU_LINKER=$compiler-gcc"
export BINDGEN_EXTRA_CLANG_ARGS="--sysroot=$tools/$arch-conda-linux-gnu/sysroot"
export PATH=$PATH:$tools/bin
case $name in
  *-cuda) export CUDAHOSTCXX=$compiler-g++ CUDAToolkit_ROOT=$tools/targets/x86_64-linux ;;
  *-vulkan) export VULKAN_SDK=$tools CMAKE_PREFIX_PATH=$tools ;;
esac

node scripts/prebuild.mjs "$name"
# These compilers write their own folder into the search path of all that they link.
"$tools/bin/patchelf" --remove-rpath "npm/$name"/*.node
node scripts/audit.mjs "$name"
