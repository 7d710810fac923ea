# Builds and tests every package. For a tag such as v0.1.0 it also publishes them, with the secret NPM_TOKEN.
name: release

on:
  push:
    tags: ['v*']
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: '1.93'

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with: { node-version: 20 }
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile default
      - run: .ci/run

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { package: linux-x64, runner: ubuntu-24.04 }
          - { package: linux-x64-cuda, runner: ubuntu-24.04 }
          - { package: linux-x64-vulkan, runner: ubuntu-24.04 }
          - { package: linux-arm64, runner: ubuntu-24.04 }
          - { package: darwin-arm64, runner: macos-15 }
          - { package: darwin-x64, runner: macos-15-intel }
          - { package: win32-x64, runner: windows-2022 }
          - { package: win32-x64-cuda, runner: windows-2022 }
          - { package: win32-x64-vulkan, runner: windows-2022 }
          - { package: win32-arm64, runner: windows-11-arm }
    runs-on: ${{ matrix.runner }}
    env:
      PACKAGE: ${{ matrix.package }}
      # Machine code for Ampere, Ada and Blackwell. For other cards from Pascal on, the driver compiles the rest.
      CMAKE_CUDA_ARCHITECTURES: 61-virtual;75-virtual;80-virtual;86-real;89-real;120a-real
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with: { node-version: 22 }
      - name: Install Rust
        run: |
          target=$(node -p "require('./npm/$PACKAGE/package.json').prebuild.target")
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$target"

      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
      - if: runner.os == 'Linux'
        run: scripts/prebuild-linux.sh "$PACKAGE"
        shell: bash -leo pipefail {0}

      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
        with:
          arch: ${{ matrix.package == 'win32-arm64' && 'arm64' || 'x64' }}
      # The Visual Studio generator runs into the limit on a path's length.
      - if: runner.os == 'Windows'
        run: printf '%s\n' CMAKE_GENERATOR=Ninja 'CARGO_TARGET_DIR=C:\t' >> "$GITHUB_ENV"
      # ggml refuses Microsoft's compiler on ARM.
      - if: matrix.package == 'win32-arm64'
        run: printf '%s\n' CC=clang-cl CXX=clang-cl >> "$GITHUB_ENV"
      - if: matrix.package == 'win32-x64-cuda'
        uses: Jimver/cuda-toolkit@v0.2.26
        with:
          cuda: 12.9.1
          method: network
          sub-packages: '["nvcc", "cudart", "cublas", "cublas_dev", "thrust"]'
      - if: matrix.package == 'win32-x64-vulkan'
        uses: jakoch/install-vulkan-sdk-action@v1
      # Under bash on Windows, Git's link.exe would hide the linker.
      - if: runner.os != 'Linux'
        shell: pwsh
        run: |
          node scripts/prebuild.mjs $env:PACKAGE
          if ($LASTEXITCODE -eq 0) { node scripts/audit.mjs $env:PACKAGE }

      - uses: actions/upload-artifact@v4
        with:
          name: npm-${{ matrix.package }}
          # Two roots, so that the artifact keeps the package's folder.
          path: |
            LICENSE
            npm/${{ matrix.package }}
          if-no-files-found: error

  mobile:
    strategy:
      matrix:
        include:
          - { platform: android, runner: ubuntu-24.04, targets: 'aarch64-linux-android,x86_64-linux-android' }
          - { platform: ios, runner: macos-15, targets: 'aarch64-apple-ios,aarch64-apple-ios-sim,x86_64-apple-ios' }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target ${{ matrix.targets }}
      - run: node scripts/prebuild-mobile.mjs ${{ matrix.platform }}
      - uses: actions/upload-artifact@v4
        with:
          name: npm-${{ matrix.platform }}
          path: |
            LICENSE
            react-native/prebuilt

  pack:
    needs: [build, mobile]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with: { node-version: 22 }
      - uses: actions/download-artifact@v5
        with: { pattern: 'npm-*', merge-multiple: true }
      - run: node scripts/pack.mjs
      - uses: actions/upload-artifact@v4
        with: { name: packed, path: packed }

  test:
    needs: pack
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2022, windows-11-arm]
        node: [20, latest]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: ${{ matrix.node }}
      - uses: actions/download-artifact@v5
        with: { name: packed, path: packed }
      - run: node scripts/test-packages.mjs installed.test.mjs bundled.test.mjs
        env:
          TRAMLINE_PACKED: ${{ github.workspace }}/packed

  publish:
    if: github.ref_type == 'tag'
    needs: [check, test]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/setup-node@v5
        with: { node-version: 22 }
      - uses: actions/download-artifact@v5
        with: { name: packed }
      # tramline goes last, so that nobody installs it before its binaries are there.
      - name: Publish
        env:
          NPM_TOKEN: ${{ secrets.NPM_TOKEN }}
        run: |
          main=./tramline-${GITHUB_REF_NAME#v}.tgz
          test -f "$main" || { echo "The tag is not the version in package.json."; exit 1; }
          registry=$(npm config get registry)
          npm config set "${registry#https:}:_authToken" "$NPM_TOKEN"
          for tarball in ./tramline-[a-z]*.tgz "$main"; do
            # A run that failed half way can be repeated.
            release=$(tar -xOf "$tarball" package/package.json | jq -r '.name + "@" + .version')
            [ -n "$(npm view "$release" version 2>/dev/null)" ] || npm publish "$tarball" --access public
          done
