name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  full:
    runs-on: ubuntu-latest # has conda and npm, for MinIO and Azurite
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      matrix:
        include:
          - { python: "3.10", dependencies: lowest }
          - { python: "3.10", dependencies: newest }
          - { python: "3.13", dependencies: newest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/try-versions python3 ${{ matrix.dependencies }}
