name: CI

on:
  push:
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    name: ${{ github.event_name == 'schedule' && 'The newest CLIs' || 'Every check' }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: node:22-bookworm # Debian, with Python 3.11
      options: --init --privileged # bubblewrap needs namespaces, and the tests need orphans reaped
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: apt-get update -qq && apt-get install -y -qq python3-venv
      - run: .ci/${{ github.event_name == 'schedule' && 'newest' || 'run' }}
