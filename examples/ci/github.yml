# Copy this to .github/workflows/.
name: Models

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4

      # In another repository than Shardforge's own, name that one: OWNER/shardforge@COMMIT.
      - uses: ./
        with:
          config: examples/shardforge.toml
          server: ${{ vars.SHARDFORGE_SERVER }} # if it is not set, the runner compiles
          token: ${{ secrets.SHARDFORGE_TOKEN }}
          cuda: true
          output: artifacts
          junit: shardforge.xml
          labels: |
            branch=${{ github.ref_name }}

      - uses: actions/upload-artifact@v4
        with:
          name: models
          path: artifacts/*.zip
