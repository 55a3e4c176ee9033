# A tag such as v0.1.0 makes a draft release. A run by hand only builds, tests and keeps the archives.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  build:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    # The further downloads must not hold back the ones that serve every card.
    continue-on-error: ${{ matrix.features != '' }}
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest image, since a program needs at least the glibc that built it.
          - { platform: linux-x86_64, runner: ubuntu-22.04 }
          # With the C runtime built in, Windows needs no redistributable.
          - { platform: windows-x86_64, runner: windows-2022, ending: .exe, rustflags: -C target-feature=+crt-static }
          - { platform: macos-arm64, runner: macos-15 }
          - { platform: linux-x86_64-cuda, runner: ubuntu-24.04, features: cuda }
          - { platform: windows-x86_64-cuda, runner: windows-2022, ending: .exe, features: cuda }
          - { platform: linux-x86_64-rocm, runner: ubuntu-24.04, features: rocm }
    env:
      RUSTFLAGS: ${{ matrix.rustflags }}
      FEATURES: ${{ matrix.features }}
      PLATFORM: ${{ matrix.platform }}
      PROGRAM: target/release/lorakiln${{ matrix.ending }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: grep -qx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: cargo build --release --locked --features "$FEATURES"
      - run: .ci/archive "$PROGRAM" "$PLATFORM"
      - name: Test
        if: matrix.features == ''
        run: tests/run
      - name: Test the further build, which has no card here
        if: matrix.features != ''
        run: cargo test --release --locked --features "$FEATURES"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: target/dist/*
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
